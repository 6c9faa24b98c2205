"""Pillow's bilinear resize as TensorFlow operations, bit for bit.

`tf.image.resize` differs from it by a grey level here and there, which is enough to make served
embeddings disagree with offline ones.
"""

import tensorflow as tf

# Pillow weighs pixels in fixed point with this many steps. float64 holds the sums exactly.
_ONE = float(1 << 22)


def resize(image: tf.Tensor, size: int) -> tf.Tensor:
    """Stretches uint8 (height, width, 3) to (size, size, 3)."""

    def stretched() -> tf.Tensor:
        columns = _resize_rows(tf.transpose(image, (1, 0, 2)), size)
        return _resize_rows(tf.transpose(columns, (1, 0, 2)), size)

    fits = tf.reduce_all(tf.shape(image)[:2] == size)
    return tf.ensure_shape(tf.cond(fits, lambda: image, stretched), (size, size, 3))


def _resize_rows(image: tf.Tensor, size: int) -> tf.Tensor:
    rows = tf.cast(tf.shape(image)[0], tf.float64)
    scale = rows / size
    centres = (tf.range(size, dtype=tf.float64)[:, None] + 0.5) * scale
    distances = (tf.range(rows)[None, :] - centres + 0.5) * (1 / tf.maximum(scale, 1))
    weights = tf.maximum(1 - tf.abs(distances), 0)
    weights = tf.floor(weights / tf.reduce_sum(weights, 1, keepdims=True) * _ONE + 0.5)
    mixed = tf.tensordot(weights, tf.cast(image, tf.float64), 1)
    return tf.cast(tf.clip_by_value(tf.floor(mixed / _ONE + 0.5), 0, 255), tf.uint8)
