"""A study's folder: the recipe that it is bound to, and where each step's result lies.

A step's result is named by a digest of its inputs. So a finished step is never repeated, and
other test photos or groups need no new training.
"""

import dataclasses
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lface_tf.config.study import StudyConfig
from lface_tf.config.train import IMPLIED, TrainConfig
from lface_tf.data.cache import DEMO
from lface_tf.data.prepared import PreparedData, is_prepared
from lface_tf.errors import LfaceError
from lface_tf.formats.folder import list_folder
from lface_tf.storage import read_stamped, stamp, write_text

RECORD = "study.json"
# What a study reuses of a run. The others outlast the checkpoints, if those are deleted.
_RESULTS = ("checkpoints/step-*", "embeddings-*", "audit-*", "cohort-*", "calibrat*")
_FIELDS = {field.name: field for field in dataclasses.fields(StudyConfig)}


@dataclasses.dataclass(frozen=True)
class Steps:
    """The name of each step's result within a run's folder."""

    embeddings: str
    audit: str
    cohort: str
    calibration: str
    calibrated_audit: str


def name_steps(config: StudyConfig) -> Steps:
    photos = _digest(_contents(config.photos()))
    cohort = _digest(photos, _contents({"cohort": config.cohort}))
    audit = _digest(photos, _contents(config.protocol()))
    calibration = _digest(cohort, config.calibration_method, config.fmr, config.person_depth)
    return Steps(
        embeddings=f"embeddings-{photos}.npz",
        audit=f"audit-{audit}",
        cohort=f"cohort-{cohort}.npz",
        calibration=f"calibration-{calibration}.npz",
        calibrated_audit=f"calibrated-{_digest(audit, calibration)}",
    )


def run_folder(output: Path, method: str, seed: int) -> Path:
    return output / "runs" / method / f"seed-{seed}"


def bind_to_recipe(output: Path, recipe: Mapping[str, Any]) -> None:
    """Records the recipe, or refuses one that differs from what the runs there were trained by."""
    settings = TrainConfig(**recipe, run_dir=output).recipe()
    record = {"recipe": settings, "data": _describe_data(recipe["data"])}
    results = (found for pattern in _RESULTS for found in output.glob(f"runs/*/*/{pattern}"))
    if (output / RECORD).exists() and any(results):
        stored = read_stamped("study", output / RECORD)
        before, now = IMPLIED | stored["recipe"], IMPLIED | settings
        changes = [
            f"`{name}` was {was} and is now {now.get(name)}"
            for name, was in before.items()
            if now.get(name) != was
        ]
        if stored["data"] != record["data"]:
            changes.append("`data` has other images")
        if changes:
            raise LfaceError(
                f"{output} was trained by another `recipe`: {'; '.join(changes)}. Undo the change, "
                "give it to one of the `methods`, or choose another `output`."
            )
    write_text(output / RECORD, stamp("study", record))


def _describe_data(data: str) -> str:
    if data == DEMO:
        return DEMO
    if is_prepared(Path(data)):
        return PreparedData(Path(data)).manifest.digest[:16]
    return _digest(_content("data", Path(data)))


def _contents(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with what each path holds in its place."""
    contents = dict(settings)
    for name, value in settings.items():
        rules = _FIELDS[name].metadata
        if value and rules.get("role") == "reads" and value not in rules["names"]:
            contents[name] = _content(name, Path(value))
    return contents


def _content(setting: str, path: Path) -> object:
    """A file's bytes, or a folder's names and sizes, which stay the same when it is copied."""
    if path.is_dir():
        return [(name, (path / name).stat().st_size) for name in list_folder(path).paths]
    if not path.exists():
        raise LfaceError(f"`{setting}`: {path} does not exist.")
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:10]
