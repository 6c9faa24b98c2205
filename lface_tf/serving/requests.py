"""What a request must be. A server does not hold it to its signature's shape, so the graph does."""

import tensorflow as tf

MAX_IMAGES = 4096


def checked_files(name: str, files: tf.Tensor) -> tf.Tensor:
    few = tf.debugging.Assert(
        tf.size(files) <= MAX_IMAGES, [f"A request may have {MAX_IMAGES} images at most."]
    )
    with tf.control_dependencies([few]):
        return _shaped(files, [], f"{name} must be a list of files, of shape [N].")


def checked_pixels(pixels: tf.Tensor, size: int) -> tf.Tensor:
    wanted = f"pixels must be {size} px crops, of shape [N, {size}, {size}, 3]."
    return _shaped(pixels, [size, size, 3], wanted)


def _shaped(values: tf.Tensor, row: list[int], wanted: str) -> tf.Tensor:
    """`values` as (N, *row). No rows at all may have any shape, since JSON cannot say it."""
    shape = tf.raw_ops.Shape(input=values)  # tf.shape would believe the signature.
    sides = tf.pad(shape, [[0, len(row) + 2]], constant_values=-1)
    fits = tf.reduce_all(sides[1 : len(row) + 2] == [*row, -1]) & (sides[0] > 0)
    check = tf.debugging.Assert(fits | (sides[0] == 0), [f"{wanted} Its shape is", shape], 8)
    with tf.control_dependencies([check]):
        return tf.reshape(values, [-1, *row])
