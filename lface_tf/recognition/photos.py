"""Embeds photos with a model, aligned as its training images were."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lface_tf.config.photos import ALIGNS
from lface_tf.errors import LfaceError
from lface_tf.faces.cropping import Crop, Cropper
from lface_tf.faces.face import Face
from lface_tf.faces.photo import Photo, open_photo
from lface_tf.faces.status import NO_MATCH, OK, status_of
from lface_tf.formats import images
from lface_tf.formats.embeddings import Embeddings
from lface_tf.metrics.templates import Templates
from lface_tf.recognition.results import EmbeddedPhotos

if TYPE_CHECKING:
    from lface_tf.recognition.model import LoadedModel

_log = logging.getLogger(__name__)
_CHUNK = 512


def open_model(path: str | Path) -> "LoadedModel":
    from lface_tf.recognition.loading import load_model

    return load_model(path)


def embed_faces(model: "LoadedModel", faces: Sequence[Face], align: str = "auto") -> Embeddings:
    """`align` is "auto", "none" or "detect". Faces that carry landmarks are aligned by them."""
    cropper = _cropper(model, "landmarks" if any(f.landmarks is not None for f in faces) else align)
    errors, _, vectors, features = _embed(model, cropper, cropper.map(_crop, faces, "Embedding"))
    failed = {face.name: str(error) for face, error in zip(faces, errors, strict=True) if error}
    if not len(vectors):
        reasons = "; ".join(f"{path}: {reason}" for path, reason in list(failed.items())[:3])
        raise LfaceError(f"No image could be embedded. {reasons}.")
    paths = [face.name for face, error in zip(faces, errors, strict=True) if not error]
    source = "" if features is None else model.features_model
    return Embeddings(paths, vectors, failed, model.info.fingerprint, features, source)


def embed_in_order(model: "LoadedModel", photos: Iterable[Photo], align: str) -> EmbeddedPhotos:
    if align not in ALIGNS:
        raise LfaceError(f"align must be one of {', '.join(ALIGNS)}; got {align!r}.")
    cropper = _cropper(model, align)

    def attempt(photo: Photo) -> Crop | images.BadImage:
        try:
            return cropper.locate(open_photo(photo))
        except images.BadImage as error:
            return error.with_traceback(None)

    errors, boxes, vectors, features = _embed(model, cropper, map(attempt, photos))
    ok, templates = (
        np.array([not error for error in errors], bool),
        model.templates(vectors, features),
    )

    def spread(rows: np.ndarray, filling: float = 0) -> np.ndarray:
        everyone = np.full((len(ok), *rows.shape[1:]), filling, rows.dtype)
        everyone[ok] = rows
        return everyone

    return EmbeddedPhotos(
        [status_of(error) if error else OK for error in errors],
        [str(error or "") for error in errors],
        spread(vectors),
        Templates(spread(templates.vectors), spread(templates.offsets, NO_MATCH)),
        spread(boxes),
        None if features is None else spread(features),
    )


def _cropper(model: "LoadedModel", align: str) -> Cropper:
    spec = model.info.spec
    if align == "auto":
        align = "none" if spec.alignment == "none" else "detect"
    if (align == "none") != (spec.alignment == "none"):
        _log.warning(
            "The model was trained with alignment '%s', and these images get '%s'. Its scores "
            "mean little unless the faces end up framed alike.",
            spec.alignment,
            align,
        )
    return Cropper(spec.image_size, align, model.detector, model.info.quality_gate)


def _crop(cropper: Cropper, face: Face) -> Crop:
    return cropper.locate(images.decode(face.read()).image, face.landmarks)


def _embed(
    model: "LoadedModel", cropper: Cropper, results: Iterator[Crop | images.BadImage]
) -> tuple[list[images.BadImage | None], np.ndarray, np.ndarray, np.ndarray | None]:
    """Each photo's error, and the boxes, embeddings and features of those that have none."""
    errors: list[images.BadImage | None] = []
    places, parts = [], []
    while chunk := list(itertools.islice(results, _CHUNK)):
        errors += [None if isinstance(result, Crop) else result for result in chunk]
        if crops := [result for result in chunk if isinstance(result, Crop)]:
            places += [crop.box for crop in crops]
            parts.append(model.embed_with_features(np.array([crop.image for crop in crops])))
    boxes = np.array(places, np.float32).reshape(-1, 4)
    large = boxes[:, 2:].min(axis=1) > max(2 * cropper.size, 200)
    if cropper.alignment == "none" and 2 * large.sum() > len(large):
        _log.warning(
            "Most images are far larger than the model's %d pixels, and were only resized. "
            "If they are not already cropped like the training images, the scores mean little.",
            cropper.size,
        )
    if not parts:
        return errors, boxes, np.zeros((0, model.info.spec.embedding_size), np.float32), None
    vectors, features = zip(*parts, strict=True)
    described = None if features[0] is None else np.concatenate(features)
    return errors, boxes, np.concatenate(vectors), described
