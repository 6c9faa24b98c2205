"""Settles a run's data and defaults, and checks them, before any training."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

from lface_tf.config.backbones import BACKBONES
from lface_tf.config.train import IMPLIED, TrainConfig
from lface_tf.data.cache import DEMO, open_data
from lface_tf.data.prepared import PreparedData, is_prepared
from lface_tf.errors import LfaceError
from lface_tf.importing.origin import Origin, open_origin
from lface_tf.runs.folder import RunFolder, RunRecord
from lface_tf.runs.spec import DETECTOR_FILE, EmbedderSpec
from lface_tf.training.framing import Framing
from lface_tf.training.parts import Part, hold_out_people, hold_out_photos, other_people
from lface_tf.training.strategy import worker_place

_WEIGHT_DECAY = {"adamw": 0.05, "sgd": 5e-4}
_RATES = {"adamw": 4e-3, "sgd": 0.1}
_FINE_TUNING_RATES = {"adamw": 5e-4, "sgd": 1e-4}


@dataclasses.dataclass(frozen=True)
class Plan:
    """
    Attributes:
        config: with every default filled in.
        origin: what `init_from` names, until the run has a checkpoint and no longer needs it.
        validation: people who are not trained on.
        known: photos of the training people that are not trained on.
    """

    config: TrainConfig
    record: RunRecord
    origin: Origin | None
    training: Part
    validation: Part | None
    known: Part | None

    @property
    def steps_per_epoch(self) -> int:
        return len(self.training.rows) // self.config.batch_size

    @property
    def steps(self) -> int:
        return self.steps_per_epoch * self.config.epochs


def make_plan(config: TrainConfig, run: RunFolder, rule: str = "") -> Plan:
    """`rule` names a user's own map from f_c to d_c, which is part of the recipe."""
    origin, network = None, None
    if config.init_from and run.saved_checkpoints():
        network = run.read_record().spec
    elif config.init_from:
        origin = open_origin(Path(config.init_from))
        network = origin.spec
    config = _with_defaults(config, network)
    if config.rebalance and not any(map(config.rebalances_after, range(config.epochs))):
        raise LfaceError("`rebalance` needs two `epochs`: the class weights must first learn.")
    backbone = network.backbone if network else config.backbone
    assert backbone and config.image_size and config.embedding_size
    detector = origin.detector if origin else run.path / DETECTOR_FILE
    graph = detector.read_bytes() if detector and detector.is_file() else None
    # A network that can find faces keeps its way of aligning them, even where it is given crops.
    kept = network.alignment if network and (graph or backbone not in BACKBONES) else "none"
    framing = Framing(config.image_size, graph) if kept != "none" else None
    data = _open(config, run, framing)
    manifest = data.manifest
    if manifest.num_classes < 2:
        raise LfaceError(f"{config.data} has only one identity; training needs at least two.")
    # A run that resumes holds out the same people, and a new one those who are new to the network.
    earlier = RunFolder(origin.checkpoint.parents[1]) if origin and origin.checkpoint else None
    earlier = run if run.saved_checkpoints() else earlier
    training, held = hold_out_people(
        data,
        0 if config.validation_data else config.validation_people,
        earlier.trained_on() if earlier else set(),
        resuming=earlier is run,
    )
    training, known = hold_out_photos(training, config.validation_photos)
    if config.batch_size > len(training.rows):
        raise LfaceError(
            f"`batch_size={config.batch_size}` is larger than the {len(training.rows):,} "
            f"training images of {config.data}."
        )
    validation = held.capped() if held else None
    if config.validation_data:
        validation = other_people(Path(config.validation_data), data)
        if framing and origin:
            framing.check("validation_data", validation.data)
    alignment = kept if manifest.alignment == "none" else manifest.alignment
    spec = EmbedderSpec(
        backbone, config.image_size, config.embedding_size, config.mirror, alignment
    )
    config = dataclasses.replace(config, validation_people=len(held.names) if held else 0)
    described = {
        "images": manifest.num_images,
        "people": manifest.num_classes,
        "content": manifest.digest[:16],
        "names": hashlib.sha256(ascii(manifest.classes).encode()).hexdigest()[:16],
    }
    recipe = config.recipe() | ({"rule": rule} if rule else {})
    record = RunRecord(spec, recipe, described)
    return Plan(config, record, origin, training, validation, known)


def _open(config: TrainConfig, run: RunFolder, framing: Framing | None) -> PreparedData:
    """A run that resumes keeps the framing that it began with."""
    assert config.image_size
    data, size = str(config.data), config.image_size
    if framing and run.saved_checkpoints():
        given = PreparedData(Path(data)) if data != DEMO and is_prepared(Path(data)) else None
        if given and given.manifest.digest.startswith(run.read_record().data["content"]):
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


def _with_defaults(config: TrainConfig, network: EmbedderSpec | None) -> TrainConfig:
    """`network` is that of `init_from`. One from outside the registry is gently fine-tuned."""
    values: dict[str, Any] = dataclasses.asdict(config)

    def default(name: str, value: Any) -> None:
        values[name] = value if values[name] is None else values[name]

    outside = network is not None and network.backbone not in BACKBONES
    for name in ("backbone", "image_size", "embedding_size") if network else ():
        if values[name] not in (None, getattr(network, name)):
            raise LfaceError(
                f"`{name}={values[name]}` does not fit {config.init_from}, which has "
                f"{getattr(network, name)}."
            )
        default(name, None if outside and name == "backbone" else getattr(network, name))
    if not network:
        default("backbone", "small")
        if config.data != DEMO and is_prepared(Path(config.data)):
            default("image_size", PreparedData(Path(config.data)).manifest.image_size)
        default("image_size", BACKBONES[values["backbone"]].image_size)
        default("embedding_size", BACKBONES[values["backbone"]].embedding_size)
    default("learning_rate", (_FINE_TUNING_RATES if outside else _RATES)[config.optimizer])
    default("weight_decay", _WEIGHT_DECAY[config.optimizer])
    values["gamma"] = config.response()[0]  # 0 for a head that does not take it.
    default("relative_rate", outside and config.optimizer == "adamw")
    default("freeze_batch_norm", outside)
    default("class_weights", "means" if outside else "random")
    return TrainConfig(**values)


def check_resumable(plan: Plan, run: RunFolder) -> None:
    """Refuses a run whose data or settings differ. More epochs are allowed."""
    stored, changes = run.read_record(), []
    implied = IMPLIED | {"rule": "the published one"}
    for name, was in (implied | stored.recipe).items():
        now = (implied | plan.record.recipe)[name]
        if name == "gamma" and not plan.config.takes("gamma"):
            continue  # Version 0.2 recorded the γ that it was given, not the 0 that it used.
        if now != was and not (name == "epochs" and now > was):
            changes.append(f"`{name}` was {was} and is now {now}")
    for name, was in stored.data.items():
        if plan.record.data[name] != was:
            changes.append(f"the data's {name} changed from {was} to {plan.record.data[name]}")
    if changes:
        raise LfaceError(
            f"Cannot resume {run.path}: {'; '.join(changes)}. "
            "Undo the change, or choose another `run_dir`."
        )
