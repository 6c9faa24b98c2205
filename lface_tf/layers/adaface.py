"""AdaFace (Kim, Jain and Liu, CVPR 2022)."""

from typing import Any

import keras
from keras import ops

from lface_tf.layers.batch import Batch
from lface_tf.layers.geometry import add_angle, norm
from lface_tf.layers.margin_head import MarginHead

_CONCENTRATION = 0.333
_RATE = 0.01


@keras.saving.register_keras_serializable(package="lface_tf")
class AdaFace(MarginHead):
    """Margins that follow image quality q, read from the length of the embedding.

    The target logit is s · (cos(θ − m·q) − m·(1 + q)). As with BatchNorm, each replica uses its
    own batch, and the running statistics are averaged. The arguments are those of `MarginHead`.

    >>> head = lf.AdaFace(num_classes=2, scale=10)
    >>> head.build((None, 2))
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
        mean, std = ops.convert_to_tensor(self.norm_mean), ops.convert_to_tensor(self.norm_std)
        if batch.training:
            count = ops.sum(ops.where(batch.finite, ops.ones_like(norms), 0.0))
            batch_mean = ops.sum(ops.where(batch.finite, norms, 0.0)) / ops.maximum(count, 1.0)
            squares = ops.sum(ops.where(batch.finite, ops.square(norms - batch_mean), 0.0))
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
