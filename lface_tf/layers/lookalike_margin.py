"""Our variant of LabellessFace, aimed at the gap in false matches."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from lface_tf.layers import geometry
from lface_tf.layers.fair_class_margin import FairClassMargin, Favoritism
from lface_tf.layers.margin_head import Batch
from lface_tf.metrics.templates import unit

# Classes are measured against this many at most, so that the cost is linear in their number.
_MAX_REFERENCES = 4096
_NEAREST, _WIDE_SHARE, _SMOOTHING_SHARE = 10, 0.3, 0.025
_MAX_ISOLATION = 2.0


@keras.saving.register_keras_serializable(package="lface_tf")
class LookalikeMargin(FairClassMargin):
    """`FairClassMargin`, with a penalty on what isolated identities share with their look-alikes.

    An identity is isolated when it is close to a few others and far from the rest, as the members
    of a small group are. `FavoritismCallback` measures that when it updates `d_c`. The other
    arguments are `FairClassMargin`'s.

    Args:
        lookalike: the weight of the penalty.

    Attributes:
        isolation: each class's standard deviations above the mean, within 0 to 2. It starts at 0.
    """

    def __init__(
        self,
        num_classes: int,
        scale: float = 64.0,
        margin: float = 0.3,
        confidence: str = "margin",
        lookalike: float = 0.2,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes, scale, margin, confidence, **kwargs)
        if not 0 <= lookalike < math.inf:
            raise ValueError(f"Expected a finite number of 0 or more. Received: {lookalike=}")
        self.lookalike = float(lookalike)

    def build(self, embeddings_shape: Any) -> None:
        super().build(embeddings_shape)
        self.isolation = self.add_weight(
            name="isolation", shape=(self.num_classes,), initializer="zeros", trainable=False
        )

    def penalty(self, batch: Batch) -> Any:
        """Each row's mean cosine to the rows of similar classes, by its class's isolation."""
        strangers = ops.cast(ops.not_equal(batch.labels[:, None], batch.labels[None, :]), "float32")
        classes = ops.take(ops.stop_gradient(batch.weights), batch.columns, axis=0)
        similar = strangers * _cosines_among(classes)
        variance = ops.sum(ops.square(similar)) / ops.maximum(ops.sum(strangers), 1.0)
        alike = ops.relu(similar * ops.rsqrt(variance + 1e-12) - 1)
        shared = ops.sum(alike * _cosines_among(batch.embeddings), axis=1)
        shared = shared / ops.maximum(ops.sum(alike, axis=1), 1.0)
        isolation = ops.take(ops.convert_to_tensor(self.isolation), batch.labels)
        return self.lookalike * self.scale * isolation * shared

    def update_favoritism(self, gamma: float = 10.0, h: float = 1.0) -> Favoritism:
        """Sets `isolation` too, from the class weights as they are now."""
        favoritism = super().update_favoritism(gamma, h)
        self.isolation.assign(class_isolation(self.class_weights.numpy()).astype(np.float32))
        return favoritism

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "lookalike": self.lookalike}


def _cosines_among(rows: Any) -> Any:
    directions = geometry.unit(rows)
    return ops.matmul(directions, ops.transpose(directions))


def class_isolation(weights: np.ndarray) -> np.ndarray:
    """How much closer each class's neighbours are to their nearest few than to their nearest many.

    It is read from the neighbours, and not from the class itself, so that it describes a group.
    """
    places = np.arange(0, len(weights), math.ceil(len(weights) / _MAX_REFERENCES))
    references, others = unit(weights[places]).astype("f4"), len(places) - 1
    nearest = min(_NEAREST, math.ceil(others / 10))
    wide, neighbours = (math.ceil(share * others) for share in (_WIDE_SHARE, _SMOOTHING_SHARE))

    def cosines(rows: np.ndarray) -> np.ndarray:
        found = unit(weights[rows]).astype("f4") @ references.T
        return np.where(rows[:, None] == places, -2, found)

    ranked = np.sort(cosines(places), axis=1)
    contrast = ranked[:, -nearest:].mean(axis=1) - ranked[:, -wide:].mean(axis=1)
    smoothed = np.concatenate([
        contrast[np.argpartition(cosines(rows), -neighbours)[:, -neighbours:]].mean(axis=1)
        for rows in np.array_split(np.arange(len(weights)), math.ceil(len(weights) / 1024))
    ])  # fmt: skip
    return np.clip((smoothed - smoothed.mean()) / max(smoothed.std(), 1e-6), 0, _MAX_ISOLATION)
