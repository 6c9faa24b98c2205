"""Reads TFRecords with TensorFlow, and makes training batches of them.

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

from lface_tf.data.augment import DRAWS_SHAPE, augment, draw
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
        own = slice(context.input_pipeline_id * share, (context.input_pipeline_id + 1) * share)

        def read(step: np.int64) -> tuple[np.ndarray, np.ndarray]:
            rows = order[step * self.batch_size :][own]
            # The numbers are drawn for all workers, so that their count changes nothing.
            generator = np.random.default_rng([self.seed, epoch, int(step) + 1])
            draws = draw(generator, self.batch_size)
            try:
                return np.array(self.data.read(rows), object), draws[own]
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
