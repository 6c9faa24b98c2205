"""LabellessFace's head (Ohki, Sato, Nishigaki and Ito, IJCB 2024)."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops
from scipy.special import expit

from lface_tf.config.heads import CONFIDENCES
from lface_tf.layers.batch import Batch
from lface_tf.layers.class_state import Epoch, EpochSummary, checked_values, summarise
from lface_tf.layers.favoritism import Favoritism
from lface_tf.layers.geometry import arcface_target
from lface_tf.layers.margin_head import MarginHead


@dataclasses.dataclass(frozen=True)
class MarginRule:
    """The map from f_c to d_c: the paper's, or else `rule`."""

    gamma: float = 10.0
    h: float = 1.0
    rule: Callable[[np.ndarray], Any] | None = None

    def __post_init__(self) -> None:
        gamma, h, rule = self.gamma, self.h, self.rule
        if not (0 <= gamma < math.inf and 0 <= h < math.inf):
            raise ValueError(f"Expected finite numbers of 0 or more. Received: {gamma=}, {h=}")
        if rule is not None and not callable(rule):
            raise ValueError(f"Expected a function from f_c to d_c. Received: {rule=}")

    def __call__(self, f_c: np.ndarray) -> np.ndarray:
        if self.rule is not None:
            return checked_values("the rule's d_c", self.rule(f_c.copy()), f_c.shape)
        return 2 * expit(-self.gamma * np.where(f_c < 0, f_c, self.h * f_c))


def next_favoritism(
    summed: np.ndarray, images: np.ndarray, f_c: np.ndarray, d_c: np.ndarray, rule: MarginRule
) -> Favoritism:
    """From each class's sum of confidences and its count of images.

    A class that was not seen keeps its values, and stays out of the mean.
    """
    seen = images > 0
    confidence = np.divide(summed, images, out=np.full(len(seen), np.nan), where=seen)
    if seen.any():
        f_c = np.where(seen, confidence - confidence[seen].mean(), f_c)
        d_c = np.where(seen, rule(f_c), d_c)
    return Favoritism(images.astype(np.int64), confidence, f_c, d_c)


@keras.saving.register_keras_serializable(package="lface_tf")
class FairClassMargin(MarginHead):
    """ArcFace with a margin for each identity: the target logit is s · cos(θ + d_c · m).

    Training calls gather each class's confidence. `FavoritismCallback`, or `end_epoch` in a
    custom loop, turns that into `f_c` and `d_c`. The other arguments are `MarginHead`'s.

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
    >>> head.end_epoch(gamma=10).state["d_c"].round(1)  # The harder class gets the wider margin.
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
        self.add_class_state("d_c", start=1.0)
        self.add_class_state("f_c")
        self.add_class_sum("confidence_sum")
        self.add_class_sum("images_seen")
        self.add_label_check()

    def target_entries(self, batch: Batch) -> Any:
        entries = arcface_target(batch.target, batch.of_class(self.d_c) * self.margin)
        self.accumulate(batch, confidence_sum=self._confidence(batch, entries), images_seen=1.0)
        return entries

    def _confidence(self, batch: Batch, entries: Any) -> Any:
        """The softmax's probability of the true class."""
        if self.confidence == "plain":
            entries = batch.target
        elif self.confidence == "base":
            entries = arcface_target(batch.target, self.margin)
        return ops.sigmoid(self.scale * entries - batch.negative_logsumexp)

    def next_state(self, epoch: Epoch) -> dict[str, np.ndarray]:
        summed, images = epoch["confidence_sum"], epoch["images_seen"]
        if not images.any():
            warnings.warn(
                f"Layer '{self.name}' gathered no confidence, so its margins stay as they are. "
                "The training steps must call it as head(embeddings, labels), and outside `fit` "
                "with training=True.",
                stacklevel=2,
            )
        rule = MarginRule(**epoch.settings)
        update = next_favoritism(summed, images, epoch["f_c"], epoch["d_c"], rule)
        return {"f_c": update.f_c, "d_c": update.d_c}

    def update_favoritism(self, gamma: float = 10.0, h: float = 1.0) -> Favoritism:
        """`end_epoch`, which gives only the favoritism."""
        MarginRule(gamma, h)  # It refuses them before the sums are emptied.
        update = super().end_epoch(gamma=gamma, h=h).favoritism
        assert update is not None
        return update

    def end_epoch(self, **settings: Any) -> EpochSummary:
        """Takes `gamma`, `h` and `rule`, as `FavoritismCallback` does."""
        rule = MarginRule(**settings)
        if rule.rule or type(self).update_favoritism is FairClassMargin.update_favoritism:
            return super().end_epoch(**settings)
        # A subclass may have its rule in `update_favoritism`.
        gathered = summarise(self, self).sums
        update = self.update_favoritism(rule.gamma, rule.h)
        return EpochSummary(gathered, summarise(self, self).state, update)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "confidence": self.confidence}
