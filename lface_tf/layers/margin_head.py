"""The base of every head: class weights, cosines, and a margin on the target entries."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from lface_tf.layers import geometry
from lface_tf.layers.isolation import class_contrast, class_isolation, sampling_weights
from lface_tf.layers.labels import checked_labels
from lface_tf.layers.lookalike import shared_with_lookalikes


@dataclasses.dataclass
class Batch:
    """What a head may use to compute its target entries.

    Attributes:
        embeddings: (batch, dim), not normalised.
        weights: the class weights in this softmax, which may be a sample of them.
        labels: each row's class.
        columns: the row of `weights` that holds each row's class.
        target: the cosine to that class.
        rivals: the log-sum-exp of the other classes' logits.
        valid: false where the label was out of range.
        training: whether the head may update its state.
        offsets: taken off the target entries, by heads that use more than the embeddings.
        finite: false for a row that must not count towards the head's state, such as one whose
            embedding overflowed and was replaced by zeros.
    """

    embeddings: Any
    weights: Any
    labels: Any
    columns: Any
    target: Any
    rivals: Any
    valid: Any
    training: bool
    offsets: Any = 0.0
    finite: Any = True

    @functools.cached_property
    def cosines(self) -> Any:
        return geometry.cosines_to(geometry.unit(self.embeddings), self.weights)


class MarginHead(keras.layers.Layer):
    """Scaled cosines between embeddings and class weights, with a margin on the true class.

    A subclass defines `target_entries`. The layer computes in float32 under any policy.

    Args:
        num_classes: the number of identities.
        scale: s, which multiplies every cosine.
        margin: m, between 0 and 1. Its meaning is the subclass's.
        sample_rate: the share of the classes that `training_loss` uses in one step.
        lookalike: the weight of the look-alike penalty. It needs `FavoritismCallback`, or
            `update_isolation` once an epoch.

    Call arguments:
        embeddings: (batch, dim). They need not be unit length.
        labels: class indices, (batch,) or (batch, 1). Without them no margin is applied.
        training: whether the head updates its state. Labels are then required.

    Returns:
        Logits, (batch, num_classes), for a cross-entropy with `from_logits=True`.

    Attributes:
        class_weights: trainable, (num_classes, dim).
        isolation: with `lookalike`, each class's standard deviations above the mean, within 0
            to 2. It starts at 0.

    >>> class Halved(lf.MarginHead):
    ...     def target_entries(self, batch):
    ...         return batch.target / 2
    >>> head = Halved(num_classes=2, scale=10)
    >>> head.build((None, 2))
    >>> _ = head.class_weights.assign(np.eye(2))
    >>> np.round(head(np.array([[3.0, 4.0]]), np.array([0])), 2)
    array([[3., 8.]], dtype=float32)
    """

    def __init__(
        self,
        num_classes: int,
        scale: float = 64.0,
        margin: float = 0.3,
        *,
        sample_rate: float = 1.0,
        lookalike: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32", "autocast": False})
        if num_classes < 2 or num_classes != int(num_classes):
            raise ValueError(f"Expected an integer of 2 or more. Received: {num_classes=}")
        if not 0 < scale < math.inf:
            raise ValueError(f"Expected a positive number. Received: {scale=}")
        if not 0 <= margin <= 1:
            raise ValueError(f"Expected a number from 0 to 1. Received: {margin=}")
        if not 0 < sample_rate <= 1:
            raise ValueError(f"Expected a number above 0, up to 1. Received: {sample_rate=}")
        if not 0 <= lookalike < math.inf:
            raise ValueError(f"Expected a finite number of 0 or more. Received: {lookalike=}")
        self.num_classes: int = int(num_classes)
        self.scale: float = float(scale)
        self.margin: float = float(margin)
        self.sample_rate: float = float(sample_rate)
        self.lookalike: float = float(lookalike)
        if sample_rate < 1:
            self.sampler = keras.random.SeedGenerator(name="sampler")
        # A trainer may swap in a compiled equivalent.
        self.softmax_terms: Callable[..., tuple[Any, Any, Any]] = geometry.softmax_terms
        # While set, it is shown the embeddings and labels of each call.
        self.observer: Callable[[Any, Any], None] | None = None

    @property
    def has_isolation(self) -> bool:
        return self.lookalike > 0

    def build(self, embeddings_shape: Any) -> None:
        if len(embeddings_shape) != 2 or not isinstance(embeddings_shape[1], numbers.Integral):
            raise ValueError(
                "Expected embeddings of shape (batch, dim), with the labels as a second argument: "
                f"head(embeddings, labels). Received: shape={embeddings_shape}"
            )
        self.class_weights = self.add_weight(
            name="class_weights",
            shape=(self.num_classes, embeddings_shape[1]),
            initializer=keras.initializers.RandomNormal(stddev=0.01),
        )
        self.build_state()
        if self.has_isolation:  # Last, since a `.keras` file holds variables by their order.
            self.isolation = self.add_weight(
                name="isolation", shape=(self.num_classes,), initializer="zeros", trainable=False
            )

    def build_state(self) -> None:
        """Adds a subclass's own variables."""

    def target_entries(self, batch: Batch) -> Any:
        """Each row's target logit over the scale, (batch,)."""
        raise NotImplementedError

    def penalty(self, batch: Batch) -> Any:
        """Each row's addition to the loss, or None."""
        return None

    def added_loss(self, batch: Batch) -> Any:
        """`penalty` and the look-alike penalty together, or None."""
        own = self.penalty(batch)
        if not self.lookalike:
            return own
        return self._lookalike_penalty(batch) + (0.0 if own is None else own)

    def feature_offsets(self, features: Any, embeddings: Any, neck: Callable[[Any], Any]) -> Any:
        """`training_loss`'s offsets, for a head that reads the network's last feature map."""
        return 0.0

    def update_isolation(self) -> None:
        """Sets `isolation` from the class weights as they are now, if the head has it."""
        if self.has_isolation and self.trainable:
            self.isolation.assign(class_isolation(self.class_weights.numpy()).astype(np.float32))

    def sampling_weights(
        self, strength: float = 0.8, contrast: np.ndarray | None = None
    ) -> np.ndarray:
        """How often to draw each class's images, as `lf.train(rebalance=strength)` does.

        Args:
            strength: the weights run from 1, for most classes, to exp(2.5 · strength).
            contrast: of all the classes, from a trainer whose heads each hold a shard of them.
        """
        if contrast is None:
            contrast = class_contrast(self.class_weights.numpy())
        return sampling_weights(contrast, strength)

    def call(self, embeddings: Any, labels: Any = None, training: bool = False) -> Any:
        return self._logits(embeddings, labels, training)

    def training_loss(self, embeddings: Any, labels: Any, offsets: Any = 0.0) -> tuple[Any, Any]:
        """One training step's loss for each row, and whether it is right without the margin.

        The loss equals the cross-entropy of `call`'s logits plus its added loss. It is cheaper,
        as it builds no logits, and it is where `sample_rate` applies.
        """
        embeddings, offsets, finite = _without_overflows(ops.cast(embeddings, "float32"), offsets)
        labels, valid = checked_labels(labels, self.num_classes)
        weights, columns = self._classes_for(labels)
        target, rivals, best = self.softmax_terms(
            geometry.unit(embeddings), weights, columns, self.scale
        )
        batch = Batch(
            embeddings, weights, labels, columns, target, rivals, valid, self.trainable, offsets,
            finite,
        )  # fmt: skip
        loss = ops.softplus(rivals - self._target_logits(batch))
        added = self.added_loss(batch)
        return loss if added is None else loss + added, target > best

    def _logits(self, embeddings: Any, labels: Any, training: bool, offsets: Any = 0.0) -> Any:
        embeddings, finite = ops.cast(embeddings, "float32"), True
        if self.observer:
            self.observer(embeddings, labels)
        if training:
            embeddings, offsets, finite = _without_overflows(embeddings, offsets)
        weights = ops.convert_to_tensor(self.class_weights)
        cosines = geometry.cosines_to(geometry.unit(embeddings), weights)
        if labels is None:
            if training:
                raise ValueError(
                    f"{type(self).__name__} needs the labels while training, or it would learn a "
                    "plain softmax. Call it as head(embeddings, labels)."
                )
            return self.scale * cosines
        labels, valid = checked_labels(labels, self.num_classes)
        target, rivals, _ = geometry.split_cosines(cosines, labels, self.scale)
        updating = training and self.trainable
        batch = Batch(
            embeddings, weights, labels, labels, target, rivals, valid, updating, offsets, finite
        )
        batch.cosines = cosines
        added = self.added_loss(batch)
        if added is not None:  # A replica's batch can be empty, and the mean of that is NaN.
            self.add_loss(ops.sum(added) / ops.maximum(ops.sum(ops.ones_like(added)), 1.0))
        return ops.where(
            geometry.target_mask(cosines, labels),
            self._target_logits(batch)[:, None],
            self.scale * cosines,
        )

    def _target_logits(self, batch: Batch) -> Any:
        return ops.where(batch.valid, self.scale * self.target_entries(batch), math.nan)

    def _lookalike_penalty(self, batch: Batch) -> Any:
        classes = ops.take(ops.stop_gradient(batch.weights), batch.columns, axis=0)
        shared = shared_with_lookalikes(batch.embeddings, batch.labels, classes)
        isolation = ops.take(ops.convert_to_tensor(self.isolation), batch.labels)
        return self.lookalike * self.scale * isolation * shared

    def _classes_for(self, labels: Any) -> tuple[Any, Any]:
        """The batch's own classes, topped up at random, and each label's place among them."""
        if self.sample_rate == 1:
            return ops.convert_to_tensor(self.class_weights), labels
        wanted = ops.maximum(math.ceil(self.sample_rate * self.num_classes), ops.shape(labels)[0])
        present = ops.segment_sum(ops.ones_like(labels, "float32"), labels, self.num_classes)
        priority = keras.random.uniform((self.num_classes,), seed=self.sampler) + 2 * present
        chosen = ops.sort(ops.top_k(priority, ops.minimum(wanted, self.num_classes), False)[1])
        columns = ops.searchsorted(chosen, labels)
        return ops.take(self.class_weights.value, chosen, axis=0), ops.cast(columns, "int32")

    def compute_output_shape(self, embeddings_shape: Any) -> tuple[int | None, int]:
        return (embeddings_shape[0], self.num_classes)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "num_classes": self.num_classes,
            "scale": self.scale,
            "margin": self.margin,
            "sample_rate": self.sample_rate,
            # Only where it is used, so that a subclass with a fixed list of arguments reloads.
            **({"lookalike": self.lookalike} if self.has_isolation else {}),
        }


def _without_overflows(embeddings: Any, offsets: Any) -> tuple[Any, Any, Any]:
    """Zeros for each row that is not finite, so that it teaches nothing; and which rows were.

    Several rows with none finite are left alone: the network has diverged, and the loss says so.
    """
    finite = ops.isfinite(ops.sum(ops.square(ops.stop_gradient(embeddings)), axis=1))
    diverged = ops.logical_and(ops.logical_not(ops.any(finite)), ops.shape(finite)[0] > 1)
    offsets = ops.convert_to_tensor(offsets, "float32")
    return (
        ops.where(ops.logical_or(finite, diverged)[:, None], embeddings, 0.0),
        ops.where(ops.isfinite(offsets), offsets, 0.0),
        finite,
    )
