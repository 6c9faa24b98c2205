"""Settles a run's data and defaults, and checks them, before any training."""

import contextlib
import dataclasses
import functools
import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lface_tf.data.pipeline import parse, read_pixels
from lface_tf.data.prepare import DEMO, open_data, open_originals
from lface_tf.data.prepared import PreparedData, is_prepared, own_name, shuffled
from lface_tf.errors import LfaceError, some_of
from lface_tf.faces.crops import Cropper, attempt
from lface_tf.formats import images
from lface_tf.formats.folders import list_folder
from lface_tf.formats.images import Failure
from lface_tf.metrics.pairs import first_of_each
from lface_tf.models.origin import Origin, open_origin
from lface_tf.models.record import BACKBONES, DETECTOR_FILE, ModelInfo
from lface_tf.training.distributed import worker_place
from lface_tf.training.run import RunFolder, RunRecord
from lface_tf.training.settings import IMPLIED, TrainConfig

# MERGED: Frames the training faces as the fine-tuned model will frame them when it is served.


_log = logging.getLogger(__name__)
_SAMPLE = 25
# The least intersection over union of a face's box in an image and in that image's own crop.
_IN_PLACE = 0.7


@dataclasses.dataclass(frozen=True)
class Framing:
    """How a network that takes aligned faces gets them.

    Attributes:
        detector: YuNet's graph. Without it, faces are found by MTCNN.
    """

    size: int
    detector: bytes | None

    def open(self, data: str, cache: Path, *, may_write: bool) -> PreparedData:
        """The data as it is if its images are aligned crops, and else their aligned faces.

        Several workers may not write to `cache`, since they would all do so at once.
        """
        if data != DEMO and is_prepared(Path(data)):
            prepared = PreparedData(Path(data))
            if not self._are_photos(prepared):
                return prepared
            if not may_write or not prepared.has_originals():
                raise _not_aligned("data", prepared)
            _log.info("%s is not aligned, so its faces are found in the original photos.", data)
            return open_originals(prepared, cache, Cropper(self.size, "detect", self.detector))
        if data == DEMO or not Path(data).is_dir():
            return open_data(data, cache, self.size)
        files = [Path(data, path) for path in list_folder(Path(data)).paths]
        if self._need_aligning(list(_read_some(files))):
            return open_data(data, cache, self.size, "detect", self.detector)
        return open_data(data, cache, self.size)

    def check(self, setting: str, prepared: PreparedData) -> None:
        """Refuses prepared data that holds whole photos."""
        if self._are_photos(prepared):
            raise _not_aligned(setting, prepared)

    def _are_photos(self, prepared: PreparedData) -> bool:
        if prepared.manifest.alignment != "none":
            return False
        if prepared.has_originals():
            folder, names = prepared.originals()
            return self._need_aligning(list(_read_some([folder / name for name in names])))
        rows = np.arange(min(_SAMPLE, len(prepared.index)))  # The records are shuffled.
        return self._need_aligning(list(parse(prepared.read(rows))[0].numpy()), by_size=False)

    def _need_aligning(self, files: list[bytes], *, by_size: bool = True) -> bool:
        """Whether most are larger than the network's input, or have their face out of place."""
        decoded = [attempt(images.decode, file) for file in files]
        photos = [photo.image for photo in decoded if not isinstance(photo, Failure)]
        if by_size and 2 * sum(max(photo.size) > self.size for photo in photos) > len(photos):
            return True
        if not self.detector:
            return False
        cropper = Cropper(self.size, "detect", self.detector)
        stretched = (images.resize(photo, self.size) for photo in photos)
        return 2 * sum(_is_out_of_place(cropper, image) for image in stretched) > len(photos)


def _read_some(files: list[Path]) -> Iterator[bytes]:
    for file in files[:: len(files) // _SAMPLE + 1]:
        with contextlib.suppress(images.BadImage, OSError):  # Preparing them reports these.
            yield images.read_file(file)


def _is_out_of_place(cropper: Cropper, image: Image.Image) -> bool:
    """Whether aligning moves the face. One that cannot be found, as in a poor crop, is in place."""
    try:
        found = cropper.crop(image)
        aligned = cropper.crop(Image.fromarray(found.pixels))
    except images.BadImage:
        return False
    corners, sides = np.hsplit(np.array([found.box, aligned.box]), 2)
    shared = ((corners + sides).min(axis=0) - corners.max(axis=0)).clip(0).prod()
    return bool(shared < _IN_PLACE * (sides.prod(axis=1).sum() - shared))


def _not_aligned(setting: str, prepared: PreparedData) -> LfaceError:
    return LfaceError(
        f"`{setting}`: the faces in {prepared.folder} are not aligned, and the model of "
        "`init_from` aligns the faces that it is sent. Prepare them again with `detector=yunet`."
    )


# MERGED: Divides prepared data into what a run trains on, and what it holds out.


_MAX_DEFAULT_HELD_OUT = 200
_MAX_VALIDATION_IMAGES, _MAX_IMAGES_OF_A_PERSON = 10_000, 20
_READ_AT_ONCE = 512


@dataclasses.dataclass(frozen=True)
class Part:
    """Some of the records of a prepared folder."""

    data: PreparedData
    rows: np.ndarray

    @property
    def labels(self) -> np.ndarray:
        return self.data.index["label"][self.rows]

    @functools.cached_property
    def names(self) -> list[str]:
        """The people, in the order of their labels."""
        return [self.data.manifest.classes[label] for label in np.unique(self.labels)]

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.data.manifest.digest.encode() + self.rows.tobytes()).hexdigest()

    def take(self, places: np.ndarray | slice) -> "Part":
        return Part(self.data, self.rows[places])

    def classes_of(self, other: "Part") -> np.ndarray:
        """The place among `names` of each image of `other`, a part with no other people."""
        return np.searchsorted(np.unique(self.labels), other.labels)

    def pieces(self) -> Iterator["Part"]:
        for start in range(0, len(self.rows), _READ_AT_ONCE):
            yield self.take(slice(start, start + _READ_AT_ONCE))

    def embedded(self, embed: Callable[[np.ndarray], np.ndarray], size: int) -> np.ndarray:
        """Only a few of the images are in memory at a time."""
        return np.concatenate([embed(read_pixels(self.data, p.rows, size)) for p in self.pieces()])

    def capped(self) -> "Part":
        """Few enough images to verify on all their pairs every epoch."""
        kept = first_of_each(self.labels, _MAX_IMAGES_OF_A_PERSON)
        return self.take(kept[:_MAX_VALIDATION_IMAGES])


def whole(data: PreparedData) -> Part:
    return Part(data, np.arange(len(data.index)))


def hold_out_people(
    data: PreparedData,
    count: int | None,
    trained_on: Collection[str] = (),
    *,
    resuming: bool = False,
) -> tuple[Part, Part | None]:
    """The rest, and the held-out people: the same for every seed, so that runs can be compared.

    People who would flatter the figures are taken last: those whom the network was `trained_on`,
    and namesakes, who may be one person. A run that is `resuming` has made that choice already.
    """
    classes, images = data.manifest.classes, np.bincount(data.index["label"])
    able = {name: label for label, name in enumerate(classes) if images[label] > 1}
    if count is None:
        count = max(min(len(able) // 10, _MAX_DEFAULT_HELD_OUT), 2) if len(able) >= 8 else 0
    if count > min(len(able), len(classes) - 2):
        raise LfaceError(
            f"`validation_people={count}` is too many: the data has {len(classes):,} people, "
            f"{len(able):,} of them with two or more images, and training needs two."
        )
    namesakes = Counter(() if resuming else map(own_name, classes))
    order = shuffled(able, "validation")
    order.sort(key=lambda name: name in trained_on or namesakes[own_name(name)] > 1)
    held = [able[name] for name in order[:count]]
    return _split(whole(data), np.isin(data.index["label"], held))


def hold_out_photos(part: Part, count: int) -> tuple[Part, Part | None]:
    """The rest, and `count` photos of each person but never over half. The same for every seed."""
    if not count:
        return part, None
    labels = part.labels
    order = np.lexsort((np.random.default_rng(0).random(len(labels)), labels))
    rank = np.empty(len(labels), int)
    rank[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    held = rank < np.minimum(count, np.bincount(labels) // 2)[labels]
    if not held.any():
        raise LfaceError("`validation_photos` needs people with two or more photos.")
    return _split(part, held)


def _split(part: Part, held: np.ndarray) -> tuple[Part, Part | None]:
    return part.take(~held), part.take(held) if held.any() else None


def other_people(folder: Path, training: PreparedData) -> Part:
    """`validation_data`. Record files number their people, so equal numbers prove nothing."""
    data = PreparedData(folder)
    part, (ours, theirs) = whole(data).capped(), (d.manifest.classes for d in (training, data))
    if shared := set(ours) & set(theirs):
        numbered = all(name.isdecimal() for name in (*ours, *theirs))
        alike = whole(training).take(np.isin(ours, list(shared))[training.index["label"]])
        if not numbered or not set(_digests(part)).isdisjoint(_digests(alike)):
            raise LfaceError(
                f"`validation_data` has people who are in `data`: {some_of(sorted(shared))}."
            )
        _log.warning(
            "Both sets number their people, and %s numbers are in both. They share no photo, so "
            "they are taken to be other people. If they are not, the held-out figures flatter.",
            f"{len(shared):,}",
        )
    if not 2 <= len(part.names) < len(part.rows):
        raise LfaceError("`validation_data` needs two people, and two images of one of them.")
    return part


def _digests(part: Part) -> Iterator[bytes]:
    for piece in part.pieces():
        for image in parse(part.data.read(piece.rows))[0].numpy():
            yield hashlib.sha256(image).digest()


# MERGED: Settles a run's data and defaults, and checks them, before any training.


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
        batches = len(self.training.rows) // self.config.batch_size
        return batches - batches % self.config.accumulate_steps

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
    spec = ModelInfo(backbone, config.image_size, config.embedding_size, config.mirror, alignment)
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


def _with_defaults(config: TrainConfig, network: ModelInfo | None) -> TrainConfig:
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
