"""Runs the finder as a TensorFlow graph, from a request's bytes to a status and a crop."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from lface_tf.faces import quality
from lface_tf.faces.cells import grid, joined
from lface_tf.faces.decoding import decode_upright, kept_whole, try_decoding
from lface_tf.faces.finder import Finder, search_ratio
from lface_tf.faces.warping import Decoded
from lface_tf.formats import status

Tensors = dict[str, tf.Tensor]
_PIXELS, _FLOAT = tf.TensorSpec((None, None, 3), tf.uint8), tf.TensorSpec(())
_INTEGER, _POINT = tf.TensorSpec((), tf.int32), tf.TensorSpec((), tf.complex64)


class GraphOps:
    """TensorFlow under NumPy's names, and the rest of `offline.NumPyOps`."""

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
        return kept_whole(Decoded(_PIXELS, _FLOAT), _POINT, _FLOAT, _INTEGER, flag)(look)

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


def _network(layers: Any) -> Any:
    # As constants, the weights are laid out for the kernels once, and not for each photo.
    weights = [variable.numpy() for variable in layers.trainable_variables]
    fixed = [variable.numpy() for variable in layers.non_trainable_variables]

    @kept_whole(tf.TensorSpec((None, None, None, 3), tf.uint8))
    def run(views: tf.Tensor) -> tf.Tensor:
        count = tf.shape(views)[0]
        enough = tf.maximum(count, 2)  # As `runtime.at_least_two`, and for its reason.
        images = tf.cast(tf.reverse(tf.tile(views, [enough // count, 1, 1, 1]), [3]), tf.float32)
        outputs = layers.stateless_call(weights, fixed, images)[0]
        return joined(GraphOps(), outputs, enough)[:count]

    return run


def without_box(code: tf.Tensor | str, crop: tf.Tensor) -> Tensors:
    """The outputs of `served_finder` for a file that was not searched, or that showed no face."""
    ops = GraphOps()
    return {
        "status": tf.convert_to_tensor(code),
        "crop": crop,
        "box": tf.zeros(4),
        "several_faces": tf.constant(False),
        "shortfalls": tf.zeros(len(quality.LEAST), tf.bool),
        "empty": ops.any(quality.emptiness(ops, crop)),
    }


def served_finder(layers: Any, size: int) -> Any:
    """A function of one file's bytes and a flag. It never fails, and runs on the CPU.

    `layers` are the detector's, from `translate_detector`. If the flag is true, an image of `size`
    pixels a side is taken for an aligned crop, and is not searched.

    It gives `status`, which is never "low_quality"; `crop`, uint8 (size, size, 3); `box`;
    `several_faces`; `shortfalls`, which is true for each measure of `quality` that is too low; and
    `empty`, which is true for a crop that shows nothing.
    """
    ops = GraphOps()
    finder = Finder(ops, _network(layers), size)

    shape = (size, size, 3)

    def missed(code: tf.Tensor | str) -> Tensors:
        return without_box(code, tf.zeros(shape, tf.uint8))

    # As a function of its own, it costs a server nothing until a signature gets its first photo.
    @kept_whole(tf.TensorSpec((), tf.string), Decoded(_PIXELS, _FLOAT))
    def search(encoded: tf.Tensor, photo: Decoded) -> Tensors:
        face = finder.main_face(photo)

        def found() -> Tensors:
            aligned = finder.aligned(photo, face, lambda ratio: decode_upright(encoded, ratio))
            return {
                "status": tf.constant(status.OK),
                "crop": tf.ensure_shape(aligned.crop, shape),
                "box": face.box,
                "several_faces": face.several_faces,
                "shortfalls": quality.shortfalls(aligned.quality),
                "empty": ops.any(quality.emptiness(ops, aligned.crop)),
            }

        return tf.cond(face.found, found, lambda: missed(status.NO_FACE))

    @kept_whole(tf.TensorSpec((), tf.string), tf.TensorSpec((), tf.bool))
    def find(encoded: tf.Tensor, takes_crops: tf.Tensor) -> Tensors:
        with tf.device("CPU"):
            code, pixels, ratio = try_decoding(encoded, lambda sides: search_ratio(ops, sides))
            is_crop = takes_crops & (ratio == 1) & tf.reduce_all(tf.shape(pixels)[:2] == size)

            def read() -> Tensors:
                # With `ensure_shape` for `reshape`, Grappler takes every image for a crop.
                return tf.cond(
                    is_crop,
                    lambda: without_box(status.OK, tf.reshape(pixels, shape)),
                    lambda: search(encoded, Decoded(pixels, ratio)),
                )

            return tf.cond(code == status.OK, read, lambda: missed(code))

    return find
