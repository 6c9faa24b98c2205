"""A run's export beside its Keras model's own compiled call: serving_speed.py RUN."""

import os
import sys
from pathlib import Path

import numpy as np
from timing import interleaved, report

from lface_tf.runtime import start_tensorflow

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # As the Compose file has it.
start_tensorflow()
import tensorflow as tf  # noqa: E402

from lface_tf import load_model  # noqa: E402
from lface_tf.models.record import versions  # noqa: E402

model = load_model(sys.argv[1])
export = tf.saved_model.load(str(versions(Path(sys.argv[1], "export"))[-1]))
size = model.info.image_size


@tf.function
def keras_call(pixels: tf.Tensor) -> tf.Tensor:
    embeddings = model.backbone(pixels, training=False)
    if model.info.mirror:
        embeddings += model.backbone(pixels[:, :, ::-1], training=False)
    return embeddings


def measure(batch: int, calls: int) -> None:
    pixels = tf.constant(
        np.random.default_rng(0).integers(256, size=(batch, size, size, 3)), "uint8"
    )
    files, floats = (
        tf.stack([tf.io.encode_jpeg(image) for image in pixels]),
        tf.cast(pixels, "float32"),
    )
    contenders = {
        "export": lambda: export.signatures["embed_pixels"](pixels=pixels),
        "Keras": lambda: keras_call(floats),
        "export from JPEG": lambda: export.signatures["serving_default"](image_bytes=files),
    }
    seconds = interleaved(contenders, 20, calls)
    report(f"batch {batch}", seconds, batch)
    print(
        "  ms a call:", {name: round(1e3 * float(np.median(s)), 2) for name, s in seconds.items()}
    )


measure(1, 40)
measure(64, 3)
