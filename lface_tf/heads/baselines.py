"""The published heads that LabellessFace is compared with.

    ArcFace      Deng et al., CVPR 2019
    CosFace      Wang et al., CVPR 2018
    MagFace      Meng et al., CVPR 2021
    AdaFace      Kim, Jain and Liu, CVPR 2022
    CIFP         Xu et al., CVPR 2021
    MixFairFace  Wang et al., AAAI 2023

Each has its paper's margin as the default. In the formulas, c is the cosine to the true class.
"""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from lface_tf.heads.base import MarginHead
from lface_tf.heads.cosines import EXCLUDED, Batch, cosines_to, norm, target_mask, unit
from lface_tf.heads.labellessface import add_angle, add_margin
from lface_tf.heads.workarounds import zero_unless

# MagFace's bounds on an embedding's length, the range of its margin, and the weight of its loss.
_SHORTEST, _LONGEST, _MARGIN_RANGE, _PENALTY_WEIGHT = 10.0, 110.0, 0.35, 35.0
# AdaFace's h, and the rate at which its running statistics follow the batches.
_CONCENTRATION, _RATE = 0.333, 0.01
# With a smaller k, TensorFlow's `top_k` scans a row in a single thread block of a GPU:
# https://github.com/tensorflow/tensorflow/blob/master/tensorflow/core/kernels/topk_op_gpu.h
_LEAST_TOP_K = 100


@keras.saving.register_keras_serializable(package="lface_tf")
class ArcFace(MarginHead):
    """The target logit is s · cos(θ + m). The arguments are those of `MarginHead`.

    >>> head = lf.ArcFace(num_classes=2, scale=10, embedding_size=2)
    >>> _ = head.class_weights.assign(np.eye(2))
    >>> np.round(head(np.array([[40.0, 30.0]]), np.array([0])), 1)  # The cosines are 0.8 and 0.6.
    array([[4.1, 6. ]], dtype=float32)
    """

    def __init__(
        self, num_classes: int, scale: float = 64.0, margin: float = 0.5, **kwargs: Any
    ) -> None:
        super().__init__(num_classes, scale, margin, **kwargs)

    def target_entries(self, batch: Batch) -> Any:
        return add_margin(batch.target, self.margin)


@keras.saving.register_keras_serializable(package="lface_tf")
class CosFace(MarginHead):
    """The target logit is s · (cos θ − m). The arguments are those of `MarginHead`.

    >>> head = lf.CosFace(num_classes=2, scale=10, embedding_size=2)
    >>> _ = head.class_weights.assign(np.eye(2))
    >>> np.round(head(np.array([[40.0, 30.0]]), np.array([0])), 1)  # The cosines are 0.8 and 0.6.
    array([[4.5, 6. ]], dtype=float32)
    """

    def __init__(
        self, num_classes: int, scale: float = 64.0, margin: float = 0.35, **kwargs: Any
    ) -> None:
        super().__init__(num_classes, scale, margin, **kwargs)

    def target_entries(self, batch: Batch) -> Any:
        return batch.target - self.margin


@keras.saving.register_keras_serializable(package="lface_tf")
class MagFace(MarginHead):
    """An angular margin that grows with the length of the embedding, from m to m + 0.35.

    The layer adds a loss that rewards length. The arguments are those of `MarginHead`.

    >>> head = lf.MagFace(num_classes=2, scale=10, embedding_size=2)
    >>> _ = head.class_weights.assign(np.eye(2))
    >>> np.round(head(np.array([[40.0, 30.0]]), np.array([0])), 1)  # The cosines are 0.8 and 0.6.
    array([[3.3, 6. ]], dtype=float32)
    """

    def __init__(
        self, num_classes: int, scale: float = 64.0, margin: float = 0.45, **kwargs: Any
    ) -> None:
        super().__init__(num_classes, scale, margin, **kwargs)

    def target_entries(self, batch: Batch) -> Any:
        growth = (_magnitude(batch) - _SHORTEST) / (_LONGEST - _SHORTEST)
        margined = add_angle(batch.target, self.margin + _MARGIN_RANGE * growth)
        return ops.where(batch.target > 0, margined, batch.target)

    def penalty(self, batch: Batch) -> Any:
        magnitude = _magnitude(batch)
        return _PENALTY_WEIGHT * (magnitude / _LONGEST**2 + 1.0 / magnitude)


def _magnitude(batch: Batch) -> Any:
    return ops.clip(norm(batch.embeddings), _SHORTEST, _LONGEST)


@keras.saving.register_keras_serializable(package="lface_tf")
class AdaFace(MarginHead):
    """Margins that follow image quality q, read from the length of the embedding.

    The target logit is s · (cos(θ − m·q) − m·(1 + q)). As with BatchNorm, each replica uses its
    own batch, and the running statistics are averaged. The arguments are those of `MarginHead`.

    >>> head = lf.AdaFace(num_classes=2, scale=10, embedding_size=2)
    >>> _ = head.class_weights.assign(np.eye(2))
    >>> np.round(head(np.array([[40.0, 30.0]]), np.array([0])), 1)  # The cosines are 0.8 and 0.6.
    array([[3.8, 6. ]], dtype=float32)
    """

    def __init__(
        self, num_classes: int, scale: float = 64.0, margin: float = 0.4, **kwargs: Any
    ) -> None:
        super().__init__(num_classes, scale, margin, **kwargs)

    def build_state(self) -> None:
        self.norm_mean, self.norm_std = (
            self.add_weight(
                name=name,
                shape=(),
                initializer=keras.initializers.Constant(start),
                trainable=False,
                aggregation="mean",
            )
            for name, start in (("norm_mean", 20.0), ("norm_std", 100.0))
        )

    def target_entries(self, batch: Batch) -> Any:
        norms = ops.stop_gradient(norm(batch.embeddings))
        mean, std = ops.stop_gradient(self.norm_mean.value), ops.stop_gradient(self.norm_std.value)
        if batch.training:
            count = ops.sum(zero_unless(batch.finite, ops.ones_like(norms)))
            batch_mean = ops.sum(zero_unless(batch.finite, norms)) / ops.maximum(count, 1.0)
            squares = ops.sum(zero_unless(batch.finite, ops.square(norms - batch_mean)))
            batch_std = ops.sqrt(squares / ops.maximum(count - 1.0, 1.0))
            rate = _RATE * ops.minimum(count, 1.0)
            mean = mean + rate * (batch_mean - mean)
            std = std + rate * (batch_std - std)
            self.norm_mean.assign(mean)
            self.norm_std.assign(std)
        quality = ops.clip(_CONCENTRATION * (norms - mean) / (std + 1e-3), -1.0, 1.0)
        angle = -self.margin * quality
        # The shifted angle stays within [0, π], where the cosine falls.
        outside = -ops.sign(angle) * batch.target > ops.cos(angle)
        shifted = ops.where(outside, -ops.sign(angle), add_angle(batch.target, angle))
        return shifted - self.margin * (1.0 + quality)


@keras.saving.register_keras_serializable(package="lface_tf")
class CIFP(MarginHead):
    """CosFace, with a further margin on images that draw more false positives than others.

    The target logit is s · (c − m − (1 + c) · r), where r is the mean square of the false
    positives of the row, at a threshold that allows about one a row. Each replica sets that
    threshold on its own batch. The arguments are those of `MarginHead`.

    >>> head = lf.CIFP(num_classes=2, scale=10, embedding_size=2)
    >>> _ = head.class_weights.assign(np.eye(2))
    >>> np.round(head(np.array([[40.0, 30.0]]), np.array([0])), 1)  # The cosines are 0.8 and 0.6.
    array([[4.5, 6. ]], dtype=float32)
    """

    def __init__(
        self, num_classes: int, scale: float = 64.0, margin: float = 0.35, **kwargs: Any
    ) -> None:
        super().__init__(num_classes, scale, margin, **kwargs)

    def target_entries(self, batch: Batch) -> Any:
        cosines, target = batch.cosines, batch.target
        # The same values, through which the class weights get no gradient.
        held = cosines_to(unit(batch.embeddings), ops.stop_gradient(batch.weights))
        is_target = target_mask(cosines, batch.columns)
        held_target = ops.sum(zero_unless(is_target, held), axis=1)
        rest = ops.logical_and(ops.logical_not(is_target), cosines <= target[:, None])
        candidates = ops.stop_gradient(ops.where(rest, cosines, EXCLUDED))

        others = ops.shape(cosines)[1] - 1
        k = (ops.sum(ops.cast(rest, "int32")) + others - 1) // others
        false_positive = candidates > ops.take(_largest(candidates), ops.maximum(k - 1, 0))

        values = ops.where(cosines >= (target - self.margin)[:, None], held, cosines)
        r = _mean_square(values, false_positive)
        return target - self.margin - (1.0 + held_target) * r


@keras.saving.register_keras_serializable(package="lface_tf")
class MixFairFace(MarginHead):
    """CosFace, with a margin that evens out how much each identity dominates a mixture.

    The target logit is s · (c − m − ε − r), where r is the mean square of the hard negatives of
    the row. ε needs the last feature map and the neck that turns it into an embedding. The
    arguments are those of `MarginHead`.

    >>> import keras
    >>> head, neck = lf.MixFairFace(num_classes=10), keras.layers.Dense(8)
    >>> features, labels = np.eye(4, 16, dtype="float32"), np.arange(4)
    >>> embeddings = neck(features)
    >>> bias = head.identity_bias(features, embeddings, neck)
    >>> tuple(head(embeddings, labels, bias=bias, training=True).shape)
    (4, 10)
    """

    def __init__(
        self, num_classes: int, scale: float = 64.0, margin: float = 0.35, **kwargs: Any
    ) -> None:
        super().__init__(num_classes, scale, margin, **kwargs)
        self.mixer = keras.random.SeedGenerator(name="mixer")

    def partners(self, count: Any) -> Any:
        """A random other row for each row of the batch."""
        jumps = keras.random.uniform((count,), seed=self.mixer) * ops.cast(count - 1, "float32")
        return (ops.arange(count, dtype="int32") + 1 + ops.cast(jumps, "int32")) % count

    def identity_bias(self, features: Any, embeddings: Any, neck: Callable[[Any], Any]) -> Any:
        """ε for each row: how much more a half-and-half mixture resembles its partner than it."""
        partners = self.partners(ops.shape(features)[0])
        mixed = neck((features + ops.take(features, partners, axis=0)) / 2)
        mixed = unit(ops.cast(mixed, "float32"))
        directions = unit(ops.cast(embeddings, "float32"))
        to_partner = ops.sum(mixed * ops.take(directions, partners, axis=0), axis=1)
        return ops.square(to_partner) - ops.square(ops.sum(mixed * directions, axis=1))

    def feature_offsets(self, features: Any, embeddings: Any, neck: Callable[[Any], Any]) -> Any:
        """`FaceModel` calls this on a head that has it, and passes the result on as offsets."""
        return self.identity_bias(features, embeddings, neck)

    def call(
        self, embeddings: Any, labels: Any = None, training: bool | None = None, bias: Any = None
    ) -> Any:
        return self._logits(embeddings, labels, training, bias)

    def target_entries(self, batch: Batch) -> Any:
        if batch.training and batch.offsets is None:
            raise ValueError(
                "MixFairFace needs head.identity_bias(...) while training: as `bias` in a call, or "
                "as `offsets` in training_loss."
            )
        cosines, margined = batch.cosines, batch.target - self.margin
        is_target = target_mask(cosines, batch.columns)
        others = ops.stop_gradient(ops.where(is_target, EXCLUDED, cosines))
        least = ops.min(_largest(others)[: ops.shape(cosines)[0]])
        hard = ops.logical_and(others >= least, others < margined[:, None])
        bias = 0.0 if batch.offsets is None else batch.offsets
        return margined - bias - _mean_square(cosines, hard)


def _largest(matrix: Any) -> Any:
    """The largest entries of a matrix in falling order: more of them than the matrix has rows."""
    flat = ops.pad(ops.reshape(matrix, (-1,)), [[0, _LEAST_TOP_K]], constant_values=EXCLUDED)
    return ops.top_k(flat, ops.shape(matrix)[0] + _LEAST_TOP_K)[0]


def _mean_square(values: Any, chosen: Any) -> Any:
    """Each row's mean square over its chosen entries, or 0 where it has none."""
    total = ops.sum(zero_unless(chosen, ops.square(values)), axis=1)
    return total / ops.maximum(ops.sum(ops.cast(chosen, "float32"), axis=1), 1.0)
