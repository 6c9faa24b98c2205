"""The pieces that the backbones share."""

from typing import Any

import keras
from keras import layers

from lface_tf.backbones.norm import Norm


def conv_norm(
    x: Any, filters: int, name: str, *, size: int = 3, stride: int = 1, activate: bool = True
) -> Any:
    """A convolution, BatchNorm and, if `activate`, PReLU."""
    side, padding = x.shape[1], "same"
    if side < size:
        # The same sums. Left to pad so small a map, oneDNN takes 200 times longer on the gradient.
        missing = (side - 1) // stride * stride + size - side
        ends = (missing // 2, missing - missing // 2)
        x, padding = layers.ZeroPadding2D((ends, ends), name=f"{name}_padding")(x), "valid"
    x = layers.Conv2D(
        filters, size, stride, padding, use_bias=False, kernel_initializer="he_normal", name=name
    )(x)
    return Norm(activate, name=f"{name}_norm")(x)


def dense_neck(features: Any, embedding_size: int) -> Any:
    """ArcFace's neck: BatchNorm, a dense layer over the whole map, BatchNorm."""
    x = layers.Flatten(name="flatten")(Norm(name="features_norm")(features))
    x = layers.Dense(embedding_size, use_bias=False, name="embedding")(x)
    return Norm(name="embedding_norm", dtype="float32")(x)


def joined(name: str, scaling: keras.Layer, trunk: keras.Model, neck: keras.Model) -> keras.Model:
    pixels = keras.Input(trunk.inputs[0].shape[1:], name="pixels")
    return keras.Model(pixels, neck(trunk(scaling(pixels))), name=name)
