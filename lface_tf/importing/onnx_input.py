"""Puts a network's input convention inside its graph, so that it travels with the weights."""

import dataclasses
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from lface_tf.errors import LfaceError
from lface_tf.formats.onnx_file import shape_of

_IMAGENET_MEAN, _IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
# What each scaling multiplies the RGB pixels by, and then adds.
SCALINGS: dict[str, tuple[Any, Any]] = {
    "raw": (1, 0),
    "unit": (1 / 255, 0),
    "centered": (1 / 127.5, -1),
    "imagenet": (1 / 255 / _IMAGENET_STD, -_IMAGENET_MEAN / _IMAGENET_STD),
}
# The key under which an export of ours holds its alignment. It takes raw RGB pixels.
OWN_EXPORT = "lface_alignment"
_DEFAULT_SIDE, _SIDES = 112, range(16, 513)
# Weights below this change no output, but their products are denormal, and many times slower.
_NEGLIGIBLE = 1e-12


@dataclasses.dataclass(frozen=True)
class Input:
    """What a graph takes. One that is narrower than it is high takes the template's middle."""

    height: int
    width: int
    channels_first: bool

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "Input":
        shape = shape_of(model.graph.input[0])
        if len(shape) == 4 and 3 in shape[1::2] and shape[0] in (1, None):
            first = shape[1] == 3
            height, width = (side or _DEFAULT_SIDE for side in (shape[2:] if first else shape[1:3]))
            if height in _SIDES and width <= height:
                return cls(height, width, first)
        raise LfaceError(
            f"The model takes {shape}. A face model takes colour images of {_SIDES[0]} to "
            f"{_SIDES[-1]} pixels, no wider than high, singly or in batches of any size. "
            "A face detector goes in `detector`."
        )


class _Chain:
    """Nodes that each take the one before, and perhaps a constant."""

    def __init__(self, name: str, start: str) -> None:
        self._name, self.end = name, start
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def then(self, kind: str, constant: np.ndarray | None = None, **attributes: Any) -> None:
        inputs, self.end = [self.end], f"{self._name}/{len(self.nodes)}"
        if constant is not None:
            inputs.append(f"{self.end}/constant")
            self.constants.append(numpy_helper.from_array(constant, inputs[1]))
        self.nodes.append(helper.make_node(kind, inputs, [self.end], **attributes))


def taking_pixels(model: onnx.ModelProto, scaling: str, channels: str) -> onnx.ModelProto:
    """A copy from channels-last RGB pixels, 0 to 255, to the embedding alone."""
    takes, old, chain = Input.of(model), model.graph.input[0], _Chain("lface/input", "lface/pixels")
    if takes.width < takes.height:
        chain.then("Gather", np.arange(takes.width) + (takes.height - takes.width) // 2, axis=2)
    for kind, value, neutral in zip(("Mul", "Add"), SCALINGS[scaling], (1, 0), strict=True):
        if np.any(value != neutral):
            chain.then(kind, np.array(value, np.float32))
    if channels == "bgr":
        chain.then("Gather", np.array([2, 1, 0]), axis=3)
    if takes.channels_first:
        chain.then("Transpose", perm=(0, 3, 1, 2))
    chain.then("Cast", to=old.type.tensor_type.elem_type)
    chain.nodes[-1].output[0] = old.name

    shape = ("images", takes.height, takes.height, 3)
    graph = helper.make_graph(
        [*chain.nodes, *model.graph.node],
        model.graph.name or "network",
        [helper.make_tensor_value_info("lface/pixels", onnx.TensorProto.FLOAT, shape)],
        [helper.make_empty_tensor_value_info(_embedding(model))],
        [*chain.constants, *model.graph.initializer],
    )
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def _embedding(model: onnx.ModelProto) -> str:
    """The one output that is a vector. AdaFace gives the vector's norm too."""
    shapes = {output.name: shape_of(output) for output in model.graph.output}
    vectors = [name for name, shape in shapes.items() if sum(n != 1 for n in shape[1:]) == 1]
    if len(vectors) != 1 and list(shapes.values()) != [[]]:
        raise LfaceError(f"The model must give one vector for each face. It gives {shapes}.")
    return (vectors or list(shapes))[0]


def drop_negligible_weights(model: onnx.ModelProto) -> None:
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and np.prod(tensor.dims) > 1:
            values = numpy_helper.to_array(tensor)
            kept = np.where(np.abs(values) < _NEGLIGIBLE, np.float32(0), values)
            tensor.CopyFrom(numpy_helper.from_array(kept, tensor.name))


def add_features(model: onnx.ModelProto, last_map: str, channels_first: bool, two: bool) -> None:
    """Adds a second output: the mean of `last_map` over its positions, and its `two` views."""
    chain = _Chain("lface/features", last_map)
    if not channels_first:
        chain.then("Transpose", perm=(0, 3, 1, 2))
    chain.then("GlobalAveragePool")
    if two:
        chain.then("Reshape", np.array([2, -1]))
        chain.then("Transpose")
        chain.then("MatMul", np.full((2, 1), 0.5, np.float32))
    model.graph.node.extend(chain.nodes)
    model.graph.initializer.extend(chain.constants)
    model.graph.output.append(helper.make_empty_tensor_value_info(chain.end))
