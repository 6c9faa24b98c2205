"""The operators that work on each element, and the reductions."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from keras import ops

from lface_tf.backbones.translation.values import OPERATORS, Node, Value, computed, operator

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
