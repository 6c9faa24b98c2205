"""Settles a run's network, defaults and data before any training, and records them.

A network that comes from outside, by `init_from` or `backbone`, is the run's `Origin`. If that
network aligns the faces that it is sent, its `Framing` aligns the training photos too.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import logging
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
from PIL import Image

from lface_tf import migrations
from lface_tf.data.pipeline import parse
from lface_tf.data.prepare import DEMO, open_data, open_originals
from lface_tf.data.prepared import PreparedData, is_prepared
from lface_tf.errors import LfaceError
from lface_tf.faces.crops import Cropper, attempt
from lface_tf.flags import flagfile_text
from lface_tf.formats import images
from lface_tf.formats.folders import list_folder
from lface_tf.formats.images import Failure
from lface_tf.models.import_keras import (
    convert_keras,
    has_graph,
    open_embedder,
    save_embedder,
    scales_itself,
    without_head,
)
from lface_tf.models.record import (
    BACKBONES,
    DETECTOR_FILE,
    NETWORK_FILES,
    UNTUNED_FILES,
    ModelInfo,
    check_translated,
    is_imported,
    network_file,
    read_manifest,
    read_network,
)
from lface_tf.models.scaling import Convention
from lface_tf.storage import atomic_file, write_text
from lface_tf.training.distributed import worker_place
from lface_tf.training.run import RunFolder, RunRecord
from lface_tf.training.settings import IMPLIED, TrainConfig
from lface_tf.training.validation import Subset, hold_out_people, hold_out_photos, other_people

_log = logging.getLogger(__name__)
_WEIGHT_DECAY = {"adamw": 0.05, "sgd": 5e-4}
_RATES = {"adamw": 4e-3, "sgd": 0.1}
_FINE_TUNING_RATES = {"adamw": 5e-4, "sgd": 1e-4}
# Whether data is aligned is judged on this many of its images.
_SAMPLE = 25
# A face is in place if its box in an image, and its box in that image's aligned crop, have at
# least this intersection over union.
_IN_PLACE = 0.7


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


# The network from outside


@dataclasses.dataclass(frozen=True)
class Origin:
    """The network that a run starts from.

    Attributes:
        network: if it is not built in, the file with its layers and weights. The run keeps a copy.
        detector: the file that finds its faces, if it has one.
        checkpoint: if it is one of our own runs, its weights.
        untrained: whether it is to be trained from scratch, and not fine-tuned.
    """

    spec: ModelInfo
    network: Path | None = None
    detector: Path | None = None
    checkpoint: Path | None = None
    untrained: bool = False


def open_origin(path: Path) -> Origin:
    """Opens `init_from`: a run folder, an imported model, or a `.keras` file."""
    if path.suffix.lower() == ".keras" and path.is_file():
        model = open_embedder(path)
        return origin_of_backbone(model) if _is_untrained(model) else _converted(path)
    run, checkpoint = RunFolder(path), None
    if is_imported(path):
        record = read_manifest(path)
        check_translated(path, record)
        read_network(path, record)
        spec = record.spec
    elif run.exists():
        spec, checkpoint = run.read_record().spec, run.latest_checkpoint()
    else:
        raise LfaceError(
            f"`init_from`: {path} is not a run folder, an imported model or a .keras file. "
            "An .onnx file goes through `lface import` first."
        )
    network = network_file(spec, path) if spec.backbone in NETWORK_FILES else None
    detector = path / DETECTOR_FILE if (path / DETECTOR_FILE).is_file() else None
    is_keras_import = spec.backbone == "keras" and not checkpoint
    untrained = is_keras_import and _is_untrained(open_embedder(network_file(spec, path)))
    return Origin(spec, network, detector, checkpoint, untrained)


def origin_of_backbone(model: keras.Model, image_size: int | None = None) -> Origin:
    """Takes a network to train from scratch. It keeps the weights that it has as its first ones.

    An untrained network cannot show which scaling of the pixels it wants. So if it does not scale
    them itself, it gets them from -1 to 1, as the built-in networks do.
    """
    convention = Convention(image_size=image_size)
    if has_graph(model) and [tensor.shape[3:] for tensor in model.inputs] == [(3,)]:
        shape = model.inputs[0].shape[1:]
        if shape[0] == shape[1] and not scales_itself(model, convention.side(shape[0])):
            pixels = keras.Input(shape)
            model = keras.Model(pixels, model(keras.layers.Rescaling(1 / 127.5, -1)(pixels)))
    with tempfile.TemporaryDirectory() as scratch:
        save_embedder(model, Path(scratch, "backbone.keras"))
        return _converted(Path(scratch, "backbone.keras"), image_size, untrained=True)


def architecture_of(model: keras.Model) -> str:
    """A digest of the shapes of the weights, by which a run knows its own network again."""
    shapes = sorted(tuple(weight.shape) for weight in model.weights)
    return hashlib.sha256(repr(shapes).encode()).hexdigest()[:8]


def _is_untrained(model: keras.Model) -> bool:
    """Biases and normalisations start at one value for all channels, and any training ends that.

    The mean and the variance of a `Normalization` layer are given, and not learnt.
    """
    vectors = [w for w in model.weights if w.ndim == 1 and w.name not in ("mean", "variance")]
    return bool(vectors) and not any(np.ptp(vector.numpy()) for vector in vectors)


def _converted(path: Path, image_size: int | None = None, *, untrained: bool = False) -> Origin:
    """Writes the file's embedder, with its scaling, to a file that lasts as long as the origin."""
    content, record = convert_keras(path, Convention(image_size=image_size), assume_raw=True)
    network = Path(tempfile.mkdtemp(), NETWORK_FILES["keras"])
    origin = Origin(record.spec, network, untrained=untrained)
    weakref.finalize(origin, shutil.rmtree, network.parent, ignore_errors=True)
    network.write_bytes(content)
    return origin


# Aligning the photos for that network


@dataclasses.dataclass(frozen=True)
class Framing:
    """Gives training the same aligned faces that the model will get when it is served.

    Attributes:
        detector: YuNet's graph. Without it, faces are found by MTCNN.
    """

    size: int
    detector: bytes | None

    def open(self, data: str, cache: Path, *, may_write: bool) -> PreparedData:
        """Opens the data as it is if it has aligned crops, and otherwise aligns it into `cache`.

        `may_write` is false with several workers, since all of them would write at once.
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
