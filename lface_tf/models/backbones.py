"""The built-in face networks: ArcFace's IResNets, MobileFaceNet, and a small one for the CPU.

Each is a trunk that makes a feature map, and a neck that turns the map into an embedding.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
from keras import layers, ops

from lface_tf.models.record import BACKBONES

# The stages of MobileFaceNet: expansion, channels, repeats, and the stride of the first repeat.
_STAGES = ((2, 64, 5, 2), (4, 128, 1, 2), (2, 128, 6, 1), (4, 128, 1, 2), (2, 128, 2, 1))


def build_backbone(
    name: str, image_size: int, embedding_size: int, dropout: float = 0.0
) -> keras.Model:
    """A model from RGB pixels, 0 to 255, to embeddings that are not yet unit length.

    Its layers are named `scaling`, `trunk` and `neck`. Weights are stored by the names of the
    layers within, so those names must not change. `dropout` is the share of the neck's inputs that
    training drops before the last dense layer. It adds no weight.
    """
    entry = BACKBONES[name]
    families: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
        "small": (small_trunk, dense_neck),
        "iresnet": (iresnet_trunk, dense_neck),
        "mobilefacenet": (mobilefacenet_trunk, mobilefacenet_neck),
    }
    make_trunk, make_neck = families[entry.family]
    scaled = keras.Input((image_size, image_size, 3))
    trunk = keras.Model(scaled, make_trunk(scaled, **entry.arguments), name="trunk")
    features = keras.Input(trunk.output.shape[1:], dtype=trunk.output.dtype)
    neck = keras.Model(features, make_neck(features, embedding_size, dropout), name="neck")
    scaling = keras.layers.Rescaling(1 / 127.5, -1.0, name="scaling", dtype="float32")
    return joined(name, scaling, trunk, neck)


def joined(name: str, scaling: keras.Layer, trunk: keras.Model, neck: keras.Model) -> keras.Model:
    """A backbone of these three parts."""
    pixels = keras.Input(trunk.inputs[0].shape[1:], name="pixels")
    return keras.Model(pixels, neck(trunk(scaling(pixels))), name=name)


def iresnet_trunk(x: Any, blocks: tuple[int, ...]) -> Any:
    """The ArcFace paper's ResNet, with BatchNorm first in each block and no early pooling."""
    x = conv_norm(x, 64, "stem")
    for stage, (filters, count) in enumerate(zip((64, 128, 256, 512), blocks, strict=True), 1):
        for block in range(1, count + 1):
            x = _residual_block(x, filters, 2 if block == 1 else 1, f"stage{stage}_block{block}")
    return x


def _residual_block(x: Any, filters: int, stride: int, name: str) -> Any:
    y = conv_norm(Norm(name=f"{name}_norm")(x), filters, f"{name}_conv1")
    y = conv_norm(y, filters, f"{name}_conv2", stride=stride, activate=False)
    if stride > 1:
        x = conv_norm(x, filters, f"{name}_shortcut", size=1, stride=stride, activate=False)
    return x + y


def mobilefacenet_trunk(x: Any) -> Any:
    """MobileFaceNet (Chen et al., 2018)."""
    x = _depthwise(conv_norm(x, 64, "stem", stride=2), 1, "stem_depthwise")
    for stage, (expansion, filters, repeats, first_stride) in enumerate(_STAGES, 1):
        for block in range(1, repeats + 1):
            name, stride = f"stage{stage}_block{block}", first_stride if block == 1 else 1
            y = conv_norm(x, x.shape[-1] * expansion, f"{name}_expand", size=1)
            y = _depthwise(y, stride, f"{name}_depthwise")
            y = conv_norm(y, filters, f"{name}_project", size=1, activate=False)
            x = x + y if stride == 1 else y
    return conv_norm(x, 512, "features", size=1)


def mobilefacenet_neck(features: Any, embedding_size: int, dropout: float = 0.0) -> Any:
    """A depthwise convolution over the whole map, which weighs each position, then a linear map."""
    x = layers.DepthwiseConv2D(features.shape[1:3], use_bias=False, name="pool")(features)
    x = layers.Flatten(name="flatten")(Norm(name="pool_norm")(x))
    if dropout:
        x = layers.Dropout(dropout, name="dropout")(x)
    x = layers.Dense(embedding_size, use_bias=False, name="embedding")(x)
    return Norm(name="embedding_norm", dtype="float32")(x)


def _depthwise(x: Any, stride: int, name: str) -> Any:
    x = layers.DepthwiseConv2D(
        3, stride, "same", use_bias=False, depthwise_initializer="he_normal", name=name
    )(x)
    return Norm(True, name=f"{name}_norm")(x)


def small_trunk(x: Any) -> Any:
    """Seven convolutions, which learn in minutes on a CPU."""
    x = conv_norm(x, 16, "stem", stride=2)
    for stage, filters in enumerate((32, 64, 128), 1):
        x = conv_norm(x, filters, f"stage{stage}_down", stride=2)
        x = x + conv_norm(x, filters, f"stage{stage}_conv")
    return x


def dense_neck(features: Any, embedding_size: int, dropout: float = 0.0) -> Any:
    """ArcFace's neck: BatchNorm, a dense layer over the whole map, BatchNorm."""
    x = layers.Flatten(name="flatten")(Norm(name="features_norm")(features))
    if dropout:
        x = layers.Dropout(dropout, name="dropout")(x)
    x = layers.Dense(embedding_size, use_bias=False, name="embedding")(x)
    return Norm(name="embedding_norm", dtype="float32")(x)


def conv_norm(
    x: Any, filters: int, name: str, *, size: int = 3, stride: int = 1, activate: bool = True
) -> Any:
    """A convolution, BatchNorm and, if `activate`, PReLU."""
    side, padding = x.shape[1], "same"
    if side < size:
        # If oneDNN pads so small a map itself, its gradient takes 200 times as long.
        missing = (side - 1) // stride * stride + size - side
        ends = (missing // 2, missing - missing // 2)
        x, padding = layers.ZeroPadding2D((ends, ends), name=f"{name}_padding")(x), "valid"
    x = layers.Conv2D(
        filters, size, stride, padding, use_bias=False, kernel_initializer="he_normal", name=name
    )(x)
    return Norm(activate, name=f"{name}_norm")(x)


@keras.saving.register_keras_serializable(package="lface_tf")
class Norm(keras.layers.BatchNormalization):
    """BatchNorm over the last axis, then a PReLU with one slope a channel if `activate`.

    They are one layer so that the trainer can run them as one kernel.
    The momentum is 0.9 because Keras's 0.99 lags behind the weights on short runs.
    """

    def __init__(self, activate: bool = False, **kwargs: Any) -> None:
        super().__init__(**{"momentum": 0.9, "epsilon": 1e-5, **kwargs})
        self.activate = activate
        # Whether training keeps to the moving statistics. Gamma, beta and the slope still train.
        self.frozen = False
        # The trainer may set a faster function for its steps:
        # (x, gamma, beta, slope, epsilon[, moments]) -> (y, mean, variance).
        self.kernel: Callable[..., tuple[Any, Any, Any]] | None = None

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        self.slope = None
        if self.activate:
            self.slope = self.add_weight(
                name="slope",
                shape=(input_shape[-1],),
                initializer=keras.initializers.Constant(0.25),
                autocast=False,
            )

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        given = (inputs, self.gamma, self.beta, self.slope, self.epsilon)
        if training and self.kernel and (self.frozen or not self.trainable):
            return self.kernel(*given, (self.moving_mean, self.moving_variance))[0]
        if training and self.kernel and not self.synchronized:
            outputs, mean, variance = self.kernel(*given)
            for moving, value in ((self.moving_mean, mean), (self.moving_variance, variance)):
                moving.assign(moving * self.momentum + value * (1.0 - self.momentum))
            return outputs
        outputs = super().call(inputs, training=training and not self.frozen)
        if self.slope is None:
            return outputs
        return ops.where(outputs > 0, outputs, outputs * ops.cast(self.slope, outputs.dtype))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "activate": self.activate}


@keras.saving.register_keras_serializable(package="lface_tf")
class Slope(keras.layers.Layer):
    """A PReLU with one slope a channel, for a network that has its BatchNorms folded away."""

    def build(self, input_shape: Any) -> None:
        self.slope = self.add_weight(name="slope", shape=(input_shape[-1],), initializer="zeros")

    def call(self, inputs: Any) -> Any:
        return ops.where(inputs > 0, inputs, inputs * self.slope)
