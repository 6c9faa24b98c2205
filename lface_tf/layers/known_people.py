"""A last step for a model that will mostly see the people whom it was trained on."""

import math
from typing import Any

import keras
from keras import ops

from lface_tf.layers import geometry


@keras.saving.register_keras_serializable(package="lface_tf")
class KnownPeople(keras.layers.Layer):
    """Moves each embedding towards the training classes that it resembles.

    With x and the class weights w of unit length, it gives unit(x + pull · Σ p_c w_c), where p is
    the softmax of s · cos θ. It is for use after training, and learns nothing. It helps the people
    who were trained on, and harms the verification of other people at a low FMR.

    Args:
        num_classes: the number of identities.
        scale: the s that the head was trained with.
        pull: how far to move. At 0 an embedding is only made unit length.

    Attributes:
        class_weights: not trainable, (num_classes, dim). They are templates of those people.

    >>> head = lf.ArcFace(num_classes=2, scale=16)
    >>> head.build((None, 2))
    >>> _ = head.class_weights.assign(np.eye(2))
    >>> np.round(head.known_people(pull=1.0)(np.array([[0.8, 0.6]])), 2)
    array([[0.94, 0.34]], dtype=float32)
    """

    def __init__(
        self, num_classes: int, scale: float = 64.0, pull: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32", "autocast": False})
        if not (0 < scale < math.inf and 0 <= pull < math.inf):
            raise ValueError(
                f"Expected a positive scale and a pull of 0 or more. Received: {scale=}, {pull=}"
            )
        self.num_classes, self.scale, self.pull = int(num_classes), float(scale), float(pull)

    @classmethod
    def of(cls, class_weights: Any, scale: float, pull: float) -> "KnownPeople":
        """A layer with a copy of `class_weights`."""
        layer = cls(class_weights.shape[0], scale, pull)
        layer.build(class_weights.shape)
        layer.class_weights.assign(class_weights)
        return layer

    def build(self, embeddings_shape: Any) -> None:
        self.class_weights = self.add_weight(
            name="class_weights",
            shape=(self.num_classes, embeddings_shape[-1]),
            initializer="zeros",
            trainable=False,
        )

    def call(self, embeddings: Any) -> Any:
        directions = geometry.unit(ops.cast(embeddings, "float32"))
        classes = geometry.unit(ops.convert_to_tensor(self.class_weights))
        shares = ops.softmax(self.scale * ops.matmul(directions, ops.transpose(classes)))
        return geometry.unit(directions + self.pull * ops.matmul(shares, classes))

    def compute_output_shape(self, embeddings_shape: Any) -> Any:
        return embeddings_shape

    def get_config(self) -> dict[str, Any]:
        settings = {"num_classes": self.num_classes, "scale": self.scale, "pull": self.pull}
        return {**super().get_config(), **settings}
