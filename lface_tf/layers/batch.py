"""What passes along the path from embeddings to the loss."""

import dataclasses
import functools
from typing import Any, NamedTuple

from keras import ops

from lface_tf.layers import geometry


class Softmax(NamedTuple):
    """A batch against the classes of its softmax: all of them, a sample, or one replica's shard.

    Attributes:
        best: the highest cosine to another class.
        in_range: false where the label is none of the head's classes.
        owned: false for a row whose class is in another shard.
        cosines: (batch, classes), where they have been built anyway.

    The others are `Batch`'s.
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


@dataclasses.dataclass
class Batch:
    """What a head may use to compute its target entries.

    Attributes:
        embeddings: (batch, dim), not normalised.
        weights: the class weights in this softmax, which may be a sample of them.
        labels: each row's class.
        columns: the row of `weights` that holds each row's class.
        target: the cosine to that class.
        negative_logsumexp: the log-sum-exp of the other classes' logits.
        valid: false where the label is out of range, or in another shard.
        training: whether the head may update its state.
        offsets: taken off the target entries, by heads that use more than the embeddings.
        finite: false for a row that must not count towards the head's state: its embedding
            overflowed and was replaced by zeros, or its weight is 0.
    """

    embeddings: Any
    weights: Any
    labels: Any
    columns: Any
    target: Any
    negative_logsumexp: Any
    valid: Any
    training: bool
    offsets: Any = 0.0
    finite: Any = True

    @functools.cached_property
    def cosines(self) -> Any:
        """(batch, classes). A head that reads them cannot be sharded."""
        return geometry.cosines_to(geometry.unit(self.embeddings), self.weights)

    @property
    def rivals(self) -> Any:
        """The earlier name of `negative_logsumexp`."""
        return self.negative_logsumexp

    def of_class(self, variable: Any) -> Any:
        """Each row's value in a variable that has one for each class."""
        return ops.take(ops.convert_to_tensor(variable), self.labels, axis=0)


class Scores(NamedTuple):
    """A batch with its margins. `added` is each row's penalties, or None."""

    softmax: Softmax
    scale: float
    target_logits: Any
    added: Any

    def loss(self) -> Any:
        """Each row's cross-entropy, and its penalties."""
        entropy = ops.softplus(self.softmax.negative_logsumexp - self.target_logits)
        return entropy if self.added is None else entropy + self.added

    def logits(self) -> Any:
        """(batch, classes), for a softmax that has its cosines."""
        cosines = self.softmax.cosines
        own = geometry.target_mask(cosines, self.softmax.columns)
        return ops.where(own, self.target_logits[:, None], self.scale * cosines)

    def right(self) -> Any:
        """Whether each row's nearest class, without the margin, is its own."""
        return self.softmax.target > self.softmax.best
