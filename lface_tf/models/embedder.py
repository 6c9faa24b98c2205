"""Runs a network in TensorFlow, from pixels to unit embeddings, and names its weights."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from lface_tf import migrations
from lface_tf.errors import LfaceError, cause_of
from lface_tf.heads.face_model import trunk_and_neck
from lface_tf.models.backbones import build_backbone, joined
from lface_tf.models.record import NETWORK_FILES, ModelInfo, network_file
from lface_tf.runtime import at_least_two, exact_float32, require_keras_on_tensorflow
from lface_tf.storage import open_arrays

BATCH = 64
# The name of a backbone that comes from a user's `.keras` file.
USERS_OWN = "users_own"


class Embedder(tf.Module):
    """A backbone in inference mode, as the graph that evaluation and serving share.

    Attributes:
        embed: gives the unit embeddings of uint8 crops.
        embed_floats: does the same for float32 crops.
        embed_raw: gives the embeddings of uint8 crops before they are made unit length.
        describe: gives the unit embeddings, and the last feature map averaged over its positions.
    """

    def __init__(self, backbone: keras.Model, info: ModelInfo) -> None:
        super().__init__()
        # It tracks the bare variables, so that a SavedModel holds them once and nothing of Keras.
        self.weights = [variable.value for variable in backbone.variables]
        scaling, trunk, neck = map(backbone.get_layer, ("scaling", "trunk", "neck"))
        shape = (None, info.image_size, info.image_size, 3)
        of_floats = tf.function(input_signature=[tf.TensorSpec(shape)], autograph=False)
        of_crops = tf.function(input_signature=[tf.TensorSpec(shape, tf.uint8)], autograph=False)

        @of_floats
        def forward(pixels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
            if info.mirror:
                # In an ONNX file, tf.reverse would become an operator that OpenCV lacks.
                mirrored = tf.gather(pixels, np.arange(info.image_size)[::-1], axis=2)
                pixels = tf.concat([pixels, mirrored], 0)
            maps = trunk(scaling(pixels), training=False)
            embeddings = tf.cast(neck(maps, training=False), tf.float32)
            positions = list(range(1, len(maps.shape) - 1))
            features = tf.reduce_mean(tf.cast(maps, tf.float32), positions)
            if info.mirror:
                embeddings = tf.add(*tf.split(embeddings, 2))
                features = tf.add(*tf.split(features, 2)) / 2
            return tf.math.l2_normalize(embeddings, axis=1), features, embeddings

        self.embed_floats = of_floats(lambda pixels: forward(pixels)[0])
        self.embed = of_crops(lambda pixels: forward(tf.cast(pixels, tf.float32))[0])
        self.embed_raw = of_crops(lambda pixels: forward(tf.cast(pixels, tf.float32))[2])
        self.describe = of_crops(lambda pixels: forward(tf.cast(pixels, tf.float32))[:2])


class TensorFlowEngine:
    """Runs an `Embedder`: that of a Keras backbone, or the one that an export holds."""

    def __init__(self, graph: Any, backbone: keras.Model | None = None) -> None:
        self.graph, self.backbone = graph, backbone

    @classmethod
    def of(cls, backbone: keras.Model, info: ModelInfo) -> TensorFlowEngine:
        """It uses the backbone's weights as they are at each call."""
        return cls(Embedder(backbone, info), backbone)

    def describe(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        embeddings, *features = _in_batches(migrations.describe_function(self.graph), pixels)
        return embeddings, features[0] if features else None

    def embed_raw(self, pixels: np.ndarray) -> np.ndarray:
        return _in_batches(migrations.raw_embedding_function(self.graph), pixels)[0]


def _in_batches(function: Any, pixels: np.ndarray) -> list[np.ndarray]:
    """Each of the function's outputs, computed in full float32 even on a GPU."""
    parts = []
    with exact_float32():
        for start in range(0, len(pixels), BATCH):
            batch = pixels[start : start + BATCH]
            outputs = tf.nest.flatten(function(at_least_two(batch)))
            parts.append([output.numpy()[: len(batch)] for output in outputs])
    return [np.concatenate(output) for output in zip(*parts, strict=True)]


def new_backbone(info: ModelInfo, folder: Path | None = None, dropout: float = 0.0) -> keras.Model:
    """A built-in network with random weights, or the network in `folder` with its file's weights.

    Only a built-in network takes `dropout`.
    """
    require_keras_on_tensorflow()
    if info.backbone not in NETWORK_FILES:
        return build_backbone(info.backbone, info.image_size, info.embedding_size, dropout)
    if folder is None:
        raise TypeError(f"A backbone of the kind {info.backbone!r} needs its folder.")
    file = network_file(info, folder)
    if info.backbone == "keras":
        return load_keras_backbone(file)
    from lface_tf.formats.networks import read_onnx
    from lface_tf.models.translate import translate_embedder

    return translate_embedder(read_onnx(file), info.image_size).backbone


def load_keras_backbone(path: Path) -> keras.Model:
    """The file maps square RGB pixels, 0 to 255, to embeddings, as its import has checked."""
    scaling = keras.layers.Identity(name="scaling", dtype="float32")
    return joined(USERS_OWN, scaling, *trunk_and_neck(load_safely(path, str(path))))


def load_safely(file: Path, name: str) -> keras.Model:
    """Loads in Keras's safe mode. Messages call the file `name`."""
    try:
        return keras.saving.load_model(file, compile=False, safe_mode=True)
    except Exception as error:  # Keras raises many types, and long messages.
        raise LfaceError(
            f"{name} does not load in Keras's safe mode: {cause_of(error.__context__ or error)}"
        ) from None


def named_variables(prefix: str, layer: keras.Layer) -> dict[str, keras.Variable]:
    """Variables under names that are the same in every process.

    The names in a user's network can collide, or be numbered by the process, so its variables are
    named by their places.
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


def fingerprint(backbone: keras.Model, info: ModelInfo) -> str:
    """Identifies the function that an embedder computes."""
    digest = hashlib.sha256(f"{info.backbone} {info.image_size} {info.mirror}".encode())
    for name, variable in sorted(named_variables("backbone", backbone).items()):
        if name != "backbone/seed_generator/seed_generator_state":  # Only dropout reads it.
            digest.update(variable.numpy().tobytes())
    return digest.hexdigest()[:16]
