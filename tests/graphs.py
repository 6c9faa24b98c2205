"""Small ONNX graphs with random weights, in the shapes that real exporters give them."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from lface_tf.faces.align import TEMPLATE


class Graph:
    """`g.Conv(x, weights, strides=...)` adds a node. Arrays and lists become initialisers."""

    def __init__(self, shape, opset=13, seed=0):
        self.shape, self.opset, self.random = shape, opset, np.random.default_rng(seed)
        self.nodes, self.constants = [], []

    def __getattr__(self, kind):
        def add(*inputs, outputs=1, **attributes):
            names = [f"n{len(self.nodes)}_{place}" for place in range(outputs)]
            self.nodes.append(helper.make_node(kind, map(self.name, inputs), names, **attributes))
            return names if outputs > 1 else names[0]

        return add

    def name(self, value):
        if isinstance(value, str):
            return value
        value = np.asarray(value)
        value = value.astype("f4") if value.dtype == np.float64 else value
        self.constants.append(numpy_helper.from_array(value, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weights(self, *shape):
        return self.random.normal(size=shape) / np.sqrt(np.prod(shape[1:]))

    def conv(self, x, depth, filters, size=3, stride=1, group=1, bias=False, **more):
        more = more or {"pads": [size // 2] * 4}
        kernel, biases = self.weights(filters, depth // group, size, size), [self.weights(filters)]
        return self.Conv(x, kernel, *biases * bias, strides=[stride] * 2, group=group, **more)

    def norm(self, x, depth):
        gamma, variance = self.random.uniform(0.5, 2, (2, depth))
        shifts = self.random.normal(0, 0.2, (2, depth))
        return self.BatchNormalization(x, gamma, *shifts, variance, epsilon=1e-3)

    def prelu(self, x, depth):
        return self.PRelu(x, self.random.uniform(-0.2, 0.5, (depth, 1, 1)))

    def dense(self, x, depth, size=16):
        return self.Gemm(x, self.weights(size, depth), self.weights(size) / 10, transB=1)

    def model(self, *outputs, **named):
        """Each output is a tensor's name and its shape."""
        for name, tensor in named.items():
            self.nodes.append(helper.make_node("Identity", [tensor], [name]))
        described = [*outputs, *((name, None) for name in named)]
        graph = helper.make_graph(
            self.nodes,
            "test",
            [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, self.shape)],
            [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s) for n, s in described],
            self.constants,
        )
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def embedder(seed=0):
    """From raw 32 px pixels to 64 numbers. It tells `samples.write_people`'s people apart."""
    g = Graph(["n", 3, 32, 32], seed=seed)
    x = g.AveragePool(g.Mul(g.Sub("x", 127.5), 1 / 16), kernel_shape=[4, 4], strides=[4, 4])
    x = g.PRelu(g.norm(g.conv(x, 3, 16, stride=2), 16), np.full((16, 1, 1), 0.9))
    return g.model((g.dense(g.Flatten(x), 256, 64), ["n", 64]))


def write_embedder(path, seed=0):
    onnx.save(embedder(seed), path)
    return path


def write_detector(path):
    """It has YuNet's outputs, and takes the middle of whatever is not black for a face."""
    g, outputs = Graph([1, 3, 640, 640], opset=11), {}
    bell = np.exp(-(np.arange(-7, 8) ** 2) / 10)
    marks = 0.5 + (TEMPLATE - 56).ravel() * 70 / 112 / 8
    for stride in (8, 16, 32):
        cells = g.AveragePool("x", kernel_shape=[stride] * 2, strides=[stride] * 2)
        lit = g.Sigmoid(g.Conv(cells, np.ones((1, 3, 1, 1)), [-30.0]))
        spread = np.outer(bell, bell)[None, None] / bell.sum() ** 2 * (stride == 8)
        maps = {"cls": (g.Conv(lit, spread, pads=[7] * 4), 1)}
        for name, values in {"obj": [1.0], "bbox": [0.5, 0.5, 2.75, 2.75], "kps": marks}.items():
            maps[name] = g.Conv(lit, np.zeros((len(values), 1, 1, 1)), values), len(values)
        for name, (x, depth) in maps.items():
            outputs[f"{name}_{stride}"] = g.Reshape(
                g.Transpose(x, perm=[0, 2, 3, 1]), [1, -1, depth]
            )
    onnx.save(g.model(**outputs), path)
    return path
