"""Similarity transforms inside a graph. A point is x + iy, and pixel centres are at halves."""

import numpy as np
import tensorflow as tf

from lface_tf.faces.alignment import TEMPLATE

# A pixel of a much smaller view is the mean of this many samples a side, so it hardly aliases.
_MAX_SAMPLES = 4


def as_points(x: tf.Tensor, y: tf.Tensor | float = 0.0) -> tf.Tensor:
    x = tf.cast(x, tf.float32)
    return tf.complex(x, tf.cast(y, tf.float32))


def _samples(step: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.clip_by_value(tf.round(tf.abs(step)), 1, _MAX_SAMPLES), tf.int32)


def window(
    image: tf.Tensor, centre: tf.Tensor, step: tf.Tensor, size: int | tf.Tensor
) -> tf.Tensor:
    """A rougher `view` for a real `step`, which is several times faster and suits a detector."""
    count, side = tf.cast(_samples(step / 2), tf.float32), tf.cast(size, tf.float32)
    shifts = ((tf.range(count) + 0.5) / count - side / 2) * step - 0.5
    starts = tf.meshgrid(tf.math.imag(centre) + shifts, tf.math.real(centre) + shifts)
    first = tf.reshape(tf.stack(starts, -1), (-1, 2))
    last_pixel = tf.maximum(tf.cast(tf.shape(image)[:2], tf.float32) - 1, 1)
    boxes = tf.concat([first / last_pixel, (first + step * (side - 1)) / last_pixel], 1)
    places = tf.zeros(tf.shape(boxes)[:1], tf.int32)
    return tf.reduce_mean(tf.image.crop_and_resize(image[None], boxes, places, [size, size]), 0)


def view(image: tf.Tensor, centre: tf.Tensor, step: tf.Tensor, size: int | tf.Tensor) -> tf.Tensor:
    """A float (size, size, 3) around `centre`, where one pixel to the right is `step`."""
    samples = _samples(step)
    fine = step / as_points(samples)
    first = centre + (fine / 2 - step * as_points(size) / 2) * (1 + 1j) - (0.5 + 0.5j)
    a, b = tf.math.real(fine), tf.math.imag(fine)
    sampled = tf.raw_ops.ImageProjectiveTransformV3(
        images=image[None],
        transforms=[tf.stack([a, -b, tf.math.real(first), b, a, tf.math.imag(first), 0.0, 0.0])],
        output_shape=[size * samples] * 2,
        fill_value=0.0,
        interpolation="BILINEAR",
    )
    rows = tf.reduce_mean(
        tf.cast(tf.reshape(sampled, (size, samples, size * samples * 3)), tf.float32), 1
    )
    return tf.reduce_mean(tf.reshape(rows, (size, size, samples, 3)), 2)


def template_frame(landmarks: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The centre and the step of the 112 px view that puts five points nearest the template."""
    target = ((TEMPLATE + 0.5 - 56) @ [1, 1j]).astype(np.complex64)
    mean = tf.reduce_mean(landmarks)
    spread = landmarks - mean
    fit = tf.reduce_sum(tf.math.conj(spread) * (target - target.mean()))
    step = tf.reduce_sum(tf.math.conj(spread) * spread) / fit
    return mean - step * target.mean(), step
