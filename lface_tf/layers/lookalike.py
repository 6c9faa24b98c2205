"""The look-alike penalty, which any head takes as `lookalike=`. It aims at false matches.

It falls on what isolated identities (see `isolation`) share with their look-alikes.
"""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from lface_tf.layers import geometry
from lface_tf.layers.batch import Batch
from lface_tf.layers.class_state import ClassStateLayer, Epoch, EpochSummary
from lface_tf.layers.isolation import class_isolation
from lface_tf.layers.penalty import Penalty


@keras.saving.register_keras_serializable(package="lface_tf")
class LookalikePenalty(Penalty):
    """What `lookalike=weight` gives a head. It declares `head.isolation`, which starts at 0.

    >>> head = lf.CosFace(num_classes=10, penalties=[lf.LookalikePenalty(0.2)])
    >>> logits = head(np.eye(4, 8), np.arange(4), training=True)
    >>> head.end_epoch().state["isolation"].shape
    (10,)
    """

    def __init__(self, weight: float = 0.2) -> None:
        self.weight = _checked_weight(weight)

    def build_state(self, head: Any) -> None:
        head.add_class_state("isolation")

    def __call__(self, head: Any, batch: Batch) -> Any:
        classes = ops.take(ops.stop_gradient(batch.weights), batch.columns, axis=0)
        shared = shared_with_lookalikes(batch.embeddings, batch.labels, classes)
        return self.weight * head.scale * batch.of_class(head.isolation) * shared

    def next_state(self, epoch: Epoch) -> dict[str, np.ndarray]:
        return {"isolation": class_isolation(epoch.class_weights)}


class LookalikeShorthand(ClassStateLayer):
    """A head's `lookalike=`, and the methods by which a subclass may change that penalty."""

    def __init__(self, num_classes: int, lookalike: float, **kwargs: Any) -> None:
        super().__init__(num_classes, **kwargs)
        self.lookalike: float = _checked_weight(lookalike)

    @property
    def has_isolation(self) -> bool:
        return self.lookalike > 0

    def shorthand_penalties(self) -> list[Penalty]:
        return [LookalikePenalty(self.lookalike)] if self.has_isolation else []

    def update_isolation(self) -> None:
        """Sets `isolation` from the class weights as they are now. `end_epoch` does it too."""
        if self.has_isolation and self.trainable and self.built:
            self.set_class_values("isolation", class_isolation(self.class_values("class_weights")))

    def end_epoch(self, **settings: Any) -> EpochSummary:
        self.update_isolation()
        return super().end_epoch(**settings)

    def get_config(self) -> dict[str, Any]:
        # Only where it is used, so that a subclass with a fixed list of arguments reloads.
        used = {"lookalike": self.lookalike} if self.has_isolation else {}
        return {**super().get_config(), **used}


def _checked_weight(lookalike: float) -> float:
    if not 0 <= lookalike < math.inf:
        raise ValueError(f"Expected a finite number of 0 or more. Received: {lookalike=}")
    return float(lookalike)


def shared_with_lookalikes(embeddings: Any, labels: Any, classes: Any) -> Any:
    """Each row's mean cosine to the rows of similar classes. `classes` has each row's weights."""
    strangers = ops.cast(ops.not_equal(labels[:, None], labels[None, :]), "float32")
    similar = strangers * _cosines_among(classes)
    variance = ops.sum(ops.square(similar)) / ops.maximum(ops.sum(strangers), 1.0)
    alike = ops.relu(similar * ops.rsqrt(variance + 1e-12) - 1)
    shared = ops.sum(alike * _cosines_among(embeddings), axis=1)
    return shared / ops.maximum(ops.sum(alike, axis=1), 1.0)


def _cosines_among(rows: Any) -> Any:
    directions = geometry.unit(rows)
    return ops.matmul(directions, ops.transpose(directions))
