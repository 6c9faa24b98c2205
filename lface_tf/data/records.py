"""Reads TFRecords of faces, ours or arcface-tf2's."""

from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from lface_tf.errors import LfaceError
from lface_tf.formats.recordio import Spans
from lface_tf.formats.tfrecord import AFTER, BEFORE, IMAGE, LABEL


def scan_tfrecords(path: Path) -> Iterator[tuple[int, Spans]]:
    """Each label, and where its image lies in an uncompressed TFRecord file."""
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


def parse(records: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Encoded images and labels."""
    layout = {IMAGE: tf.string, LABEL: tf.int64}
    parsed = tf.io.parse_example(
        records, {name: tf.io.FixedLenFeature((), dtype) for name, dtype in layout.items()}
    )
    return parsed[IMAGE], parsed[LABEL]


def untuned(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Without the autotuner, which can take a minute to stop: see `training.autotuner`."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)
