"""Checks the labels that a head is given."""

from typing import Any

import keras
import numpy as np
from keras import ops

# The largest run of consecutive integers that each half-precision type can hold.
_EXACT_UP_TO = {"float16": 2048, "bfloat16": 256}


def checked_labels(labels: Any, num_classes: int) -> tuple[Any, Any]:
    """Labels as safe int32 indices of shape (batch,), and which of them were valid.

    An invalid label raises, except under XLA on TensorFlow, which drops assertions. The caller
    uses the second result to make such rows NaN.
    """
    labels = ops.convert_to_tensor(labels)
    shape, dtype = tuple(labels.shape), keras.backend.standardize_dtype(labels.dtype)
    if len(shape) != 1 and not (len(shape) == 2 and shape[1] in (1, None)):
        raise ValueError(
            "Expected class indices of shape (batch,) or (batch, 1). For one-hot or soft rows, "
            f"use lf.FaceModel, or their argmax. Received: labels.shape={shape}"
        )
    if num_classes - 1 > _EXACT_UP_TO.get(dtype, num_classes):
        raise ValueError(
            f"{dtype} cannot hold every label below {num_classes}. Pass integer labels, which "
            "a mixed-precision model leaves alone."
        )
    labels = ops.reshape(labels, (-1,))
    indices = ops.clip(ops.cast(labels, "int32"), 0, num_classes - 1)
    valid = ops.equal(ops.cast(indices, dtype), labels)
    _require(valid, labels, f"Expected whole-number labels from 0 to {num_classes - 1}. Received:")
    return indices, valid


def _require(valid: Any, labels: Any, message: str) -> None:
    def check(valid: Any, labels: Any) -> None:
        if not np.all(valid):
            raise ValueError(f"{message} {np.asarray(labels)[~np.asarray(valid)][:5]}")

    backend = keras.backend.backend()
    if backend == "tensorflow":
        import tensorflow as tf

        if not tf.executing_eagerly():
            tf.debugging.Assert(tf.reduce_all(valid), [message, labels], summarize=16)
            return
    elif backend == "jax":
        import jax

        if isinstance(valid, jax.core.Tracer):
            jax.debug.callback(check, valid, labels)
            return
    elif getattr(valid, "is_meta", False):  # PyTorch infers shapes on tensors with no values.
        return
    check(ops.convert_to_numpy(valid), ops.convert_to_numpy(labels))
