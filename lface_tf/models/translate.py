"""Translates an ONNX graph into channels-last Keras layers, with its weights.

`Translation` walks the graph. It works out the nodes whose inputs are all constant, and hands each
other node to its function in `OPERATORS`, which makes up the second half of this file.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import onnx
from keras import layers, ops
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from lface_tf.errors import LfaceError, some_of
from lface_tf.models.backbones import Norm, Slope, joined

CHANNELS_LAST = (0, 2, 3, 1)
# These operators, and all of `OPERATORS`, are worked out once if their inputs are all constant.
_ONLY_ON_CONSTANTS = {
    "CastLike", "Constant", "ConstantOfShape", "DequantizeLinear", "Equal", "Floor",
    "QuantizeLinear", "Range", "ReduceProd", "Size",
}  # fmt: skip


def translate_embedder(model: onnx.ModelProto, image_size: int) -> Translated:
    """`model` takes channels-last pixels and scales them itself. Its first output is used."""
    pixels, output = keras.Input((image_size, image_size, 3)), model.graph.output[0].name
    translation = Translation(model, Value.plain(keras.layers.Identity(name="start")(pixels)))
    output = translation.halved or output
    embeddings, cut = translation.value(output).tensor, translation.last_map(output)
    features = translation.value(cut)
    backbone = joined(
        "imported",
        keras.layers.Identity(name="scaling", dtype="float32"),
        keras.Model(pixels, features.tensor, name="trunk"),
        keras.Model(
            features.tensor,
            keras.layers.Identity(name="embedding", dtype="float32")(embeddings),
            name="neck",
        ),
    )
    return Translated(backbone, cut, features.axes == CHANNELS_LAST, bool(translation.halved))


class Translated(NamedTuple):
    """A backbone, the graph's name for its trunk's output, and whether it adds a mirror."""

    backbone: keras.Model
    last_map: str
    channels_first: bool
    mirrors: bool


def translate_detector(model: onnx.ModelProto) -> keras.Model:
    """From channels-last images of any size to the outputs, by name, of a channels-first graph."""
    images = keras.Input((None, None, 3), dtype="float32")
    translation = Translation(model, Value(images, CHANNELS_LAST))
    names = [output.name for output in model.graph.output]
    return keras.Model(images, {name: translation.value(name).laid_out() for name in names})


class Untranslatable(LfaceError):
    """A graph that cannot become Keras layers. `obstacles` names what is in the way."""

    def __init__(self, obstacles: list[str]) -> None:
        super().__init__(f"These have no translation to Keras: {some_of(obstacles, 12)}.")
        self.obstacles = obstacles


class Translation:
    """The graph applied to `image`.

    A layer is named after its node's operator and place. Checkpoints store weights by those
    names, so they must not change.

    Attributes:
        halved: the tensor whose halves are added, if the graph stacks a second view under the
            batch as an export with `mirror` does. Only the first view is translated.
    """

    def __init__(self, model: onnx.ModelProto, image: Value) -> None:
        graph, self.halved = model.graph, ""
        self._input = graph.input[0].name
        self._opsets = {entry.domain: entry.version for entry in model.opset_import}
        # A name holds an array, a Value, or the set of obstacles that it depends on.
        self._values: dict[str, Any] = {t.name: numpy_helper.to_array(t) for t in graph.initializer}
        self._values |= {"": None, self._input: image}
        self._parents: dict[str, list[str]] = {}
        self._readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self._readers[name].append(node)
        for place, node in enumerate(graph.node):
            if node.output[0] not in self._values:
                self._visit(place, node)

    def value(self, name: str) -> Value:
        found = self._values[name]
        if not isinstance(found, Value):
            raise Untranslatable(sorted(found) if isinstance(found, set) else ["a constant output"])
        return found

    def last_map(self, output: str) -> str:
        """The last tensor with several positions that all of `output` is computed from."""
        for name in reversed(self._parents):
            value = self._values[name]
            if len(value.axes) == 4 and value.tensor.shape[1] > 1 and self._divides(name, output):
                return name
        return self._input

    def _divides(self, cut: str, output: str) -> bool:
        waiting, seen = [output], {output}
        while waiting and self._input not in seen:
            if (name := waiting.pop()) != cut:
                new = set(self._parents[name]) - seen
                seen |= new
                waiting += new
        return self._input not in seen

    def _visit(self, place: int, node: onnx.NodeProto) -> None:
        kind, names, outputs = node.op_type, list(node.input), list(node.output)
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        first = self._values.get(names[0]) if names else None
        if isinstance(first, Value) and kind in ("Concat", "Split") and not attributes.get("axis"):
            self.halved = names[0]
            self._keep(outputs, [first] * len(outputs), names[:1])
            return
        inputs = [self._values.get(name, {"a node out of order"}) for name in names]
        obstacles = set().union(*(value for value in inputs if isinstance(value, set)))
        is_constant = not obstacles and not any(isinstance(value, Value) for value in inputs)
        may_be_constant = (is_constant or obstacles) and kind in _ONLY_ON_CONSTANTS
        if kind not in OPERATORS and not may_be_constant:
            obstacles.add(kind)
        try:
            if obstacles:
                results: list[Any] = [obstacles] * len(outputs)
            elif is_constant:
                feeds = {name: self._values[name] for name in names if name}
                found = ReferenceEvaluator(_alone(node, feeds), opsets=self._opsets).run(
                    None, feeds
                )
                results = [np.asarray(result) for result in found]
            else:
                slope = self._fused_slope(node, outputs) if kind == "BatchNormalization" else None
                described = Node(f"{kind.lower()}_{place}", attributes, len(outputs), slope)
                found = OPERATORS[kind](described, *inputs)
                results = found if isinstance(found, list) else [found]
        except UnsupportedUse as use:
            results = [{f"{kind} {use}"}] * len(outputs)
        except (ValueError, TypeError, IndexError, RuntimeError):  # Keras or NumPy refused it.
            results = [{f"{kind} as node {place} uses it"}] * len(outputs)
        self._keep(outputs, results, names)

    def _keep(self, outputs: list[str], results: list[Any], inputs: list[str]) -> None:
        parents = [name for name in inputs if isinstance(self._values.get(name), Value)]
        for name, result in zip(outputs, results, strict=False):
            self._values[name] = result
            if isinstance(result, Value):
                self._parents[name] = parents

    def _fused_slope(self, node: onnx.NodeProto, outputs: list[str]) -> np.ndarray | None:
        """Takes over a PRelu that alone reads this node, and its output with it."""
        readers = self._readers[node.output[0]]
        if [reader.op_type for reader in readers] != ["PRelu"]:
            return None
        x, slope = self._values[node.input[0]], self._values.get(readers[0].input[1])
        slopes = channel_slopes(x, slope) if isinstance(slope, np.ndarray) else None
        if slopes is not None:
            outputs[0] = readers[0].output[0]
        return slopes


def _alone(node: onnx.NodeProto, feeds: dict[str, np.ndarray]) -> onnx.GraphProto:
    inputs, outputs = (
        [onnx.helper.make_empty_tensor_value_info(name) for name in names]
        for names in (feeds, node.output)
    )
    return onnx.helper.make_graph([node], "constant", inputs, outputs)


class UnsupportedUse(Exception):
    """A use of an operator that has no translation. The message says which use."""


@dataclasses.dataclass(frozen=True)
class Value:
    """A Keras tensor whose axis i is the graph's axis `axes[i]`.

    Transposing changes only `axes`, so a channels-first graph becomes channels-last for free.
    """

    tensor: Any
    axes: tuple[int, ...]

    @classmethod
    def plain(cls, tensor: Any) -> Value:
        return cls(tensor, tuple(range(len(tensor.shape))))

    @property
    def shape(self) -> list[Any]:
        """As the graph sees it, for a batch of one. A free side is None."""
        return [1, *(self.tensor.shape[self.place(axis)] for axis in range(1, len(self.axes)))]

    def place(self, axis: int) -> int:
        """The tensor's axis for one of the graph's, which must not be the batch."""
        if axis % len(self.axes) == 0:
            raise UnsupportedUse("along the batch")
        return self.axes.index(axis % len(self.axes))

    def laid_out(self, axes: tuple[int, ...] | None = None) -> Any:
        """The tensor in another order of axes. By default, the graph's own."""
        axes = axes or tuple(range(len(self.axes)))
        if len(axes) != len(self.axes):
            raise UnsupportedUse(f"on {len(self.axes)} dimensions")
        order = [self.axes.index(axis) for axis in axes]
        return self.tensor if axes == self.axes else ops.transpose(self.tensor, order)

    def like(self, tensor: Any) -> Value:
        return Value(tensor, self.axes)

    def beside(self, other: Value | np.ndarray) -> Any:
        """Another operand, laid out to broadcast against this tensor."""
        if isinstance(other, Value):
            return other.laid_out(self.axes)
        if other.size == 1:
            return float(other.item())
        full = other.reshape((1,) * (len(self.axes) - other.ndim) + other.shape)
        if full.ndim != len(self.axes) or len(full) != 1:
            raise UnsupportedUse("with a constant larger than its input")
        return full.transpose(self.axes).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Node:
    """One node: a name for its layer, its attributes, and how many outputs it has.

    Attributes:
        slope: for a BatchNormalization, that of a PRelu which alone reads its output.
    """

    name: str
    attributes: dict[str, Any]
    outputs: int = 1
    slope: np.ndarray | None = None

    def get(self, name: str, default: Any = None, given: Any = None) -> Any:
        """An attribute, or the input `given` that later opsets made of it."""
        value = self.attributes.get(name, default) if given is None else constant(given).tolist()
        return value.decode() if isinstance(value, bytes) else value


def constant(value: Any) -> np.ndarray:
    if not isinstance(value, np.ndarray):
        raise UnsupportedUse("with a computed operand where a constant is needed")
    return value


def computed(value: Any) -> Value:
    if not isinstance(value, Value):
        raise UnsupportedUse("with a constant as its main operand")
    return value


Translator = Callable[..., "Value | np.ndarray | list[Value]"]
OPERATORS: dict[str, Translator] = {}


def operator(*kinds: str) -> Callable[[Translator], Translator]:
    """Registers a function of a `Node` and that node's inputs."""

    def register(translate: Translator) -> Translator:
        OPERATORS.update(dict.fromkeys(kinds, translate))
        return translate

    return register


# The operators that work on each element, and the reductions.


_ELEMENTWISE = {
    "Abs": ops.absolute,
    "Add": ops.add,
    "Div": ops.divide,
    "Erf": ops.erf,
    "Exp": ops.exp,
    "Greater": ops.greater,
    "HardSwish": ops.hard_silu,
    "Less": ops.less,
    "Max": ops.maximum,
    "Min": ops.minimum,
    "Mul": ops.multiply,
    "Neg": ops.negative,
    "Not": ops.logical_not,
    "Pow": ops.power,
    "Reciprocal": ops.reciprocal,
    "Relu": ops.relu,
    "Sigmoid": ops.sigmoid,
    "Softplus": ops.softplus,
    "Sqrt": ops.sqrt,
    "Sub": ops.subtract,
    "Sum": lambda *terms: functools.reduce(ops.add, terms),
    "Tanh": ops.tanh,
    "Where": ops.where,
}
_REDUCTIONS = {
    "ReduceL2": lambda x, **over: ops.sqrt(ops.sum(ops.square(x), **over)),
    "ReduceMax": ops.max,
    "ReduceMean": ops.mean,
    "ReduceSum": ops.sum,
    "ReduceSumSquare": lambda x, **over: ops.sum(ops.square(x), **over),
}


def _elementwise(function: Callable[..., Any], node: Node, *operands: Any) -> Value:
    values = [operand for operand in operands if isinstance(operand, Value)]
    largest = max(values, key=lambda value: np.prod([side or 2 for side in value.shape]))
    return largest.like(function(*map(largest.beside, operands)))


def _reduce(function: Callable[..., Any], node: Node, x: Value, axes: Any = None) -> Value:
    places, keep = [x.place(a) for a in node.get("axes", [0], axes)], bool(node.get("keepdims", 1))
    left = [axis for place, axis in enumerate(x.axes) if keep or place not in places]
    reduced = function(x.tensor, axis=places, keepdims=keep)
    return Value(reduced, tuple(sorted(left).index(axis) for axis in left))


OPERATORS.update({kind: functools.partial(_elementwise, f) for kind, f in _ELEMENTWISE.items()})
OPERATORS.update({kind: functools.partial(_reduce, f) for kind, f in _REDUCTIONS.items()})


@operator("GlobalAveragePool")
def _global_mean(node: Node, x: Value) -> Value:
    return _reduce(ops.mean, node, x, np.arange(2, len(x.axes)))


@operator("LpNormalization")
def _normalise(node: Node, x: Value) -> Value:
    return x.like(ops.normalize(x.tensor, x.place(node.get("axis", -1)), node.get("p", 2)))


@operator("LeakyRelu")
def _leaky_relu(node: Node, x: Value) -> Value:
    return x.like(ops.leaky_relu(x.tensor, node.get("alpha", 0.01)))


@operator("HardSigmoid")
def _hard_sigmoid(node: Node, x: Value) -> Value:
    return x.like(ops.clip(x.tensor * node.get("alpha", 0.2) + node.get("beta", 0.5), 0.0, 1.0))


@operator("Gelu")
def _gelu(node: Node, x: Value) -> Value:
    return x.like(ops.gelu(x.tensor, approximate=node.get("approximate") == "tanh"))


@operator("Clip")
def _clip(node: Node, x: Value, low: Any = None, high: Any = None) -> Value:
    tensor = computed(x).tensor
    for bound, name, given in ((ops.maximum, "min", low), (ops.minimum, "max", high)):
        if (limit := node.get(name, None, given)) is not None:
            tensor = bound(tensor, float(np.ravel(limit)[0]))
    return x.like(tensor)


@operator("Cast")
def _cast(node: Node, x: Value) -> Value:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(node.get("to")).name
    if "float" in dtype and "float" in x.tensor.dtype:
        return x  # The policy decides a network's precision.
    return x.like(ops.cast(x.tensor, dtype))


# The operators that rearrange a tensor.


@operator("Identity", "Dropout")
def _same(node: Node, x: Value, *_: Any) -> Value:
    return x


@operator("Shape")
def _shape(node: Node, x: Value) -> np.ndarray:
    """A free side is -1, as `Reshape` takes it. If a graph computes with it, its check fails."""
    sides = [-1 if side is None else side for side in x.shape]
    return np.array(sides[node.get("start", 0) : node.get("end")], np.int64)


@operator("Transpose")
def _transpose(node: Node, x: Value) -> Value:
    order = node.get("perm", [-1])
    if order[0]:
        raise UnsupportedUse("along the batch")
    return Value(x.tensor, tuple(order.index(axis) for axis in x.axes))


def _reshaped(node: Node, x: Value, shape: list[int]) -> Value:
    """It goes by the graph's order of axes: PyTorch flattens channels first."""
    if None not in x.shape:
        shape = list(np.broadcast_to(0, math.prod(x.shape)).reshape(shape).shape)
    if shape[0] != 1:
        raise UnsupportedUse("along the batch")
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
        raise UnsupportedUse("of anything but a list of places")
    axis = node.get("axis", 0)
    return x.like(ops.take(x.tensor, (indices % x.shape[axis]).astype("i4"), axis=x.place(axis)))


@operator("Pad")
def _pad(node: Node, x: Value, pads: Any = None, value: Any = None, axes: Any = None) -> Value:
    before, after = np.reshape(node.get("pads", None, pads), (2, -1)).tolist()
    if node.get("mode", "constant") != "constant" or axes is not None or min(before + after) < 0:
        raise UnsupportedUse("with anything but a constant border")
    ends, filling = [(before[axis], after[axis]) for axis in x.axes], node.get("value", 0.0, value)
    return x.like(ops.pad(x.tensor, ends, constant_values=float(np.ravel(filling)[0])))


@operator("Resize")
def _resize(node: Node, x: Value, region: Any = None, scales: Any = None, *_: Any) -> Value:
    factors = node.get("", [], scales)
    whole = len(factors) == 4 and factors[:2] == [1, 1] and all(f == int(f) for f in factors)
    placing = node.get("coordinate_transformation_mode"), node.get("nearest_mode")
    if not whole or node.get("mode", "nearest") != "nearest" or placing != ("asymmetric", "floor"):
        raise UnsupportedUse("other than by repeating pixels")
    layer = layers.UpSampling2D([int(factor) for factor in factors[2:]], name=node.name)
    return Value(layer(x.laid_out(CHANNELS_LAST)), CHANNELS_LAST)


# The operators that become layers with weights, and pooling, which pads as they do.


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
        raise UnsupportedUse("with auto_pad=SAME_LOWER")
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
        # If oneDNN strides over so few channels itself, it crashes in the gradient.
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
        channels = slice(group * filters // groups, (group + 1) * filters // groups)
        name = f"{node.name}_{group}" if groups > 1 else node.name
        layer = layers.Conv2D(filters // groups, kernel_initializer="zeros", name=name, **settings)
        own_bias = None if bias is None else constant(bias)[channels]
        parts.append(_applied(layer, part, kernel=kernel[..., channels], bias=own_bias))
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
        raise UnsupportedUse("with uneven padding that it does not count")
    if node.get("ceil_mode") or max(node.get("dilations", [1])) > 1:
        raise UnsupportedUse("with ceil_mode or dilations")
    if ends:
        maps = ops.pad(maps, [(0, 0), *ends, (0, 0)], constant_values=filling)
    return Value(kind(window, node.get("strides", 1), padding, name=node.name)(maps), CHANNELS_LAST)


def _channels_last(x: Value) -> tuple[int, ...]:
    return (0, *range(2, len(x.axes)), 1)


@operator("BatchNormalization")
def _batch_norm(node: Node, x: Value, gamma: Any, beta: Any, mean: Any, variance: Any) -> Value:
    if node.get("training_mode"):
        raise UnsupportedUse("in training mode")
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
        raise UnsupportedUse("with a transposed input or a stack of matrices")
    kernel = node.get("alpha", 1.0) * (matrix.T if node.get("transB") else matrix)
    if bias is not None:
        bias = node.get("beta", 1.0) * np.broadcast_to(constant(bias).ravel(), kernel.shape[1])
    layer = layers.Dense(
        kernel.shape[1], use_bias=bias is not None, kernel_initializer="zeros", name=node.name
    )
    return Value.plain(_applied(layer, computed(x).laid_out(), kernel=kernel, bias=bias))
