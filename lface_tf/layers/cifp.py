"""CIFP (Xu et al., CVPR 2021): a consistent false-positive rate for every instance."""

from typing import Any

import keras
from keras import ops

from lface_tf.layers import geometry
from lface_tf.layers.batch import Batch
from lface_tf.layers.margin_head import MarginHead


@keras.saving.register_keras_serializable(package="lface_tf")
class CIFP(MarginHead):
    """CosFace, with a further margin on images that draw more false positives than others.

    The target logit is s · (c − m − (1 + c) · r), where r is the mean square of the false
    positives of the row, at a threshold that allows about one a row. Each replica sets that
    threshold on its own batch. The arguments are those of `MarginHead`.

    >>> head = lf.CIFP(num_classes=2, scale=10)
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
        cosines, target = batch.cosines, batch.target
        # The same values, through which the class weights get no gradient.
        held = geometry.cosines_to(
            geometry.unit(batch.embeddings), ops.stop_gradient(batch.weights)
        )
        own = geometry.target_mask(cosines, batch.columns)
        held_target = ops.sum(ops.where(own, held, 0.0), axis=1)
        rest = ops.logical_and(ops.logical_not(own), cosines <= target[:, None])
        candidates = ops.stop_gradient(ops.where(rest, cosines, geometry.EXCLUDED))

        rows, others = ops.shape(cosines)[0], ops.shape(cosines)[1] - 1
        k = (ops.sum(ops.cast(rest, "int32")) + others - 1) // others
        # One more entry, so that an empty batch has a threshold too.
        flat = ops.pad(ops.reshape(candidates, (-1,)), [[0, 1]], constant_values=geometry.EXCLUDED)
        largest = ops.top_k(flat, rows + 1)[0]
        false_positive = candidates > ops.take(largest, ops.maximum(k - 1, 0))

        values = ops.where(cosines >= (target - self.margin)[:, None], held, cosines)
        r = geometry.mean_square(values, false_positive)
        return target - self.margin - (1.0 + held_target) * r
