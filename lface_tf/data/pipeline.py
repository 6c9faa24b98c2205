"""Reads TFRecords with TensorFlow, and makes augmented training batches of them.

A batch's images and their augmentation depend only on the seed, the epoch and the step. So a run
resumes exactly, and gives the same batches on any number of workers.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

import joblib
import numpy as np
import tensorflow as tf

from lface_tf.data.prepared import PreparedData
from lface_tf.errors import LfaceError
from lface_tf.faces.served import decode_pixels, resize
from lface_tf.formats.archives import AFTER, BEFORE, IMAGE, LABEL
from lface_tf.formats.images import Spans

_MAX_BATCHES_AT_ONCE = 16


@dataclasses.dataclass(frozen=True)
class Batches:
    """Makes the batches of each epoch from `rows` of prepared data. It drops a last, partial batch.

    The people of `rows` are labelled from 0, in the order of their stored labels.
    """

    data: PreparedData
    rows: np.ndarray
    image_size: int
    batch_size: int
    seed: int = 0
    augment: str = "none"
    _failures: list[Exception] = dataclasses.field(default_factory=list, init=False)

    @functools.cached_property
    def _labels(self) -> np.ndarray:
        """Maps each stored label to the label that is trained on."""
        present = np.bincount(self.data.index["label"][self.rows]) > 0
        return np.cumsum(present, dtype=np.int32) - 1

    @contextlib.contextmanager
    def reporting_damage(self) -> Iterator[None]:
        """Raises the error of a failed read, in place of the graph error that it causes."""
        try:
            yield
        except tf.errors.OpError:
            if self._failures:
                raise self._failures[0] from None
            raise

    @property
    def steps_per_epoch(self) -> int:
        return len(self.rows) // self.batch_size

    def order(self, epoch: int, sampling_weights: np.ndarray | None = None) -> np.ndarray:
        """Returns the epoch's rows: each one once, or as many drawn by their classes' weights."""
        generator = np.random.default_rng([self.seed, epoch])
        if sampling_weights is None:
            return generator.permutation(self.rows)
        labels = self._labels[self.data.index["label"][self.rows]]
        weights = sampling_weights[labels].astype(np.float64)
        return generator.choice(self.rows, len(self.rows), p=weights / weights.sum())

    def epoch(
        self,
        epoch: int,
        first_step: int = 0,
        context: tf.distribute.InputContext | None = None,
        sampling_weights: np.ndarray | None = None,
    ) -> tf.data.Dataset:
        """Returns (pixels, labels) for one replica at a time. A worker reads only its share."""
        context = context or tf.distribute.InputContext()
        order = self.order(epoch, sampling_weights)
        share = self.batch_size // context.num_input_pipelines
        this_worker = slice(
            context.input_pipeline_id * share, (context.input_pipeline_id + 1) * share
        )

        def read(step: np.int64) -> tuple[np.ndarray, np.ndarray]:
            rows = order[step * self.batch_size :][this_worker]
            # The numbers are drawn for all workers, so that their count changes nothing.
            generator = np.random.default_rng([self.seed, epoch, int(step) + 1])
            draws = draw(generator, self.batch_size)
            try:
                return np.array(self.data.read(rows), object), draws[this_worker]
            except (LfaceError, OSError) as error:
                self._failures.append(error)
                raise

        def load(step: tf.Tensor) -> tuple[tf.Tensor, ...]:
            records, draws = tf.numpy_function(read, [step], [tf.string, tf.float32], False)
            encoded, labels = parse(tf.reshape(records, [share]))
            images = tf.map_fn(self._decode, encoded, fn_output_signature=tf.uint8)
            pixels = augment(images, tf.reshape(draws, [share, *DRAWS_SHAPE]), self.augment)
            return pixels, tf.gather(self._labels, labels)

        replica_share = context.get_per_replica_batch_size(self.batch_size)
        return untuned(
            tf.data.Dataset.range(first_step, self.steps_per_epoch)
            .map(load, num_parallel_calls=min(joblib.cpu_count(), _MAX_BATCHES_AT_ONCE))
            .rebatch(replica_share, drop_remainder=True)
            .prefetch(2 * share // replica_share)
        )

    def _decode(self, encoded: tf.Tensor) -> tf.Tensor:
        size, image = self.image_size, decode_pixels(encoded)
        if size != self.data.manifest.image_size:
            image = resize(image, size)
        return tf.ensure_shape(image, (size, size, 3))


def read_pixels(data: PreparedData, rows: np.ndarray, size: int) -> np.ndarray:
    """Returns the images at `rows`, with no augmentation, as uint8 (rows, size, size, 3)."""
    with tf.device("CPU"):
        images = map(decode_pixels, parse(data.read(rows))[0].numpy())
        fits = size == data.manifest.image_size
        return np.stack([image if fits else resize(image, size) for image in images])


def parse(records: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the encoded images and the labels of serialised examples."""
    layout = {IMAGE: tf.string, LABEL: tf.int64}
    parsed = tf.io.parse_example(
        records, {name: tf.io.FixedLenFeature((), dtype) for name, dtype in layout.items()}
    )
    return parsed[IMAGE], parsed[LABEL]


def untuned(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Turns off tf.data's autotuner, which can take a minute to stop."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def scan_tfrecords(path: Path) -> Iterator[tuple[int, Spans]]:
    """Yields the label and the place of each image in an uncompressed TFRecord file."""
    position = 0
    try:
        for records in untuned(tf.data.TFRecordDataset(str(path)).batch(256)).as_numpy_iterator():
            images, labels = parse(records)
            for record, image, label in zip(records, images.numpy(), labels.numpy(), strict=True):
                start = position + BEFORE + record.find(image)
                yield int(label), ((start, len(image)),)
                position += BEFORE + len(record) + AFTER
    except tf.errors.InvalidArgumentError:
        raise LfaceError(f"{path}: a record lacks '{IMAGE}' or '{LABEL}'.") from None
    except tf.errors.DataLossError:
        raise LfaceError(f"{path} is truncated, compressed or not a TFRecord file.") from None
    if position != path.stat().st_size:
        raise LfaceError(f"{path} is truncated after byte {position:,}.")


# Augmentation, as a function of the random numbers that `draw` gives.
#
# `flip` mirrors half of the faces. `light` also shifts each face a little, and changes its contrast
# and brightness. `strong` then gives some faces the further changes that AdaFace and CVLface train
# with: colour, grey, low resolution, cropping and erasing.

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
