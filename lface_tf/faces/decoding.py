"""Decodes a request's image inside the graph, as `formats.images` does outside it."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from lface_tf.faces.resizing import resize
from lface_tf.formats import images, status

MAX_SERVED_PIXELS = 16_000_000
MAX_SERVED_SIDE = 8192
_EXIF_WITHIN = 1 << 17
_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_ORIENTATION_TAG = 0x0112
_RATIOS = (1, 2, 4, 8)


def kept_whole(*signature: object) -> Callable[[Callable[..., Any]], Any]:
    """For a function of which a server holds and optimises one copy, however often it is called."""
    return tf.function(
        None, signature or None, autograph=False, experimental_attributes={"_noinline": True}
    )


def decode_pixels(encoded: tf.Tensor, ratio: int = 1) -> tf.Tensor:
    """A JPEG, or an opaque PNG, as uint8 RGB. The accurate transform is the one Pillow uses."""
    return tf.io.decode_jpeg(encoded, channels=3, ratio=ratio, dct_method="INTEGER_ACCURATE")


def decode_image(encoded: tf.Tensor, size: int, stretch: bool = True) -> tf.Tensor:
    """Upright uint8 (size, size, 3). Anything but a JPEG or PNG within the limits is an error.

    Without `stretch`, so is an image of another size.
    """
    fits = _within(_sides(encoded), MAX_SERVED_PIXELS, MAX_SERVED_SIDE)
    limit = f"An image may have {MAX_SERVED_PIXELS} pixels, and {MAX_SERVED_SIDE} a side, at most."
    with tf.control_dependencies([tf.debugging.Assert(fits, [limit])]):
        image = _as_shown(encoded, lambda: decode_pixels(encoded))
    if stretch:
        return resize(_turned(image, encoded), size)
    wanted = (
        f"This export has no detector, so it takes aligned crops of {size} by {size} pixels. "
        "To send photos, export the model with --detector=yunet."
    )
    is_crop = tf.reduce_all(tf.shape(image)[:2] == size)
    with tf.control_dependencies([tf.debugging.Assert(is_crop, [wanted])]):
        return tf.reshape(_turned(image, encoded), (size, size, 3))


def decode_upright(jpeg: tf.Tensor, ratio: tf.Tensor) -> tf.Tensor:
    """A JPEG that is known to be sound, reduced by a `ratio` of 1, 2, 4 or 8."""
    return _turned(_reduced(jpeg, ratio), jpeg)


def try_decoding(
    encoded: tf.Tensor, ratio_for: Callable[[tf.Tensor], tf.Tensor]
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """A status; an upright image, blank unless that is ok; and its ratio. It never fails.

    `ratio_for` says, from a JPEG's two sides, by how much to reduce it.
    """

    def failure(code: str) -> tuple[tf.Tensor, ...]:
        return tf.constant(code), tf.zeros((1, 1, 3), tf.uint8), tf.constant(1.0)

    def attempt(encoded: tf.Tensor) -> tuple[tf.Tensor, ...]:
        sides = _sides(encoded)
        ratio = tf.where(_is_jpeg(encoded), ratio_for(tf.cast(sides, tf.float32)), 1.0)
        short = tf.strings.length(encoded) <= images.MAX_BYTES

        def decoded() -> tuple[tf.Tensor, ...]:
            image = _as_shown(encoded, lambda: _reduced(encoded, ratio))
            return tf.constant(status.OK), image, ratio

        fits = short & _within(sides, images.MAX_PIXELS, images.MAX_SIDE)
        return tf.cond(fits, decoded, lambda: failure(status.TOO_LARGE))

    # A graph has no `try`, but a dataset can drop the element that fails. Read by `reduce`, it
    # would be optimised afresh for each photo, which takes longer than finding the face.
    attempts = tf.data.Dataset.from_tensors(encoded).map(attempt).ignore_errors()
    unreadable = tf.data.Dataset.from_tensors(failure(status.UNREADABLE))
    code, image, ratio = attempts.concatenate(unreadable).take(1).get_single_element()
    return code, _turned(image, encoded), ratio


def _reduced(jpeg: tf.Tensor, ratio: tf.Tensor) -> tf.Tensor:
    choice = tf.argmax(ratio == _RATIOS, output_type=tf.int32)
    return tf.switch_case(choice, [functools.partial(decode_pixels, jpeg, r) for r in _RATIOS])


def _as_shown(encoded: tf.Tensor, decode_jpeg: Callable[[], tf.Tensor]) -> tf.Tensor:
    def over_white() -> tf.Tensor:
        colours, opacity = tf.split(tf.io.decode_png(encoded, channels=4), [3, 1], 2)
        ink = tf.cast(255 - colours, tf.uint16) * tf.cast(opacity, tf.uint16)
        return 255 - tf.cast((ink + 127) // 255, tf.uint8)

    return tf.cond(_is_jpeg(encoded), decode_jpeg, over_white)


def _is_jpeg(encoded: tf.Tensor) -> tf.Tensor:
    return tf.strings.substr(encoded, 0, 3) == b"\xff\xd8\xff"


def _within(sides: tf.Tensor, pixels: int, side: int) -> tf.Tensor:
    return (tf.reduce_max(sides) <= side) & (tf.reduce_prod(sides) <= pixels)


def _sides(encoded: tf.Tensor) -> tf.Tensor:
    """The two that the file declares."""
    is_png = tf.strings.substr(encoded, 0, 16) == _PNG_START
    known = tf.debugging.Assert(_is_jpeg(encoded) | is_png, ["Each image must be a JPEG or a PNG."])

    def png_sides() -> tf.Tensor:
        declared = tf.strings.substr(encoded, 16, 8)
        return tf.cast(tf.io.decode_raw(declared, tf.int32, little_endian=False), tf.int64)

    with tf.control_dependencies([known]):
        return tf.cond(
            _is_jpeg(encoded),
            lambda: tf.image.extract_jpeg_shape(encoded, tf.int64)[:2],
            png_sides,
        )


@kept_whole(tf.TensorSpec((None, None, 3), tf.uint8), tf.TensorSpec((), tf.string))
def _turned(image: tf.Tensor, encoded: tf.Tensor) -> tf.Tensor:
    marker = tf.where(_is_jpeg(encoded), b"Exif\0\0", b"eXIf")
    # A PNG may have it after the pixels.
    reach = tf.where(_is_jpeg(encoded), _EXIF_WITHIN, images.MAX_BYTES)
    parts = tf.strings.split(tf.strings.substr(encoded, 0, reach), marker, maxsplit=1)
    exif = tf.strings.substr(parts[-1], 0, _EXIF_WITHIN)
    return tf.cond(tf.size(parts) > 1, lambda: _upright(image, exif), lambda: image)


def _integers(data: tf.Tensor, starts: tf.Tensor, width: int, little: tf.Tensor) -> tf.Tensor:
    """Unsigned integers of `width` bytes. Past the end of `data` they read as zeros."""
    offsets = tf.range(width, dtype=tf.int64)
    places = tf.minimum(starts[..., None] + offsets, tf.size(data, tf.int64))
    shifts = 8 * tf.where(little, offsets, width - 1 - offsets)
    return tf.reduce_sum(
        tf.bitwise.left_shift(tf.gather(tf.pad(data, [[0, 1]]), places), shifts), -1
    )


def _upright(image: tf.Tensor, exif: tf.Tensor) -> tf.Tensor:
    """Applies the orientation in the first directory of `exif`, which TensorFlow ignores."""
    data = tf.cast(tf.io.decode_raw(exif, tf.uint8), tf.int64)
    magic = tf.strings.substr(exif, 0, 4)
    little = magic == b"II*\0"
    directory = _integers(data, tf.constant(4, tf.int64), 4, little)
    count = _integers(data, directory, 2, little)
    entries = directory + 2 + 12 * tf.range(tf.where(little | (magic == b"MM\0*"), count, 0))
    entries = tf.boolean_mask(entries, _integers(data, entries, 2, little) == _ORIENTATION_TAG)
    orientation = tf.reduce_sum(_integers(data, entries[:1] + 8, 2, little))

    def among(*values: int) -> tf.Tensor:
        return tf.reduce_any(orientation == tf.constant(values, tf.int64))

    turned = tf.transpose(image, tf.where(among(5, 6, 7, 8), [1, 0, 2], [0, 1, 2]))
    axes = tf.where(tf.stack([among(3, 4, 7, 8), among(2, 3, 6, 7)]))[:, 0]
    return tf.ensure_shape(tf.reverse(turned, axes), (None, None, 3))
