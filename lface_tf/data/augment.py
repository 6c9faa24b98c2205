"""Augments a batch of faces, as a function of random numbers that the caller draws.

`flip` mirrors half of the faces. `light` also shifts each face a little, and changes its contrast
and brightness. `strong` then gives some faces the further changes that AdaFace and CVLface train
with: colour, grey, low resolution, cropping and erasing.
"""

import numpy as np
import tensorflow as tf

_MAX_SHIFT = 1 / 32  # This is a share of the side.
_MAX_CONTRAST, _MAX_BRIGHTNESS = 0.2, 20.0
_MAX_COLOUR_CHANGE = 0.5
_LUMINANCE = (0.299, 0.587, 0.114)
# A face is shrunk to a fifth of its side at the least, and never to under 16 px.
_LOWEST_SHARE, _LOWEST_SIDE = 0.2, 16
# These are shares of each side of the face.
_CROPPED_SIDES, _ERASED_SIDES = (0.45, 1.0), (0.15, 0.5)

# A face has one row of five random numbers for the light changes, and one for each strong change.
DRAWS_SHAPE = (6, 5)


def draw(generator: np.random.Generator, faces: int) -> np.ndarray:
    """The random numbers for a batch: float32 (faces, *DRAWS_SHAPE), from -1 to 1."""
    rows, columns = DRAWS_SHAPE
    return generator.uniform(-1, 1, (rows, faces, columns)).astype(np.float32).swapaxes(0, 1)


def augment(images: tf.Tensor, draws: tf.Tensor, kind: str) -> tf.Tensor:
    """Turns uint8 (faces, size, size, 3) into float32 pixels from 0 to 255."""
    if kind == "none":
        return tf.cast(images, tf.float32)
    light = draws[:, 0]
    mirrored = _mirror(images, light)
    if kind == "flip":
        return tf.cast(mirrored, tf.float32)
    pixels = _contrast_and_brightness(_shift(mirrored, light), light)
    if kind == "light":
        return pixels
    chances = {_recolour: 0.2, _grey: 0.1, _lower_resolution: 0.2, _crop: 0.2, _erase: 0.1}
    for row, (change, chance) in enumerate(chances.items(), 1):
        uniform = (draws[:, row] + 1) / 2
        chosen = tf.where(uniform[:, 0] < chance)
        changed = change(tf.gather_nd(pixels, chosen), tf.gather_nd(uniform[:, 1:], chosen))
        pixels = tf.tensor_scatter_nd_update(pixels, chosen, changed)
    return pixels


def _mirror(images: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
    chosen = tf.where(draws[:, 0] < 0)
    mirrored = tf.reverse(tf.gather_nd(images, chosen), [2])
    return tf.tensor_scatter_nd_update(images, chosen, mirrored)


def _shift(images: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
    size = images.shape[1]
    shifts = tf.cast(tf.round(draws[:, 1:3, None] * (_MAX_SHIFT * size)), tf.int32)
    rows, columns = tf.unstack(tf.clip_by_value(tf.range(size) + shifts, 0, size - 1), axis=1)
    return tf.gather(tf.gather(images, rows, batch_dims=1), columns, axis=2, batch_dims=1)


def _contrast_and_brightness(images: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
    gain = 1 + _MAX_CONTRAST * draws[:, 3:4]
    lift = 127.5 * (1 - gain) + _MAX_BRIGHTNESS * draws[:, 4:5]
    # TensorFlow broadcasts over two axes much faster than over four.
    flat = tf.reshape(tf.cast(images, tf.float32), (images.shape[0], -1))
    return tf.reshape(tf.clip_by_value(flat * gain + lift, 0, 255), images.shape)


# Each strong change takes float32 faces, and four numbers from 0 to 1 for each face.


def _recolour(pixels: tf.Tensor, uniform: tf.Tensor) -> tf.Tensor:
    """Scales the saturation, the contrast and the brightness, each by its own factor."""
    factors = 1 + _MAX_COLOUR_CHANGE * (2 * uniform[:, :3, None, None, None] - 1)
    saturation, contrast, brightness = tf.unstack(factors, axis=1)
    grey = _luminance(pixels)
    mean = tf.reduce_mean(grey, (1, 2), keepdims=True)
    pixels = grey + saturation * (pixels - grey)
    return tf.clip_by_value(brightness * (mean + contrast * (pixels - mean)), 0, 255)


def _grey(pixels: tf.Tensor, uniform: tf.Tensor) -> tf.Tensor:
    return tf.clip_by_value(tf.concat([_luminance(pixels)] * 3, axis=3), 0, 255)


def _luminance(pixels: tf.Tensor) -> tf.Tensor:
    return tf.tensordot(pixels, tf.constant(_LUMINANCE)[:, None], 1)


def _lower_resolution(pixels: tf.Tensor, uniform: tf.Tensor) -> tf.Tensor:
    """Shrinks each face to a side of its own, and enlarges it again."""
    size = pixels.shape[1]
    lowest = min(max(_LOWEST_SHARE * size, _LOWEST_SIDE), size)
    sides = tf.cast(lowest + uniform[:, 0] * (size - lowest), tf.int32)

    def shrink_and_enlarge(face_and_side: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        face, side = face_and_side
        return tf.image.resize(tf.image.resize(face, (side, side), "area"), (size, size))

    one_face = tf.TensorSpec(pixels.shape[1:], tf.float32)
    blurred = tf.map_fn(shrink_and_enlarge, (pixels, sides), fn_output_signature=one_face)
    return tf.clip_by_value(blurred, 0, 255)


def _crop(pixels: tf.Tensor, uniform: tf.Tensor) -> tf.Tensor:
    """Blacks out all but a rectangle. What is left stays in place, so the face stays aligned."""
    return pixels * _rectangles(pixels.shape[1], uniform, *_CROPPED_SIDES)


def _erase(pixels: tf.Tensor, uniform: tf.Tensor) -> tf.Tensor:
    return pixels * (1 - _rectangles(pixels.shape[1], uniform, *_ERASED_SIDES))


def _rectangles(size: int, uniform: tf.Tensor, shortest: float, longest: float) -> tf.Tensor:
    """Masks (faces, size, size, 1) that are 1 inside a random rectangle, and 0 outside it."""
    sides = shortest + (longest - shortest) * uniform[:, :2, None]
    starts = (1 - sides) * uniform[:, 2:, None]
    centres = (tf.range(size, dtype=tf.float32) + 0.5) / size
    inside = tf.cast((starts <= centres) & (centres < starts + sides), tf.float32)
    return inside[:, 0, :, None, None] * inside[:, 1, None, :, None]
