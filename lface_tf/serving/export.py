"""Publishes a SavedModel in TF Serving's layout."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from lface_tf.errors import LfaceError
from lface_tf.recognition.metadata import CALIBRATION, DETECTOR, GATE, ModelInfo, write_info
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


def export_saved_model(model: LoadedModel, base: Path) -> Path:
    """Adds the next version under `base`. It appears only once it has been checked."""
    if base.is_file() or (base / "saved_model.pb").exists():
        raise LfaceError(f"{base} is not a folder of numbered versions. Choose another `output`.")
    files, pixels = probe_images(model.info.spec.image_size)
    requests: dict[str, dict[str, Any]] = {
        "serving_default": {"image_bytes": files},
        "embed_pixels": {"pixels": pixels},
        "template": {"image_bytes": files},
        "verify": {"image_a": files, "image_b": files[::-1]},
    }
    if model.detector:
        photos = [probe_face(), files[0], b"not a photo"]
        requests["embed_photos"] = {"image_bytes": photos}
        requests["verify_photos"] = {"image_a": photos[:1], "image_b": photos[:1]}
    module, signatures = serving_module(model)
    with next_version(base) as (draft, version):
        try:
            tf.saved_model.save(module, str(draft), signatures)
        except tf.errors.OpError as error:
            raise LfaceError(f"Cannot write {version}: {error.message}") from None
        spare_whole_functions(draft)
        write_warmup(draft, requests)
        write_info(draft, _described(model))
        model.gate.save(draft / GATE, model.info.fingerprint)
        if model.calibration:
            model.calibration.save(draft / CALIBRATION)
        if model.detector:
            (draft / DETECTOR).write_bytes(model.detector)
        with exact_float32():
            _check(tf.saved_model.load(str(draft)), requests, model)
    return version


def _described(model: LoadedModel) -> ModelInfo:
    if not (second := model.appearance):
        return dataclasses.replace(model.info, appearance=None)
    known = {"image_size": second.info.spec.image_size, "fingerprint": second.info.fingerprint}
    return dataclasses.replace(model.info, appearance=known)


def _check(loaded: Any, requests: dict[str, dict[str, Any]], model: LoadedModel) -> None:
    embeddings, features = model.embed_with_features(requests["embed_pixels"]["pixels"])
    rows, templates = np.arange(len(embeddings)), model.templates(embeddings, features)
    expected = [
        ("serving_default", "embedding", embeddings),
        ("embed_pixels", "embedding", embeddings),
        ("verify", "score", templates.pair_scores(rows, rows[::-1])),
    ]
    for signature, output, offline in expected:
        inputs = {name: tf.constant(value) for name, value in requests[signature].items()}
        served = loaded.signatures[signature](**inputs)[output].numpy()
        check_agreement(f"{output} from {signature}", served, offline)
    if model.detector:
        photos = [real_face(), *requests["embed_photos"]["image_bytes"][1:]]
        served = loaded.signatures["embed_photos"](image_bytes=tf.constant(photos))["embedding"]
        check_photos(served.numpy(), model.embed_photos(photos).embeddings)
