"""A model that is ready for use."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from lface_tf.calibration.calibration import Calibration
from lface_tf.calibration.templates import Templates, template_fingerprint
from lface_tf.errors import LfaceError
from lface_tf.faces import align as quality
from lface_tf.faces.align import Crop
from lface_tf.faces.crops import Cropper, Photo, is_one_photo, whole_pixels
from lface_tf.faces.offline import NUMPY
from lface_tf.formats import images
from lface_tf.formats.images import LOW_QUALITY, NO_MATCH, OK, SEVERAL_FACES, Failure
from lface_tf.models import record as metadata
from lface_tf.models.engines import Described, Engine
from lface_tf.models.gate import GATE_FILE, Gate
from lface_tf.models.hub import read_detector
from lface_tf.models.record import (
    DETECTOR_FILE,
    RUN_FMR,
    Imported,
    ModelInfo,
    OnnxEngine,
    is_imported,
    supports_threshold,
)
from lface_tf.models.settings import ALIGNS
from lface_tf.runtime import start_tensorflow
from lface_tf.storage import recover_interrupted_write
from lface_tf.training.run import RunFolder, RunRecord, read_progress

# MERGED: Where a model's gate comes from: its folder, the user's cache, or a survey of a few seconds.


_log = logging.getLogger(__name__)
# A change to the survey takes a new number, so that no cache is stale.
_GATES = "gates-1"
# A shortfall is waived if this share of a model's training photos have it.
_USUAL = 0.1


class GateSource:
    """It does nothing until the gate is first needed.

    Args:
        stored: the files that may hold the gate. With None, the model has no folder and no cache.
        own_crops: for a trained model, it gives some of the training faces, if they can be found.
    """

    def __init__(
        self,
        stored: Sequence[Path] | None = None,
        own_crops: Callable[[], np.ndarray | None] | None = None,
    ) -> None:
        self._stored = None if stored is None else [path.absolute() for path in stored]
        self._own_crops, self._gates = own_crops, dict[str, Gate]()

    def gate_of(self, info: ModelInfo, engine: Engine) -> Gate:
        if info.fingerprint not in self._gates:
            self._gates[info.fingerprint] = self._fetch(info, engine)
        return self._gates[info.fingerprint]

    def _fetch(self, info: ModelInfo, engine: Engine) -> Gate:
        if self._stored is None:
            return self._find(info, engine)
        cached = _cache() / _GATES / f"{info.fingerprint.encode().hex()}.npz"
        for file in (*self._stored, cached):
            # One that is missing or damaged can be made again.
            with contextlib.suppress(OSError, LfaceError, LookupError, TypeError):
                if gate := Gate.load(file, info.fingerprint):
                    return gate
        gate = self._find(info, engine)
        try:
            gate.save(cached, info.fingerprint)
        except OSError as error:
            _log.info("The quality gate cannot be cached (%s). Set LFACE_CACHE to a folder.", error)
        return gate

    def _find(self, info: ModelInfo, engine: Engine) -> Gate:
        from lface_tf.models import gate as survey

        def embed(crops: np.ndarray) -> np.ndarray:
            return engine.describe(crops)[0]

        found = survey.Survey.of(embed, info.spec.image_size)
        gate = survey.find_gate(found)
        if not (gate.places and self._own_crops):
            return gate
        crops = self._own_crops()
        if crops is None:
            return survey.find_lenient_gate(found)
        return Gate(survey.admitting(gate, embed(crops)).places, _usual_shortfalls(crops))


def _cache() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("LFACE_CACHE") or Path(caches, "lface"))


def _usual_shortfalls(crops: np.ndarray) -> tuple[str, ...]:
    from lface_tf.faces import align as quality
    from lface_tf.faces.offline import NUMPY
    from lface_tf.faces.ruins import resized

    measures = np.array(
        [quality.measure(NUMPY, crop, np.float32(1)) for crop in resized(crops, 112)]
    )
    shares = dict(zip(quality.LEAST, quality.shortfalls(measures).mean(axis=0), strict=True))
    shares["too small"] = shares["blurred"]  # A crop does not say how small its face was.
    return tuple(fault for fault, share in shares.items() if share >= _USUAL)


# MERGED: Reads the parts of a model from an imported model's folder, a run folder or an export.


class Parts(NamedTuple):
    """`LoadedModel` describes them."""

    info: ModelInfo
    embedder: Engine
    calibration: Calibration | None = None
    detector: bytes | None = None
    appearance: "Parts | None" = None
    gate_source: GateSource | None = None


def read_parts(path: Path) -> Parts:
    recover_interrupted_write(path)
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
    from lface_tf.faces.detect import check_detector

    return check_detector(file)


def _read_imported(folder: Path) -> Parts:
    record = Imported.read(folder)
    info = ModelInfo(record.spec, record.fingerprint, folder.resolve().name)
    detector, gate = _detector(folder / DETECTOR_FILE), GateSource([folder / GATE_FILE])
    if record.spec.backbone == "onnx":
        return Parts(info, OnnxEngine(folder, record), detector=detector, gate_source=gate)
    record.read_network(folder)
    start_tensorflow()
    from lface_tf.models.embedder import KerasEngine, new_backbone

    engine = KerasEngine(new_backbone(record.spec, folder), record.spec)
    return Parts(info, engine, detector=detector, gate_source=gate)


def _read_run(run: RunFolder) -> Parts:
    record, checkpoint = run.read_record(), run.latest_checkpoint()
    start_tensorflow()
    from lface_tf.models import embedder
    from lface_tf.models.own_crops import read_own_crops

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

    from lface_tf.models.embedder import SavedModelEngine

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


# MERGED: From crops to one outcome for each photo: a failure, or an embedding that passed the gate.


_CHUNK = 64


class Outcomes(NamedTuple):
    """The first three have a row for each photo, and the rest for each that did not fail."""

    failures: list[Failure | None]
    boxes: np.ndarray
    several_faces: np.ndarray
    embeddings: np.ndarray
    features: np.ndarray | None

    @property
    def ok(self) -> np.ndarray:
        return np.array([failure is None for failure in self.failures], bool)


@dataclasses.dataclass(frozen=True)
class PhotoEmbedder:
    """The path that every photo takes through one model."""

    cropper: Cropper
    describe: Callable[[np.ndarray], Described]
    embedding_size: int
    gate: Callable[[], Gate] | None  # It is asked for only once there is a face to judge.

    def embed(self, results: Iterable[Crop | Failure]) -> Outcomes:
        """`results` is what `cropper` made of the photos. It is read a chunk at a time."""
        return self.joined([self.embed_part(results)])

    def embed_part(self, results: Iterable[Crop | Failure]) -> Outcomes:
        failures: list[Failure | None] = []
        boxes, several, parts, waiting = [], [], [], iter(results)
        while chunk := list(itertools.islice(waiting, _CHUNK)):
            verdicts: list[Failure | None] = []
            if crops := [result for result in chunk if isinstance(result, Crop)]:
                embeddings, features = self.describe(np.array([crop.pixels for crop in crops]))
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
        if self.gate is None:
            return [None] * len(crops)
        return [
            Failure(LOW_QUALITY, f"no face good enough: {', '.join(faults)}") if faults else None
            for faults in self.gate().faults(embeddings, [_shortfalls(crop) for crop in crops])
        ]

    def _stacked(self, parts: list[Described]) -> Described:
        nothing = np.zeros((0, self.embedding_size), np.float32)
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


def _shortfalls(crop: Crop) -> tuple[str, ...]:
    empty = itertools.compress(quality.EMPTY, quality.emptiness(NUMPY, crop.pixels))
    return (*empty, *crop.shortfalls)


# MERGED: What a model says of photos.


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
    """`match` is None where both photos are ok and the model has no threshold to decide by."""

    match: bool | None
    score: float
    threshold: float | None
    status_a: str
    status_b: str
    reasons: tuple[str, ...] = ("", "")

    def __bool__(self) -> bool:
        return bool(self.match)


# MERGED: A model that is ready for use.


_CROWDED = Failure(SEVERAL_FACES, "several faces, and the largest is not the one in the middle")


@dataclasses.dataclass(frozen=True, slots=True, eq=False, repr=False)
class LoadedModel:
    """A float32 embedder with its threshold, and its calibration if it has one.

    It never changes, and threads may share it. `with_settings` gives another.

    >>> model = lf.load_model("run")
    >>> faces = model.embed_photos(["photos/p000/p000_0001.jpg", b"not a photo"])
    >>> faces.status, faces.embeddings.shape
    (['ok', 'unreadable'], (2, 16))

    Attributes:
        embedder: what runs the network.
        detector: YuNet's graph, if that finds its faces.
        appearance: the second model, if the features come from one.
        gate_source: where `gate` comes from.
        template_fingerprint: identifies the weights and the calibration. Its templates carry it.
    """

    info: ModelInfo
    embedder: Engine
    calibration: Calibration | None = None
    _: dataclasses.KW_ONLY
    detector: bytes | None = None
    appearance: "LoadedModel | None" = None
    gate_source: GateSource = dataclasses.field(default_factory=GateSource)
    template_fingerprint: str = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        fingerprint = template_fingerprint(self.info.fingerprint, self.calibration)
        object.__setattr__(self, "template_fingerprint", fingerprint)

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
        return self.gate_source.gate_of(self.info, self.embedder)

    @property
    def features_model(self) -> str:
        """The fingerprint of the network that gives the features."""
        return (self.appearance or self).info.fingerprint

    def embed(self, pixels: np.ndarray) -> np.ndarray:
        """Unit embeddings of aligned RGB crops from 0 to 255, (images, size, size, 3).

        >>> lf.load_model("run").embed(np.zeros((3, 32, 32, 3), np.uint8)).shape
        (3, 16)
        """
        return self.embedder.describe(self._checked(pixels))[0]

    def embed_with_features(self, pixels: np.ndarray) -> Described:
        """`embed`, and the mean of the last feature map where the network gives that.

        >>> lf.load_model("run").embed_with_features(np.zeros((3, 32, 32, 3), np.uint8))[1].shape
        (3, 128)
        """
        pixels = self._checked(pixels)
        embeddings, features = self.embedder.describe(pixels)
        if other := self.appearance:
            size = other.info.spec.image_size
            resized = [images.resize(Image.fromarray(crop), size) for crop in pixels]
            features = other.embedder.describe(np.array(resized))[1]
        return embeddings, features

    def templates(self, embeddings: np.ndarray, features: np.ndarray | None = None) -> Templates:
        """What to store for each embedding, so as to score it later.

        >>> templates = lf.load_model("run").templates(np.eye(16)[:2])
        >>> templates.against(templates).tolist()
        [[1.0, 0.0], [0.0, 1.0]]
        """
        if self.calibration:
            vectors, offsets = self.calibration.templates(embeddings, features)
        else:
            vectors, offsets = Templates.of(embeddings)
        return Templates(vectors, offsets, self.template_fingerprint)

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
        path = photo_embedder(self, self.alignment_for(align))
        return self._in_rows(path.embed(path.cropper.crop_each(listed)))

    def find_faces(self, photo: Photo) -> list[Detection]:
        """Every face of one photo, the largest first. It searches harder than `embed_photos`.

        A photo that cannot be read is an `LfaceError`, whose `status` says why.

        >>> [face.box for face in lf.load_model("run").find_faces(np.zeros((16, 16, 3), np.uint8))]
        []
        """
        path = photo_embedder(self, "detect")
        crops = path.cropper.crop_every_face(photo)
        faces = self._in_rows(path.embed(crops))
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
    ) -> "LoadedModel":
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
            model = dataclasses.replace(model, appearance=_second_model(appearance_from))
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
        return "none" if self.info.spec.alignment == "none" else "detect"

    def _with_info(self, **changes: Any) -> "LoadedModel":
        return dataclasses.replace(self, info=dataclasses.replace(self.info, **changes))

    def _with_detector(self, source: str | Path) -> "LoadedModel":
        model = dataclasses.replace(self, detector=read_detector(source))
        if self.info.spec.alignment == "none":
            _log.warning(
                "The model was trained with alignment 'none'. With a detector its scores mean "
                "little, unless its training faces were framed as the ArcFace template is."
            )
        return model._with_info(spec=dataclasses.replace(self.info.spec, alignment="detect"))

    def _with_calibration(self, calibration: Calibration) -> "LoadedModel":
        calibration.check_model(self.info.fingerprint, self.info.spec.embedding_size)
        return dataclasses.replace(self, calibration=calibration)._with_info(
            threshold=calibration.threshold,
            fmr=calibration.fmr,
            calibration=calibration.summary(),
            threshold_people=len(calibration.people),
            threshold_pairs=calibration.impostors,
        )

    def _with_threshold(self, threshold: float) -> "LoadedModel":
        if self.calibration and (warning := self.calibration.threshold_warning(threshold)):
            _log.warning(warning)
        return self._with_info(
            threshold=threshold, fmr=None, threshold_people=None, threshold_pairs=None
        )

    def _check_features(self) -> None:
        if self.calibration and self.calibration.needs_features:
            size = self.info.spec.image_size
            features = self.embed_with_features(np.zeros((1, size, size, 3), np.uint8))[1]
            width = 0 if features is None else features.shape[1]
            self.calibration.check_features(self.features_model, width)

    def _checked(self, pixels: np.ndarray) -> np.ndarray:
        pixels, size = np.asarray(pixels), self.info.spec.image_size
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


def model_of(parts: Parts) -> LoadedModel:
    second = model_of(parts.appearance) if parts.appearance else None
    return LoadedModel(
        parts.info,
        parts.embedder,
        parts.calibration,
        detector=parts.detector,
        appearance=second,
        gate_source=parts.gate_source or GateSource(),
    )


def photo_embedder(model: LoadedModel, alignment: str) -> PhotoEmbedder:
    """`alignment` is "none", "landmarks" or "detect"."""
    spec = model.info.spec
    if (alignment == "none") != (spec.alignment == "none"):
        _log.warning(
            "The model was trained with alignment '%s', and these images get '%s'. Its scores "
            "mean little unless the faces end up framed alike.",
            spec.alignment,
            alignment,
        )
    cropper = Cropper(spec.image_size, alignment, model.detector)
    gate = (lambda: model.gate) if model.info.quality_gate else None
    return PhotoEmbedder(cropper, model.embed_with_features, spec.embedding_size, gate)


def _second_model(path: str | Path) -> LoadedModel:
    if not Path(path).exists():
        raise LfaceError(
            f"The features come from the model {path}, which is not there. "
            "Say where it is with `appearance_from`."
        )
    return model_of(read_parts(Path(path)))


def _spread(rows: np.ndarray, ok: np.ndarray, filling: float = 0) -> np.ndarray:
    """`rows` in the places that are `ok`, and `filling` in the others."""
    everyone = np.full((len(ok), *rows.shape[1:]), filling, rows.dtype)
    everyone[ok] = rows
    return everyone


# MERGED: `lf.load_model`.


def load_model(path: str | Path) -> LoadedModel:
    """An imported model, a run's latest checkpoint, an export, or the highest of several exports.

    >>> lf.load_model("run/export").info.spec.embedding_size
    16
    """
    return model_of(read_parts(Path(path)))
