"""Settles a run's network, defaults and data before any training, and records them."""

from __future__ import annotations

import dataclasses
import hashlib
import logging
import shutil
from pathlib import Path
from typing import Any

import keras

from lface_tf import migrations
from lface_tf.data.prepare import DEMO, open_data
from lface_tf.data.prepared import PreparedData, is_prepared
from lface_tf.errors import LfaceError
from lface_tf.flags import flagfile_text
from lface_tf.models.import_keras import (
    open_embedder,
    without_head,
)
from lface_tf.models.record import (
    BACKBONES,
    DETECTOR_FILE,
    NETWORK_FILES,
    UNTUNED_FILES,
    ModelInfo,
    network_file,
)
from lface_tf.storage import atomic_file, write_text
from lface_tf.training.distributed import worker_place
from lface_tf.training.init_from import (
    InitialNetwork,
    TrainingAligner,
    architecture_of,
    open_init_from,
    open_own_backbone,
)
from lface_tf.training.run import RunFolder, RunRecord
from lface_tf.training.settings import TrainConfig, recipe_changes
from lface_tf.training.validation import Subset, hold_out_people, hold_out_photos, other_people

_log = logging.getLogger(__name__)
_WEIGHT_DECAY = {"adamw": 0.05, "sgd": 5e-4}
_RATES = {"adamw": 4e-3, "sgd": 0.1}
_FINE_TUNING_RATES = {"adamw": 5e-4, "sgd": 1e-4}


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that is decided before the first step.

    Attributes:
        config: the settings, with every default filled in.
        initial: the network of `init_from` or the user's `backbone`. A run that has a checkpoint
            no longer needs it.
        validation: people who are not trained on.
        held_out_photos: photos of the training people that are not trained on.
    """

    config: TrainConfig
    run: RunFolder
    record: RunRecord
    initial: InitialNetwork | None
    training: Subset
    validation: Subset | None
    held_out_photos: Subset | None

    @property
    def steps_per_epoch(self) -> int:
        """An epoch has whole batches, and as many as make whole updates of the weights.

        A batch that overflows in float16 counts towards no update. An epoch can then end within
        one, and the next epoch completes it.
        """
        batches = len(self.training.rows) // self.config.batch_size
        return batches - batches % self.config.accumulate_steps

    @property
    def steps(self) -> int:
        return self.steps_per_epoch * self.config.epochs


def make_plan(
    config: TrainConfig, run: RunFolder, rule: str = "", model: keras.Model | None = None
) -> Plan:
    """`rule` names a program's own map from f_c to d_c, and `model` is its own backbone."""
    stored = run.read_record() if run.saved_checkpoints() else None

    # The network, and the defaults that depend on it
    initial, recipe_extras = _open_network(config, stored, model)
    network = initial.spec if initial else None
    if stored and (config.init_from or config.has_own_backbone):
        network = stored.spec
    flags = _with_defaults(config, network, from_scratch=bool(recipe_extras))
    backbone, size = network.backbone if network else flags["backbone"], flags["image_size"]
    if config.dropout and backbone not in BACKBONES:
        raise LfaceError(
            "`dropout` is for the built-in networks. Your own can have its own layers."
        )

    # The data. A network that can find faces keeps its way of aligning them, even if given crops.
    file = initial.detector if initial else run.path / DETECTOR_FILE
    detector = file.read_bytes() if file and file.is_file() else None
    alignment = network.alignment if network and (detector or backbone not in BACKBONES) else "none"
    aligner = TrainingAligner(size, detector) if alignment != "none" else None
    data = _open_data(config, size, run, stored, aligner)
    if data.manifest.num_classes < 2:
        raise LfaceError(f"{config.data} has only one identity; training needs at least two.")
    if data.manifest.alignment != "none":
        alignment = data.manifest.alignment

    # Who is held out. A run that resumes takes the same people, and a new one prefers those who
    # are new to the network.
    earlier = RunFolder(initial.checkpoint.parents[1]) if initial and initial.checkpoint else None
    earlier = run if stored else earlier
    training, held = hold_out_people(
        data,
        0 if config.validation_data else config.validation_people,
        set(earlier.class_names() if earlier and earlier.classes.is_file() else ()),
        resuming=bool(stored),
    )
    training, held_out_photos = hold_out_photos(training, config.validation_photos)
    validation = held.capped() if held else None
    if config.validation_data:
        validation = other_people(Path(config.validation_data), data)
        if aligner and initial:
            aligner.check("validation_data", validation.data)

    flags["validation_people"] = len(held.names) if held else 0
    config = TrainConfig(**flags)
    _check_length(config, len(training.rows))
    spec = ModelInfo(backbone, size, flags["embedding_size"], config.mirror, alignment)
    recipe = config.recipe() | recipe_extras | ({"rule": rule} if rule else {})
    record = RunRecord(spec, recipe, _data_summary(data))
    if stored:
        _check_resumable(run, stored, record, config)
    return Plan(config, run, record, initial, training, validation, held_out_photos)


def write_plan(plan: Plan) -> None:
    """Writes the files with which the run's folder needs nothing outside it but the data."""
    run, spec, was_a_run = plan.run, plan.record.spec, plan.run.exists()
    run.write_record(plan.record)
    # `plugins` is left out, so that resuming somebody else's run never runs code that it names.
    flags = plan.config.flags() | {"stop_at_step": None, "plugins": None}
    write_text(run.flags, flagfile_text(flags))
    write_text(run.classes, "".join(f"{name}\n" for name in plan.training.names))
    if was_a_run and spec.backbone in NETWORK_FILES:
        file = network_file(spec, run.path)
        if file.is_file():  # A run of format 1 has it under another name.
            file.replace(run.path / UNTUNED_FILES[spec.backbone])
    for result in (run.benchmarks, run.change):  # More training makes them out of date.
        result.unlink(missing_ok=True)
    if run.saved_checkpoints():
        return
    run.start.unlink(missing_ok=True)
    initial, data, files = plan.initial, plan.training.data, {}
    if (data.folder / DETECTOR_FILE).is_file():
        files[DETECTOR_FILE] = data.folder / DETECTOR_FILE
    # Data whose faces were found, and that has no detector's file, was aligned by MTCNN.
    elif initial and initial.detector and data.manifest.alignment != "detect":
        files[DETECTOR_FILE] = initial.detector
    if initial and initial.network:
        files[UNTUNED_FILES[initial.spec.backbone]] = initial.network
    for name, source in files.items():
        with source.open("rb") as original, atomic_file(run.path / name) as copy:
            shutil.copyfileobj(original, copy)


def _open_network(
    config: TrainConfig, stored: RunRecord | None, model: keras.Model | None
) -> tuple[InitialNetwork | None, dict[str, Any]]:
    """Returns the initial network and, if it is untrained, what the recipe says about it."""
    if config.init_from and stored:
        return None, {"untrained": True} if stored.recipe.get("untrained") else {}
    if config.init_from:
        initial = open_init_from(Path(config.init_from))
        if initial.untrained:
            _log.warning(
                "%s has never been trained, so it gets the defaults for training from scratch, "
                "as it would in `backbone`.",
                config.init_from,
            )
        return initial, {"untrained": True} if initial.untrained else {}
    if not config.has_own_backbone:
        return None, {}
    if model is not None:
        model = without_head(model)
    elif Path(str(config.backbone)).is_file():
        model = open_embedder(Path(str(config.backbone)))
    elif stored:  # The run has its own copy.
        return None, {"network": stored.recipe.get("network")}
    else:
        raise LfaceError(f"`backbone`: there is no file {config.backbone}.")
    recipe_extras = {"network": architecture_of(model)}
    return None if stored else open_own_backbone(model, config.image_size), recipe_extras


def _with_defaults(
    config: TrainConfig, network: ModelInfo | None, *, from_scratch: bool
) -> dict[str, Any]:
    """Returns the flags with no default left open. `network` is the one from outside, if any."""
    flags = config.flags()

    def default(name: str, value: Any) -> None:
        flags[name] = value if flags[name] is None else flags[name]

    if network:
        sizes = ("image_size", "embedding_size")
        for name in sizes if config.has_own_backbone else ("backbone", *sizes):
            if flags[name] not in (None, getattr(network, name)):
                raise LfaceError(
                    f"`{name}={flags[name]}` does not fit {config.init_from or 'the `backbone`'}, "
                    f"which has {getattr(network, name)}."
                )
            if name in sizes or network.backbone in BACKBONES:
                default(name, getattr(network, name))
    else:
        default("backbone", "small")
        if config.data != DEMO and is_prepared(Path(config.data)):
            default("image_size", PreparedData(Path(config.data)).manifest.image_size)
        default("image_size", BACKBONES[flags["backbone"]].image_size)
        default("embedding_size", BACKBONES[flags["backbone"]].embedding_size)
    # A network that somebody else trained, on far more photos, is changed only gently.
    gentle = network is not None and network.backbone not in BACKBONES and not from_scratch
    default("learning_rate", (_FINE_TUNING_RATES if gentle else _RATES)[config.optimizer])
    default("weight_decay", _WEIGHT_DECAY[config.optimizer])
    default("relative_rate", gentle and config.optimizer == "adamw")
    default("freeze_batch_norm", gentle)
    default("class_weights", "means" if gentle else "random")
    flags["gamma"] = config.gamma_and_h()[0]  # It is 0 for a head that does not take it.
    return flags


def _open_data(
    config: TrainConfig,
    size: int,
    run: RunFolder,
    stored: RunRecord | None,
    aligner: TrainingAligner | None,
) -> PreparedData:
    """A run that resumes keeps the alignment that it began with."""
    data = str(config.data)
    if aligner and stored:
        given = PreparedData(Path(data)) if data != DEMO and is_prepared(Path(data)) else None
        if given and given.manifest.digest.startswith(stored.data["content"]):
            return given
        if is_prepared(run.records):
            cached = PreparedData(run.records)
            if given and cached.manifest.source_state == given.manifest.digest:
                return cached
            if cached.manifest.alignment == "none":
                aligner = None
    if not aligner:
        return open_data(data, run.records, size)
    return aligner.open(data, run.records, may_write=worker_place(config.strategy)[1] == 1)


def _data_summary(data: PreparedData) -> dict[str, Any]:
    manifest = data.manifest
    return {
        "images": manifest.num_images,
        "people": manifest.num_classes,
        "content": manifest.digest[:16],
        "names": hashlib.sha256(ascii(manifest.classes).encode()).hexdigest()[:16],
    }


def _check_length(config: TrainConfig, num_images: int) -> None:
    if config.batch_size * config.accumulate_steps > num_images:
        times = f" times `accumulate_steps={config.accumulate_steps}`"
        raise LfaceError(
            f"`batch_size={config.batch_size}`{times if config.accumulate_steps > 1 else ''} is "
            f"larger than the {num_images:,} training images of {config.data}."
        )
    if config.rebalance and not any(map(config.rebalances_after, range(config.epochs))):
        raise LfaceError("`rebalance` needs two `epochs`: the class weights must first learn.")


def _check_resumable(
    run: RunFolder, stored: RunRecord, record: RunRecord, config: TrainConfig
) -> None:
    """Refuses to resume with other data or another recipe. More epochs are allowed."""
    recipe = migrations.run_recipe(stored.recipe, takes_gamma=config.takes("gamma"))
    changes = recipe_changes(recipe, record.recipe)
    if record.recipe["epochs"] > recipe["epochs"]:
        del changes["epochs"]
    if "network" in changes:
        changes["network"] = "the layers of `backbone` have changed"
    for name, was in stored.data.items():
        if record.data[name] != was:
            changes[f"data {name}"] = f"the data's {name} changed from {was} to {record.data[name]}"
    if changes:
        raise LfaceError(
            f"Cannot resume {run.path}: {'; '.join(changes.values())}. "
            "Undo the change, or choose another `run_dir`."
        )
