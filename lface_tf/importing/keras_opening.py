"""Opens a user's `.keras` file, without its head, and runs no code from it."""

import importlib
import shutil
import tempfile
from pathlib import Path
from typing import Any

import keras

from lface_tf.backbones.keras_file import load_safely
from lface_tf.errors import LfaceError, some_of
from lface_tf.formats.keras_archive import Needed, needed_objects
from lface_tf.importing.keras_graph import without_head
from lface_tf.internals import nested_layers

# Safe mode lets some of these through, and a program may have switched it off for everyone.
_HOLD_CODE = ("Lambda", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer", "__lambda__")
# Keras imports the classes of these packages by itself.
_KERAS = {"keras", "keras_cv", "keras_hub", "keras_nlp"}
_OURS, _FACE_MODEL = "lface_tf>", "lface_tf>FaceModel"


class _Unknown(keras.layers.Layer):
    """Stands in for a class that this program lacks. That does no harm if it is the head's."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "_Unknown":
        return cls(name=config.get("name"))

    def compute_output_spec(self, *_: Any, **__: Any) -> keras.KerasTensor:
        return keras.KerasTensor((None, None))

    def call(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError

    def load_own_variables(self, store: Any) -> None:
        """It has none."""


class _EmbedderAlone(keras.Model):
    """Stands in for a `FaceModel`, so that its head is never made."""

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "_EmbedderAlone":
        model = cls()
        model.embedder = keras.saving.deserialize_keras_object(config["embedder"])
        return model

    def build_from_config(self, config: dict[str, Any]) -> None:
        self.built = True


def open_embedder(path: Path) -> keras.Model:
    """The part of the file's model that makes embeddings, computing in float32."""
    needed = needed_objects(path)
    if holding := [name for name in _HOLD_CODE if any(item.name == name for item in needed)]:
        raise LfaceError(
            f"The model has a {holding[0]} layer, which is code, and no code is run from a "
            "model's file. Write that step with keras.ops, as in keras.ops.normalize(x), or with "
            "a layer such as Rescaling or UnitNormalization. set_weights copies the weights over."
        )
    importlib.import_module("lface_tf.backbones.norm")  # It registers our own networks' layers.
    missing = [
        item
        for item in needed
        if _is_custom(item) and not keras.saving.get_registered_object(item.registered_name)
    ]
    stand_ins: dict[str, Any] = {item.registered_name: _Unknown for item in missing}
    users = sorted(item.name for item in missing if not item.registered_name.startswith(_OURS))
    unknown = LfaceError(
        f"The model needs {some_of(users or list(stand_ins))}, which Keras does not know. Decorate "
        "each with @keras.saving.register_keras_serializable(), save the model again, and call "
        "lf.import_model in a program that defines them."
    )
    try:
        embedder = without_head(_load(path, stand_ins | {_FACE_MODEL: _EmbedderAlone}))
    except LfaceError as error:
        raise (unknown if users else error) from None
    if missing and _Unknown.__name__ in embedder.to_json():
        raise unknown
    for layer in nested_layers(embedder):
        if layer.dtype_policy.name.startswith("mixed_"):
            layer.dtype_policy = "float32"
    return embedder


def users_classes(path: Path) -> list[str]:
    """The names of what the file needs, and only a program of the user's can supply."""
    custom = filter(_is_custom, needed_objects(path))
    return sorted(item.name for item in custom if not item.registered_name.startswith(_OURS))


def _is_custom(item: Needed) -> bool:
    if item.module == "builtins":  # Any function: Keras's own by its name, a user's with a package.
        return ">" in item.registered_name
    return bool(item.registered_name) and item.module.partition(".")[0] not in _KERAS


def _load(path: Path, stand_ins: dict[str, Any]) -> keras.Model:
    with tempfile.TemporaryDirectory() as scratch, keras.saving.custom_object_scope(stand_ins):
        if path.suffix != ".keras":  # Keras goes by the extension.
            path = Path(shutil.copy(path, Path(scratch, "model.keras")))
        return load_safely(path, "The model")
