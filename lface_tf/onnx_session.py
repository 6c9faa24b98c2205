"""Runs graphs on ONNX Runtime: its devices, its threads, its errors, and an embedder on it."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from typing import Any

import numpy as np

from lface_tf.errors import LfaceError
from lface_tf.formats.networks import proto
from lface_tf.metrics.templates import unit
from lface_tf.threads import map_ahead, thread_count

# Unless this is set before ONNX Runtime is imported, it starts a thread that reports its use to
# Microsoft. That has no place beside people's faces, and it hangs the exit of a forked process.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

from lface_tf.errors import cause_of

VERSION = str(onnxruntime.__version__)
CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# The providers for GPUs, with their options. TF32 would move embeddings past `runtime.TOLERANCE`.
_GPUS: dict[str, dict[str, str]] = {
    _CUDA: {"use_tf32": "0"},
    "MIGraphXExecutionProvider": {},
    "ROCMExecutionProvider": {},
}
# On a CPU, larger batches outgrow the cache, and are slower.
_CPU_BATCH, _GPU_BATCH = 4, 64
_ALIVE: weakref.WeakSet[Any] = weakref.WeakSet()


class Session:
    """A graph of one input, which any thread of any process may run.

    A lone caller gets every core. Workers share a session with no threads of its own, which is
    faster than having them queue for one pool.
    """

    def __init__(self, graph: bytes, provider: str = CPU) -> None:
        self._graph, self._provider = graph, provider
        self._started: dict[tuple[int, int], Any] = {}
        self._locks: dict[int, threading.Lock] = {}

    def run(self, given: np.ndarray, outputs: list[str] | None = None) -> list[np.ndarray]:
        try:
            session = self._session()
            return list(session.run(outputs, {session.get_inputs()[0].name: given}))
        except Exception as error:  # Its errors share no base class.
            raise LfaceError(f"ONNX Runtime cannot run the model: {cause_of(error)}") from None

    def _session(self) -> Any:
        """A forked process starts its own, since it has none of its parent's threads."""
        process, threads = os.getpid(), thread_count() if self._provider == CPU else 1
        with self._locks.setdefault(process, threading.Lock()):
            if (process, threads) not in self._started:
                self._started[process, threads] = _start(self._graph, self._provider, threads)
        return self._started[process, threads]


class OnnxEmbedder:
    """A graph from float pixels to an embedding and, if it has a second output, features."""

    def __init__(self, graph: bytes, batched: bool = False) -> None:
        self._gpu, self._batched = gpu_provider(), batched
        self._session = Session(graph, self._gpu) if self._gpu else Session(without_prelu(graph))

    def describe(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Unit float32 embeddings, and features."""
        embeddings, *features = self._outputs(pixels)
        return unit(embeddings).astype("f4"), features[0] if features else None

    def embed_raw(self, pixels: np.ndarray) -> np.ndarray:
        """The embeddings as the graph gives them."""
        return self._outputs(pixels)[0].astype("f4")

    def _outputs(self, pixels: np.ndarray) -> list[np.ndarray]:
        size = (_GPU_BATCH if self._gpu else _CPU_BATCH) if self._batched else 1
        batches = [pixels[start : start + size] for start in range(0, len(pixels), size)]
        # With a batch for every core, each core takes its own. With fewer, they share each batch.
        spread = not self._gpu and len(batches) >= thread_count()
        parts = map_ahead(self._run, batches) if spread else map(self._run, batches)
        return [np.concatenate(output) for output in zip(*parts, strict=True)]

    def _run(self, batch: np.ndarray) -> list[np.ndarray]:
        outputs = self._session.run(batch.astype("f4"))
        return [output.reshape(len(batch), -1) for output in outputs]


def gpu_provider() -> str | None:
    """The provider of a GPU that the installed ONNX Runtime was built with."""
    installed = onnxruntime.get_available_providers()
    return next((name for name in _GPUS if name in installed), None)


def working_provider() -> str:
    """The provider that really runs a graph, which is the CPU's if a GPU's does not start."""
    import onnx.parser

    text = '<ir_version: 8, opset_import: ["": 13]> g (float[1] x) => (float[1] y) { y = Relu(x) }'
    graph = onnx.parser.parse_model(text).SerializeToString()
    return str(_start(graph, gpu_provider() or CPU, 1).get_providers()[0])


def _start(graph: bytes, provider: str, threads: int) -> Any:
    if provider == _CUDA:
        # It finds the CUDA libraries that pip installed for TensorFlow only when it is told to.
        onnxruntime.preload_dlls()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    # Weights are then dequantised once, and not for each image.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    # Its idle threads would otherwise take the cores from the next network.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    providers = {provider: _GPUS.get(provider, {}), CPU: {}}
    session = onnxruntime.InferenceSession(graph, options, list(providers.items()))
    _ALIVE.add(session)
    return session


def without_prelu(graph: bytes) -> bytes:
    """The same function, with each `PRelu` as operators that run fast on a CPU.

    ONNX Runtime's `PRelu` takes a tensor out of the blocked layout that the convolutions share,
    which is half of SFace's time. PRelu(x) = x + (1 − a) · relu(−x). With each product as a
    depthwise 1×1 convolution the layout stays, and the sum and the relu are fused into them.
    Only a `PRelu` with one stored float32 slope for each channel is rewritten.
    """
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


def _keep_parents_sessions() -> None:
    """In a forked process, freeing one would wait for ever for threads that are not there."""
    for session in _ALIVE:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_parents_sessions)
