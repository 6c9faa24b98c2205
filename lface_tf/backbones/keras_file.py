"""The `.keras` embedder in a run's or an imported model's folder, as a backbone."""

from pathlib import Path

import keras

from lface_tf.backbones.blocks import joined
from lface_tf.errors import LfaceError
from lface_tf.heads.feature_maps import trunk_and_neck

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
