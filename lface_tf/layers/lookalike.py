"""The look-alike penalty, which any head takes as `lookalike=`. It aims at false matches.

It falls on what isolated identities (see `isolation`) share with their look-alikes.
"""

from typing import Any

from keras import ops

from lface_tf.layers import geometry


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
