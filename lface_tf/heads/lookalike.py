"""Penalties on the loss, and our two remedies for false matches within small groups.

A class is isolated when its weights are close to a few others and far from the rest, as they are
for the members of a small group. The look-alike penalty falls on what isolated classes share with
their look-alikes, and rebalancing draws their images more often. Neither needs a group's label.
"""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from lface_tf.heads.cosines import Batch, unit
from lface_tf.heads.epoch import Epoch, unit_rows

# Each class is measured against this many at most, so that the cost is linear in their number.
_MAX_REFERENCES = 4096
# A class's contrast is its mean cosine to its 10 nearest, less that to its nearest 30%. It is
# then averaged over the class's nearest 2.5%.
_NEAREST, _WIDE_SHARE, _SMOOTHING_SHARE = 10, 0.3, 0.025
_ROWS_AT_ONCE = 1024
# Isolation is clipped at this many standard deviations above the mean contrast.
_MAX_FOR_PENALTY, _MAX_FOR_SAMPLING = 2.0, 2.5


class Penalty:
    """An addition to the loss, which any head takes in `penalties=[...]`.

    A penalty keeps its state on the head, so several heads can share one penalty.

    >>> class Shortness(lf.Penalty):
    ...     def __call__(self, head, batch):
    ...         return 1 / np.linalg.norm(batch.embeddings, axis=1)
    >>> head = lf.ArcFace(num_classes=2, penalties=[Shortness()])
    >>> logits = head(np.array([[3.0, 4.0]]), np.array([0]))
    >>> round(float(head.losses[0]), 2)
    0.2
    """

    def build_state(self, head: Any) -> None:
        """Declares its per-class state on `head`, as `MarginHead.build_state` does."""

    def __call__(self, head: Any, batch: Batch) -> Any:
        """Each row's addition to the loss, (batch,)."""
        raise NotImplementedError

    def next_state(self, epoch: Epoch) -> dict[str, np.ndarray]:
        """Its rule for the end of an epoch, as `MarginHead.next_state` is a head's."""
        return {}

    def get_config(self) -> dict[str, Any]:
        """Its arguments, for a `.keras` file. By default, its attributes."""
        return dict(vars(self))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Penalty":
        return cls(**config)


@keras.saving.register_keras_serializable(package="lface_tf")
class LookalikePenalty(Penalty):
    """The penalty that a head's `lookalike=weight` adds.

    Each image adds weight · s · its class's isolation · its mean cosine to the batch's images of
    similar classes. `head.isolation` starts at 0, and is measured at the end of each epoch. The
    penalty compares images within the batch, because a model turns away from centres that stay
    fixed for an epoch, and training is then unstable.

    >>> head = lf.CosFace(num_classes=10, penalties=[lf.LookalikePenalty(0.2)])
    >>> logits = head(np.eye(4, 8), np.arange(4), training=True)
    >>> head.end_epoch().state["isolation"].shape
    (10,)
    """

    def __init__(self, weight: float = 0.2) -> None:
        if not 0 <= weight < math.inf:
            raise ValueError(f"Expected a finite `lookalike` of 0 or more. Received: {weight}")
        self.weight = float(weight)

    def build_state(self, head: Any) -> None:
        head.add_class_state("isolation")

    def __call__(self, head: Any, batch: Batch) -> Any:
        classes = ops.take(ops.stop_gradient(batch.weights), batch.columns, axis=0)
        shared = _shared_with_lookalikes(batch.embeddings, batch.labels, classes)
        return self.weight * head.scale * batch.of_class(head.isolation) * shared

    def next_state(self, epoch: Epoch) -> dict[str, np.ndarray]:
        return {"isolation": class_isolation(epoch.class_weights)}


def _shared_with_lookalikes(embeddings: Any, labels: Any, classes: Any) -> Any:
    """Each row's mean cosine to the rows of similar classes. `classes` has each row's weights.

    Two classes count as similar as far as their cosine exceeds the batch's root mean square one.
    """
    strangers = ops.cast(ops.not_equal(labels[:, None], labels[None, :]), "float32")
    similar = strangers * _cosines_among(classes)
    variance = ops.sum(ops.square(similar)) / ops.maximum(ops.sum(strangers), 1.0)
    alike = ops.relu(similar * ops.rsqrt(variance + 1e-12) - 1)
    shared = ops.sum(alike * _cosines_among(embeddings), axis=1)
    return shared / ops.maximum(ops.sum(alike, axis=1), 1.0)


def _cosines_among(rows: Any) -> Any:
    directions = unit(rows)
    return ops.matmul(directions, ops.transpose(directions))


def reference_classes(num_classes: int) -> np.ndarray:
    """An even sample of the classes, or all of them where they are few."""
    return np.arange(0, num_classes, math.ceil(num_classes / _MAX_REFERENCES))


class References:
    """The classes that every class is measured against.

    Args:
        classes: from `reference_classes`.
        weights: their rows of the class weights.
    """

    def __init__(self, classes: np.ndarray, weights: np.ndarray) -> None:
        self._classes = classes
        self._directions = unit_rows(weights)
        others = len(classes) - 1
        nearest = min(_NEAREST, math.ceil(others / 10))
        wide = math.ceil(_WIDE_SHARE * others)
        self._neighbours = math.ceil(_SMOOTHING_SHARE * others)
        ranked = np.sort(self._cosines(classes, weights), axis=1)
        self._contrast = ranked[:, -nearest:].mean(axis=1) - ranked[:, -wide:].mean(axis=1)

    def contrast(self, weights: np.ndarray, first_class: int = 0) -> np.ndarray:
        """Measures each class's contrast. `weights` has the classes from `first_class` on.

        It is read from a class's neighbours, so that it describes a group and not one person.
        """
        parts = []
        for start in range(0, len(weights), _ROWS_AT_ONCE):
            rows = weights[start : start + _ROWS_AT_ONCE]
            cosines = self._cosines(first_class + start + np.arange(len(rows)), rows)
            neighbours = np.argpartition(cosines, -self._neighbours)[:, -self._neighbours :]
            parts.append(self._contrast[neighbours].mean(axis=1))
        return np.concatenate(parts)

    def _cosines(self, classes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """A class is never its own neighbour."""
        cosines = unit_rows(weights) @ self._directions.T
        return np.where(classes[:, None] == self._classes, -2, cosines)


def class_contrast(weights: np.ndarray) -> np.ndarray:
    """`References.contrast`, where all the class weights are in one place."""
    classes = reference_classes(len(weights))
    return References(classes, weights[classes]).contrast(weights)


def class_isolation(weights: np.ndarray) -> np.ndarray:
    """For the look-alike penalty: standard deviations of contrast above the mean, from 0 to 2."""
    return _above_the_mean(class_contrast(weights), _MAX_FOR_PENALTY)


def sampling_weights(contrast: np.ndarray, strength: float) -> np.ndarray:
    """exp(strength · z), where z is the standard deviations above the mean, from 0 to 2.5."""
    return np.exp(strength * _above_the_mean(contrast, _MAX_FOR_SAMPLING))


def _above_the_mean(contrast: np.ndarray, limit: float) -> np.ndarray:
    deviations = (contrast - contrast.mean()) / max(contrast.std(), 1e-6)
    return np.clip(deviations, 0, limit)
