"""Turns an ONNX graph into channels-last Keras layers, with its weights."""

from typing import NamedTuple

import keras
import onnx

from lface_tf.backbones.blocks import joined
from lface_tf.backbones.translation.graph import Translation
from lface_tf.backbones.translation.values import CHANNELS_LAST, Value


class Translated(NamedTuple):
    """A backbone, the graph's name for its trunk's output, and whether it adds a mirror."""

    backbone: keras.Model
    last_map: str
    channels_first: bool
    mirrors: bool


def translate_embedder(model: onnx.ModelProto, image_size: int) -> Translated:
    """`model` takes channels-last pixels and scales them itself. Its first output is used."""
    pixels, output = keras.Input((image_size, image_size, 3)), model.graph.output[0].name
    translation = Translation(model, Value.plain(keras.layers.Identity(name="start")(pixels)))
    output = translation.halved or output
    embeddings, cut = translation.value(output).tensor, translation.last_map(output)
    features = translation.value(cut)
    backbone = joined(
        "imported",
        keras.layers.Identity(name="scaling", dtype="float32"),
        keras.Model(pixels, features.tensor, name="trunk"),
        keras.Model(
            features.tensor,
            keras.layers.Identity(name="embedding", dtype="float32")(embeddings),
            name="neck",
        ),
    )
    return Translated(backbone, cut, features.axes == CHANNELS_LAST, bool(translation.halved))


def translate_detector(model: onnx.ModelProto) -> keras.Model:
    """From channels-last images of any size to the outputs, by name, of a channels-first graph."""
    images = keras.Input((None, None, 3), dtype="float32")
    translation = Translation(model, Value(images, CHANNELS_LAST))
    names = [output.name for output in model.graph.output]
    return keras.Model(images, {name: translation.value(name).laid_out() for name in names})
