"""Rewrites `PRelu` as operators that ONNX Runtime runs fast on a CPU.

Its own `PRelu` takes a tensor out of the blocked layout that the convolutions share, which is half
of SFace's time. PRelu(x) = x + (1 − a) · relu(−x), and with each product as a depthwise 1×1
convolution the layout stays, and the sum and the relu are fused into them.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def without_prelu(graph: bytes) -> bytes:
    """The same function. Only a `PRelu` with one stored float32 slope a channel is rewritten."""
    model = onnx.load_model_from_string(graph)
    stored, nodes = {tensor.name: tensor for tensor in model.graph.initializer}, []
    for node in model.graph.node:
        slopes = stored.get(node.input[1]) if node.op_type == "PRelu" else None
        if slopes is None or not _is_per_channel(slopes):
            nodes.append(node)
            continue
        kernel = numpy_helper.to_array(slopes).reshape(-1, 1, 1, 1)
        x, y = node.input[0], node.output[0]
        minus, rest, negated, below, lift = (f"lface/prelu/{y}/{n}" for n in range(5))
        model.graph.initializer.append(numpy_helper.from_array(-np.ones_like(kernel), minus))
        model.graph.initializer.append(numpy_helper.from_array(1 - kernel, rest))
        nodes += [
            helper.make_node("Conv", [x, minus], [negated], group=len(kernel)),
            helper.make_node("Relu", [negated], [below]),
            helper.make_node("Conv", [below, rest], [lift], group=len(kernel)),
            helper.make_node("Add", [lift, x], [y]),
        ]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return bytes(model.SerializeToString())


def _is_per_channel(slopes: onnx.TensorProto) -> bool:
    channels = int(np.prod(slopes.dims))
    shapes = [channels, 1, 1], [1, channels, 1, 1]
    return slopes.data_type == onnx.TensorProto.FLOAT and channels > 1 and slopes.dims in shapes
