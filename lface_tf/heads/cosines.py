"""A batch's cosines to the classes, and the records that carry them from embeddings to the loss."""

import dataclasses
from typing import Any, NamedTuple

import keras
from keras import ops

from lface_tf.heads.workarounds import assert_all

TINY = 1e-12
# This is below every cosine, and still finite after scaling.
EXCLUDED = -1e4
# Each half-precision type holds every integer up to this one exactly.
_EXACT_UP_TO = {"float16": 2048, "bfloat16": 256}


def inverse_norm(rows: Any) -> Any:
    return ops.rsqrt(ops.maximum(ops.sum(ops.square(rows), axis=-1), TINY))


def norm(rows: Any) -> Any:
    return 1.0 / inverse_norm(rows)


def unit(rows: Any) -> Any:
    return rows * inverse_norm(rows)[:, None]


def cosines_to(directions: Any, weights: Any) -> Any:
    """The cosines of unit rows to the rows of `weights`. It makes no normalised copy of those."""
    return ops.matmul(directions, ops.transpose(weights)) * inverse_norm(weights)[None, :]


def target_mask(cosines: Any, columns: Any) -> Any:
    """True at each row's own column."""
    return ops.equal(ops.arange(ops.shape(cosines)[1], dtype="int32")[None, :], columns[:, None])


def split_cosines(cosines: Any, columns: Any, scale: float) -> tuple[Any, Any, Any]:
    """Each row's target cosine, the log-sum-exp of its other logits, and its best other cosine."""
    target = ops.take_along_axis(cosines, columns[:, None], axis=1)[:, 0]
    others = ops.where(target_mask(cosines, columns), EXCLUDED, cosines)
    return target, ops.logsumexp(scale * others, axis=1), ops.max(others, axis=1)


def checked_labels(labels: Any, num_classes: int) -> tuple[Any, Any]:
    """Returns the labels as int32 indices that are safe to look up, and which of them were valid.

    An invalid label raises, except in a compiled step, where the caller makes its row NaN.
    """
    labels = ops.convert_to_tensor(labels)
    shape, dtype = tuple(labels.shape), keras.backend.standardize_dtype(labels.dtype)
    if len(shape) != 1 and not (len(shape) == 2 and shape[1] in (1, None)):
        raise ValueError(
            "Expected class indices of shape (batch,) or (batch, 1). For one-hot or soft rows, "
            f"use lf.FaceModel, or their argmax. Received: labels.shape={shape}"
        )
    if num_classes - 1 > _EXACT_UP_TO.get(dtype, num_classes):
        raise ValueError(
            f"{dtype} cannot hold every label below {num_classes}. Pass integer labels, which "
            "a mixed-precision model leaves alone."
        )
    labels = ops.reshape(labels, (-1,))
    indices = ops.clip(ops.cast(labels, "int32"), 0, num_classes - 1)
    valid = ops.equal(ops.cast(indices, dtype), labels)
    assert_all(
        valid, labels, f"Expected whole-number labels from 0 to {num_classes - 1}. Received:"
    )
    return indices, valid


@dataclasses.dataclass
class Batch:
    """What a head may use to compute its target entries.

    Attributes:
        embeddings: (batch, dim), not normalised.
        weights: the class weights in this softmax, which may be a sample or a shard of them.
        labels: each row's class.
        columns: the row of `weights` that holds each row's class.
        target: the cosine to that class.
        negative_logsumexp: the log-sum-exp of the other classes' logits.
        valid: false where the label is out of range, or belongs to another shard.
        training: whether the head may update its state.
        offsets: what a head that reads the feature map takes off its target entries, or None.
        finite: false for a row that must not count towards the head's state, because its
            embedding overflowed and was replaced by zeros, or because its sample weight is 0.
    """

    embeddings: Any
    weights: Any
    labels: Any
    columns: Any
    target: Any
    negative_logsumexp: Any
    valid: Any
    training: bool
    offsets: Any = None
    finite: Any = True
    _cosines: Any = None

    @property
    def cosines(self) -> Any:
        """(batch, classes). A head that reads them cannot be sharded."""
        if self._cosines is None:
            self._cosines = cosines_to(unit(self.embeddings), self.weights)
        return self._cosines

    def of_class(self, variable: Any) -> Any:
        """Each row's value in a variable that has one value for each class."""
        values = ops.take(ops.convert_to_tensor(variable), self.labels, axis=0)
        # After PyTorch's `requires_grad_()`, an optimiser would otherwise train the state too.
        return values if getattr(variable, "trainable", True) else ops.stop_gradient(values)


class Softmax(NamedTuple):
    """A batch against the classes of its softmax: all of them, a sample, or one replica's shard.

    Attributes:
        best: the highest cosine to another class.
        in_range: false where the label is none of the head's classes.
        owned: false for a row whose class is in another shard.
        cosines: (batch, classes), where they have been computed anyway.

    The other attributes are as in `Batch`.
    """

    weights: Any
    labels: Any
    columns: Any
    target: Any
    negative_logsumexp: Any
    best: Any
    in_range: Any = True
    owned: Any = True
    cosines: Any = None


class MarginScores(NamedTuple):
    """A batch once its margins are applied. `added` is each row's penalties, or None."""

    softmax: Softmax
    scale: float
    target_logits: Any
    added: Any

    def loss(self) -> Any:
        """Each row's cross-entropy plus its penalties."""
        entropy = ops.softplus(self.softmax.negative_logsumexp - self.target_logits)
        return entropy if self.added is None else entropy + self.added

    def logits(self) -> Any:
        """(batch, classes). The softmax must have its `cosines`."""
        cosines = self.softmax.cosines
        is_target = target_mask(cosines, self.softmax.columns)
        return ops.where(is_target, self.target_logits[:, None], self.scale * cosines)

    def right(self) -> Any:
        """Whether each row's nearest class, without the margin, is its own."""
        return self.softmax.target > self.softmax.best
