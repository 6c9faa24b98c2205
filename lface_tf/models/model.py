"""A model that is ready for use: it embeds photos, and says whether two show one person."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL import Image

from lface_tf import migrations
from lface_tf.calibration.calibration import Calibration
from lface_tf.errors import LfaceError
from lface_tf.faces.crops import Crop, Cropper
from lface_tf.faces.numpy_backend import IMAGE_OPS
from lface_tf.faces.pixel_checks import EMPTY, emptiness
from lface_tf.formats import images
from lface_tf.formats.images import (
    LOW_QUALITY,
    OK,
    SEVERAL_FACES,
    Failure,
    Photo,
    is_one_photo,
    whole_pixels,
)
from lface_tf.metrics.templates import NO_MATCH, Templates, joint_fingerprint
from lface_tf.models import record
from lface_tf.models.hub import read_detector
from lface_tf.models.quality_gate import Gate, TrainingCrops, load_or_make_gate, make_gate
from lface_tf.models.record import ModelInfo
from lface_tf.models.settings import ALIGNS
from lface_tf.runtime import start_tensorflow
from lface_tf.storage import recover_interrupted_write
from lface_tf.training.run import RunFolder, RunRecord, read_progress

_log = logging.getLogger(__name__)
# Unit embeddings, and the features if the network gives any.
EmbeddingsAndFeatures = tuple[np.ndarray, np.ndarray | None]
_PHOTOS_AT_ONCE, _TRAINING_CROPS = 64, 200
_CROWDED = Failure(SEVERAL_FACES, "several faces, and the largest is not the one in the middle")


def load_model(path: str | Path) -> LoadedModel:
    """An imported model, a run's latest checkpoint, an export, or the highest of several exports.

    >>> lf.load_model("run/export").info.embedding_size
    16
    """
    path = Path(path)
    recover_interrupted_write(path)
    if RunFolder(path).exists():
        return _load_run(RunFolder(path))
    if record.is_imported(path):
        return _load_imported(path)
    for version in [path, *record.versions(path)[-1:]]:
        if (version / record.METADATA).is_file():
            return _load_export(version)
    if path.suffix.lower() in (".onnx", ".keras"):
        raise LfaceError(f"Import it first: lface import {path} --output=models/{path.stem}")
    kinds = "is neither a run folder nor an lface export, nor an imported model"
    raise LfaceError(f"The model {path} {kinds if path.exists() else 'does not exist'}.")


@dataclasses.dataclass(frozen=True, slots=True, eq=False, repr=False)
class LoadedModel:
    """A float32 embedder with its threshold, and its calibration if it has one.

    It never changes, and threads may share it. `with_settings` gives another.

    >>> model = lf.load_model("run")
    >>> faces = model.embed_photos(["photos/p000/p000_0001.jpg", b"not a photo"])
    >>> faces.status, faces.embeddings.shape
    (['ok', 'unreadable'], (2, 16))

    Attributes:
        info: its record, with `image_size`, `embedding_size`, `fingerprint` and `threshold`.
        embedder: what runs the network.
        detector: YuNet's ONNX graph, if YuNet finds the model's faces.
        appearance: the second model, if the features come from one.
        get_gate: gives `gate`. By default it probes the model, once.
        template_fingerprint: identifies the weights and the calibration. Its templates carry it.
    """

    info: ModelInfo
    embedder: Engine
    calibration: Calibration | None = None
    _: dataclasses.KW_ONLY
    detector: bytes | None = None
    appearance: LoadedModel | None = None
    get_gate: Callable[[], Gate] | None = None
    template_fingerprint: str = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        of_calibration = self.calibration.fingerprint if self.calibration else ""
        fingerprint = joint_fingerprint(self.info.fingerprint, of_calibration)
        object.__setattr__(self, "template_fingerprint", fingerprint)
        if self.get_gate is None:
            probe = functools.partial(make_gate, self.embed, self.info.image_size)
            object.__setattr__(self, "get_gate", functools.cache(probe))

    def __repr__(self) -> str:
        return f"LoadedModel({self.info})"

    @property
    def backbone(self) -> Any:
        """The Keras model from pixels to embeddings.

        It is None for an export, and for an imported graph that has no translation.
        """
        return self.embedder.backbone

    @property
    def graph(self) -> Any:
        """The embedder as a TensorFlow module."""
        return self.embedder.graph

    @property
    def gate(self) -> Gate:
        """What makes a face `low_quality` for this model. Finding it takes seconds, once."""
        assert self.get_gate
        return self.get_gate()

    @property
    def features_model(self) -> str:
        """The fingerprint of the network that gives the features."""
        return (self.appearance or self).info.fingerprint

    def embed(self, pixels: np.ndarray) -> np.ndarray:
        """Unit embeddings of aligned RGB crops from 0 to 255, (images, size, size, 3).

        This is the bare network, with no quality gate. To decide on photos, use `embed_photos`.

        >>> lf.load_model("run").embed(np.zeros((3, 32, 32, 3), np.uint8)).shape
        (3, 16)
        """
        return self.embedder.describe(self._checked(pixels))[0]

    def embed_raw(self, pixels: np.ndarray) -> np.ndarray:
        """`embed`, but the embeddings keep the lengths that the network gave them.

        >>> lf.load_model("run").embed_raw(np.zeros((3, 32, 32, 3), np.uint8)).shape
        (3, 16)
        """
        return self.embedder.embed_raw(self._checked(pixels))

    def embed_with_features(self, pixels: np.ndarray) -> EmbeddingsAndFeatures:
        """`embed`, and the mean of the last feature map where the network gives that.

        >>> lf.load_model("run").embed_with_features(np.zeros((3, 32, 32, 3), np.uint8))[1].shape
        (3, 128)
        """
        pixels = self._checked(pixels)
        embeddings, features = self.embedder.describe(pixels)
        if other := self.appearance:
            size = other.info.image_size
            resized = [images.resize(Image.fromarray(crop), size) for crop in pixels]
            features = other.embedder.describe(np.array(resized))[1]
        return embeddings, features

    def templates(self, embeddings: np.ndarray, features: np.ndarray | None = None) -> Templates:
        """What to store for each embedding, so as to score it later.

        A refused photo has an embedding of zeros, and its template matches nothing.

        >>> templates = lf.load_model("run").templates(np.eye(16)[:2])
        >>> templates.against(templates).tolist()
        [[1.0, 0.0], [0.0, 1.0]]
        """
        if self.calibration:
            made = self.calibration.templates(embeddings, features)
        else:
            made = Templates.of(embeddings).refusing(~np.any(embeddings, axis=1))
        return dataclasses.replace(made, fingerprint=self.template_fingerprint)

    def embed_photos(self, photos: Iterable[Photo] | Photo, align: str = "auto") -> EmbeddedPhotos:
        """Finds, aligns and embeds paths, open files, files' bytes, PIL images or RGB arrays.

        `align` is "auto", as the model was trained, "none" or "detect". A bad photo gets a status
        and fails no other. So does one whose largest face is not the one in the middle; use
        `find_faces` to choose among its faces.

        >>> photos = ["photos/p000/p000_0001.jpg", np.zeros((50, 40, 3), np.uint8), "no.jpg"]
        >>> lf.load_model("run").embed_photos(photos).status
        ['ok', 'low_quality', 'unreadable']
        """
        listed: Any = [photos] if is_one_photo(photos) else photos
        embedder = PhotoEmbedder(self, self.alignment_for(align))
        return self._in_rows(embedder.embed(embedder.cropper.crop_each(listed)))

    def find_faces(self, photo: Photo) -> list[Detection]:
        """Every face of one photo, the largest first. It searches harder than `embed_photos`.

        A photo that cannot be read is an `LfaceError`, whose `status` says why.

        >>> [face.box for face in lf.load_model("run").find_faces(np.zeros((16, 16, 3), np.uint8))]
        []
        """
        embedder = PhotoEmbedder(self, "detect")
        crops = embedder.cropper.crop_every_face(photo)
        faces = self._in_rows(embedder.embed(crops))
        return [
            Detection(
                crop.box,
                faces.status[row],
                faces.reasons[row],
                faces.embeddings[row],
                faces.templates.take(slice(row, row + 1)),
            )
            for row, crop in enumerate(crops)
        ]

    def verify(self, a: Photo, b: Photo, align: str = "auto") -> Verification:
        """Whether two photos show one person, by the model's calibration and threshold.

        >>> photos = "photos/p000/p000_0001.jpg", "photos/p000/p000_0002.jpg"
        >>> found = lf.load_model("run").with_settings(threshold=0.5).verify(*photos)
        >>> found.match, found.score > found.threshold, found.status_a
        (True, True, 'ok')
        """
        faces, threshold = self.embed_photos([a, b], align), self.info.threshold
        score = float(faces.templates.pair_scores(np.array([0]), np.array([1]))[0])
        match = None if threshold is None else score > threshold
        if not faces.ok.all():
            match, score = False, -NO_MATCH
        first, second = faces.status
        return Verification(match, score, threshold, first, second, tuple(faces.reasons))

    def with_settings(
        self,
        calibration: str | Path | Calibration = "",
        threshold: float | None = None,
        *,
        appearance_from: str | Path = "",
        detector: str | Path = "",
        quality_gate: bool | None = None,
    ) -> LoadedModel:
        """This model with whichever of these are given. They are `lface export`'s flags.

        >>> lf.load_model("run").with_settings(threshold=0.4).info.threshold
        0.4
        """
        model = self._with_detector(detector) if detector else self
        if calibration:
            if not isinstance(calibration, Calibration):
                calibration = Calibration.load(calibration)
            model = model._with_calibration(calibration)
            if calibration.features_model != self.features_model:
                model = dataclasses.replace(model, appearance=None)
                appearance_from = appearance_from or calibration.features_path
        if appearance_from:
            model = dataclasses.replace(model, appearance=_load_feature_model(appearance_from))
        if quality_gate is not None:
            model = model._with_info(quality_gate=quality_gate)
        model._check_features()
        return model if threshold is None else model._with_threshold(float(threshold))

    def alignment_for(self, align: str = "auto") -> str:
        """What `align` comes to with this model: "none" or "detect".

        >>> lf.load_model("run").alignment_for("auto")
        'none'
        """
        if align not in ALIGNS:
            raise LfaceError(f"`align` must be one of {', '.join(ALIGNS)}; got {align!r}.")
        if align != "auto":
            return align
        return "none" if self.info.alignment == "none" else "detect"

    def _with_info(self, **changes: Any) -> LoadedModel:
        return dataclasses.replace(self, info=dataclasses.replace(self.info, **changes))

    def _with_detector(self, source: str | Path) -> LoadedModel:
        model = dataclasses.replace(self, detector=read_detector(source))
        if self.info.alignment == "none":
            _log.warning(
                "The model was trained with alignment 'none'. With a detector its scores mean "
                "little, unless its training faces were framed as the ArcFace template is."
            )
        return model._with_info(alignment="detect")

    def _with_calibration(self, calibration: Calibration) -> LoadedModel:
        calibration.check_model(self.info.fingerprint, self.info.embedding_size)
        return dataclasses.replace(self, calibration=calibration)._with_info(
            threshold=calibration.threshold,
            fmr=calibration.fmr,
            calibration=calibration.summary(),
            threshold_people=len(calibration.people),
            threshold_pairs=calibration.impostors,
        )

    def _with_threshold(self, threshold: float) -> LoadedModel:
        if self.calibration and (warning := self.calibration.threshold_warning(threshold)):
            _log.warning(warning)
        return self._with_info(
            threshold=threshold, fmr=None, threshold_people=None, threshold_pairs=None
        )

    def _check_features(self) -> None:
        if self.calibration and self.calibration.needs_features:
            size = self.info.image_size
            features = self.embed_with_features(np.zeros((1, size, size, 3), np.uint8))[1]
            width = 0 if features is None else features.shape[1]
            self.calibration.check_features(self.features_model, width)

    def _checked(self, pixels: np.ndarray) -> np.ndarray:
        pixels, size = np.asarray(pixels), self.info.image_size
        if pixels.shape[1:] != (size, size, 3) or not len(pixels):
            raise LfaceError(
                f"pixels must be one or more aligned crops, (images, {size}, {size}, 3); got "
                f"{pixels.shape}. `embed_photos` takes photos of any size."
            )
        return whole_pixels(pixels)

    def _in_rows(self, outcomes: Outcomes) -> EmbeddedPhotos:
        """A row for each photo. One with several faces might show anyone, so it is refused."""
        failures = [
            _CROWDED if several else failure
            for failure, several in zip(outcomes.failures, outcomes.several_faces, strict=True)
        ]
        ok = outcomes.ok & ~outcomes.several_faces
        kept = ok[outcomes.ok]
        embeddings = outcomes.embeddings[kept]
        features = None if outcomes.features is None else outcomes.features[kept]
        vectors, offsets = self.templates(embeddings, features)
        return EmbeddedPhotos(
            status=[failure.status if failure else OK for failure in failures],
            reasons=[failure.reason if failure else "" for failure in failures],
            embeddings=_spread(embeddings, ok),
            templates=Templates(
                _spread(vectors, ok), _spread(offsets, ok, NO_MATCH), self.template_fingerprint
            ),
            boxes=_spread(outcomes.boxes[ok], ok),
            features=None if features is None else _spread(features, ok),
            several_faces=outcomes.several_faces,
        )


@dataclasses.dataclass(frozen=True)
class EmbeddedPhotos:
    """One row for each photo, in order. A photo that is not ok has zeros, and matches nothing.

    Attributes:
        status: "ok", "no_face", "unreadable", "too_large", "low_quality" or "several_faces".
        reasons: what was wrong, or "".
        embeddings: unit length, and not calibrated.
        templates: `vectors` and `offsets`. A pair scores its dot product less its mean offset.
        boxes: each face's x, y, width and height in the upright photo.
        features: what an appearance calibration needs, if the model gives them.
        several_faces: true where the photo's largest face is not the one in the middle.
    """

    status: list[str]
    reasons: list[str]
    embeddings: np.ndarray = dataclasses.field(repr=False)
    templates: Templates = dataclasses.field(repr=False)
    boxes: np.ndarray = dataclasses.field(repr=False)
    features: np.ndarray | None = dataclasses.field(repr=False)
    several_faces: np.ndarray = dataclasses.field(repr=False)

    @property
    def ok(self) -> np.ndarray:
        return np.array([status == OK for status in self.status], bool)

    def __len__(self) -> int:
        return len(self.status)


@dataclasses.dataclass(frozen=True, eq=False)
class Detection:
    """One face of a photo. Unless it is ok, its embedding is zeros and it matches nothing.

    Attributes:
        box: its x, y, width and height in the upright photo.
        status: "ok" or "low_quality".
        reason: what was wrong, or "".
        embedding: unit length, and not calibrated.
        template: its one row of `vectors` and `offsets`.
    """

    box: tuple[float, ...]
    status: str
    reason: str
    embedding: np.ndarray = dataclasses.field(repr=False)
    template: Templates = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Verification:
    """Whether two photos show one person.

    `match` is None where both photos are ok and the model has no threshold to decide by.
    """

    match: bool | None
    score: float
    threshold: float | None
    status_a: str
    status_b: str
    reasons: tuple[str, ...] = ("", "")

    def __bool__(self) -> bool:
        return bool(self.match)


def _load_feature_model(path: str | Path) -> LoadedModel:
    if not Path(path).exists():
        raise LfaceError(
            f"The features come from the model {path}, which is not there. "
            "Say where it is with `appearance_from`."
        )
    return load_model(path)


def _spread(rows: np.ndarray, ok: np.ndarray, filling: float = 0) -> np.ndarray:
    """`rows` in the places that are `ok`, and `filling` in the others."""
    everyone = np.full((len(ok), *rows.shape[1:]), filling, rows.dtype)
    everyone[ok] = rows
    return everyone


# The path of a photo: from its crop to a failure, or to an embedding that passed the gate.


class PhotoEmbedder:
    """Embeds the crops of photos with one model, and applies its quality gate.

    `alignment` is "none", "landmarks" or "detect".
    """

    def __init__(self, model: LoadedModel, alignment: str) -> None:
        if model.info.alignment == "none" and alignment != "none":
            _log.warning(
                "The model was trained with alignment 'none', and these images get '%s'. Its "
                "scores mean little unless the faces end up framed alike.",
                alignment,
            )
        self.model, self.cropper = model, Cropper(model.info.image_size, alignment, model.detector)

    def embed(self, results: Iterable[Crop | Failure]) -> Outcomes:
        """`results` is what `cropper` made of the photos. It is read a chunk at a time."""
        return self.joined([self.embed_part(results)])

    def embed_part(self, results: Iterable[Crop | Failure]) -> Outcomes:
        """As `embed`, for one of several parts that `joined` will put together."""
        failures: list[Failure | None] = []
        boxes, several, parts, waiting = [], [], [], iter(results)
        while chunk := list(itertools.islice(waiting, _PHOTOS_AT_ONCE)):
            verdicts: list[Failure | None] = []
            if crops := [result for result in chunk if isinstance(result, Crop)]:
                pixels = np.array([crop.pixels for crop in crops])
                embeddings, features = self.model.embed_with_features(pixels)
                verdicts = self._judge(crops, embeddings)
                passed = np.array([verdict is None for verdict in verdicts])
                parts.append((embeddings[passed], None if features is None else features[passed]))
            judged = iter(verdicts)
            for result in chunk:
                failures.append(next(judged) if isinstance(result, Crop) else result)
                boxes.append(result.box if isinstance(result, Crop) else (0, 0, 0, 0))
                several.append(isinstance(result, Crop) and result.several_faces)
        places = np.array(boxes, np.float32).reshape(-1, 4)
        return Outcomes(failures, places, np.array(several, bool), *self._stacked(parts))

    def joined(self, parts: Sequence[Outcomes]) -> Outcomes:
        outcomes = Outcomes(
            [failure for part in parts for failure in part.failures],
            np.concatenate([part.boxes for part in parts]),
            np.concatenate([part.several_faces for part in parts]),
            *self._stacked([(part.embeddings, part.features) for part in parts]),
        )
        self._warn_if_only_resized(outcomes.boxes[outcomes.ok])
        return outcomes

    def _judge(self, crops: list[Crop], embeddings: np.ndarray) -> list[Failure | None]:
        """The quality gate: the one place where a face that was found is still turned away."""
        if not self.model.info.quality_gate:
            return [None] * len(crops)
        return [
            Failure(LOW_QUALITY, f"no face good enough: {', '.join(faults)}") if faults else None
            for faults in self.model.gate.faults(embeddings, [_defects(crop) for crop in crops])
        ]

    def _stacked(self, parts: list[EmbeddingsAndFeatures]) -> EmbeddingsAndFeatures:
        nothing = np.zeros((0, self.model.info.embedding_size), np.float32)
        embeddings = np.concatenate([nothing, *(rows for rows, _ in parts)])
        features = [rows for _, rows in parts if rows is not None]
        return embeddings, np.concatenate(features) if features and len(embeddings) else None

    def _warn_if_only_resized(self, boxes: np.ndarray) -> None:
        large = boxes[:, 2:].min(axis=1) > max(2 * self.cropper.size, 200)
        if self.cropper.alignment == "none" and 2 * large.sum() > len(large):
            _log.warning(
                "Most images are far larger than the model's %d pixels, and were only resized. "
                "If they are not already cropped like the training images, the scores mean little.",
                self.cropper.size,
            )


class Outcomes(NamedTuple):
    """What became of some photos.

    `embeddings` and `features` have a row for each photo that did not fail. The other fields have
    one for every photo.
    """

    failures: list[Failure | None]
    boxes: np.ndarray
    several_faces: np.ndarray
    embeddings: np.ndarray
    features: np.ndarray | None

    @property
    def ok(self) -> np.ndarray:
        return np.array([failure is None for failure in self.failures], bool)


def _defects(crop: Crop) -> tuple[str, ...]:
    empty = itertools.compress(EMPTY, emptiness(IMAGE_OPS, crop.pixels))
    return (*empty, *crop.defects)


# The three kinds of folder that hold a model.


class Engine(Protocol):
    """What a model needs of whatever runs its network: Keras, a SavedModel or ONNX Runtime."""

    def describe(self, pixels: np.ndarray) -> EmbeddingsAndFeatures:
        """Unit float32 embeddings of uint8 crops, and their features if the network gives any."""

    def embed_raw(self, pixels: np.ndarray) -> np.ndarray:
        """The embeddings before they are made unit length."""

    @property
    def backbone(self) -> Any:
        """The network as a Keras model, or None if it has no such form."""

    @property
    def graph(self) -> Any:
        """The network as the TensorFlow module that an export holds."""


class _OnnxEngine:
    """Embeds on ONNX Runtime. The Keras layers are made when something first needs them."""

    def __init__(self, folder: Path, info: ModelInfo, network: bytes) -> None:
        from lface_tf.onnx_session import OnnxEmbedder

        self._folder, self._info = folder.resolve(), info
        self._runtime = OnnxEmbedder(network, info.batched)

    def describe(self, pixels: np.ndarray) -> EmbeddingsAndFeatures:
        return self._runtime.describe(pixels)

    def embed_raw(self, pixels: np.ndarray) -> np.ndarray:
        return self._runtime.embed_raw(pixels)

    @property
    def backbone(self) -> Any:
        return None if self._info.obstacles else self._translated.backbone

    @property
    def graph(self) -> Any:
        return self._translated.graph

    @functools.cached_property
    def _translated(self) -> Engine:
        record.check_translated(self._folder, self._info)
        return _keras_engine(self._folder, self._info)


def _keras_engine(folder: Path, info: ModelInfo) -> Engine:
    start_tensorflow()
    from lface_tf.models.embedder import TensorFlowEngine, new_backbone

    return TensorFlowEngine.of(new_backbone(info, folder), info)


def _load_imported(folder: Path) -> LoadedModel:
    info, detector = record.read_manifest(folder), _detector(folder / record.DETECTOR_FILE)
    network, is_onnx = record.read_network(folder, info), info.backbone == "onnx"
    engine = _OnnxEngine(folder, info, network) if is_onnx else _keras_engine(folder, info)
    get_gate = _gate_getter(engine, info, [folder / record.GATE_FILE])
    return LoadedModel(info, engine, detector=detector, get_gate=get_gate)


def _load_run(run: RunFolder) -> LoadedModel:
    stored, checkpoint = run.read_record(), run.latest_checkpoint()
    engine = _keras_engine(run.path, stored.spec)
    from lface_tf.models.embedder import fingerprint, load_backbone_weights

    load_backbone_weights(engine.backbone, checkpoint)
    progress = read_progress(checkpoint)
    # A threshold holds only for the weights that it was measured on.
    last = next((epoch for epoch in progress.history if epoch["step"] == progress.step), {})
    people = last.get("val_people", stored.recipe.get("validation_people"))
    info = dataclasses.replace(
        stored.spec,
        fingerprint=fingerprint(engine.backbone, stored.spec),
        method=_method(stored),
        threshold=last.get("val_threshold"),
        fmr=last.get("val_fmr"),
        threshold_people=int(people or 0) or None,
        threshold_pairs=int(last.get("val_impostors", 0)) or None,
    )
    info = migrations.without_loose_threshold(info, record.RUN_FMR, record.supports_threshold)
    exported = [version / record.GATE for version in record.versions(run.exports)]
    crops = functools.partial(training_crops, RunFolder(run.path.absolute()))
    return LoadedModel(
        info,
        engine,
        detector=_detector(run.path / record.DETECTOR_FILE),
        get_gate=_gate_getter(engine, info, exported, crops),
    )


def _method(stored: RunRecord) -> str:
    """The head's name, and a digest of the settings and the data without the seed."""
    settings = {**stored.recipe, **stored.data, "seed": None}
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    return f"{stored.recipe['head']}-{digest[:6]}"


def training_crops(run: RunFolder) -> np.ndarray | None:
    """Some of the faces that a run was trained on, or None if its prepared data is gone."""
    from lface_tf.data.pipeline import parse
    from lface_tf.data.prepared import PreparedData
    from lface_tf.flags import read_flagfile

    stored = run.read_record()
    # The run holds `data` as it was typed, and not the folder that it was typed in.
    settings = read_flagfile(run.flags) if run.flags.is_file() else []
    typed = [setting.value for setting in settings if setting.name == "data" and setting.value]
    starts = (Path(), *run.path.absolute().parents)
    for folder in (run.records, *(start / path for path in typed for start in starts)):
        with contextlib.suppress(LfaceError, OSError):
            data = PreparedData(folder)
            if data.manifest.digest.startswith(stored.data["content"]):
                rows = np.random.default_rng(0).permutation(len(data.index))[:_TRAINING_CROPS]
                photos = (images.decode(file).image for file in parse(data.read(rows))[0].numpy())
                return np.array([images.resize(photo, stored.spec.image_size) for photo in photos])
    return None


def _load_export(version: Path) -> LoadedModel:
    info = record.read_info(version)
    info = migrations.without_loose_threshold(info, record.RUN_FMR, record.supports_threshold)
    start_tensorflow()
    import tensorflow as tf

    from lface_tf.models.embedder import TensorFlowEngine

    try:
        saved = tf.saved_model.load(str(version))
        engine, second = TensorFlowEngine(saved.embedder), None
    except Exception as error:  # The loader raises many types on damaged files.
        raise LfaceError(f"The export {version} is damaged: {error}".splitlines()[0]) from None
    if info.appearance:
        second_info = dataclasses.replace(info.spec, **info.appearance)
        second = LoadedModel(second_info, TensorFlowEngine(saved.appearance))
    # An export of one of our runs has training photos, but they are no longer to be had.
    no_crops = (lambda: None) if record.RECIPE.fullmatch(info.method) else None
    return LoadedModel(
        info,
        engine,
        Calibration.load(version / record.CALIBRATION) if info.calibration else None,
        detector=_detector(version / record.DETECTOR),
        appearance=second,
        get_gate=_gate_getter(engine, info, [version / record.GATE], no_crops),
    )


def _detector(file: Path) -> bytes | None:
    if not file.is_file():
        return None
    from lface_tf.faces.detect import check_detector

    return check_detector(file)


def _gate_getter(
    engine: Engine, info: ModelInfo, stored: list[Path], crops: TrainingCrops | None = None
) -> Callable[[], Gate]:
    """A function that opens the model's gate when it is first needed, and then keeps it."""
    files = [file.absolute() for file in stored]
    return functools.cache(
        lambda: load_or_make_gate(lambda pixels: engine.describe(pixels)[0], info, files, crops)
    )
