"""A user's own `.keras` embedder, as a backbone."""

import contextlib
from pathlib import Path

import keras

from lface_tf.backbones.blocks import joined
from lface_tf.errors import LfaceError

USERS_OWN = "users_own"


def load_keras_backbone(path: Path) -> keras.Model:
    """It must map square RGB pixels, 0 to 255, to embeddings. Every weight must be in the file."""
    try:
        model = keras.saving.load_model(path, compile=False, safe_mode=True)
        (pixels,), (embeddings,) = model.inputs, model.outputs
    except Exception as error:  # Keras raises many types, and long messages.
        cause = " ".join(str(error.__context__ or error).split())[:300]
        raise LfaceError(
            f"{path} does not load in Keras's safe mode as a model of one input and one output: "
            f"{cause}"
        ) from None
    side = pixels.shape[1]
    if not side or pixels.shape != (None, side, side, 3) or len(embeddings.shape) != 2:
        raise LfaceError(
            f"{path} must map pixels (None, side, side, 3) to embeddings (None, size); "
            f"it maps {pixels.shape} to {embeddings.shape}."
        )
    scaling = keras.layers.Identity(name="scaling", dtype="float32")
    return joined(USERS_OWN, scaling, *_trunk_and_neck(model))


def _trunk_and_neck(model: keras.Model) -> tuple[keras.Model, keras.Model]:
    """Cut at the last feature map that the rest depends on alone, or else at the very end."""
    pixels = keras.Input(model.inputs[0].shape[1:])
    # Called afresh, since a nested model's `output` belongs to its own graph.
    tensors = []

    def record(layer: keras.Layer, *arguments: object, **keywords: object) -> object:
        tensors.append(layer(*arguments, **keywords))
        return tensors[-1]

    functional = keras.Model(model.inputs[0], model.outputs[0])
    copy = keras.models.clone_model(functional, pixels, lambda layer: layer, record)
    embeddings = keras.layers.Identity(name="lface_embedding", dtype="float32")(copy.outputs[0])
    for maps in reversed(keras.tree.flatten(tensors)):
        if len(maps.shape) == 4 and maps.shape[1] > 1:
            with contextlib.suppress(ValueError):
                neck = keras.Model(maps, embeddings, name="neck")
                return keras.Model(pixels, maps, name="trunk"), neck
    end = copy.outputs[0]
    return keras.Model(pixels, end, name="trunk"), keras.Model(end, embeddings, name="neck")
