"""Finds and aligns a face inside a TensorFlow graph, from a request's bytes to a crop.

An export must give the crops of `numpy_backend`. So this file also decodes, turns and resizes an
image in TensorFlow operations, exactly as `formats.images` does with Pillow.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from lface_tf.faces import pixel_checks
from lface_tf.faces.align import ReducedPhoto
from lface_tf.faces.detect import FaceFinder, grid, join_outputs, search_ratio
from lface_tf.formats import images

MAX_SERVED_PIXELS = 16_000_000
MAX_SERVED_SIDE = 8192
# A JPEG's EXIF block is looked for within this many bytes of its start.
_EXIF_WITHIN = 1 << 17
_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_ORIENTATION_TAG = 0x0112
_RATIOS = (1, 2, 4, 8)
# Pillow weighs pixels in fixed point with this many steps. float64 holds the sums exactly.
_FIXED_POINT_ONE = float(1 << 22)

Tensors = dict[str, tf.Tensor]
_PIXELS, _FLOAT = tf.TensorSpec((None, None, 3), tf.uint8), tf.TensorSpec(())
_INTEGER, _POINT = tf.TensorSpec((), tf.int32), tf.TensorSpec((), tf.complex64)


def kept_whole(*signature: object) -> Callable[[Callable[..., Any]], Any]:
    """Makes a `tf.function` of which a server keeps and optimises one copy for all its calls."""
    return tf.function(
        None, signature or None, autograph=False, experimental_attributes={"_noinline": True}
    )


def served_finder(layers: Any, size: int) -> Any:
    """Builds the function that turns one file's bytes into a crop, on the CPU. It never fails.

    `layers` are the detector's Keras layers. The function's second argument is a flag: if it is
    true, an image of `size` pixels a side is taken as an aligned crop, and is not searched.

    It returns `status`, which is never "low_quality"; `crop`, uint8 (size, size, 3); `box`;
    `several_faces`; `defects`, which is true for each fault of `pixel_checks.LEAST` that the face
    has; and `empty`, which is true for a crop that shows nothing.
    """
    ops = GraphOps()
    finder = FaceFinder(ops, _network(layers), size)

    shape = (size, size, 3)

    def missed(code: tf.Tensor | str) -> Tensors:
        return without_box(code, tf.zeros(shape, tf.uint8))

    # As a function of its own, it costs a server nothing until a signature gets its first photo.
    @kept_whole(tf.TensorSpec((), tf.string), ReducedPhoto(_PIXELS, _FLOAT))
    def search(encoded: tf.Tensor, photo: ReducedPhoto) -> Tensors:
        face = finder.main_face(photo)

        def found() -> Tensors:
            aligned = finder.aligned(photo, face, lambda ratio: _decode_upright(encoded, ratio))
            return {
                "status": tf.constant(images.OK),
                "crop": tf.ensure_shape(aligned.crop, shape),
                "box": face.box,
                "several_faces": face.several_faces,
                "defects": pixel_checks.defects(aligned.quality),
                "empty": ops.any(pixel_checks.emptiness(ops, aligned.crop)),
            }

        return tf.cond(face.found, found, lambda: missed(images.NO_FACE))

    @kept_whole(tf.TensorSpec((), tf.string), tf.TensorSpec((), tf.bool))
    def find(encoded: tf.Tensor, takes_crops: tf.Tensor) -> Tensors:
        with tf.device("CPU"):
            code, pixels, ratio = _try_decoding(encoded, lambda sides: search_ratio(ops, sides))
            is_crop = takes_crops & (ratio == 1) & tf.reduce_all(tf.shape(pixels)[:2] == size)

            def read() -> Tensors:
                # With `ensure_shape` for `reshape`, Grappler takes every image for a crop.
                return tf.cond(
                    is_crop,
                    lambda: without_box(images.OK, tf.reshape(pixels, shape)),
                    lambda: search(encoded, ReducedPhoto(pixels, ratio)),
                )

            return tf.cond(code == images.OK, read, lambda: missed(code))

    return find


def without_box(code: tf.Tensor | str, crop: tf.Tensor) -> Tensors:
    """Returns the outputs of `served_finder` for a file in which no face was located."""
    ops = GraphOps()
    return {
        "status": tf.convert_to_tensor(code),
        "crop": crop,
        "box": tf.zeros(4),
        "several_faces": tf.constant(False),
        "defects": tf.zeros(len(pixel_checks.LEAST), tf.bool),
        "empty": ops.any(pixel_checks.emptiness(ops, crop)),
    }


def _network(layers: Any) -> Any:
    """Wraps YuNet's Keras layers as the `network` of a `FaceFinder`."""
    # As constants, the weights are laid out for the kernels once, and not for each photo.
    weights = [variable.numpy() for variable in layers.trainable_variables]
    fixed = [variable.numpy() for variable in layers.non_trainable_variables]

    @kept_whole(tf.TensorSpec((None, None, None, 3), tf.uint8))
    def run(views: tf.Tensor) -> tf.Tensor:
        count = tf.shape(views)[0]
        enough = tf.maximum(count, 2)  # `runtime.at_least_two` says why.
        images = tf.cast(tf.reverse(tf.tile(views, [enough // count, 1, 1, 1]), [3]), tf.float32)
        outputs = layers.stateless_call(weights, fixed, images)[0]
        return join_outputs(GraphOps(), outputs, enough)[:count]

    return run


def decode_image(encoded: tf.Tensor, size: int, stretch: bool = True) -> tf.Tensor:
    """Decodes a JPEG or PNG to upright uint8 (size, size, 3).

    Any other file is an error, and so is one past the limits. Without `stretch`, so is an image of
    another size.
    """
    fits = _within(_sides(encoded), MAX_SERVED_PIXELS, MAX_SERVED_SIDE)
    limit = f"An image may have {MAX_SERVED_PIXELS} pixels, and {MAX_SERVED_SIDE} a side, at most."
    with tf.control_dependencies([tf.debugging.Assert(fits, [limit])]):
        image = _decode_over_white(encoded, lambda: decode_pixels(encoded))
    if stretch:
        return resize(_upright(image, encoded), size)
    wanted = (
        f"This export has no detector, so it takes aligned crops of {size} by {size} pixels. "
        "To send photos, export the model with --detector=yunet."
    )
    is_crop = tf.reduce_all(tf.shape(image)[:2] == size)
    with tf.control_dependencies([tf.debugging.Assert(is_crop, [wanted])]):
        return tf.reshape(_upright(image, encoded), (size, size, 3))


def decode_pixels(encoded: tf.Tensor, ratio: int = 1) -> tf.Tensor:
    """Decodes a JPEG, or an opaque PNG, to uint8 RGB, with the same transform as Pillow."""
    return tf.io.decode_jpeg(encoded, channels=3, ratio=ratio, dct_method="INTEGER_ACCURATE")


def resize(image: tf.Tensor, size: int) -> tf.Tensor:
    """Stretches uint8 (height, width, 3) to (size, size, 3), bit for bit as Pillow does.

    `tf.image.resize` differs by a grey level here and there, which is enough to make served
    embeddings disagree with offline ones.
    """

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
    weights = tf.floor(weights / tf.reduce_sum(weights, 1, keepdims=True) * _FIXED_POINT_ONE + 0.5)
    mixed = tf.tensordot(weights, tf.cast(image, tf.float64), 1)
    return tf.cast(tf.clip_by_value(tf.floor(mixed / _FIXED_POINT_ONE + 0.5), 0, 255), tf.uint8)


def _try_decoding(
    encoded: tf.Tensor, ratio_for: Callable[[tf.Tensor], tf.Tensor]
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns a status, an upright image and its ratio. It never fails.

    The image is blank unless the status is ok. `ratio_for` says, from a JPEG's two sides, by how
    much to reduce it.
    """

    def failure(code: str) -> tuple[tf.Tensor, ...]:
        return tf.constant(code), tf.zeros((1, 1, 3), tf.uint8), tf.constant(1.0)

    def attempt(encoded: tf.Tensor) -> tuple[tf.Tensor, ...]:
        sides = _sides(encoded)
        ratio = tf.where(_is_jpeg(encoded), ratio_for(tf.cast(sides, tf.float32)), 1.0)
        short = tf.strings.length(encoded) <= images.MAX_BYTES

        def decoded() -> tuple[tf.Tensor, ...]:
            image = _decode_over_white(encoded, lambda: _decode_reduced(encoded, ratio))
            return tf.constant(images.OK), image, ratio

        fits = short & _within(sides, images.MAX_PIXELS, images.MAX_SIDE)
        return tf.cond(fits, decoded, lambda: failure(images.TOO_LARGE))

    # A graph has no `try`, but a dataset can drop the element that fails. Read by `reduce`, it
    # would be optimised afresh for each photo, which takes longer than finding the face.
    attempts = tf.data.Dataset.from_tensors(encoded).map(attempt).ignore_errors()
    unreadable = tf.data.Dataset.from_tensors(failure(images.UNREADABLE))
    code, image, ratio = attempts.concatenate(unreadable).take(1).get_single_element()
    return code, _upright(image, encoded), ratio


def _decode_upright(jpeg: tf.Tensor, ratio: tf.Tensor) -> tf.Tensor:
    """Decodes a JPEG that is known to be sound, reduced by a `ratio` of 1, 2, 4 or 8."""
    return _upright(_decode_reduced(jpeg, ratio), jpeg)


def _decode_reduced(jpeg: tf.Tensor, ratio: tf.Tensor) -> tf.Tensor:
    choice = tf.argmax(ratio == _RATIOS, output_type=tf.int32)
    return tf.switch_case(choice, [functools.partial(decode_pixels, jpeg, r) for r in _RATIOS])


def _decode_over_white(encoded: tf.Tensor, decode_jpeg: Callable[[], tf.Tensor]) -> tf.Tensor:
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
    """Returns the two sides that the file's header declares."""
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
def _upright(image: tf.Tensor, encoded: tf.Tensor) -> tf.Tensor:
    """Turns a decoded image by its file's EXIF orientation, which TensorFlow ignores."""
    marker = tf.where(_is_jpeg(encoded), b"Exif\0\0", b"eXIf")
    # A PNG may have it after the pixels.
    reach = tf.where(_is_jpeg(encoded), _EXIF_WITHIN, images.MAX_BYTES)
    parts = tf.strings.split(tf.strings.substr(encoded, 0, reach), marker, maxsplit=1)
    exif = tf.strings.substr(parts[-1], 0, _EXIF_WITHIN)
    return tf.cond(tf.size(parts) > 1, lambda: _apply_orientation(image, exif), lambda: image)


def _apply_orientation(image: tf.Tensor, exif: tf.Tensor) -> tf.Tensor:
    """Finds the orientation in the first directory of `exif`, and applies it."""
    data = tf.cast(tf.io.decode_raw(exif, tf.uint8), tf.int64)
    magic = tf.strings.substr(exif, 0, 4)
    little = magic == b"II*\0"
    directory = _read_integers(data, tf.constant(4, tf.int64), 4, little)
    count = _read_integers(data, directory, 2, little)
    entries = directory + 2 + 12 * tf.range(tf.where(little | (magic == b"MM\0*"), count, 0))
    entries = tf.boolean_mask(entries, _read_integers(data, entries, 2, little) == _ORIENTATION_TAG)
    orientation = tf.reduce_sum(_read_integers(data, entries[:1] + 8, 2, little))

    def among(*values: int) -> tf.Tensor:
        return tf.reduce_any(orientation == tf.constant(values, tf.int64))

    turned = tf.transpose(image, tf.where(among(5, 6, 7, 8), [1, 0, 2], [0, 1, 2]))
    axes = tf.where(tf.stack([among(3, 4, 7, 8), among(2, 3, 6, 7)]))[:, 0]
    return tf.ensure_shape(tf.reverse(turned, axes), (None, None, 3))


def _read_integers(data: tf.Tensor, starts: tf.Tensor, width: int, little: tf.Tensor) -> tf.Tensor:
    """Reads unsigned integers of `width` bytes. Past the end of `data`, they are zero."""
    offsets = tf.range(width, dtype=tf.int64)
    places = tf.minimum(starts[..., None] + offsets, tf.size(data, tf.int64))
    shifts = 8 * tf.where(little, offsets, width - 1 - offsets)
    return tf.reduce_sum(
        tf.bitwise.left_shift(tf.gather(tf.pad(data, [[0, 1]]), places), shifts), -1
    )


class GraphOps:
    """The array operations that `detect` is written in, on TensorFlow. `NumPyOps` is its twin."""

    def __init__(self) -> None:
        self.abs, self.exp, self.sqrt = tf.abs, tf.exp, tf.sqrt
        self.real, self.imag, self.conj = tf.math.real, tf.math.imag, tf.math.conj
        self.maximum, self.minimum, self.clip = tf.maximum, tf.minimum, tf.clip_by_value
        self.max, self.min, self.any = tf.reduce_max, tf.reduce_min, tf.reduce_any
        self.sum, self.mean, self.std = tf.reduce_sum, tf.reduce_mean, tf.math.reduce_std
        self.stack, self.concatenate = tf.stack, tf.concat
        self.reshape, self.transpose = tf.reshape, tf.transpose
        self.arange, self.argmax, self.where = tf.range, tf.argmax, tf.where
        self.cond, self.while_loop = tf.cond, tf.while_loop
        self.sample = _sample

    def complex(self, x: Any, y: Any = 0.0) -> tf.Tensor:
        return tf.complex(self.floats(x), self.floats(y))

    def floats(self, values: Any) -> tf.Tensor:
        return tf.cast(values, tf.float32)

    def nearest(self, value: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.round(value), tf.int32)

    def rows(self, array: tf.Tensor) -> tf.Tensor:
        return tf.range(tf.shape(array)[0])

    def take(self, array: Any, places: Any, axis: int) -> tf.Tensor:
        return tf.gather(array, places, axis=axis)

    def full_like(self, array: tf.Tensor, value: int) -> tf.Tensor:
        return tf.fill(tf.shape(array), tf.constant(value, array.dtype))

    def count_nonzero(self, mask: tf.Tensor) -> tf.Tensor:
        return tf.math.count_nonzero(mask, dtype=tf.int32)

    def flatnonzero(self, mask: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.where(mask), [-1])

    def top_values(self, rows: tf.Tensor, count: int) -> tf.Tensor:
        return tf.math.top_k(rows, count, sorted=False)[0]

    def top_places(self, values: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        return tf.math.top_k(values, count)[1]

    def shared(self, look: Callable[..., Any]) -> Any:
        flag = tf.TensorSpec((), tf.bool)
        return kept_whole(ReducedPhoto(_PIXELS, _FLOAT), _POINT, _FLOAT, _INTEGER, flag)(look)

    def grid(self, side: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return grid(self, side)

    def sides(self, pixels: tf.Tensor) -> list[tf.Tensor]:
        return tf.unstack(self.floats(tf.shape(pixels)))[1::-1]


@kept_whole(_PIXELS, _POINT, _POINT, _INTEGER, _INTEGER)
def _sample(
    pixels: tf.Tensor, corner: tf.Tensor, step: tf.Tensor, size: tf.Tensor, samples: tf.Tensor
) -> tf.Tensor:
    first = corner + step * (0.5 + 0.5j) - (0.5 + 0.5j)  # TensorFlow's pixel centres are whole.
    a, b = tf.math.real(step), tf.math.imag(step)
    sampled = tf.raw_ops.ImageProjectiveTransformV3(
        images=pixels[None],
        transforms=[tf.stack([a, -b, tf.math.real(first), b, a, tf.math.imag(first), 0.0, 0.0])],
        output_shape=[size * samples] * 2,
        fill_value=0.0,
        interpolation="BILINEAR",
    )
    rows = tf.reduce_sum(tf.cast(tf.reshape(sampled, (size, samples, -1)), tf.int32), 1)
    sums = tf.reduce_sum(tf.reshape(rows, (size, size, samples, 3)), 2)
    count = samples * samples
    return tf.cast((sums + count // 2) // count, tf.uint8)
