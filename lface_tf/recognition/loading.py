"""Loads an imported model, a run folder or an export as one kind of object."""

import dataclasses
import hashlib
import json
from pathlib import Path

from lface_tf.calibration import Calibration
from lface_tf.errors import LfaceError
from lface_tf.recognition import metadata
from lface_tf.recognition.imported import Imported, ImportedEmbedder, is_imported
from lface_tf.recognition.metadata import ModelInfo
from lface_tf.recognition.model import LoadedModel
from lface_tf.runs.folder import RunFolder, RunRecord, read_progress
from lface_tf.runs.spec import DETECTOR_FILE
from lface_tf.runtime import start_tensorflow
from lface_tf.storage import settle


def load_model(path: str | Path) -> LoadedModel:
    """An imported model, a run's latest checkpoint, an export, or the highest of several exports.

    >>> lf.load_model("run/export").info.spec.embedding_size
    16
    """
    path = Path(path)
    settle(path)
    if RunFolder(path).exists():
        return _load_run(RunFolder(path))
    if is_imported(path):
        return _load_imported(path)
    for version in [path, *metadata.versions(path)[-1:]]:
        if (version / metadata.METADATA).is_file():
            return _load_export(version)
    if path.suffix.lower() == ".onnx":
        raise LfaceError(f"Import it first: lface import {path} --output=models/{path.stem}")
    kinds = "is neither a run folder nor an lface export, nor an imported model"
    raise LfaceError(f"The model {path} {kinds if path.exists() else 'does not exist'}.")


def _detector(file: Path) -> bytes | None:
    if not file.is_file():
        return None
    from lface_tf.faces.detector_file import check_detector

    return check_detector(file)


def _load_imported(folder: Path) -> LoadedModel:
    record = Imported.read(folder)
    info = ModelInfo(record.spec, record.fingerprint, folder.resolve().name)
    embedder = ImportedEmbedder(folder, record)
    return LoadedModel(info, embedder, detector=_detector(folder / DETECTOR_FILE))


def _load_run(run: RunFolder) -> LoadedModel:
    record, checkpoint = run.read_record(), run.latest_checkpoint()
    start_tensorflow()
    from lface_tf.recognition import embedder as embedders

    backbone = embedders.new_backbone(record.spec, run.path)
    embedders.load_backbone_weights(backbone, checkpoint)
    progress = read_progress(checkpoint)
    # A threshold holds only for the weights that it was measured on.
    last = next((epoch for epoch in progress.history if epoch["step"] == progress.step), {})
    people = last.get("val_people", record.recipe.get("validation_people"))
    info = ModelInfo(
        record.spec,
        embedders.fingerprint(backbone, record.spec),
        _method(record),
        last.get("val_threshold"),
        last.get("val_fmr"),
        threshold_people=int(people or 0) or None,
        threshold_pairs=int(last.get("val_impostors", 0)) or None,
    )
    embedder, detector = embedders.Embedder(backbone, record.spec), run.path / DETECTOR_FILE
    return LoadedModel(info, embedder, backbone=backbone, detector=_detector(detector))


def _method(record: RunRecord) -> str:
    settings = {**record.recipe, **record.data, "seed": None}
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    return f"{record.recipe['head']}-{digest[:6]}"


def _load_export(version: Path) -> LoadedModel:
    info = metadata.read_info(version)
    start_tensorflow()
    import tensorflow as tf

    try:
        saved = tf.saved_model.load(str(version))
        embedder, appearance = saved.embedder, None
    except Exception as error:  # The loader raises many types on damaged files.
        raise LfaceError(f"The export {version} is damaged: {error}".splitlines()[0]) from None
    if other := info.appearance:
        spec = dataclasses.replace(info.spec, image_size=other["image_size"])
        appearance = LoadedModel(ModelInfo(spec, other["fingerprint"], ""), saved.appearance)
    calibration = Calibration.load(version / metadata.CALIBRATION) if info.calibration else None
    detector = _detector(version / metadata.DETECTOR)
    return LoadedModel(info, embedder, calibration, detector=detector, appearance=appearance)
