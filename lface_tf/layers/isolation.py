"""How isolated each class is, from the class weights alone.

An identity is isolated when it is close to a few others and far from the rest, as the members of
a small group are. The look-alike penalty and rebalancing both act on it.
"""

import math

import numpy as np

from lface_tf.metrics.templates import unit

# Classes are measured against this many at most, so that the cost is linear in their number.
_MAX_REFERENCES = 4096
_NEAREST, _WIDE_SHARE, _SMOOTHING_SHARE = 10, 0.3, 0.025
_ROWS_AT_ONCE = 1024
_MAX_FOR_PENALTY, _MAX_FOR_SAMPLING = 2.0, 2.5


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
        self._directions = unit(weights).astype(np.float32)
        others = len(classes) - 1
        nearest = min(_NEAREST, math.ceil(others / 10))
        wide = math.ceil(_WIDE_SHARE * others)
        self._neighbours = math.ceil(_SMOOTHING_SHARE * others)
        ranked = np.sort(self._cosines(classes, weights), axis=1)
        self._contrast = ranked[:, -nearest:].mean(axis=1) - ranked[:, -wide:].mean(axis=1)

    def contrast(self, weights: np.ndarray, first_class: int = 0) -> np.ndarray:
        """How much closer each class's neighbours are to their nearest few than to their many.

        It is read from the neighbours, and not from the class itself, so that it describes a group.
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
        cosines = unit(weights).astype(np.float32) @ self._directions.T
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
