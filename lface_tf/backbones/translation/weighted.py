"""The operators that become layers with weights, and pooling, which pads as they do."""

from typing import Any

import numpy as np
from keras import layers, ops

from lface_tf.backbones.norm import Norm, Slope
from lface_tf.backbones.translation.values import (
    CHANNELS_LAST,
    Node,
    Unsupported,
    Value,
    computed,
    constant,
    operator,
)


def _applied(layer: layers.Layer, tensor: Any, **weights: Any) -> Any:
    output = layer(tensor)
    for name, value in weights.items():
        if value is not None:
            variable = getattr(layer, name)
            variable.assign(constant(value).astype(np.float32).reshape(variable.shape))
    return output


def _padding(node: Node, maps: Any, window: list[int]) -> tuple[str, Any]:
    """Keras's name for the node's padding, and the ends of what Keras must be given first.

    PyTorch pads a stride of 2 by (1, 1), where "same" pads by (0, 1).
    """
    mode, pads = node.get("auto_pad", "NOTSET"), node.get("pads", [0] * 4)
    if mode == "SAME_LOWER":
        raise Unsupported("with auto_pad=SAME_LOWER")
    if mode == "SAME_UPPER" or not any(pads):
        return "same" if mode == "SAME_UPPER" else "valid", None
    ends, same = list(zip(pads[:2], pads[2:], strict=True)), []
    for side, size, stride in zip(
        maps.shape[1:3], window, node.get("strides", [1, 1]), strict=True
    ):
        side = side or (size if stride == 1 else 0)
        missing = max((side - 1) // stride * stride + size - side, 0)
        same.append((missing // 2, missing - missing // 2) if side >= size else None)
    return ("same", None) if ends == same else ("valid", ends)


@operator("Conv")
def _conv(node: Node, x: Value, kernel: np.ndarray, bias: np.ndarray | None = None) -> Value:
    maps, (filters, depth, *size) = computed(x).laid_out(CHANNELS_LAST), constant(kernel).shape
    groups, dilations = node.get("group", 1), node.get("dilations", [1, 1])
    window = [(side - 1) * dilation + 1 for side, dilation in zip(size, dilations, strict=True)]
    padding, ends = _padding(node, maps, window)
    if ends:
        maps = layers.ZeroPadding2D(ends, name=f"{node.name}_padding")(maps)
    strides = node.get("strides", [1, 1])
    if size == [1, 1] != strides and depth % 16:
        # The same sums. Left to stride over so few channels, oneDNN crashes in the gradient.
        maps, strides = maps[:, :: strides[0], :: strides[1]], [1, 1]
    settings = {
        "kernel_size": size,
        "strides": strides,
        "padding": padding,
        "dilation_rate": dilations,
        "use_bias": bias is not None,
    }
    kernel = kernel.transpose(2, 3, 1, 0)
    if groups > 1 and depth == 1:
        layer = layers.DepthwiseConv2D(
            depth_multiplier=filters // groups,
            depthwise_initializer="zeros",
            name=node.name,
            **settings,
        )
        return Value(_applied(layer, maps, kernel=kernel, bias=bias), CHANNELS_LAST)
    # A layer for each group, since Keras runs `groups` through XLA, which converters refuse.
    parts = []
    for group, part in enumerate(ops.split(maps, groups, axis=3) if groups > 1 else [maps]):
        own = slice(group * filters // groups, (group + 1) * filters // groups)
        name = f"{node.name}_{group}" if groups > 1 else node.name
        layer = layers.Conv2D(filters // groups, kernel_initializer="zeros", name=name, **settings)
        own_bias = None if bias is None else constant(bias)[own]
        parts.append(_applied(layer, part, kernel=kernel[..., own], bias=own_bias))
    return Value(ops.concatenate(parts, axis=3) if groups > 1 else parts[0], CHANNELS_LAST)


@operator("MaxPool")
def _max_pool(node: Node, x: Value) -> Value:
    return _pool(node, x, layers.MaxPooling2D, -1e4)


@operator("AveragePool")
def _average_pool(node: Node, x: Value) -> Value:
    return _pool(node, x, layers.AveragePooling2D, 0.0)


def _pool(node: Node, x: Value, kind: Any, filling: float) -> Value:
    maps, window = x.laid_out(CHANNELS_LAST), node.get("kernel_shape")
    padding, ends = _padding(node, maps, window)
    if node.get("count_include_pad") and any(pads := node.get("pads", [0])):
        padding, ends = "valid", list(zip(pads[:2], pads[2:], strict=True))
    elif ends and not filling:
        raise Unsupported("with uneven padding that it does not count")
    if node.get("ceil_mode") or max(node.get("dilations", [1])) > 1:
        raise Unsupported("with ceil_mode or dilations")
    if ends:
        maps = ops.pad(maps, [(0, 0), *ends, (0, 0)], constant_values=filling)
    return Value(kind(window, node.get("strides", 1), padding, name=node.name)(maps), CHANNELS_LAST)


def _channels_last(x: Value) -> tuple[int, ...]:
    return (0, *range(2, len(x.axes)), 1)


@operator("BatchNormalization")
def _batch_norm(node: Node, x: Value, gamma: Any, beta: Any, mean: Any, variance: Any) -> Value:
    if node.get("training_mode"):
        raise Unsupported("in training mode")
    axes = _channels_last(computed(x))
    layer = Norm(node.slope is not None, epsilon=node.get("epsilon", 1e-5), name=node.name)
    weights = {"gamma": gamma, "beta": beta, "moving_mean": mean, "moving_variance": variance}
    return Value(_applied(layer, x.laid_out(axes), slope=node.slope, **weights), axes)


def channel_slopes(x: Value, slope: np.ndarray) -> np.ndarray | None:
    """A PRelu's slope for each channel, or None where it varies along another axis."""
    full = slope.reshape((1,) * (len(x.axes) - slope.ndim) + slope.shape)
    return np.broadcast_to(full.ravel(), x.shape[1]) if full.size == full.shape[1] else None


@operator("PRelu")
def _prelu(node: Node, x: Value, slope: np.ndarray) -> Value:
    slopes = channel_slopes(computed(x), constant(slope))
    if slopes is None:
        return x.like(ops.relu(x.tensor) - ops.relu(-x.tensor) * x.beside(slope))
    axes = _channels_last(x)
    return Value(_applied(Slope(name=node.name), x.laid_out(axes), slope=slopes), axes)


@operator("Gemm", "MatMul")
def _dense(node: Node, x: Value, matrix: np.ndarray, bias: np.ndarray | None = None) -> Value:
    if node.get("transA") or constant(matrix).ndim != 2:
        raise Unsupported("with a transposed input or a stack of matrices")
    kernel = node.get("alpha", 1.0) * (matrix.T if node.get("transB") else matrix)
    if bias is not None:
        bias = node.get("beta", 1.0) * np.broadcast_to(constant(bias).ravel(), kernel.shape[1])
    layer = layers.Dense(
        kernel.shape[1], use_bias=bias is not None, kernel_initializer="zeros", name=node.name
    )
    return Value.plain(_applied(layer, computed(x).laid_out(), kernel=kernel, bias=bias))
