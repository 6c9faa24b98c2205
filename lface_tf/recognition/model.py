"""A model that is ready for use."""

import copy
import dataclasses
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lface_tf.calibration import Calibration
from lface_tf.errors import LfaceError
from lface_tf.faces.photo import Photo, is_one_photo, whole_pixels
from lface_tf.faces.status import NO_MATCH
from lface_tf.formats import images
from lface_tf.hub import read_detector
from lface_tf.metrics.templates import Templates
from lface_tf.recognition.imported import ImportedEmbedder
from lface_tf.recognition.metadata import ModelInfo
from lface_tf.recognition.photos import embed_in_order
from lface_tf.recognition.results import EmbeddedPhotos, Verification
from lface_tf.recognition.support import looseness
from lface_tf.runs.spec import EmbedderSpec

_log = logging.getLogger(__name__)


class _Backbone:
    """A field that, for an imported model, is translated only when it is read."""

    def __get__(self, model: Any, _: type) -> Any:
        if model is None:
            return None
        if isinstance(model.embedder, ImportedEmbedder) and not model.embedder.record.obstacles:
            return model.embedder.backbone
        return vars(model)["_backbone"]

    def __set__(self, model: Any, backbone: Any) -> None:
        vars(model)["_backbone"] = backbone


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LoadedModel:
    """A float32 embedder with its threshold, and its calibration if it has one.

    >>> model = lf.load_model("run")
    >>> faces = model.embed_photos(["photos/p000/p000_0001.jpg", b"not a photo"])
    >>> faces.status, faces.embeddings.shape
    (['ok', 'unreadable'], (2, 16))

    Attributes:
        backbone: the Keras model from pixels to embeddings. None for an export, and for an
            imported graph that has no translation.
        detector: YuNet's graph, if that finds its faces.
        appearance: the second model, if the features come from one.
    """

    info: ModelInfo
    embedder: Any
    calibration: Calibration | None = None
    backbone: Any = _Backbone()
    detector: bytes | None = None
    appearance: "LoadedModel | None" = None

    def __repr__(self) -> str:
        return f"LoadedModel({self.info})"

    @property
    def graph(self) -> Any:
        """The embedder as a TensorFlow module."""
        return self.embedder.graph if isinstance(self.embedder, ImportedEmbedder) else self.embedder

    @property
    def features_model(self) -> str:
        """The fingerprint of the network that gives the features."""
        return (self.appearance or self).info.fingerprint

    def embed(self, pixels: np.ndarray) -> np.ndarray:
        """Unit embeddings of aligned RGB crops from 0 to 255, (images, size, size, 3).

        >>> lf.load_model("run").embed(np.zeros((3, 32, 32, 3), np.uint8)).shape
        (3, 16)
        """
        return self._describe(self._checked(pixels))[0]

    def embed_with_features(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """`embed`, and the mean of the last feature map where the network gives that.

        >>> lf.load_model("run").embed_with_features(np.zeros((3, 32, 32, 3), np.uint8))[1].shape
        (3, 128)
        """
        pixels = self._checked(pixels)
        embeddings, features = self._describe(pixels)
        if other := self.appearance:
            size = other.info.spec.image_size
            resized = [images.resize(Image.fromarray(crop), size) for crop in pixels]
            features = other._describe(np.array(resized))[1]
        return embeddings, features

    def templates(self, embeddings: np.ndarray, features: np.ndarray | None = None) -> Templates:
        """What to store for each embedding, so as to score it later.

        >>> templates = lf.load_model("run").templates(np.eye(16)[:2])
        >>> templates.against(templates).tolist()
        [[1.0, 0.0], [0.0, 1.0]]
        """
        if self.calibration:
            return self.calibration.templates(embeddings, features)
        return Templates.of(embeddings)

    def embed_photos(self, photos: Iterable[Photo] | Photo, align: str = "auto") -> EmbeddedPhotos:
        """Finds, aligns and embeds paths, files' bytes, PIL images or RGB arrays.

        `align` is "auto", as the model was trained, "none" or "detect". A bad photo gets a status
        and fails no other.

        >>> lf.load_model("run").embed_photos([np.zeros((50, 40, 3), np.uint8), "no.jpg"]).status
        ['ok', 'unreadable']
        """
        listed: Any = [photos] if is_one_photo(photos) else photos
        return embed_in_order(self, listed, align)

    def verify(self, a: Photo, b: Photo, align: str = "auto") -> Verification:
        """Whether two photos show one person, by the model's calibration and threshold.

        >>> photos = "photos/p000/p000_0001.jpg", "photos/p000/p000_0002.jpg"
        >>> found = lf.load_model("run").deciding_by(threshold=0.5).verify(*photos)
        >>> found.match, found.score > found.threshold, found.status_a
        (True, True, 'ok')
        """
        faces, threshold = self.embed_photos([a, b], align), self.info.threshold
        score = float(faces.templates.pair_scores(np.array([0]), np.array([1]))[0])
        match = None if threshold is None else score > threshold
        if not faces.ok.all():
            match, score = False, -NO_MATCH
        if not vars(self).get("_warned") and (warning := looseness(self.info)):
            vars(self)["_warned"] = True
            _log.warning(warning)
        first, second = faces.status
        return Verification(match, score, threshold, first, second, tuple(faces.reasons))

    def deciding_by(
        self,
        calibration: str | Path | Calibration = "",
        threshold: float | None = None,
        *,
        appearance_from: str | Path = "",
        detector: str | Path = "",
        quality_gate: bool | None = None,
    ) -> "LoadedModel":
        """This model with whichever of these are given. They are `lface export`'s flags.

        >>> lf.load_model("run").deciding_by(threshold=0.4).info.threshold
        0.4
        """
        changes: dict[str, Any] = {"detector": read_detector(detector) or self.detector}
        info: dict[str, Any] = {} if quality_gate is None else {"quality_gate": quality_gate}
        if detector:
            info["spec"] = self._detecting()
        if calibration:
            if not isinstance(calibration, Calibration):
                calibration = Calibration.load(calibration)
            calibration.check_model(self.info.fingerprint, self.info.spec.embedding_size)
            changes["calibration"] = calibration
            info |= {
                "threshold": calibration.threshold,
                "fmr": calibration.fmr,
                "calibration": calibration.summary(),
                "threshold_people": len(calibration.people),
                "threshold_pairs": calibration.impostors,
            }
            if calibration.features_model != self.features_model:
                changes["appearance"] = None
                appearance_from = appearance_from or calibration.features_path
        if appearance_from:
            changes["appearance"] = _second_model(appearance_from)
        if threshold is not None:
            info |= dict.fromkeys(("fmr", "threshold_people", "threshold_pairs"))
            info["threshold"] = float(threshold)
        model = copy.copy(self)
        vars(model).update(changes, _warned=False, info=dataclasses.replace(self.info, **info))
        if model.calibration and model.calibration.needs_features:
            size = model.info.spec.image_size
            features = model.embed_with_features(np.zeros((1, size, size, 3), np.uint8))[1]
            width = 0 if features is None else features.shape[1]
            model.calibration.check_features(model.features_model, width)
        if model.calibration and threshold is not None and model.calibration.doubt(threshold):
            _log.warning(model.calibration.doubt(threshold))
        return model

    def _detecting(self) -> EmbedderSpec:
        spec = self.info.spec
        if spec.alignment == "none":
            _log.warning(
                "The model was trained with alignment 'none'. With a detector its scores mean "
                "little, unless its training faces were framed as the ArcFace template is."
            )
        return dataclasses.replace(spec, alignment="detect")

    def _checked(self, pixels: np.ndarray) -> np.ndarray:
        pixels, size = np.asarray(pixels), self.info.spec.image_size
        if pixels.shape[1:] != (size, size, 3) or not len(pixels):
            raise LfaceError(
                f"pixels must be one or more aligned crops, (images, {size}, {size}, 3); got "
                f"{pixels.shape}. `embed_photos` takes photos of any size."
            )
        return whole_pixels(pixels)

    def _describe(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        if isinstance(self.embedder, ImportedEmbedder):
            return self.embedder.describe(pixels)
        from lface_tf.recognition.embedder import describe_pixels

        return describe_pixels(self.embedder, pixels)


def _second_model(path: str | Path) -> LoadedModel:
    from lface_tf.recognition.loading import load_model

    if not Path(path).exists():
        raise LfaceError(
            f"The features come from the model {path}, which is not there. "
            "Say where it is with `appearance_from`."
        )
    return load_model(path)
