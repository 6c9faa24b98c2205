"""CosFace (Wang et al., CVPR 2018)."""

from typing import Any

import keras

from lface_tf.layers.batch import Batch
from lface_tf.layers.margin_head import MarginHead


@keras.saving.register_keras_serializable(package="lface_tf")
class CosFace(MarginHead):
    """The target logit is s · (cos θ − m). The arguments are those of `MarginHead`.

    >>> head = lf.CosFace(num_classes=2, scale=10)
    >>> head.build((None, 2))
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
