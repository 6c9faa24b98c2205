"""Publishes a SavedModel in TF Serving's layout."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from lface_tf.calibration import Calibration
from lface_tf.errors import LfaceError
from lface_tf.formats.status import NO_MATCH
from lface_tf.recognition.metadata import (
    CALIBRATION,
    DETECTOR,
    GATE,
    ModelInfo,
    read_info,
    versions,
    write_info,
)
from lface_tf.recognition.model import LoadedModel
from lface_tf.runtime import exact_float32
from lface_tf.serving.probes import (
    check_agreement,
    check_photos,
    probe_face,
    probe_images,
    real_face,
)
from lface_tf.serving.signatures import serving_module
from lface_tf.serving.unoptimised import spare_whole_functions
from lface_tf.serving.warmup import write_warmup
from lface_tf.storage import next_version


def export_saved_model(model: LoadedModel, base: Path, *, replace: bool = True) -> Path:
    """Adds the next version under `base`. It appears only once it has been checked.

    Without `replace`, it refuses to follow a version of another model or calibration.
    """
    if base.is_file() or (base / "saved_model.pb").exists():
        raise LfaceError(f"{base} is not a folder of numbered versions. Choose another `output`.")
    with next_version(base) as (draft, version):
        if not replace:
            _refuse_to_replace(model, base)
        module, signatures = serving_module(model)
        try:
            tf.saved_model.save(module, str(draft), signatures)
        except tf.errors.OpError as error:
            raise LfaceError(f"Cannot write {version}: {error.message}") from None
        spare_whole_functions(draft)
        write_warmup(draft, _warmup_requests(model))
        write_info(draft, _described(model))
        model.gate.save(draft / GATE, model.info.fingerprint)
        if model.calibration:
            model.calibration.without_names().save(draft / CALIBRATION)
        if model.detector:
            (draft / DETECTOR).write_bytes(model.detector)
        with exact_float32():
            _check(tf.saved_model.load(str(draft)), model)
    return version


def _refuse_to_replace(model: LoadedModel, base: Path) -> None:
    """A server takes up the highest version at once, while its clients keep their templates."""
    served = [version for version in versions(base) if (version / "saved_model.pb").exists()]
    if served and (difference := _difference(model, served[-1])):
        raise LfaceError(
            f"{served[-1]} is the version that is served, and it {difference}. Templates and "
            "thresholds of one are wrong for the other. Export the same model with the same "
            "`calibration`, choose another `output`, or pass `replace` to publish over it."
        )


def _difference(model: LoadedModel, version: Path) -> str:
    """How `version` differs from the model in its weights or its calibration, or ""."""
    try:
        info = read_info(version)
        calibration = Calibration.load(version / CALIBRATION) if info.calibration else None
    except (LfaceError, OSError, LookupError, TypeError):
        return "is damaged or was not written by lface"
    if info.fingerprint != model.info.fingerprint:
        return "holds another model"
    if not (calibration and model.calibration):
        if calibration:
            return "has a calibration, which this export lacks"
        return "has no calibration" if model.calibration else ""
    same_templates = calibration.fingerprint == model.calibration.fingerprint
    same = same_templates and calibration.threshold == model.calibration.threshold
    return "" if same else "has another calibration"


def _warmup_requests(model: LoadedModel) -> dict[str, dict[str, Any]]:
    size = model.info.spec.image_size
    crops, photos = [probe_face((size, size))], [probe_face()]
    requests: dict[str, dict[str, Any]] = {
        "serving_default": {"image_bytes": crops},
        "embed_pixels": {"pixels": np.zeros((1, size, size, 3), np.uint8)},
        "template": {"image_bytes": crops},
        "verify": {"image_a": crops, "image_b": crops},
    }
    if model.detector:
        requests["embed_photos"] = {"image_bytes": photos}
        requests["verify_photos"] = {"image_a": photos, "image_b": photos}
    return requests


def _described(model: LoadedModel) -> ModelInfo:
    calibration = model.calibration.without_names().summary() if model.calibration else None
    appearance = None
    if second := model.appearance:
        size = second.info.spec.image_size
        appearance = {"image_size": size, "fingerprint": second.info.fingerprint}
    return dataclasses.replace(model.info, calibration=calibration, appearance=appearance)


def _check(loaded: Any, model: LoadedModel) -> None:
    def ask(signature: str, output: str, **inputs: Any) -> np.ndarray:
        tensors = {name: tf.constant(value) for name, value in inputs.items()}
        return np.asarray(loaded.signatures[signature](**tensors)[output])

    spec = model.info.spec
    files, pixels = probe_images(spec.image_size, stretched=spec.alignment == "none")
    served = ask("embed_pixels", "embedding", pixels=pixels)
    embeddings, features = model.embed_with_features(pixels)
    check_agreement("embedding from embed_pixels", served, embeddings)

    ok = np.ones(len(files), bool)
    if model.info.quality_gate:
        ok = np.array([not faults for faults in model.gate.faults(embeddings, [()] * len(files))])
    served = ask("serving_default", "embedding", image_bytes=files)
    check_agreement("embedding from serving_default", served, embeddings * ok[:, None])
    rows = np.arange(len(files))
    scores = model.templates(embeddings, features).pair_scores(rows, rows[::-1])
    served = ask("verify", "score", image_a=files, image_b=files[::-1])
    check_agreement("score from verify", served, np.where(ok & ok[::-1], scores, -NO_MATCH))

    if model.detector:
        photos = [real_face(), b"not a photo"]
        served = ask("embed_photos", "embedding", image_bytes=photos)
        check_photos(served, model.embed_photos(photos).embeddings)
