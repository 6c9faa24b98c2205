"""The network from pixels to a unit embedding, in TensorFlow."""

import hashlib
import re
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from lface_tf.errors import LfaceError
from lface_tf.heads.feature_maps import trunk_and_neck
from lface_tf.models.backbones import build_backbone, joined
from lface_tf.models.engines import Described
from lface_tf.models.record import NETWORK_FILES, EmbedderSpec, network_file
from lface_tf.runtime import at_least_two, require_keras_on_tensorflow
from lface_tf.storage import open_arrays

# MERGED: The `.keras` embedder in a run's or an imported model's folder, as a backbone.


USERS_OWN = "users_own"


def load_safely(file: Path, name: str) -> keras.Model:
    """Loads in Keras's safe mode. Messages call the file `name`."""
    try:
        return keras.saving.load_model(file, compile=False, safe_mode=True)
    except Exception as error:  # Keras raises many types, and long messages.
        cause = " ".join(str(error.__context__ or error).split())[:300]
        raise LfaceError(f"{name} does not load in Keras's safe mode: {cause}") from None


def load_keras_backbone(path: Path) -> keras.Model:
    """The file maps square RGB pixels, 0 to 255, to embeddings, as its import has checked."""
    scaling = keras.layers.Identity(name="scaling", dtype="float32")
    return joined(USERS_OWN, scaling, *trunk_and_neck(load_safely(path, str(path))))


# MERGED: The network from pixels to a unit embedding, in TensorFlow.


BATCH = 64


def new_backbone(
    spec: EmbedderSpec, folder: Path | None = None, dropout: float = 0.0
) -> keras.Model:
    """One from the registry, at random, or the network in `folder`, with its file's weights."""
    require_keras_on_tensorflow()
    if spec.backbone not in NETWORK_FILES:
        return build_backbone(spec.backbone, spec.image_size, spec.embedding_size, dropout)
    if folder is None:
        raise TypeError(f"A backbone of the kind {spec.backbone!r} needs its folder.")
    file = network_file(spec, folder)
    if spec.backbone == "keras":
        return load_keras_backbone(file)
    from lface_tf.formats.networks import read_onnx
    from lface_tf.models.translate import translate_embedder

    return translate_embedder(read_onnx(file), spec.image_size).backbone


def named_variables(prefix: str, layer: keras.Layer) -> dict[str, keras.Variable]:
    """Variables under names that are the same in every process.

    In a user's network names can collide, or be numbered by the process, so it goes by places.
    """
    if layer.name == USERS_OWN:
        return {f"{prefix}/{place}/{v.name}": v for place, v in enumerate(layer.variables)}
    # Keras numbers each seed generator in the process, so its state is named without that number.
    paths = (re.sub(r"seed_generator_\d+", "seed_generator", v.path) for v in layer.variables)
    names = ("/".join([prefix, *path.split("/")[-2:]]) for path in paths)
    return dict(zip(names, layer.variables, strict=True))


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
    for name, variable in sorted(named_variables("backbone", backbone).items()):
        if name != "backbone/seed_generator/seed_generator_state":  # Only dropout reads it.
            digest.update(variable.numpy().tobytes())
    return digest.hexdigest()[:16]


class Embedder(tf.Module):
    """A backbone in inference mode, as the graph that evaluation and serving share.

    `describe` gives the embeddings, and the last feature map averaged over its positions.
    """

    def __init__(self, backbone: keras.Model, spec: EmbedderSpec) -> None:
        super().__init__()
        # The bare variables, so that a SavedModel holds them once and holds nothing of Keras.
        self.weights = [variable.value for variable in backbone.variables]
        scaling, trunk, neck = map(backbone.get_layer, ("scaling", "trunk", "neck"))
        shape = (None, spec.image_size, spec.image_size, 3)

        @tf.function(input_signature=[tf.TensorSpec(shape)], autograph=False)
        def forward(pixels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            if spec.mirror:
                pixels = tf.concat([pixels, tf.reverse(pixels, [2])], 0)
            maps = trunk(scaling(pixels), training=False)
            embeddings = tf.cast(neck(maps, training=False), tf.float32)
            features = tf.reduce_mean(
                tf.cast(maps, tf.float32), list(range(1, len(maps.shape) - 1))
            )
            if spec.mirror:
                embeddings = tf.add(*tf.split(embeddings, 2))
                features = tf.add(*tf.split(features, 2)) / 2
            return tf.math.l2_normalize(embeddings, axis=1), features

        crops = tf.function(input_signature=[tf.TensorSpec(shape, tf.uint8)], autograph=False)
        self.embed_floats = tf.function(
            lambda pixels: forward(pixels)[0], [tf.TensorSpec(shape)], autograph=False
        )
        self.embed = crops(lambda pixels: forward(tf.cast(pixels, tf.float32))[0])
        self.describe = crops(lambda pixels: forward(tf.cast(pixels, tf.float32)))


class KerasEngine:
    """Runs a Keras backbone, with its weights as they are at each call."""

    def __init__(self, backbone: keras.Model, spec: EmbedderSpec) -> None:
        self.backbone, self.graph = backbone, Embedder(backbone, spec)

    def describe(self, pixels: np.ndarray) -> Described:
        return _in_batches(self.graph.describe, pixels)


class SavedModelEngine:
    """Runs the `Embedder` that an export holds."""

    backbone = None

    def __init__(self, graph: Any) -> None:
        self.graph = graph
        # An export of format 1 gives no features.
        self._run = getattr(graph, "describe", lambda batch: [graph.embed(batch)])

    def describe(self, pixels: np.ndarray) -> Described:
        return _in_batches(self._run, pixels)


def embed_pixels(embedder: Embedder, pixels: np.ndarray) -> np.ndarray:
    """Unit float32 embeddings of uint8 crops."""
    return _in_batches(embedder.describe, pixels)[0]


def _in_batches(run: Any, pixels: np.ndarray) -> Described:
    parts = []
    for start in range(0, len(pixels), BATCH):
        batch = pixels[start : start + BATCH]
        parts.append([output.numpy()[: len(batch)] for output in run(at_least_two(batch))])
    embeddings, *features = map(np.concatenate, zip(*parts, strict=True))
    return embeddings, features[0] if features else None
