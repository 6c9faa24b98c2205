"""Reads the parts of a model from an imported model's folder, a run folder or an export."""

import dataclasses
import functools
import hashlib
import json
import re
from pathlib import Path
from typing import NamedTuple

from lface_tf.calibration import Calibration
from lface_tf.errors import LfaceError
from lface_tf.recognition import metadata
from lface_tf.recognition.engine import Engine
from lface_tf.recognition.gate import GATE_FILE
from lface_tf.recognition.gate_source import GateSource
from lface_tf.recognition.imported import Imported, OnnxEngine, is_imported
from lface_tf.recognition.metadata import ModelInfo
from lface_tf.recognition.support import RUN_FMR, supports_threshold
from lface_tf.runs.folder import RunFolder, RunRecord, read_progress
from lface_tf.runs.spec import DETECTOR_FILE
from lface_tf.runtime import start_tensorflow
from lface_tf.storage import settle


class Parts(NamedTuple):
    """`LoadedModel` describes them."""

    info: ModelInfo
    embedder: Engine
    calibration: Calibration | None = None
    detector: bytes | None = None
    appearance: "Parts | None" = None
    gate_source: GateSource | None = None


def read_parts(path: Path) -> Parts:
    settle(path)
    if RunFolder(path).exists():
        return _read_run(RunFolder(path))
    if is_imported(path):
        return _read_imported(path)
    for version in [path, *metadata.versions(path)[-1:]]:
        if (version / metadata.METADATA).is_file():
            return _read_export(version)
    if path.suffix.lower() in (".onnx", ".keras"):
        raise LfaceError(f"Import it first: lface import {path} --output=models/{path.stem}")
    kinds = "is neither a run folder nor an lface export, nor an imported model"
    raise LfaceError(f"The model {path} {kinds if path.exists() else 'does not exist'}.")


def _detector(file: Path) -> bytes | None:
    if not file.is_file():
        return None
    from lface_tf.faces.detector_file import check_detector

    return check_detector(file)


def _read_imported(folder: Path) -> Parts:
    record = Imported.read(folder)
    info = ModelInfo(record.spec, record.fingerprint, folder.resolve().name)
    detector, gate = _detector(folder / DETECTOR_FILE), GateSource([folder / GATE_FILE])
    if record.spec.backbone == "onnx":
        return Parts(info, OnnxEngine(folder, record), detector=detector, gate_source=gate)
    record.read_network(folder)
    start_tensorflow()
    from lface_tf.recognition.embedder import KerasEngine, new_backbone

    engine = KerasEngine(new_backbone(record.spec, folder), record.spec)
    return Parts(info, engine, detector=detector, gate_source=gate)


def _read_run(run: RunFolder) -> Parts:
    record, checkpoint = run.read_record(), run.latest_checkpoint()
    start_tensorflow()
    from lface_tf.recognition import embedder
    from lface_tf.recognition.own_crops import read_own_crops

    backbone = embedder.new_backbone(record.spec, run.path)
    embedder.load_backbone_weights(backbone, checkpoint)
    progress = read_progress(checkpoint)
    # A threshold holds only for the weights that it was measured on.
    last = next((epoch for epoch in progress.history if epoch["step"] == progress.step), {})
    people = last.get("val_people", record.recipe.get("validation_people"))
    info = ModelInfo(
        record.spec,
        embedder.fingerprint(backbone, record.spec),
        _method(record),
        last.get("val_threshold"),
        last.get("val_fmr"),
        threshold_people=int(people or 0) or None,
        threshold_pairs=int(last.get("val_impostors", 0)) or None,
    )
    engine = embedder.KerasEngine(backbone, record.spec)
    exported = [version / metadata.GATE for version in metadata.versions(run.exports)]
    gate = GateSource(exported, functools.partial(read_own_crops, RunFolder(run.path.absolute())))
    detector = _detector(run.path / DETECTOR_FILE)
    return Parts(_without_loose_threshold(info), engine, detector=detector, gate_source=gate)


def _without_loose_threshold(info: ModelInfo) -> ModelInfo:
    """Drops a threshold that an older run set for a high FMR, or on too few people.

    A calibration's threshold stays, as does one that the user gave, which has no FMR.
    """
    if info.calibration or info.fmr is None:
        return info
    supported = info.threshold_people is None or supports_threshold(info.threshold_people)
    if info.threshold is not None and info.fmr <= RUN_FMR and supported:
        return info
    return dataclasses.replace(
        info, threshold=None, fmr=None, threshold_people=None, threshold_pairs=None
    )


def _method(record: RunRecord) -> str:
    settings = {**record.recipe, **record.data, "seed": None}
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    return f"{record.recipe['head']}-{digest[:6]}"


def _read_export(version: Path) -> Parts:
    info = _without_loose_threshold(metadata.read_info(version))
    start_tensorflow()
    import tensorflow as tf

    from lface_tf.recognition.embedder import SavedModelEngine

    try:
        saved = tf.saved_model.load(str(version))
        engine, appearance = SavedModelEngine(saved.embedder), None
    except Exception as error:  # The loader raises many types on damaged files.
        raise LfaceError(f"The export {version} is damaged: {error}".splitlines()[0]) from None
    if other := info.appearance:
        spec = dataclasses.replace(info.spec, image_size=other["image_size"])
        second = ModelInfo(spec, other["fingerprint"], "")
        appearance = Parts(second, SavedModelEngine(saved.appearance))
    calibration = Calibration.load(version / metadata.CALIBRATION) if info.calibration else None
    # A run's export names its recipe, and holds none of its photos.
    was_trained = re.fullmatch(r".+-[0-9a-f]{6}", info.method)
    gate = GateSource([version / metadata.GATE], (lambda: None) if was_trained else None)
    detector = _detector(version / metadata.DETECTOR)
    return Parts(info, engine, calibration, detector, appearance, gate)
