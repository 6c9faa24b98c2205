"""The requests that TF Serving replays before it takes traffic.

They are `PredictionLog` messages. Writing their four fields here spares every user the
tensorflow-serving-api package, which ties the TensorFlow version; a test parses them with it.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from lface_tf.formats.tfrecord import field, framed, map_entry
from lface_tf.storage import atomic_file

WARMUP = Path("assets.extra/tf_serving_warmup_requests")


def write_warmup(version: Path, requests: Mapping[str, Mapping[str, Any]]) -> None:
    """`requests` holds the inputs for each signature."""
    with atomic_file(version / WARMUP) as file:
        for signature, inputs in requests.items():
            request = field(1, field(3, signature.encode()))  # model_spec.signature_name
            for name, value in inputs.items():
                tensor = tf.make_tensor_proto(value)
                request += map_entry(2, name, tensor.SerializeToString())
            file.write(framed(field(6, field(1, request))))  # predict_log.request
