"""Turns a user's Keras model into the embedder that a model's or a run's folder stores.

The head comes off, the scaling of the pixels goes in, and no code from the file is run.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import logging
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from lface_tf.errors import LfaceError, cause_of, some_of
from lface_tf.formats.networks import NeededObject, needed_objects
from lface_tf.heads.face_model import Call, calls_of, is_map
from lface_tf.metrics.templates import unit
from lface_tf.models import hub, scaling
from lface_tf.models.embedder import load_safely
from lface_tf.models.record import NETWORK_FILES, ModelInfo
from lface_tf.models.scaling import RAW, SIDES, Convention, Scaling
from lface_tf.runtime import TOLERANCE, exact_float32, nested_layers

_log = logging.getLogger(__name__)
_BATCH = 32
# Scaled pixels lie well within this, whatever the convention, and 0 to 255 does not.
_SCALED = 16
# Safe mode lets some of these through, and a program may have switched it off for everyone.
_HOLD_CODE = ("Lambda", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer", "__lambda__")
# Keras imports the classes of these packages by itself.
_KERAS = {"keras", "keras_cv", "keras_hub", "keras_nlp"}
_OURS, _FACE_MODEL = "lface_tf>", "lface_tf>FaceModel"


def convert_keras(
    path: Path, convention: Convention, has_detector: bool = False, *, assume_raw: bool = False
) -> tuple[bytes, ModelInfo]:
    """The `.keras` file to store, from RGB pixels of 0 to 255 to embeddings, and its record.

    `path` holds an embedder, a `FaceModel` or a model of images and labels. No code is run from it.
    A scaling that stays unclear is refused or, with `assume_raw`, draws a warning.
    """
    model = _one_output(open_embedder(path), convention)
    side, channels = _side(model, convention), convention.channels or "rgb"
    faces = scaling.trial_faces(side)

    def run(pixels: np.ndarray, how: Scaling) -> np.ndarray:
        scaled = (pixels * how.factor + how.shift).astype(np.float32)
        return _embed(model, scaled[..., ::-1] if channels == "bgr" else scaled)

    def trial(candidate: Scaling) -> float:
        return scaling.separation(unit(run(faces, candidate)))

    if convention.scaling:
        scaling.warn_if_poor(trial, convention.scaling)
    chosen = convention.scaling or _find_scaling(trial, scales_itself(model, side), assume_raw)
    probes = scaling.probes(faces)
    with tempfile.TemporaryDirectory() as scratch, exact_float32():
        expected, file = run(probes, chosen), Path(scratch, NETWORK_FILES["keras"])
        _check_embeddings(expected)
        _taking_pixels(model, side, chosen, channels).save(file)
        found = _embed(load_safely(file, "The model"), probes.astype(np.float32))
        content, custom = file.read_bytes(), users_classes(file)
    if not np.abs(unit(found) - unit(expected)).max() <= TOLERANCE:
        raise LfaceError(
            "The model does not give the same embedding twice for one face. Is a layer called with "
            "training=True, or does a get_config leave a setting out?"
        )
    if custom:
        _log.warning(
            "The model needs your %s, so only a program that defines that can open its folder. "
            "An export of it needs no code, and every command takes one.",
            some_of(custom),
        )
    fingerprint = hashlib.sha256(f"{chosen.name} {channels} {side} ".encode())
    for weights in model.get_weights():
        fingerprint.update(weights.tobytes())
    alignment = "detect" if has_detector else "none"
    return content, ModelInfo(
        backbone="keras",
        image_size=side,
        embedding_size=expected.shape[1],
        alignment=alignment,
        name=path.stem,
        fingerprint=fingerprint.hexdigest()[:16],
        source_sha256=hub.file_sha256(path),
        network_sha256=hashlib.sha256(content).hexdigest(),
        scaling=chosen.name,
        channels=channels,
    )


def save_embedder(model: keras.Model, file: Path) -> None:
    """Writes a model in memory without its head, which then need not be one that Keras can save."""
    embedder = without_head(model)
    if not embedder.built:
        raise LfaceError("The model has no weights yet. Call it or train it first.")
    try:
        embedder.save(file)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise LfaceError(f"Keras cannot save the model: {cause_of(error)}") from None


def _one_output(model: keras.Model, convention: Convention) -> keras.Model:
    if not has_graph(model) or isinstance(model, keras.Sequential):
        return model
    if isinstance(model.output, dict):
        outputs = model.output
    else:
        outputs = dict(zip(model.output_names, model.outputs, strict=True))
    vectors = [name for name, x in outputs.items() if len(x.shape) == 2 and x.shape[1] != 1]
    if not vectors:
        shapes = some_of([tensor.shape for tensor in model.outputs])
        raise LfaceError(
            f"The model must give a vector for each face. It gives {shapes}. After a backbone, "
            "add GlobalAveragePooling2D or Flatten, and Dense."
        )
    return keras.Model(model.inputs[0], outputs[convention.output(vectors)])


def _side(model: keras.Model, convention: Convention) -> int:
    built = model.get_build_config() or {}
    shape = model.inputs[0].shape if has_graph(model) else built.get("input_shape", ())
    if len(shape) == 4 and shape[3] == 3 and shape[1] == shape[2]:
        side = convention.side(shape[1])
        if side in SIDES:
            return side
    raise LfaceError(
        f"The model takes {tuple(shape)}. It must take square colour images of {SIDES[0]} to "
        f"{SIDES[-1]} pixels, as (None, side, side, 3)."
    )


def _embed(model: keras.Model, pixels: np.ndarray) -> np.ndarray:
    batches = (pixels[start : start + _BATCH] for start in range(0, len(pixels), _BATCH))
    try:
        parts = [keras.ops.convert_to_numpy(model(batch, training=False)) for batch in batches]
        embeddings = np.concatenate(parts)
    except Exception as error:  # Each back end has errors of its own.
        raise LfaceError(
            f"The model fails on images of {pixels.shape[1:]}: {cause_of(error)}"
        ) from None
    if embeddings.ndim != 2 or len(embeddings) != len(pixels):
        raise LfaceError(
            f"The model must give a vector for each face. It gives {embeddings.shape[1:]}."
        )
    return embeddings


def _find_scaling(trial: scaling.Trial, scales_itself: bool, assume_raw: bool) -> Scaling:
    if scales_itself:
        if not assume_raw:  # A run may itself have added the layer that scales them.
            _log.info("The model scales its own pixels, so it gets them raw.")
        return RAW
    try:
        return scaling.choose(trial)
    except scaling.UnclearScaling as unclear:
        if not assume_raw:
            raise
        _log.warning(
            "The model has no scaling layer, and gets pixels from 0 to 255. That may be wrong. %s "
            "If its pixels were scaled outside it, start from the folder that "
            "`lface import --scaling=...` makes of it.",
            unclear.finding,
        )
        return RAW


def _check_embeddings(embeddings: np.ndarray) -> None:
    if not np.isfinite(embeddings).all():
        raise LfaceError("The model gives NaN or infinity for a face.")
    if embeddings.min() >= 0 and np.allclose(embeddings.sum(axis=1), 1, atol=1e-4):
        raise LfaceError(
            "The model gives a classifier's probabilities, not embeddings. End it a layer earlier, "
            "as keras.Model(model.inputs, model.layers[-2].output) does."
        )


def _taking_pixels(model: keras.Model, side: int, how: Scaling, channels: str) -> keras.Model:
    """A model of two parts, which `load_keras_backbone` cuts between to get the features."""
    pixels = keras.Input((side, side, 3), dtype="float32")
    factor, shift = (np.squeeze(value).tolist() for value in (how.factor, how.shift))
    x: Any = keras.layers.Rescaling(factor, shift, dtype="float32")(pixels)
    if channels == "bgr":
        x = keras.ops.flip(x, axis=3)
    parts = halves(model)
    if not parts:
        _log.info("It has no feature map that can be reached, so its embeddings stand in for one.")
    trunk = keras.Model(pixels, (parts.trunk if parts else model)(x), name="trunk")
    maps = trunk(pixels)
    return keras.Model(pixels, parts.neck(maps) if parts else maps)


# Opening a `.keras` file whose head may be of a class that this program lacks.


def open_embedder(path: Path) -> keras.Model:
    """The part of the file's model that makes embeddings, computing in float32."""
    needed = needed_objects(path)
    if holding := [name for name in _HOLD_CODE if any(item.name == name for item in needed)]:
        raise LfaceError(
            f"The model has a {holding[0]} layer, which is code, and no code is run from a "
            "model's file. Write that step with keras.ops, as in keras.ops.normalize(x), or with "
            "a layer such as Rescaling or UnitNormalization. set_weights copies the weights over."
        )
    importlib.import_module("lface_tf.models.backbones")  # It registers our own networks' layers.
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


def _is_custom(item: NeededObject) -> bool:
    if item.module == "builtins":  # It is a function. Only a user's has a package in its name.
        return ">" in item.registered_name
    return bool(item.registered_name) and item.module.partition(".")[0] not in _KERAS


def _load(path: Path, stand_ins: dict[str, Any]) -> keras.Model:
    with tempfile.TemporaryDirectory() as scratch, keras.saving.custom_object_scope(stand_ins):
        if path.suffix != ".keras":  # Keras goes by the extension.
            path = Path(shutil.copy(path, Path(scratch, "model.keras")))
        return load_safely(path, "The model")


class _Unknown(keras.layers.Layer):
    """Stands in for a class that this program lacks. That does no harm if it is the head's."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> _Unknown:
        return cls(name=config.get("name"))

    def compute_output_spec(self, *_: Any, **__: Any) -> keras.KerasTensor:
        return keras.KerasTensor((None, None))

    def call(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError

    def load_own_variables(self, store: Any) -> None:
        """A stand-in has no variables to load."""


class _EmbedderAlone(keras.Model):
    """Stands in for a `FaceModel`, so that its head is never made."""

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> _EmbedderAlone:
        model = cls()
        model.embedder = keras.saving.deserialize_keras_object(config["embedder"])
        return model

    def build_from_config(self, config: dict[str, Any]) -> None:
        self.built = True


# Taking a model apart along its graph.


def without_head(model: keras.Model) -> keras.Model:
    """A `FaceModel`'s embedder, what a model of images and labels gives its head, or `model`."""
    if isinstance(embedder := getattr(model, "embedder", None), keras.Model):
        return embedder
    if not has_graph(model) or len(model.inputs) == 1:
        return model
    inputs, _, calls = calls_of(model)
    images = [tensor for tensor in inputs if len(tensor.shape) == 4]
    if len(images) == 1:
        from_images = {id(images[0])}
        for call in calls:
            derived = [tensor for tensor in call.inputs if id(tensor) in from_images]
            if len(derived) == len(call.inputs):
                from_images.update(map(id, call.outputs))
            elif vectors := [tensor for tensor in derived if len(tensor.shape) == 2]:
                return keras.Model(images[0], vectors[0])
    raise LfaceError(
        "The model must take images, or images and the labels for its head. It takes "
        f"{some_of([tensor.shape for tensor in inputs])}. Give the part that makes the embeddings."
    )


def has_graph(layer: Any) -> bool:
    """False for a plain layer, and for a subclassed model, whose `call` cannot be looked into."""
    return isinstance(layer, keras.Model) and bool(getattr(layer, "inputs", None))


class Halves(NamedTuple):
    """A model cut in two: the trunk gives the last feature map, and the neck embeds that map."""

    trunk: keras.Model
    neck: keras.Model


def halves(model: keras.Model) -> Halves | None:
    """Cuts a model at the last learned feature map through which all of its output flows.

    That map may be inside a nested model. It gives None if there is no such map.
    """
    if not has_graph(model) or len(model.inputs) != 1 or len(model.outputs) != 1:
        return None
    (start,), (end,), calls = calls_of(model)
    for call in reversed(calls):
        with contextlib.suppress(ValueError):  # A later layer reads an earlier tensor.
            if found := _cut_at(call, start, end):
                return found if found.trunk.weights else None
    return None


def _cut_at(call: Call, start: Any, end: Any) -> Halves | None:
    for maps in filter(is_map, reversed(call.outputs)):
        with contextlib.suppress(ValueError):
            return Halves(keras.Model(start, maps), _between(maps, end))
    inner = halves(call.layer)
    if not inner:
        return None
    rest = _between(call.outputs[0], end)
    # The flag is kept, since `backbone(x, training=False)` is how its BatchNorms stay frozen.
    flag = {"training": False} if call.keywords.get("training") is False else {}
    trunk = keras.Model(start, inner.trunk(call.inputs[0], **flag))
    maps = keras.Input(trunk.outputs[0].shape[1:])
    return Halves(trunk, keras.Model(maps, rest(inner.neck(maps, **flag))))


def _between(start: Any, end: Any) -> keras.Model:
    return keras.Model(start, keras.layers.Identity()(end))


def scales_itself(model: keras.Model, side: int) -> bool:
    """Whether pixels from 0 to 255 are shrunk or centred before they meet its first weights."""
    black_and_white = np.ones((2, side, side, 3), np.float32) * [[[[0]]], [[[255]]]]
    seen = _at_first_weights(model, black_and_white.astype(np.float32))
    return bool(seen.max() < _SCALED or seen.min() < -_SCALED)


def _at_first_weights(model: keras.Model, values: np.ndarray) -> np.ndarray:
    if not has_graph(model) or len(model.inputs) != 1:
        return values
    (start,), _, calls = calls_of(model)
    for call in calls:
        learns = getattr(call.layer, "weights", None)
        if learns and not isinstance(call.layer, keras.layers.Normalization):
            reached = keras.ops.convert_to_numpy(_between(start, call.inputs[0])(values))
            return _at_first_weights(call.layer, reached)
    return values
