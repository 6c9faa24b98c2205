"""What an export says about itself, and where its versions are."""

import dataclasses
from pathlib import Path
from typing import Any

from lface_tf.recognition.gate import GATE_FILE
from lface_tf.runs.spec import DETECTOR_FILE, EmbedderSpec
from lface_tf.storage import read_stamped, stamp, write_text

METADATA = Path("assets.extra/lface.json")
CALIBRATION = Path("assets.extra/calibration.npz")
DETECTOR = Path("assets.extra", DETECTOR_FILE)
GATE = Path("assets.extra", GATE_FILE)


@dataclasses.dataclass(frozen=True)
class ModelInfo:
    """
    Attributes:
        fingerprint: identifies the weights.
        method: names the training recipe, and is the same for runs that differ in seed alone.
        threshold: a pair matches above it. None if none has been set.
        fmr: the false match rate that the threshold was set for, if it was set for one.
        calibration: the summary of the calibration that the threshold belongs to.
        threshold_people, threshold_pairs: the people and the impostor pairs that it was set on.
        quality_gate: whether a face that is found, but too poor to trust, is turned away.
        appearance: the image size and the fingerprint of a second network in an export.
    """

    spec: EmbedderSpec
    fingerprint: str
    method: str
    threshold: float | None = None
    fmr: float | None = None
    calibration: dict[str, Any] | None = None
    threshold_people: int | None = dataclasses.field(default=None, compare=False)
    threshold_pairs: int | None = dataclasses.field(default=None, compare=False)
    quality_gate: bool = True
    appearance: dict[str, Any] | None = None


def write_info(version: Path, info: ModelInfo) -> None:
    fields = dataclasses.asdict(info)
    write_text(version / METADATA, stamp("export", {**fields.pop("spec"), **fields}))


def read_info(version: Path) -> ModelInfo:
    stored = read_stamped("export", version / METADATA)
    spec = {field.name: stored.pop(field.name) for field in dataclasses.fields(EmbedderSpec)}
    return ModelInfo(EmbedderSpec(**spec), **stored)


def versions(base: Path) -> list[Path]:
    """The numbered folders, lowest first. TF Serving loads the last."""
    found = [path for path in base.iterdir() if path.name.isdecimal()] if base.is_dir() else []
    return sorted(found, key=lambda path: int(path.name))
