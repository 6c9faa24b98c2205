"""MagFace (Meng et al., CVPR 2021)."""

from typing import Any

import keras
from keras import ops

from lface_tf.layers.batch import Batch
from lface_tf.layers.geometry import add_angle, norm
from lface_tf.layers.margin_head import MarginHead

_SHORTEST, _LONGEST = 10.0, 110.0
_MARGIN_RANGE = 0.35
_PENALTY_WEIGHT = 35.0


@keras.saving.register_keras_serializable(package="lface_tf")
class MagFace(MarginHead):
    """An angular margin that grows with the length of the embedding, from m to m + 0.35.

    The layer adds a loss that rewards length. The arguments are those of `MarginHead`.

    >>> head = lf.MagFace(num_classes=2, scale=10)
    >>> head.build((None, 2))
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
