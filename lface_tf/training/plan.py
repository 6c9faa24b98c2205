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
from lface_tf.models.import_keras import open_embedder, without_head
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
from lface_tf.training.origin import (
    Framing,
    Origin,
    architecture_of,
    open_origin,
    origin_of_backbone,
)
from lface_tf.training.run import RunFolder, RunRecord
from lface_tf.training.settings import IMPLIED, TrainConfig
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
        origin: the network from outside. A run that has a checkpoint no longer needs it.
        validation: people who are not trained on.
        known: photos of the training people that are not trained on.
    """

    config: TrainConfig
    run: RunFolder
    record: RunRecord
    origin: Origin | None
    training: Subset
    validation: Subset | None
    known: Subset | None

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
    origin, additions = _open_network(config, stored, model)
    network = origin.spec if origin else None
    if stored and (config.init_from or config.has_own_backbone):
        network = stored.spec
    flags = _with_defaults(config, network, from_scratch=bool(additions))
    backbone, size = network.backbone if network else flags["backbone"], flags["image_size"]
    if config.dropout and backbone not in BACKBONES:
        raise LfaceError(
            "`dropout` is for the built-in networks. Your own can have its own layers."
        )

    # The data. A network that can find faces keeps its way of aligning them, even if given crops.
    detector = origin.detector if origin else run.path / DETECTOR_FILE
    graph = detector.read_bytes() if detector and detector.is_file() else None
    alignment = network.alignment if network and (graph or backbone not in BACKBONES) else "none"
    framing = Framing(size, graph) if alignment != "none" else None
    data = _open_data(config, size, run, stored, framing)
    if data.manifest.num_classes < 2:
        raise LfaceError(f"{config.data} has only one identity; training needs at least two.")
    if data.manifest.alignment != "none":
        alignment = data.manifest.alignment

    # Who is held out. A run that resumes takes the same people, and a new one prefers those who
    # are new to the network.
    earlier = RunFolder(origin.checkpoint.parents[1]) if origin and origin.checkpoint else None
    earlier = run if stored else earlier
    training, held = hold_out_people(
        data,
        0 if config.validation_data else config.validation_people,
        earlier.trained_on() if earlier else set(),
        resuming=bool(stored),
    )
    training, known = hold_out_photos(training, config.validation_photos)
    validation = held.capped() if held else None
    if config.validation_data:
        validation = other_people(Path(config.validation_data), data)
        if framing and origin:
            framing.check("validation_data", validation.data)

    flags["validation_people"] = len(held.names) if held else 0
    config = TrainConfig(**flags)
    _check_length(config, len(training.rows))
    spec = ModelInfo(backbone, size, flags["embedding_size"], config.mirror, alignment)
    recipe = config.recipe() | additions | ({"rule": rule} if rule else {})
    record = RunRecord(spec, recipe, _describe(data))
    if stored:
        _check_resumable(run, stored, record, config)
    return Plan(config, run, record, origin, training, validation, known)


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
    origin, data, files = plan.origin, plan.training.data, {}
    if (data.folder / DETECTOR_FILE).is_file():
        files[DETECTOR_FILE] = data.folder / DETECTOR_FILE
    # Data whose faces were found, and that has no detector's file, was aligned by MTCNN.
    elif origin and origin.detector and data.manifest.alignment != "detect":
        files[DETECTOR_FILE] = origin.detector
    if origin and origin.network:
        files[UNTUNED_FILES[origin.spec.backbone]] = origin.network
    for name, source in files.items():
        with source.open("rb") as original, atomic_file(run.path / name) as copy:
            shutil.copyfileobj(original, copy)


def _open_network(
    config: TrainConfig, stored: RunRecord | None, model: keras.Model | None
) -> tuple[Origin | None, dict[str, Any]]:
    """Returns the origin and, if it is trained from scratch, what the recipe says about it."""
    if config.init_from and stored:
        return None, {"untrained": True} if stored.recipe.get("untrained") else {}
    if config.init_from:
        origin = open_origin(Path(config.init_from))
        if origin.untrained:
            _log.warning(
                "%s has never been trained, so it gets the defaults for training from scratch, "
                "as it would in `backbone`.",
                config.init_from,
            )
        return origin, {"untrained": True} if origin.untrained else {}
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
    additions = {"network": architecture_of(model)}
    return None if stored else origin_of_backbone(model, config.image_size), additions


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
    flags["gamma"] = config.response()[0]  # It is 0 for a head that does not take it.
    return flags


def _open_data(
    config: TrainConfig,
    size: int,
    run: RunFolder,
    stored: RunRecord | None,
    framing: Framing | None,
) -> PreparedData:
    """A run that resumes keeps the framing that it began with."""
    data = str(config.data)
    if framing and stored:
        given = PreparedData(Path(data)) if data != DEMO and is_prepared(Path(data)) else None
        if given and given.manifest.digest.startswith(stored.data["content"]):
            return given
        if is_prepared(run.records):
            cached = PreparedData(run.records)
            if given and cached.manifest.source_state == given.manifest.digest:
                return cached
            if cached.manifest.alignment == "none":
                framing = None
    if not framing:
        return open_data(data, run.records, size)
    return framing.open(data, run.records, may_write=worker_place(config.strategy)[1] == 1)


def _describe(data: PreparedData) -> dict[str, Any]:
    manifest = data.manifest
    return {
        "images": manifest.num_images,
        "people": manifest.num_classes,
        "content": manifest.digest[:16],
        "names": hashlib.sha256(ascii(manifest.classes).encode()).hexdigest()[:16],
    }


def _check_length(config: TrainConfig, images: int) -> None:
    if config.batch_size * config.accumulate_steps > images:
        times = f" times `accumulate_steps={config.accumulate_steps}`"
        raise LfaceError(
            f"`batch_size={config.batch_size}`{times if config.accumulate_steps > 1 else ''} is "
            f"larger than the {images:,} training images of {config.data}."
        )
    if config.rebalance and not any(map(config.rebalances_after, range(config.epochs))):
        raise LfaceError("`rebalance` needs two `epochs`: the class weights must first learn.")


def _check_resumable(
    run: RunFolder, stored: RunRecord, record: RunRecord, config: TrainConfig
) -> None:
    """Refuses to resume with other data or another recipe. More epochs are allowed."""
    implied, changes = IMPLIED | {"rule": "the published one"}, []
    recipe = migrations.run_recipe(stored.recipe, takes_gamma=config.takes("gamma"))
    for name, was in (implied | recipe).items():
        now: Any = (implied | record.recipe).get(name)
        if name == "network" and now != was:
            changes.append("the layers of `backbone` have changed")
        elif now != was and not (name == "epochs" and now > was):
            changes.append(f"`{name}` was {was} and is now {now}")
    for name, was in stored.data.items():
        if record.data[name] != was:
            changes.append(f"the data's {name} changed from {was} to {record.data[name]}")
    if changes:
        raise LfaceError(
            f"Cannot resume {run.path}: {'; '.join(changes)}. "
            "Undo the change, or choose another `run_dir`."
        )
