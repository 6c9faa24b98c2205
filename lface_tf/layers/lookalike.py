"""The look-alike penalty, which any head takes as `lookalike=`. It aims at false matches.

An identity is isolated when it is close to a few others and far from the rest, as the members of
a small group are. The penalty falls on what isolated identities share with their look-alikes.
"""

import math
from typing import Any

import numpy as np
from keras import ops

from lface_tf.layers import geometry
from lface_tf.metrics.templates import unit

# Classes are measured against this many at most, so that the cost is linear in their number.
_MAX_REFERENCES = 4096
_NEAREST, _WIDE_SHARE, _SMOOTHING_SHARE = 10, 0.3, 0.025
_MAX_ISOLATION = 2.0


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
