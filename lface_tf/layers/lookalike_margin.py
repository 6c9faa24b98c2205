"""LabellessFace's head with the look-alike penalty switched on."""

from typing import Any

import keras

from lface_tf.layers.batch import Batch
from lface_tf.layers.fair_class_margin import FairClassMargin
from lface_tf.layers.lookalike import LookalikePenalty


@keras.saving.register_keras_serializable(package="lface_tf")
class LookalikeMargin(FairClassMargin):
    """`FairClassMargin(..., lookalike=0.2)`. Every head takes that argument.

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

    @property
    def has_isolation(self) -> bool:
        return True  # Its files hold the variable even where the weight is 0.

    def penalty(self, batch: Batch) -> Any:
        """The look-alike penalty, for a subclass to change."""
        return LookalikePenalty(self.lookalike)(self, batch)

    def added_loss(self, batch: Batch) -> Any:
        return sum((penalty(self, batch) for penalty in self.penalties), self.penalty(batch))
