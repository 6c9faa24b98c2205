"""LabellessFace's head (Ohki, Sato, Nishigaki and Ito, IJCB 2024)."""

import math
import warnings
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from scipy.special import expit

from lface_tf.config.heads import CONFIDENCES
from lface_tf.layers.geometry import arcface_target
from lface_tf.layers.margin_head import Batch, MarginHead

# A d_c this close to 0 or 2 hardly responds to f_c any more.
_SATURATED_WITHIN = 0.25
# A confidence below this share of the mean has next to no room to fall.
_NO_CONFIDENCE = 0.1
_CERTAIN, _NEARLY_ALL = 0.9, 0.9


class Favoritism(NamedTuple):
    """One update, as (num_classes,) arrays. An unseen class has a NaN confidence."""

    images: np.ndarray
    confidence: np.ndarray
    f_c: np.ndarray
    d_c: np.ndarray

    @property
    def saturated(self) -> float:
        """The share of the classes whose d_c is near 0 or 2, or as wide as it can get.

        f_c cannot fall below minus the mean confidence, so d_c can stick well short of 2.
        """
        seen = self.confidence[self.images > 0]
        floor = _NO_CONFIDENCE * seen.sum() / max(len(seen), 1)
        stuck = (self.d_c > 1 + _SATURATED_WITHIN) & (self.confidence < floor)
        return float(np.mean(stuck | (np.abs(self.d_c - 1) > 1 - _SATURATED_WITHIN)))

    @property
    def memorised(self) -> bool:
        """Whether nearly every class is nearly certain, so that f_c has nothing to go on."""
        seen = self.confidence[self.images > 0]
        return bool(len(seen) and np.mean(seen > _CERTAIN) >= _NEARLY_ALL)


def check_response(gamma: float, h: float) -> None:
    if not (0 <= gamma < math.inf and 0 <= h < math.inf):
        raise ValueError(f"Expected finite numbers of 0 or more. Received: {gamma=}, {h=}")


def next_favoritism(
    summed: np.ndarray, images: np.ndarray, f_c: np.ndarray, d_c: np.ndarray, gamma: float, h: float
) -> Favoritism:
    """The published update, from each class's sum of confidences and its count of images."""
    seen, f_c, d_c = images > 0, np.array(f_c, np.float64), np.array(d_c, np.float64)
    confidence = np.divide(summed, images, out=np.full_like(f_c, np.nan), where=seen)
    if seen.any():
        f_c[seen] = f = confidence[seen] - confidence[seen].mean()
        d_c[seen] = 2 * expit(-gamma * np.where(f < 0, f, h * f))
    return Favoritism(images.astype(np.int64), confidence, f_c, d_c)


@keras.saving.register_keras_serializable(package="lface_tf")
class FairClassMargin(MarginHead):
    """ArcFace with a margin for each identity: the target logit is s · cos(θ + d_c · m).

    Training calls gather each class's confidence. `FavoritismCallback`, or `update_favoritism`
    in a custom loop, turns that into `f_c` and `d_c`. The other arguments are `MarginHead`'s.

    Args:
        confidence: where the true class's probability is read. `"margin"` is after the class's
            own margin, as published. `"plain"` is before any margin. `"base"` is after the
            margin m for every class, so that d_c cannot feed back into its own measurement.

    Attributes:
        f_c: how far each class's confidence was above the mean. It starts at 0.
        d_c: each class's margin coefficient, between 0 and 2. It starts at 1.

    >>> head = lf.FairClassMargin(num_classes=2, scale=10)
    >>> head.build((None, 2))
    >>> _ = head.class_weights.assign(np.eye(2))
    >>> easy, hard = [1.0, 0.1], [0.5, 1.0]
    >>> logits = head(np.array([easy, hard]), np.array([0, 1]), training=True)
    >>> head.update_favoritism(gamma=10).d_c.round(1)  # The harder class gets the wider margin.
    array([0.9, 1.1])
    """

    def __init__(
        self,
        num_classes: int,
        scale: float = 64.0,
        margin: float = 0.3,
        confidence: str = "margin",
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes, scale, margin, **kwargs)
        if confidence not in CONFIDENCES:
            raise ValueError(f"Expected one of {CONFIDENCES}. Received: {confidence=}")
        self.confidence = confidence

    def build_state(self) -> None:
        shape = (self.num_classes,)
        self.d_c = self.add_weight(name="d_c", shape=shape, initializer="ones", trainable=False)
        self.f_c = self.add_weight(name="f_c", shape=shape, initializer="zeros", trainable=False)
        self.confidence_sum = _accumulator("confidence_sum", shape)
        self.images_seen = _accumulator("images_seen", shape)
        self.invalid_labels = _accumulator("invalid_labels", ())

    def target_entries(self, batch: Batch) -> Any:
        d = ops.take(ops.convert_to_tensor(self.d_c), batch.labels)
        entries = arcface_target(batch.target, d * self.margin)
        if batch.training:
            self._gather(batch, entries)
        return entries

    def _gather(self, batch: Batch, entries: Any) -> None:
        if self.confidence == "plain":
            entries = batch.target
        elif self.confidence == "base":
            entries = arcface_target(batch.target, self.margin)
        confidence = ops.stop_gradient(ops.sigmoid(self.scale * entries - batch.rivals))
        # A float16 overflow costs the optimiser one step. It must not cost a class its f_c.
        counted = ops.logical_and(batch.valid, batch.finite) & ops.isfinite(confidence)
        for total, values in (
            (self.confidence_sum, ops.where(counted, confidence, 0.0)),
            (self.images_seen, ops.cast(counted, "float32")),
        ):
            total.assign_add(ops.segment_sum(values, batch.labels, self.num_classes))
        self.invalid_labels.assign_add(ops.sum(1.0 - ops.cast(batch.valid, "float32")))

    def update_favoritism(self, gamma: float = 10.0, h: float = 1.0) -> Favoritism:
        """Sets `f_c` and `d_c` from the training calls since the last update, and `isolation`.

        Call it once an epoch, outside any compiled step, and on every worker. A class that was
        not seen keeps its values and stays out of the mean. A layer that is not trainable keeps
        them all.
        """
        check_response(gamma, h)
        if not self.built:
            raise ValueError(f"Layer '{self.name}' has not been called, so has nothing to update.")
        totals = (self.confidence_sum, self.images_seen, self.invalid_labels)
        summed, images, invalid, f_c, d_c = (
            np.array(variable.numpy(), np.float64) for variable in (*totals, self.f_c, self.d_c)
        )
        for total in totals:
            total.assign(np.zeros(total.shape, np.float32))
        if invalid:
            raise ValueError(
                f"Expected whole-number labels from 0 to {self.num_classes - 1}. "
                f"Received {invalid:.0f} others."
            )
        self.update_isolation()
        update = next_favoritism(summed, images * self.trainable, f_c, d_c, gamma, h)
        if update.images.any():
            self.f_c.assign(update.f_c.astype(np.float32))
            self.d_c.assign(update.d_c.astype(np.float32))
        elif self.trainable:
            warnings.warn(
                f"Layer '{self.name}' gathered no confidence, so its margins stay as they are. "
                "It gathers only when called with labels and training=True. A subclassed model "
                "passes that on only if its `call` has a `training` argument.",
                stacklevel=2,
            )
        return update

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "confidence": self.confidence}


def _accumulator(name: str, shape: tuple[int, ...]) -> keras.Variable:
    """A sum that each replica adds to alone, and that reads as the total over replicas.

    `add_weight` cannot make one: it keeps one replica's share, or counts every share repeatedly.
    """
    return keras.Variable(
        keras.initializers.Zeros(),
        shape=shape,
        dtype="float32",
        trainable=False,
        aggregation="sum",
        synchronization="on_read",
        name=name,
    )
