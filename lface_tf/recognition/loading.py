"""Loads a run folder or an export as one kind of object."""

import hashlib
import json
from pathlib import Path

import tensorflow as tf

from lface_tf.calibration import Calibration
from lface_tf.errors import LfaceError
from lface_tf.recognition import embedder as embedders
from lface_tf.recognition.metadata import CALIBRATION, METADATA, ModelInfo, read_info, versions
from lface_tf.recognition.model import LoadedModel
from lface_tf.runs.folder import RunFolder, RunRecord, read_progress


def load_model(path: str | Path) -> LoadedModel:
    """A run's latest checkpoint, an export, or the highest version in a folder of exports."""
    path = Path(path)
    if RunFolder(path).exists():
        return _load_run(RunFolder(path))
    for version in [path, *versions(path)[-1:]]:
        if (version / METADATA).is_file():
            return _load_export(version)
    problem = "is neither a run folder nor an lface export" if path.exists() else "does not exist"
    raise LfaceError(f"The model {path} {problem}.")


def _load_run(run: RunFolder) -> LoadedModel:
    record, checkpoint = run.read_record(), run.latest_checkpoint()
    backbone = embedders.new_backbone(record.spec)
    embedders.load_backbone_weights(backbone, checkpoint)
    progress = read_progress(checkpoint)
    # A threshold holds only for the weights that it was measured on.
    last = next((epoch for epoch in progress.history if epoch["step"] == progress.step), {})
    info = ModelInfo(
        record.spec,
        embedders.fingerprint(backbone, record.spec),
        _method(record),
        last.get("val_threshold"),
        last.get("val_fmr"),
    )
    return LoadedModel(info, embedders.Embedder(backbone, record.spec), backbone=backbone)


def _method(record: RunRecord) -> str:
    settings = {**record.recipe, **record.data, "seed": None}
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    return f"{record.recipe['head']}-{digest[:6]}"


def _load_export(version: Path) -> LoadedModel:
    info = read_info(version)
    try:
        embedder = tf.saved_model.load(str(version)).embedder
    except Exception as error:  # The loader raises many types on damaged files.
        raise LfaceError(f"The export {version} is damaged: {error}".splitlines()[0]) from None
    calibration = Calibration.load(version / CALIBRATION) if info.calibration else None
    return LoadedModel(info, embedder, calibration)
