"""Whether a face that was found is too small, blurred or dark to trust."""

import numpy as np
import tensorflow as tf

# What a face below the least of each measure is called. There, y1 refuses half of genuine pairs.
LEAST = {"too small": 8.0, "blurred": 0.07, "too dark": 16.0}
_EYES = 35.24  # Apart, in the template's pixels.
_SIDE = 56


def measure(crop: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
    """The pixels between the eyes, the sharpness and the brightness.

    Sharpness is the face's fine detail as a share of its contrast. Brightness is that of the
    brightest twentieth of the crop. Neither is the skin's own brightness, which would turn dark
    faces away.
    """
    grey = tf.reduce_mean(tf.image.resize(crop, (_SIDE, _SIDE), "area"), 2)
    face = grey[16:50, 14:42]
    around = face[:-2, 1:-1] + face[2:, 1:-1] + face[1:-1, :-2] + face[1:-1, 2:]
    detail = tf.math.reduce_std(face[1:-1, 1:-1] - around / 4) / (tf.math.reduce_std(face) + 1e-3)
    brightest = tf.math.top_k(tf.reshape(grey, [-1]), _SIDE**2 // 20)[0]
    return tf.stack([_EYES * step, detail, tf.reduce_mean(brightest)])


def shortfalls(measures: tf.Tensor | np.ndarray) -> tf.Tensor | np.ndarray:
    """True for each measure that is below its least."""
    return measures < np.array(list(LEAST.values()), np.float32)
