"""The one place that starts ONNX Runtime: its devices, its threads and its errors."""

import ctypes
import os
import threading
import weakref
from typing import Any

import numpy as np
import onnxruntime

from lface_tf.errors import LfaceError
from lface_tf.threads import thread_count

# Unless this is set before its import, it starts a thread that reports its use to Microsoft. That
# has no place beside people's faces, and it hangs the exit of a forked process.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

VERSION = str(onnxruntime.__version__)
CPU = "CPUExecutionProvider"
# With their options. TF32 would move embeddings past what an export is allowed to differ by.
_GPUS: dict[str, dict[str, str]] = {
    "CUDAExecutionProvider": {"use_tf32": "0"},
    "MIGraphXExecutionProvider": {},
    "ROCMExecutionProvider": {},
}
_ALIVE: "weakref.WeakSet[Any]" = weakref.WeakSet()


def gpu_provider() -> str | None:
    """The provider of a GPU that the installed ONNX Runtime was built with."""
    installed = onnxruntime.get_available_providers()
    return next((name for name in _GPUS if name in installed), None)


def working_provider() -> str:
    """The one that runs a graph. ONNX Runtime falls back on the CPU if a GPU's does not start."""
    import onnx.parser

    text = '<ir_version: 8, opset_import: ["": 13]> g (float[1] x) => (float[1] y) { y = Relu(x) }'
    graph = onnx.parser.parse_model(text).SerializeToString()
    return str(_start(graph, gpu_provider() or CPU, 1).get_providers()[0])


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
            cause = " ".join(str(error).split())[:400]
            raise LfaceError(f"ONNX Runtime cannot run the model: {cause}") from None

    def _session(self) -> Any:
        """A forked process starts its own, since it has none of its parent's threads."""
        process, threads = os.getpid(), thread_count() if self._provider == CPU else 1
        with self._locks.setdefault(process, threading.Lock()):
            if (process, threads) not in self._started:
                self._started[process, threads] = _start(self._graph, self._provider, threads)
        return self._started[process, threads]


def _start(graph: bytes, provider: str, threads: int) -> Any:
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


def _keep_parents_sessions() -> None:
    """In a forked process, freeing one would wait for ever for threads that are not there."""
    for session in _ALIVE:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_parents_sessions)
