"""LabellessFace (Ohki, Sato, Nishigaki and Ito, IJCB 2024, arXiv 2409.09274).

ArcFace gives every identity the same angular margin m. LabellessFace gives identity c the margin
d_c · m, and after each epoch widens it for the identities that the model is least sure of. With θ
the angle between an embedding and the weights of a class, the logits are s · cos θ, except that:

    (1) the logit of the true class = s · cos(θ + d_c · m)
    (2) P_c = the mean softmax probability of the true class, over the epoch's images of c
    (3) f_c = P_c − the mean of P over the classes
    (4) d_c = 2 / (1 + exp(γ · f_c))        if f_c < 0
              2 / (1 + exp(γ · h · f_c))    otherwise

f_c is the favoritism that the model shows to class c. Training starts at d_c = 1, and with γ = 0
it stays ArcFace. Each training step applies (1) and adds to the sums of (2), in `target_entries`.
The end of each epoch applies (2) to (4), in `next_state`.
"""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from lface_tf.heads.base import MarginHead
from lface_tf.heads.cosines import TINY, Batch
from lface_tf.heads.epoch import Epoch, Favoritism, checked_values
from lface_tf.heads.lookalike import LookalikePenalty
from lface_tf.heads.registry import CONFIDENCES, GAMMA, H

MarginRule = Callable[[np.ndarray], Any]


def add_angle(cosine: Any, angle: Any) -> Any:
    """Gives cos(θ + angle) from cos θ, with a finite gradient everywhere."""
    sine = ops.sqrt(ops.maximum((1.0 - cosine) * (1.0 + cosine), TINY))
    return cosine * ops.cos(angle) - sine * ops.sin(angle)


def add_margin(cosine: Any, margin: Any) -> Any:
    """Equation (1) without s. ArcFace's guard keeps the result falling past θ = π − margin."""
    margin = ops.convert_to_tensor(margin, "float32")
    return ops.where(
        cosine > ops.cos(math.pi - margin),
        add_angle(cosine, margin),
        cosine - margin * ops.sin(margin),
    )


def margin_coefficients(f_c: np.ndarray, gamma: float, h: float) -> np.ndarray:
    """Equation (4)."""
    with np.errstate(over="ignore"):
        return 2 / (1 + np.exp(gamma * np.where(f_c < 0, f_c, h * f_c)))


@keras.saving.register_keras_serializable(package="lface_tf")
class FairClassMargin(MarginHead):
    """ArcFace with a margin for each identity: the target logit is s · cos(θ + d_c · m).

    Training steps gather each class's confidence, and the end of an epoch turns it into `f_c` and
    `d_c`. `FaceModel` and `FavoritismCallback` end the epochs of `fit`. A loop of your own calls
    `end_epoch`, or `stateless_end_epoch` in JAX. The other arguments are those of `MarginHead`.

    Args:
        confidence: where the true class's probability is read. `"margin"` is after the class's
            own margin, as published. `"plain"` is before any margin. `"base"` is after the
            margin m for every class, so that d_c cannot feed back into its own measurement.
        gamma: γ, how strongly favoritism moves a margin. At 0 the head stays ArcFace.
        h: how much of γ applies to favoured classes. At 0 no margin shrinks.
        straight_through: applies the margin as InsightFace's arcface_torch does. The gradient
            passes through as if there were no margin, and there is no guard near θ = π.

    Attributes:
        f_c: how far each class's confidence was above the mean. It starts at 0.
        d_c: each class's margin coefficient, between 0 and 2. It starts at 1.

    >>> head = lf.FairClassMargin(num_classes=2, scale=10, embedding_size=2)
    >>> _ = head.class_weights.assign(np.eye(2))
    >>> easy, hard = [1.0, 0.1], [0.5, 1.0]
    >>> logits = head(np.array([easy, hard]), np.array([0, 1]), training=True)
    >>> head.end_epoch().state["d_c"].round(1)  # The harder class gets the wider margin.
    array([0.9, 1.1])
    """

    def __init__(
        self,
        num_classes: int,
        scale: float = 64.0,
        margin: float = 0.3,
        confidence: str = "margin",
        *,
        gamma: float = GAMMA,
        h: float = H,
        straight_through: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes, scale, margin, **kwargs)
        if confidence not in CONFIDENCES:
            raise ValueError(f"Expected one of {CONFIDENCES}. Received: {confidence=}")
        check_gamma_and_h(gamma, h)
        self.confidence, self.gamma, self.h = confidence, float(gamma), float(h)
        self.straight_through = bool(straight_through)

    def build_state(self) -> None:
        self.add_class_state("d_c", start=1.0)
        self.add_class_state("f_c")
        self.add_class_sum("confidence_sum")
        self.add_class_sum("images_seen")
        self.add_label_check()

    def target_entries(self, batch: Batch) -> Any:
        entries = self._with_margin(batch.target, batch.of_class(self.d_c) * self.margin)
        self.accumulate(batch, confidence_sum=self._probability(batch, entries), images_seen=1.0)
        return entries

    def _with_margin(self, cosine: Any, margin: Any) -> Any:
        if self.straight_through:
            margined = add_angle(cosine, ops.convert_to_tensor(margin, "float32"))
            return cosine + ops.stop_gradient(margined - cosine)
        return add_margin(cosine, margin)

    def _probability(self, batch: Batch, entries: Any) -> Any:
        """The softmax probability of each row's true class, for equation (2)."""
        if self.confidence == "plain":
            entries = batch.target
        elif self.confidence == "base":
            entries = self._with_margin(batch.target, self.margin)
        return ops.sigmoid(self.scale * entries - batch.negative_logsumexp)

    def next_state(self, epoch: Epoch) -> dict[str, np.ndarray]:
        """A class that the epoch did not see keeps its values, and stays out of the mean."""
        f_c, d_c, seen = epoch["f_c"], epoch["d_c"], epoch["images_seen"] > 0
        if not seen.any():
            raise ValueError(
                f"Layer '{self.name}' saw no training image in this epoch, so its margins cannot "
                "move. Call it as head(embeddings, labels, training=True), and end each epoch "
                "once. With stateless_call, pass the non-trainable variables on from step to "
                "step, and end the epoch with stateless_end_epoch."
            )
        p_c = epoch["confidence_sum"][seen] / epoch["images_seen"][seen]  # (2)
        f_c[seen] = p_c - p_c.mean()  # (3)
        d_c[seen] = self._coefficients(f_c, **epoch.settings)[seen]  # (4)
        return {"f_c": f_c, "d_c": d_c}

    def _coefficients(
        self,
        f_c: np.ndarray,
        gamma: float | None = None,
        h: float | None = None,
        rule: MarginRule | None = None,
    ) -> np.ndarray:
        """The keywords are those of `end_epoch`. A user's `rule` replaces equation (4)."""
        check_gamma_and_h(gamma, h, rule)
        if rule is not None:
            return checked_values("the rule's d_c", rule(f_c.copy()), f_c.shape)
        gamma = self.gamma if gamma is None else gamma
        return margin_coefficients(f_c, gamma, self.h if h is None else h)

    def update_favoritism(self, gamma: float | None = None, h: float | None = None) -> Favoritism:
        """Ends the epoch as `end_epoch` does, and returns only the favoritism."""
        favoritism = self.end_epoch(gamma=gamma, h=h).favoritism
        assert favoritism is not None
        return favoritism

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), "confidence": self.confidence}
        if (self.gamma, self.h) != (GAMMA, H) or config.keys() & {"gamma", "h"}:
            config |= {"gamma": self.gamma, "h": self.h}
        if self.straight_through:
            config["straight_through"] = True
        return config


@keras.saving.register_keras_serializable(package="lface_tf")
class LookalikeMargin(FairClassMargin):
    """`FairClassMargin(..., lookalike=0.2)`. The penalty is ours, and is no part of the paper.

    >>> head = lf.LookalikeMargin(num_classes=10)
    >>> logits = head(np.eye(4, 8), np.arange(4), training=True)
    >>> head.lookalike, tuple(head.isolation.shape), len(head.losses)
    (0.2, (10,), 1)
    """

    def __init__(
        self,
        num_classes: int,
        scale: float = 64.0,
        margin: float = 0.3,
        confidence: str = "margin",
        lookalike: float = 0.2,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes, scale, margin, confidence, lookalike=lookalike, **kwargs)
        if not lookalike:  # Its stored files hold `isolation` even where the weight is 0.
            self.penalties = (*self.penalties, LookalikePenalty(0.0))


def check_gamma_and_h(gamma: float | None, h: float | None, rule: MarginRule | None = None) -> None:
    """Refuses settings of equation (4) that make no sense. None stands for the head's own."""
    if not all(value is None or 0 <= value < math.inf for value in (gamma, h)):
        raise ValueError(f"Expected finite numbers of 0 or more. Received: {gamma=}, {h=}")
    if rule is not None and not callable(rule):
        raise ValueError(f"Expected a function from f_c to d_c. Received: {rule=}")
