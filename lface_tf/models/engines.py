"""What a model needs of whatever runs its network."""

from typing import Any, Protocol

import numpy as np

from lface_tf.calibration.templates import unit
from lface_tf.formats.networks import proto
from lface_tf.onnx_session import Session, gpu_provider
from lface_tf.threads import map_ahead, thread_count

# MERGED: What a model needs of whatever runs its network.


Described = tuple[np.ndarray, np.ndarray | None]


class Engine(Protocol):
    """Keras, a SavedModel or ONNX Runtime."""

    def describe(self, pixels: np.ndarray) -> Described:
        """Unit float32 embeddings of uint8 crops, and their features if the network gives any."""

    @property
    def backbone(self) -> Any:
        """The network as a Keras model, or None if it has no such form."""

    @property
    def graph(self) -> Any:
        """The network as the TensorFlow module that an export holds."""


# MERGED: Rewrites `PRelu` as operators that ONNX Runtime runs fast on a CPU.
#
# Its own `PRelu` takes a tensor out of the blocked layout that the convolutions share, which is half
# of SFace's time. PRelu(x) = x + (1 − a) · relu(−x), and with each product as a depthwise 1×1
# convolution the layout stays, and the sum and the relu are fused into them.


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


# MERGED: Runs an imported network on ONNX Runtime, which needs no TensorFlow and is faster on a CPU.


# On a CPU, larger batches outgrow the cache, and are slower.
_CPU_BATCH, _GPU_BATCH = 4, 64


class OnnxEmbedder:
    """A graph from float pixels to an embedding and, if it has a second output, features."""

    def __init__(self, graph: bytes, batched: bool = False) -> None:
        self._gpu, self._batched = gpu_provider(), batched
        self._session = Session(graph, self._gpu) if self._gpu else Session(without_prelu(graph))

    def describe(self, pixels: np.ndarray) -> Described:
        """Unit float32 embeddings, and features."""
        size = (_GPU_BATCH if self._gpu else _CPU_BATCH) if self._batched else 1
        batches = [pixels[start : start + size] for start in range(0, len(pixels), size)]
        # With a batch for every core, each takes its own. With fewer, they share each.
        spread = not self._gpu and len(batches) >= thread_count()
        parts = map_ahead(self._run, batches) if spread else map(self._run, batches)
        embeddings, *features = map(np.concatenate, zip(*parts, strict=True))
        return unit(embeddings).astype("f4"), features[0] if features else None

    def _run(self, batch: np.ndarray) -> list[np.ndarray]:
        outputs = self._session.run(batch.astype("f4"))
        return [output.reshape(len(batch), -1) for output in outputs]
