"""The operators that rearrange a tensor."""

import math
from typing import Any

import numpy as np
from keras import layers, ops

from lface_tf.backbones.translation.values import (
    CHANNELS_LAST,
    Node,
    Unsupported,
    Value,
    computed,
    constant,
    operator,
)


@operator("Identity", "Dropout")
def _same(node: Node, x: Value, *_: Any) -> Value:
    return x


@operator("Shape")
def _shape(node: Node, x: Value) -> np.ndarray:
    """A free side is -1, as `Reshape` takes it. Sums made of one fail the check at import."""
    sides = [-1 if side is None else side for side in x.shape]
    return np.array(sides[node.get("start", 0) : node.get("end")], np.int64)


@operator("Transpose")
def _transpose(node: Node, x: Value) -> Value:
    order = node.get("perm", [-1])
    if order[0]:
        raise Unsupported("along the batch")
    return Value(x.tensor, tuple(order.index(axis) for axis in x.axes))


def _reshaped(node: Node, x: Value, shape: list[int]) -> Value:
    """It goes by the graph's order of axes: PyTorch flattens channels first."""
    if None not in x.shape:
        shape = list(np.broadcast_to(0, math.prod(x.shape)).reshape(shape).shape)
    if shape[0] != 1:
        raise Unsupported("along the batch")
    long_axes = [axis for axis in x.axes[1:] if x.shape[axis] != 1]
    tensor = x.tensor if long_axes == sorted(long_axes) else x.laid_out()
    return Value.plain(layers.Reshape(shape[1:], name=node.name)(tensor))


@operator("Reshape")
def _reshape(node: Node, x: Value, shape: np.ndarray) -> Value:
    sides = [side or computed(x).shape[axis] for axis, side in enumerate(constant(shape).tolist())]
    return _reshaped(node, computed(x), sides)


@operator("Flatten")
def _flatten(node: Node, x: Value) -> Value:
    return _reshaped(node, x, [math.prod(x.shape[: node.get("axis", 1)]), -1])


@operator("Squeeze")
def _squeeze(node: Node, x: Value, axes: Any = None) -> Value:
    ones = [axis for axis, side in enumerate(x.shape) if axis and side == 1]
    gone = {x.axes[x.place(axis)] for axis in node.get("axes", ones, axes)}
    return _reshaped(node, x, [side for axis, side in enumerate(x.shape) if axis not in gone])


@operator("Unsqueeze")
def _unsqueeze(node: Node, x: Value, axes: Any = None) -> Value:
    widened = np.expand_dims(np.broadcast_to(0, x.shape), node.get("axes", None, axes))
    return _reshaped(node, x, list(widened.shape))


@operator("Expand")
def _expand(node: Node, x: Value, shape: np.ndarray) -> Value:
    wanted = np.broadcast_shapes(computed(x).shape, constant(shape).tolist())
    return x.like(x.tensor * x.beside(np.ones(wanted)))


@operator("Concat")
def _concat(node: Node, first: Value, *others: Value) -> Value:
    parts = [computed(part).laid_out(computed(first).axes) for part in (first, *others)]
    return first.like(ops.concatenate(parts, axis=first.place(node.get("axis"))))


def _cut(x: Value, axis: int, part: slice) -> Value:
    return x.like(x.tensor[(slice(None),) * x.place(axis) + (part,)])


@operator("Split")
def _split(node: Node, x: Value, sizes: Any = None) -> list[Value]:
    axis = node.get("axis", 0)
    equal = [math.ceil(x.shape[axis] / node.outputs)] * node.outputs
    ends = np.cumsum([0, *node.get("split", equal, sizes)]).tolist()
    return [_cut(x, axis, slice(*ends[part : part + 2])) for part in range(node.outputs)]


@operator("Slice")
def _slice(
    node: Node, x: Value, starts: Any = None, ends: Any = None, axes: Any = None, steps: Any = None
) -> Value:
    starts, ends = node.get("starts", None, starts), node.get("ends", None, ends)
    axes, steps = node.get("axes", range(len(ends)), axes), node.get("", [1] * len(ends), steps)
    for axis, *part in zip(axes, starts, ends, steps, strict=True):
        kept = range(computed(x).shape[axis])[slice(*part)]
        if kept != range(x.shape[axis]):
            x = _cut(x, axis, slice(kept.start, kept.stop if kept.stop >= 0 else None, kept.step))
    return x


@operator("Gather")
def _gather(node: Node, x: Value, indices: np.ndarray) -> Value:
    if constant(indices).ndim != 1:
        raise Unsupported("of anything but a list of places")
    axis = node.get("axis", 0)
    return x.like(ops.take(x.tensor, (indices % x.shape[axis]).astype("i4"), axis=x.place(axis)))


@operator("Pad")
def _pad(node: Node, x: Value, pads: Any = None, value: Any = None, axes: Any = None) -> Value:
    before, after = np.reshape(node.get("pads", None, pads), (2, -1)).tolist()
    if node.get("mode", "constant") != "constant" or axes is not None or min(before + after) < 0:
        raise Unsupported("with anything but a constant border")
    ends, filling = [(before[axis], after[axis]) for axis in x.axes], node.get("value", 0.0, value)
    return x.like(ops.pad(x.tensor, ends, constant_values=float(np.ravel(filling)[0])))


@operator("Resize")
def _resize(node: Node, x: Value, region: Any = None, scales: Any = None, *_: Any) -> Value:
    factors = node.get("", [], scales)
    whole = len(factors) == 4 and factors[:2] == [1, 1] and all(f == int(f) for f in factors)
    placing = node.get("coordinate_transformation_mode"), node.get("nearest_mode")
    if not whole or node.get("mode", "nearest") != "nearest" or placing != ("asymmetric", "floor"):
        raise Unsupported("other than by repeating pixels")
    layer = layers.UpSampling2D([int(factor) for factor in factors[2:]], name=node.name)
    return Value(layer(x.laid_out(CHANNELS_LAST)), CHANNELS_LAST)
