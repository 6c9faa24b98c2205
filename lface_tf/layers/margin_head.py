"""The base of every head: class weights, cosines, and a margin on the target entries."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from lface_tf.layers import geometry, steps
from lface_tf.layers.arguments import RemembersArguments
from lface_tf.layers.batch import Batch, Scores, Softmax
from lface_tf.layers.class_state import Rule
from lface_tf.layers.isolation import class_contrast, sampling_weights
from lface_tf.layers.labels import checked_labels
from lface_tf.layers.lookalike import LookalikeShorthand
from lface_tf.layers.penalty import Penalty


class MarginHead(RemembersArguments, LookalikeShorthand):
    """Scaled cosines between embeddings and class weights, with a margin on the true class.

    A subclass defines `target_entries`. One with per-class state also declares it in
    `build_state`, adds to it by `accumulate`, and gives its rule in `next_state`. The layer
    computes in float32 under any policy.

    Args:
        num_classes: the number of identities.
        scale: s, which multiplies every cosine.
        margin: m, between 0 and 1. Its meaning is the subclass's.
        sample_rate: the share of the classes that `training_loss` uses in one step.
        penalties: additions to the loss, each a `Penalty`.
        lookalike: short for a `LookalikePenalty` of this weight.

    Call arguments:
        embeddings: (batch, dim). They need not be unit length.
        labels: class indices, (batch,) or (batch, 1). Without them no margin is applied.
        training: whether the head updates its state. In a model that has been fitted with
            `FavoritismCallback`, its training steps do and no others, whatever this says.

    Returns:
        Logits, (batch, num_classes), for a cross-entropy with `from_logits=True`.

    Attributes:
        class_weights: trainable, (num_classes, dim).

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
        penalties: Sequence[Penalty] = (),
        lookalike: float = 0.0,
        **kwargs: Any,
    ) -> None:
        kwargs |= {"dtype": "float32", "autocast": False}
        super().__init__(num_classes, lookalike, **kwargs)
        if not 0 < scale < math.inf:
            raise ValueError(f"Expected a positive number. Received: {scale=}")
        if not 0 <= margin <= 1:
            raise ValueError(f"Expected a number from 0 to 1. Received: {margin=}")
        if not 0 < sample_rate <= 1:
            raise ValueError(f"Expected a number above 0, up to 1. Received: {sample_rate=}")
        self.scale: float = float(scale)
        self.margin: float = float(margin)
        self.sample_rate: float = float(sample_rate)
        self.penalties: tuple[Penalty, ...] = tuple(penalties)
        if sample_rate < 1:
            self.sampler = keras.random.SeedGenerator(name="sampler")
        self._wired_to_labels = False

    # What a subclass defines.

    def build_state(self) -> None:
        """Declares the head's state, by `add_class_state`, `add_class_sum` or `add_weight`."""

    def target_entries(self, batch: Batch) -> Any:
        """Each row's target logit over the scale, (batch,)."""
        raise NotImplementedError

    def penalty(self, batch: Batch) -> Any:
        """The head's own addition to each row's loss, or None."""
        return None

    def feature_offsets(self, features: Any, embeddings: Any, neck: Callable[[Any], Any]) -> Any:
        """`training_loss`'s offsets, for a head that reads the network's last feature map."""
        return 0.0

    # The path from embeddings to the loss.

    def call(self, embeddings: Any, labels: Any = None, training: bool = False) -> Any:
        return self._logits(embeddings, labels, training)

    def training_loss(
        self, embeddings: Any, labels: Any, offsets: Any = 0.0, *, counted: Any = True
    ) -> tuple[Any, Any]:
        """One training step's loss for each row, and whether it is right without the margin.

        The loss equals the cross-entropy of `call`'s logits plus its added loss. It is cheaper,
        as it builds no logits, and it is where `sample_rate` applies. A row that is not `counted`
        stays out of the head's state.
        """
        training = steps.note_call(self, embeddings, labels, training=True)
        scores = self.scores(embeddings, labels, self._sampled_softmax, training, offsets, counted)
        return scores.loss(), scores.right()

    def scores(
        self,
        embeddings: Any,
        labels: Any,
        softmax_of: Callable[[Any, Any], Softmax],
        training: bool,
        offsets: Any = 0.0,
        counted: Any = True,
    ) -> Scores:
        """Applies the margin and the penalties. `call`, `training_loss` and shards all come here.

        They differ in `softmax_of`, which scores unit embeddings and their labels against the
        classes that take part.
        """
        embeddings = ops.cast(embeddings, "float32")
        if training:
            embeddings, offsets, finite = _without_overflows(embeddings, offsets)
            counted = ops.logical_and(counted, finite)
        softmax = softmax_of(geometry.unit(embeddings), labels)
        batch = Batch(
            embeddings=embeddings,
            weights=softmax.weights,
            labels=softmax.labels,
            columns=softmax.columns,
            target=softmax.target,
            negative_logsumexp=softmax.negative_logsumexp,
            valid=ops.logical_and(softmax.in_range, softmax.owned),
            training=training and self.trainable,
            offsets=offsets,
            finite=counted,
        )
        if softmax.cosines is not None:
            batch.cosines = softmax.cosines
        if batch.training:
            self.count_invalid_labels(softmax.in_range)
        target_logits = self.scale * self.target_entries(batch)
        target_logits = ops.where(softmax.in_range, target_logits, math.nan)
        return Scores(softmax, self.scale, target_logits, self.added_loss(batch))

    def added_loss(self, batch: Batch) -> Any:
        """Each row's sum of all the penalties, or None."""
        total = self.penalty(batch)
        for penalty in (*self.penalties, *self.shorthand_penalties()):
            total = penalty(self, batch) + (0.0 if total is None else total)
        return total

    def full_softmax(self, directions: Any, labels: Any) -> Softmax:
        """Over every class, with the cosines that logits need."""
        weights = self._read_weights()
        cosines = geometry.cosines_to(directions, weights)
        labels, in_range = checked_labels(labels, self.num_classes)
        target, others, best = geometry.split_cosines(cosines, labels, self.scale)
        return Softmax(weights, labels, labels, target, others, best, in_range, cosines=cosines)

    def softmax_terms(self, directions: Any, weights: Any, columns: Any, scale: float) -> Any:
        """See `geometry.split_cosines`. The trainer has a compiled equivalent."""
        return geometry.split_cosines(geometry.cosines_to(directions, weights), columns, scale)

    def plain_logits(self, embeddings: Any) -> Any:
        """The scaled cosines to every class, with no margin."""
        directions = geometry.unit(ops.cast(embeddings, "float32"))
        weights = self._read_weights()
        return self.scale * geometry.cosines_to(directions, weights)

    def _logits(self, embeddings: Any, labels: Any, training: bool, offsets: Any = 0.0) -> Any:
        learning = steps.note_call(self, embeddings, labels, training)
        if labels is None:
            if training and not self._wired_to_labels:
                raise ValueError(
                    f"{type(self).__name__} needs the labels while training, or it would learn a "
                    "plain softmax. Call it as head(embeddings, labels), or use lf.FaceModel. For "
                    "cosines beside the logits, call head.plain_logits(embeddings)."
                )
            return self.plain_logits(embeddings)
        scores = self.scores(embeddings, labels, self.full_softmax, learning, offsets)
        if scores.added is not None:  # A replica's batch can be empty, and the mean of that is NaN.
            rows = ops.sum(ops.ones_like(scores.added))
            self.add_loss(ops.sum(scores.added) / ops.maximum(rows, 1.0))
        return scores.logits()

    def _sampled_softmax(self, directions: Any, labels: Any) -> Softmax:
        labels, in_range = checked_labels(labels, self.num_classes)
        weights, columns = self._classes_for(labels)
        target, others, best = self.softmax_terms(directions, weights, columns, self.scale)
        return Softmax(weights, labels, columns, target, others, best, in_range)

    def _read_weights(self) -> Any:
        """The class weights as one tensor, which all of a step shares.

        On TensorFlow, `convert_to_tensor` gives the variable itself, so each use reads it again.
        A read that the weights' own gradient does not need can then come after their update.
        """
        return ops.cast(self.class_weights, "float32")

    def _classes_for(self, labels: Any) -> tuple[Any, Any]:
        """The batch's own classes, topped up at random, and each label's place among them."""
        if self.sample_rate == 1:
            return self._read_weights(), labels
        share, rows = math.ceil(self.sample_rate * self.num_classes), ops.shape(labels)[0]
        if isinstance(rows, int):  # JAX needs a plain number.
            count = min(max(share, rows), self.num_classes)
        else:
            count = ops.clip(rows, share, self.num_classes)
        present = ops.segment_sum(ops.ones_like(labels, "float32"), labels, self.num_classes)
        priority = keras.random.uniform((self.num_classes,), seed=self.sampler) + 2 * present
        chosen = ops.sort(ops.top_k(priority, count, False)[1])
        columns = ops.searchsorted(chosen, labels)
        return ops.take(self.class_weights.value, chosen, axis=0), ops.cast(columns, "int32")

    # Between epochs.

    def rules(self) -> list[Rule]:
        return [self.next_state, *(penalty.next_state for penalty in self.penalties)]

    @property
    def needs_end_epoch(self) -> bool:
        """Whether `end_epoch` has anything to do. It is known before the head is built."""
        has_rule = type(self).next_state is not MarginHead.next_state
        return has_rule or self.has_isolation or bool(self.penalties or self.sum_names)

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

    def with_more_classes(self, count: int) -> Self:
        """A new head, in which `count` fresh classes follow this one's weights and state.

        >>> head = lf.FairClassMargin(num_classes=2)
        >>> head.build((None, 8))
        >>> _ = head.d_c.assign([0.5, 1.5])
        >>> head.with_more_classes(1).d_c.numpy()
        array([0.5, 1.5, 1. ], dtype=float32)
        """
        if count < 0 or count != int(count):
            raise ValueError(f"Expected an integer of 0 or more. Received: {count=}")
        config = self._own_arguments() | self.get_config()
        if self.penalties:  # As they are, so that they need not be registered with Keras.
            config["penalties"] = self.penalties
        grown = self.from_config(config | {"num_classes": self.num_classes + count})
        if self.built:
            grown.build((None, self.class_weights.shape[1]))
            for old, new in zip(self.variables, grown.variables, strict=True):
                values = np.array(new.numpy())
                values[tuple(slice(side) for side in old.shape)] = old.numpy()
                new.assign(values)
        return grown

    # Keras's protocol.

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
        # Last, since a `.keras` file holds variables by their order.
        for penalty in (*self.penalties, *self.shorthand_penalties()):
            penalty.build_state(self)

    def compute_output_shape(self, embeddings_shape: Any) -> tuple[int | None, int]:
        return (embeddings_shape[0], self.num_classes)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        """A functional model that gives the head its labels may also take its plain cosines."""
        labels = args[1] if len(args) > 1 else kwargs.get("labels")
        self._wired_to_labels |= labels is not None
        return super().compute_output_spec(*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        """A subclass whose arguments are numbers or text needs none of its own."""
        config = {
            **super().get_config(),
            "num_classes": self.num_classes,
            "scale": self.scale,
            "margin": self.margin,
            "sample_rate": self.sample_rate,
        }
        if self.penalties:
            config["penalties"] = [keras.saving.serialize_keras_object(p) for p in self.penalties]
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        if "penalties" in config:
            penalties = [
                keras.saving.deserialize_keras_object(one) if isinstance(one, dict) else one
                for one in config["penalties"]
            ]
            config = {**config, "penalties": penalties}
        return super().from_config(config)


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
