"""Turns a user's Keras model into the embedder that a model's or a run's folder stores."""

import hashlib
import logging
import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np

from lface_tf import hub
from lface_tf.backbones.keras_file import load_safely
from lface_tf.errors import LfaceError, some_of
from lface_tf.importing import scaling
from lface_tf.importing.convention import RAW, SIDES, Convention, Scaling
from lface_tf.importing.keras_graph import halves, has_graph, scales_itself, without_head
from lface_tf.importing.keras_opening import open_embedder, users_classes
from lface_tf.metrics.templates import unit
from lface_tf.recognition.imported import Imported
from lface_tf.runs.spec import NETWORK_FILES, EmbedderSpec
from lface_tf.runtime import TOLERANCE, exact_float32

_log = logging.getLogger(__name__)
_BATCH = 32


def convert_keras(
    path: Path, convention: Convention, has_detector: bool = False, *, assume_raw: bool = False
) -> tuple[bytes, Imported]:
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
        content, own = file.read_bytes(), users_classes(file)
    if not np.abs(unit(found) - unit(expected)).max() <= TOLERANCE:
        raise LfaceError(
            "The model does not give the same embedding twice for one face. Is a layer called with "
            "training=True, or does a get_config leave a setting out?"
        )
    if own:
        _log.warning(
            "The model needs your %s, so only a program that defines that can open its folder. "
            "An export of it needs no code, and every command takes one.",
            some_of(own),
        )
    fingerprint = hashlib.sha256(f"{chosen.name} {channels} {side} ".encode())
    for weights in model.get_weights():
        fingerprint.update(weights.tobytes())
    alignment = "detect" if has_detector else "none"
    return content, Imported(
        spec=EmbedderSpec("keras", side, expected.shape[1], False, alignment),
        name=path.stem,
        fingerprint=fingerprint.hexdigest()[:16],
        source_sha256=hub.digest_of(path),
        network_sha256=hashlib.sha256(content).hexdigest(),
        scaling=chosen.name,
        channels=channels,
        batched=True,
        obstacles=[],
    )


def save_embedder(model: keras.Model, file: Path) -> None:
    """Writes a model in memory without its head, which then need not be one that Keras can save."""
    embedder = without_head(model)
    if not embedder.built:
        raise LfaceError("The model has no weights yet. Call it or train it first.")
    try:
        embedder.save(file)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise LfaceError(f"Keras cannot save the model: {' '.join(str(error).split())}") from None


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
        cause = " ".join(str(error).split())[:300]
        raise LfaceError(f"The model fails on images of {pixels.shape[1:]}: {cause}") from None
    if embeddings.ndim != 2 or len(embeddings) != len(pixels):
        raise LfaceError(
            f"The model must give a vector for each face. It gives {embeddings.shape[1:]}."
        )
    return embeddings


def _find_scaling(trial: scaling.Trial, scales_itself: bool, assume_raw: bool) -> Scaling:
    if scales_itself:
        _log.info("The model scales its own pixels, so it gets them raw.")
        return RAW
    try:
        return scaling.choose(trial)
    except scaling.Unclear as unclear:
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
