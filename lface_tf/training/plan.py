"""Settles a run's data and defaults, and checks them, before any training."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from lface_tf.config.train import IMPLIED, TrainConfig
from lface_tf.data.cache import DEMO, open_data
from lface_tf.data.prepared import PreparedData, is_prepared
from lface_tf.data.split import shuffled
from lface_tf.errors import LfaceError, some_of
from lface_tf.metrics.trials import first_of_each
from lface_tf.runs.folder import RunFolder, RunRecord
from lface_tf.runs.spec import EmbedderSpec

_OPTIMIZER_DEFAULTS = {"adamw": (4e-3, 0.05), "sgd": (0.1, 5e-4)}
_MAX_DEFAULT_HELD_OUT = 200
_MAX_VALIDATION_IMAGES, _MAX_IMAGES_OF_A_PERSON = 10_000, 20


@dataclasses.dataclass(frozen=True)
class Part:
    """Some of the records of a prepared folder."""

    data: PreparedData
    rows: np.ndarray

    @property
    def labels(self) -> np.ndarray:
        return self.data.index["label"][self.rows]

    @property
    def names(self) -> list[str]:
        """The people, in the order of their labels."""
        return [self.data.manifest.classes[label] for label in np.unique(self.labels)]


@dataclasses.dataclass(frozen=True)
class Plan:
    """`config` has every default filled in."""

    config: TrainConfig
    record: RunRecord
    training: Part
    validation: Part | None

    @property
    def steps_per_epoch(self) -> int:
        return len(self.training.rows) // self.config.batch_size


def make_plan(config: TrainConfig, run: RunFolder) -> Plan:
    config = _with_defaults(config, run)
    backbone, image_size, embedding_size = config.backbone, config.image_size, config.embedding_size
    assert backbone and image_size and embedding_size
    data = open_data(str(config.data), run.records, image_size)
    if data.manifest.num_classes < 2:
        raise LfaceError(f"{config.data} has only one identity; training needs at least two.")
    held = _held_out(config, data)
    is_held = np.isin(data.index["label"], held)
    training = Part(data, np.flatnonzero(~is_held))
    if config.batch_size > len(training.rows):
        raise LfaceError(
            f"--batch_size={config.batch_size} is larger than the {len(training.rows):,} "
            f"training images of {config.data}."
        )
    validation = _capped(data, np.flatnonzero(is_held)) if held else None
    if config.validation_data:
        validation = _other_people(Path(config.validation_data), data)
    config = dataclasses.replace(config, validation_people=len(held))
    manifest = data.manifest
    spec = EmbedderSpec(backbone, image_size, embedding_size, config.mirror, manifest.alignment)
    described = {
        "images": manifest.num_images,
        "people": manifest.num_classes,
        "content": manifest.digest[:16],
        "names": hashlib.sha256(ascii(manifest.classes).encode()).hexdigest()[:16],
    }
    return Plan(config, RunRecord(spec, config.recipe(), described), training, validation)


def _with_defaults(config: TrainConfig, run: RunFolder) -> TrainConfig:
    values: dict[str, Any] = dataclasses.asdict(config)

    def default(name: str, value: Any) -> None:
        values[name] = value if values[name] is None else values[name]

    network = ("backbone", "image_size", "embedding_size")
    if config.init_from:
        # A run that has begun no longer needs the one that it began from.
        origin = run if run.saved_checkpoints() else RunFolder(Path(config.init_from))
        spec = origin.read_record().spec
        for name in network:
            default(name, getattr(spec, name))
            if values[name] != getattr(spec, name):
                raise LfaceError(
                    f"--{name}={values[name]} does not fit {origin.path}, which has "
                    f"{getattr(spec, name)}."
                )
    default("backbone", "small")
    if config.data != DEMO and is_prepared(Path(config.data)):
        default("image_size", PreparedData(Path(config.data)).manifest.image_size)
    default("image_size", 64 if values["backbone"] == "small" else 112)
    default("embedding_size", 512 if values["backbone"].startswith("iresnet") else 128)
    rate, decay = _OPTIMIZER_DEFAULTS[config.optimizer]
    default("learning_rate", rate)
    default("weight_decay", decay)
    return TrainConfig(**values)


def _held_out(config: TrainConfig, data: PreparedData) -> list[int]:
    """The same people for every seed, so that runs can be compared."""
    classes, images = data.manifest.classes, np.bincount(data.index["label"])
    able = {name: label for label, name in enumerate(classes) if images[label] > 1}
    count = config.validation_people
    if count is None:
        count = 0 if config.validation_data else min(len(able) // 10, _MAX_DEFAULT_HELD_OUT)
        if count < 2:
            count = 2 if len(able) >= 8 and not config.validation_data else 0
    if count > min(len(able), len(classes) - 2):
        raise LfaceError(
            f"--validation_people={count} is too many: {config.data} has {len(classes):,} people, "
            f"{len(able):,} of them with two or more images, and training needs two."
        )
    return [able[name] for name in shuffled(able, "validation")[:count]]


def _capped(data: PreparedData, rows: np.ndarray) -> Part:
    """Few enough images to verify on all their pairs every epoch."""
    kept = first_of_each(data.index["label"][rows], _MAX_IMAGES_OF_A_PERSON)
    return Part(data, rows[kept][:_MAX_VALIDATION_IMAGES])


def _other_people(folder: Path, training: PreparedData) -> Part:
    data = PreparedData(folder)
    if shared := sorted(set(data.manifest.classes) & set(training.manifest.classes)):
        raise LfaceError(f"--validation_data has people who are in --data: {some_of(shared)}.")
    part = _capped(data, np.arange(len(data.index)))
    if not 2 <= len(part.names) < len(part.rows):
        raise LfaceError("--validation_data needs two people, and two images of one of them.")
    return part


def check_resumable(plan: Plan, run: RunFolder) -> None:
    """Refuses a run whose data or settings differ. More epochs are allowed."""
    stored, changes = run.read_record(), []
    for name, was in (IMPLIED | stored.recipe).items():
        now = (IMPLIED | plan.record.recipe)[name]
        if now != was and not (name == "epochs" and now > was):
            changes.append(f"--{name} was {was} and is now {now}")
    for name, was in stored.data.items():
        if plan.record.data[name] != was:
            changes.append(f"the data's {name} changed from {was} to {plan.record.data[name]}")
    if changes:
        raise LfaceError(
            f"Cannot resume {run.path}: {'; '.join(changes)}. "
            "Undo the change, or choose another --run_dir."
        )
