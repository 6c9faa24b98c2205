"""Rewrites `PRelu` as operators that ONNX Runtime runs fast on a CPU.

Its own `PRelu` takes a tensor out of the blocked layout that the convolutions share, which is half
of SFace's time. PRelu(x) = x + (1 − a) · relu(−x), and with each product as a depthwise 1×1
convolution the layout stays, and the sum and the relu are fused into them.
"""

from typing import Any

import numpy as np

from lface_tf.formats.onnx_schema import proto


def without_prelu(graph: bytes) -> bytes:
    """The same function. Only a `PRelu` with one stored float32 slope a channel is rewritten."""
    model = proto.ModelProto.FromString(graph)
    stored, nodes = {tensor.name: tensor for tensor in model.graph.initializer}, []
    for node in model.graph.node:
        slopes = stored.get(node.input[1]) if node.op_type == "PRelu" else None
        if slopes is None or not _is_per_channel(slopes):
            nodes.append(node)
            continue
        a = (
            np.frombuffer(slopes.raw_data, "<f4")
            if slopes.raw_data
            else np.array(slopes.float_data)
        )
        x, y = node.input[0], node.output[0]
        negated, below, lift = (f"lface/prelu/{y}/{step}" for step in range(3))
        nodes += [
            _scaled(model, x, -np.ones_like(a), negated),
            proto.NodeProto(op_type="Relu", input=[negated], output=[below]),
            _scaled(model, below, 1 - a, lift),
            proto.NodeProto(op_type="Add", input=[lift, x], output=[y]),
        ]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return bytes(model.SerializeToString())


def _scaled(model: Any, given: str, factors: np.ndarray, made: str) -> Any:
    """A convolution that multiplies each channel by its factor. Its kernel goes into `model`."""
    kernel = model.graph.initializer.add(
        name=f"{made}/kernel",
        dims=[len(factors), 1, 1, 1],
        data_type=proto.TensorProto.FLOAT,
        raw_data=factors.astype("<f4").tobytes(),
    )
    node = proto.NodeProto(op_type="Conv", input=[given, kernel.name], output=[made])
    node.attribute.add(name="group", type=proto.AttributeProto.INT, i=len(factors))
    return node


def _is_per_channel(slopes: Any) -> bool:
    channels = int(np.prod(slopes.dims))
    shapes = [channels, 1, 1], [1, channels, 1, 1]
    return slopes.data_type == proto.TensorProto.FLOAT and channels > 1 and slopes.dims in shapes
