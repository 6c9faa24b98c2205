"""What a head needs, and Keras does not give a layer: news of `fit`, and a few back-end calls."""

import contextlib
import dataclasses
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

BACKEND = keras.backend.backend()
if BACKEND == "tensorflow":
    import tensorflow as tf
elif BACKEND == "jax":
    import jax
elif BACKEND == "torch":
    import torch


# Which `fit` is running. Keras tells a layer nothing of it, and tells a callback nothing of the
# other callbacks: https://github.com/keras-team/keras/blob/master/keras/src/callbacks/callback_list.py


class RunningFit(NamedTuple):
    model: keras.Model
    callbacks: list[keras.callbacks.Callback]


def running_fit() -> RunningFit | None:
    """The innermost call of Keras's `fit` that led here. Its list of callbacks is the live one."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "fit":
            model, callbacks = frame.f_locals.get("self"), frame.f_locals.get("callbacks")
            if isinstance(model, keras.Model) and isinstance(
                callbacks, keras.callbacks.CallbackList
            ):
                return RunningFit(model, callbacks.callbacks)
    return None


# Which of a model's steps is running. The `training` flag does not say: a subclassed model need
# not pass it on, and in Keras 3.16 a flag given to one layer of a functional model reaches every
# later layer (probably since https://github.com/keras-team/keras/pull/23364).


class HeadCall(NamedTuple):
    head: keras.Layer
    embeddings: Any
    labels: Any
    graph: Any


@dataclasses.dataclass
class ModelStep:
    """One run or trace of a model, and the calls of heads within it."""

    training: bool
    calls: list[HeadCall] = dataclasses.field(default_factory=list)


_thread = threading.local()


@contextlib.contextmanager
def model_step(*, training: bool) -> Iterator[ModelStep]:
    outer, _thread.step = getattr(_thread, "step", None), ModelStep(training)
    try:
        yield _thread.step
    finally:
        _thread.step = outer


def note_call(head: keras.Layer, embeddings: Any, labels: Any, training: bool | None) -> bool:
    """Records a call of a head, and returns whether the head should update its state from it.

    In a marked step, the step decides, and rows that pass through the head twice count once.
    Elsewhere the flag decides. With no flag, PyTorch's `train()` and `eval()` do.
    """
    step = getattr(_thread, "step", None)
    if step is None:
        if training is None and BACKEND == "torch":
            return head.training and torch.is_grad_enabled()
        return bool(training)
    # On TensorFlow, Keras builds a model by a trial call in another graph, which does not count.
    graph = tf.compat.v1.get_default_graph() if BACKEND == "tensorflow" else None
    earlier = [call for call in step.calls if call.head is head and call.graph is graph]
    repeated = any(call.embeddings is embeddings and call.labels is not None for call in earlier)
    step.calls.append(HeadCall(head, embeddings, labels, graph))
    return step.training and not repeated


class _MarkedStep:
    def __init__(self, function: Callable[..., Any], *, training: bool) -> None:
        self.function, self.training = function, training
        self.__name__ = getattr(function, "__name__", "step")

    def __call__(self, *arguments: Any) -> Any:
        with model_step(training=self.training):
            return self.function(*arguments)


def mark_steps(model: keras.Model) -> None:
    """From now on, the model's heads update their state in its `train_step` and nowhere else."""
    if isinstance(model.train_step, _MarkedStep):
        return
    model.train_step = _MarkedStep(model.train_step, training=True)
    model.test_step = _MarkedStep(model.test_step, training=False)
    model.predict_step = _MarkedStep(model.predict_step, training=False)
    model.test_function = model.predict_function = None
    model.make_train_function(force=True)


# What `keras.ops` lacks, and each back end does in its own way.


def assert_all(valid: Any, values: Any, message: str) -> None:
    """Raises unless all of `valid` is true. A compiled step cannot, without calling the host."""
    if BACKEND == "tensorflow" and not tf.executing_eagerly():
        tf.debugging.Assert(tf.reduce_all(valid), [message, values], summarize=16)  # XLA drops it.
        return
    if BACKEND == "jax" and isinstance(valid, jax.core.Tracer):
        return
    if BACKEND == "torch" and (valid.is_meta or torch.compiler.is_compiling()):
        return
    if not ops.all(valid):
        invalid = ops.convert_to_numpy(values)[~ops.convert_to_numpy(valid)]
        raise ValueError(f"{message} {invalid[:5]}")


def zero_unless(condition: Any, values: Any) -> Any:
    """`ops.where(condition, values, 0.0)`. Keras's check for -0.0 would break a PyTorch graph."""
    return ops.where(condition, values, ops.zeros((), "float32"))


def segment_sum(values: Any, labels: Any, num_classes: int) -> Any:
    """Sums the rows of each class. Keras's own would break a graph of `torch.compile`."""
    if BACKEND == "torch":
        return values.new_zeros((num_classes, *values.shape[1:])).index_add(0, labels, values)
    return ops.segment_sum(values, labels, num_classes)


def without_autocast(tensor: Any) -> contextlib.AbstractContextManager[Any]:
    """Switches off `torch.autocast`, which a layer's dtype policy does not reach."""
    if BACKEND == "torch" and not tensor.is_meta:
        return torch.autocast(tensor.device.type, enabled=False)
    return contextlib.nullcontext()


def keeping_dtype(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wraps a conversion that PyTorch applies to a module's tensors, so that it casts none.

    `Module.to` has no hook: https://github.com/pytorch/pytorch/blob/main/torch/nn/modules/module.py
    """

    def move(tensor: Any) -> Any:
        converted = convert(tensor)
        return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

    return move


def replica_sum(name: str, shape: tuple[int, ...]) -> keras.Variable:
    """A sum that each of TensorFlow's replicas adds to alone, and that reads as their total.

    `add_weight` cannot make one: it keeps one replica's share, or counts every share repeatedly.
    """
    return keras.Variable(
        keras.initializers.Zeros(),
        shape=shape,
        dtype="float32",
        trainable=False,
        aggregation="sum",
        synchronization="on_read",
        name=name,
    )


def sum_over_processes(variable: keras.Variable) -> np.ndarray:
    """Reads a `replica_sum`. Under `DistributedDataParallel`, every process must do so."""
    if (
        BACKEND == "torch"
        and torch.distributed.is_available()
        and torch.distributed.is_initialized()
    ):
        total = variable.value.detach().clone()
        torch.distributed.all_reduce(total)
        return ops.convert_to_numpy(total)
    return np.array(variable.numpy())


def placed_like(values: np.ndarray, old: Any) -> Any:
    """A tensor of `values` on the devices of `old`, so that JAX does not compile its step again."""
    if BACKEND == "jax" and isinstance(old, jax.Array) and old.committed:
        return jax.device_put(values, old.sharding)
    return ops.convert_to_tensor(values)


def rename_state_dict_keys(head: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook of PyTorch's `load_state_dict`, which lets a head load another instance's state.

    Keras puts the layer's name, such as `arc_face_2`, into each key:
    https://github.com/keras-team/keras/blob/master/keras/src/backend/torch/layer.py
    """

    def start_of_keys(keys: Any) -> str:
        found = (key for key in keys if key.startswith(prefix) and key.endswith("/class_weights"))
        return min(found, key=len, default="").removesuffix("class_weights")

    if not head.built:
        raise ValueError(
            f"Layer '{head.name}' has no weights to load yet. Give it embedding_size=."
        )
    theirs, ours = start_of_keys(state), start_of_keys(head.state_dict(prefix=prefix))
    for key in [key for key in state if theirs and key.startswith(theirs)]:
        state[ours + key.removeprefix(theirs)] = state.pop(key)
