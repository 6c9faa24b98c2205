"""Face networks. Each is a trunk that makes a feature map, and a neck that embeds it."""

import importlib

import keras

from lface_tf.backbones.blocks import joined
from lface_tf.config.backbones import BACKBONES


def build_backbone(name: str, image_size: int, embedding_size: int) -> keras.Model:
    """A model from RGB pixels, 0 to 255, to embeddings that are not yet unit length.

    Its layers are named `scaling`, `trunk` and `neck`. Weights are stored by the names of the
    layers within, so those names must not change.
    """
    entry = BACKBONES[name]
    parts, scaled = importlib.import_module(entry.module), keras.Input((image_size, image_size, 3))
    trunk = keras.Model(scaled, parts.trunk(scaled, **entry.arguments), name="trunk")
    features = keras.Input(trunk.output.shape[1:], dtype=trunk.output.dtype)
    neck = keras.Model(features, parts.neck(features, embedding_size), name="neck")
    scaling = keras.layers.Rescaling(1 / 127.5, -1.0, name="scaling", dtype="float32")
    return joined(name, scaling, trunk, neck)
