"""The network from pixels to a unit embedding."""

import hashlib
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from lface_tf.backbones import build_backbone
from lface_tf.errors import LfaceError
from lface_tf.runs.spec import EmbedderSpec
from lface_tf.runtime import at_least_two
from lface_tf.storage import open_arrays

BATCH = 64


def new_backbone(spec: EmbedderSpec) -> keras.Model:
    return build_backbone(spec.backbone, spec.image_size, spec.embedding_size)


def named_variables(prefix: str, layer: keras.Layer) -> dict[str, keras.Variable]:
    """Variables under names that are the same in every process."""
    return {"/".join([prefix, *v.path.split("/")[-2:]]): v for v in layer.variables}


def load_backbone_weights(backbone: keras.Model, checkpoint: Path) -> None:
    with open_arrays(checkpoint) as arrays:
        for name, variable in named_variables("backbone", backbone).items():
            value = arrays[name]
            if value.shape != tuple(variable.shape):
                raise LfaceError(f"{checkpoint}: '{name}' does not fit the run's network.")
            variable.assign(value)


def fingerprint(backbone: keras.Model, spec: EmbedderSpec) -> str:
    """Identifies the function that an embedder computes."""
    digest = hashlib.sha256(f"{spec.backbone} {spec.image_size} {spec.mirror}".encode())
    for _, variable in sorted(named_variables("backbone", backbone).items()):
        digest.update(variable.numpy().tobytes())
    return digest.hexdigest()[:16]


class Embedder(tf.Module):
    """A backbone in inference mode, as the graph that evaluation and serving share."""

    def __init__(self, backbone: keras.Model, spec: EmbedderSpec) -> None:
        super().__init__()
        # The bare variables, so that a SavedModel holds them once and holds nothing of Keras.
        self.weights = [variable.value for variable in backbone.variables]

        def embed(pixels: tf.Tensor) -> tf.Tensor:
            if spec.mirror:
                pixels = tf.concat([pixels, tf.reverse(pixels, [2])], 0)
            embeddings = backbone(pixels, training=False)
            if spec.mirror:
                embeddings = tf.add(*tf.split(embeddings, 2))
            return tf.math.l2_normalize(embeddings, axis=1)

        shape = (None, spec.image_size, spec.image_size, 3)
        self.embed_floats = tf.function(embed, input_signature=[tf.TensorSpec(shape)])
        self.embed = tf.function(
            lambda pixels: self.embed_floats(tf.cast(pixels, tf.float32)),
            input_signature=[tf.TensorSpec(shape, tf.uint8)],
        )


def embed_pixels(embedder: Any, pixels: np.ndarray) -> np.ndarray:
    """Unit float32 embeddings of uint8 crops, by an `Embedder` or one loaded from an export."""
    batches = (pixels[start : start + BATCH] for start in range(0, len(pixels), BATCH))
    return np.concatenate([embedder.embed(at_least_two(b)).numpy()[: len(b)] for b in batches])
