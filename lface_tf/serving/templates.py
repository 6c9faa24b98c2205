"""From crops to embeddings and templates, as a graph that every format of export holds."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from lface_tf.faces.resizing import resize
from lface_tf.recognition.model import LoadedModel

Tensors = dict[str, tf.Tensor]


def templates_of(
    pixels: tf.Tensor, model: LoadedModel, embedder: Any, appearance: Any, cohort: Mapping[str, Any]
) -> Tensors:
    """`embedding`, `vector` and `offset` of uint8 crops.

    `embedder`, `appearance` and `cohort` are the graphs and the arrays that the export holds for
    the model, for its second model and for its calibration.
    """
    calibration = model.calibration
    if calibration and calibration.needs_features and not model.appearance:
        embeddings, features = embedder.describe(pixels)
    else:
        embeddings, features = embedder.embed(pixels), None
    if model.appearance:
        side, resized = model.appearance.info.spec.image_size, pixels
        if side != model.info.spec.image_size:
            resized = tf.map_fn(lambda crop: resize(crop, side), pixels)
        features = appearance.describe(resized)[1]
    vectors, offsets = tf.identity(embeddings), tf.zeros(tf.shape(pixels)[:1])
    if calibration:
        vectors, offsets = calibration.cohort.apply(keras.ops, cohort, embeddings, features)
    return {"embedding": embeddings, "vector": vectors, "offset": offsets}
