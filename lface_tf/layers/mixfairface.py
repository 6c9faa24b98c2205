"""MixFairFace (Wang et al., AAAI 2023)."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from lface_tf.layers import geometry
from lface_tf.layers.batch import Batch
from lface_tf.layers.margin_head import MarginHead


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
        mixed = geometry.unit(ops.cast(mixed, "float32"))
        own = geometry.unit(ops.cast(embeddings, "float32"))
        to_partner = ops.sum(mixed * ops.take(own, partners, axis=0), axis=1)
        return ops.square(to_partner) - ops.square(ops.sum(mixed * own, axis=1))

    def feature_offsets(self, features: Any, embeddings: Any, neck: Callable[[Any], Any]) -> Any:
        return self.identity_bias(features, embeddings, neck)

    def call(
        self, embeddings: Any, labels: Any = None, training: bool = False, bias: Any = None
    ) -> Any:
        if training and labels is not None and bias is None:
            raise ValueError("MixFairFace needs bias=head.identity_bias(...) while training.")
        return self._logits(embeddings, labels, training, 0.0 if bias is None else bias)

    def target_entries(self, batch: Batch) -> Any:
        cosines, margined = batch.cosines, batch.target - self.margin
        own = geometry.target_mask(cosines, batch.columns)
        others = ops.stop_gradient(ops.where(own, geometry.EXCLUDED, cosines))
        least = ops.min(ops.top_k(ops.reshape(others, (-1,)), ops.shape(cosines)[0])[0])
        hard = ops.logical_and(others >= least, others < margined[:, None])
        return margined - batch.offsets - geometry.mean_square(cosines, hard)
