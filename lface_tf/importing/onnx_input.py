"""Puts a network's input convention inside its graph, so that it travels with the weights."""

import dataclasses
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from lface_tf.errors import LfaceError
from lface_tf.formats.onnx_file import shape_of
from lface_tf.importing.convention import SIDES, Convention, Scaling

# The key under which an export of ours holds its alignment. It takes raw RGB pixels.
OWN_EXPORT = "lface_alignment"
# Weights below this change no output, but their products are denormal, and many times slower.
_NEGLIGIBLE = 1e-12


@dataclasses.dataclass(frozen=True)
class Input:
    """What a graph takes. One that is narrower than it is high takes the template's middle."""

    height: int
    width: int
    channels_first: bool

    @classmethod
    def of(cls, model: onnx.ModelProto, convention: Convention) -> "Input":
        shape = shape_of(model.graph.input[0])
        if len(shape) == 4 and 3 in shape[1::2] and shape[0] in (1, None):
            channels_first = shape[1] == 3
            height, width = shape[2:] if channels_first else shape[1:3]
            height = convention.side(height)
            width = width or height
            if height in SIDES and width <= height:
                return cls(height, width, channels_first)
        raise LfaceError(
            f"The model takes {shape}. A face model takes colour images of {SIDES[0]} to "
            f"{SIDES[-1]} pixels, no wider than high, singly or in batches of any size. "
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


def taking_pixels(
    model: onnx.ModelProto, takes: Input, scaling: Scaling, channels: str
) -> onnx.ModelProto:
    """A copy that takes channels-last RGB pixels, 0 to 255."""
    old, chain = model.graph.input[0], _Chain("lface/input", "lface/pixels")
    if takes.width < takes.height:
        chain.then("Gather", np.arange(takes.width) + (takes.height - takes.width) // 2, axis=2)
    for kind, value, neutral in (("Mul", scaling.factor, 1), ("Add", scaling.shift, 0)):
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
        [helper.make_empty_tensor_value_info(model.graph.output[0].name)],
        [*chain.constants, *model.graph.initializer],
    )
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def vector_outputs(model: onnx.ModelProto) -> list[str]:
    """The outputs that give a vector for each face. AdaFace gives the vector's norm too."""
    shapes = {output.name: shape_of(output) for output in model.graph.output}
    if list(shapes.values()) == [[]]:  # Its shape is not declared.
        return list(shapes)
    vectors = [name for name, shape in shapes.items() if _is_vector(shape)]
    if not vectors:
        raise LfaceError(f"The model must give a vector for each face. It gives {shapes}.")
    return vectors


def _is_vector(shape: list[int | None]) -> bool:
    if len(shape) == 1:  # One face's, squeezed. A free length is that of the batch.
        return shape[0] not in (1, None)
    return sum(side != 1 for side in shape[1:]) == 1


def keep_output(model: onnx.ModelProto, name: str) -> None:
    """Leaves that output alone. If its last node squeezed the batch away, the batch stays."""
    squeezed = any(out.name == name and len(shape_of(out)) == 1 for out in model.graph.output)
    del model.graph.output[:]
    model.graph.output.append(helper.make_empty_tensor_value_info(name))
    for node in model.graph.node if squeezed else ():
        if name in node.output and node.op_type in ("Reshape", "Squeeze"):
            node.CopyFrom(helper.make_node("Flatten", node.input[:1], [name]))


def widen_to_float32(model: onnx.ModelProto) -> bool:
    """Makes a float16 graph compute in float32, as every engine then can. Whether it did."""
    half, single = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    tensors = [*model.graph.initializer, *(attribute.t for attribute in attributes)]
    narrow = [tensor for tensor in tensors if tensor.data_type == half]
    casts = [a for a in attributes if a.name == "to" and a.i == half]
    if not (narrow or casts) or any(attribute.HasField("g") for attribute in attributes):
        return False
    for tensor in narrow:
        values = numpy_helper.to_array(tensor).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for cast in casts:
        cast.i = single
    return True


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
