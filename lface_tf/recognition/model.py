"""A model that is ready for use."""

import dataclasses
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lface_tf.calibration import Calibration
from lface_tf.config.photos import ALIGNS
from lface_tf.errors import LfaceError
from lface_tf.faces.cropping import Cropper
from lface_tf.faces.photo import Photo, is_one_photo, whole_pixels
from lface_tf.formats import images
from lface_tf.formats.status import NO_MATCH, OK, SEVERAL_FACES, Failure
from lface_tf.hub import read_detector
from lface_tf.metrics.templates import Templates, template_fingerprint
from lface_tf.recognition.engine import Described, Engine
from lface_tf.recognition.gate import Gate
from lface_tf.recognition.gate_source import GateSource
from lface_tf.recognition.metadata import ModelInfo
from lface_tf.recognition.parts import Parts, read_parts
from lface_tf.recognition.photos import Outcomes, PhotoEmbedder
from lface_tf.recognition.results import Detection, EmbeddedPhotos, Verification

_log = logging.getLogger(__name__)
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
