"""Starts TensorFlow, and works around the faults of the frameworks' runtime.

Every call of a private API of Keras or TensorFlow is in the second half of this file. Importing it
loads no framework, so `heads` can use it on any Keras back end.
"""

import contextlib
import importlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lface_tf.errors import LfaceError

_log = logging.getLogger(__name__)
# How far the unit embeddings of two engines, or of an export, may differ.
TOLERANCE = 1e-4
THREAD_VARIABLES = ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS")
# Threads may share a model, and TF32 has one switch for the whole process.
_tf32_lock, _tf32_found = threading.Lock(), list[bool]()


def start_tensorflow(threads: int = 0, gpus: bool = True) -> None:
    """Imports TensorFlow. Variables that the user has set keep their values.

    Setting `TF_CPP_MIN_LOG_LEVEL` brings TensorFlow's own log back.
    """
    if "tensorflow" in sys.modules:
        return
    if "keras" not in sys.modules:
        _choose_keras_backend()
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if not gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if threads:
        for name in THREAD_VARIABLES:
            os.environ[name] = str(threads)
    quiet = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "3"
    with native_log_hidden():
        import tensorflow as tf

        tf.config.list_physical_devices()
    if quiet:
        tf.get_logger().setLevel(logging.ERROR)
        logging.getLogger("absl").setLevel(logging.ERROR)


def _choose_keras_backend() -> None:
    chosen = os.environ.get("KERAS_BACKEND") or "tensorflow"
    if chosen != "tensorflow":
        _log.warning(
            "KERAS_BACKEND is %s, but this work needs Keras on TensorFlow, so that is what this "
            "process will have. To keep your back end, do this work in a process of its own.",
            chosen,
        )
    os.environ["KERAS_BACKEND"] = "tensorflow"


def require_keras_on_tensorflow() -> None:
    """For work that traces Keras layers into a TensorFlow graph."""
    import keras

    if (backend := keras.backend.backend()) != "tensorflow":
        raise LfaceError(
            f"Keras is running on {backend} in this process, and this work needs it on TensorFlow. "
            "Do it in a process of its own, such as an lface command."
        )


@contextlib.contextmanager
def exact_float32() -> Iterator[None]:
    """Turns TF32 off, because on a GPU it would move embeddings by more than `TOLERANCE`."""
    import tensorflow as tf

    with _tf32_lock:
        _tf32_found.append(tf.config.experimental.tensor_float_32_execution_enabled())
        tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        with _tf32_lock:  # The last thread to leave restores what the first one found.
            tf.config.experimental.enable_tensor_float_32_execution(_tf32_found.pop())


def at_least_two(images: np.ndarray) -> np.ndarray:
    """Repeats the image of a batch of one.

    With oneDNN on AVX2, TensorFlow 2.22 convolves a batch of one about 800 times slower.
    """
    return np.repeat(images, 2, axis=0) if len(images) == 1 else images


@contextlib.contextmanager
def native_log_hidden() -> Iterator[None]:
    """Hides the lines that TensorFlow writes to standard error whatever its log level."""
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "3":
        yield
        return
    sys.stderr.flush()
    saved, null = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        os.close(null)


def end_with(parent: int) -> None:
    """Ends this worker process when its parent ends, even if the parent is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    if os.getppid() == parent:  # Not so where a launcher stands between them, as on Windows.
        threading.Thread(target=watch, daemon=True).start()


# Private APIs
#
# Each is looked up when it is needed. If a release has dropped it, the work goes on without it,
# and a warning says what that costs.


def _module(name: str) -> Any:
    with contextlib.suppress(ImportError):
        return importlib.import_module(name)
    return None


def _private(owner: Any, name: str, cost: str) -> Any:
    found = getattr(owner, name, None)
    if found is None:
        _log.warning("This Keras or TensorFlow has no %s, so %s.", name, cost)
    return found


def nested_layers(root: Any) -> list[Any]:
    """Every layer at any depth, once. Keras has no public way to look inside a custom layer."""
    if flatten := _private(root, "_flatten_layers", "layers inside custom layers are not found"):
        return list(flatten())
    found = [root]
    for layer in found:
        found += [inner for inner in getattr(layer, "layers", ()) if inner not in found]
    return found


def source_layer(tensor: Any) -> Any:
    """The layer or operation that gives a symbolic tensor."""
    history = _private(tensor, "_keras_history", "a loss that does not suit a head is not noticed")
    return history and history.operation


@contextlib.contextmanager
def op_determinism() -> Iterator[None]:
    """Uses TensorFlow's deterministic kernels for a while. The switch to stop is private."""
    config = _module("tensorflow.python.framework.config")
    cost = "its kernels stay deterministic for the rest of this process"
    was_on = _private(config, "is_op_determinism_enabled", cost)
    turn_off = was_on and not was_on() and _private(config, "disable_op_determinism", cost)
    importlib.import_module("tensorflow").config.experimental.enable_op_determinism()
    try:
        yield
    finally:
        if turn_off:
            turn_off()


@contextlib.contextmanager
def changed_device_datasets(change: Callable[[Any], Any]) -> Iterator[None]:
    """Applies `change` to the dataset that `tf.distribute` makes for each device.

    No option of the user's dataset reaches those:
    https://github.com/tensorflow/tensorflow/blob/master/tensorflow/python/data/ops/multi_device_iterator_ops.py
    """
    module = _module("tensorflow.python.data.ops.multi_device_iterator_ops")
    create = _private(module, "_create_device_dataset", "an epoch can take a minute to end")
    if create is None:
        yield
        return
    module._create_device_dataset = lambda *args, **kwargs: change(create(*args, **kwargs))
    try:
        yield
    finally:
        module._create_device_dataset = create
