"""Every call of a private API of Keras or TensorFlow.

Each is looked up when it is needed. If a release has dropped it, the work goes on without it,
and a warning says what that costs.
"""

import contextlib
import importlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

_log = logging.getLogger(__name__)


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
    """TensorFlow's deterministic kernels. Only the switch that turns them on is public."""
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
