"""Embeds photos with a model, aligned as its training images were."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lface_tf.errors import LfaceError
from lface_tf.faces.cropping import Cropper
from lface_tf.faces.face import Face
from lface_tf.formats import images
from lface_tf.formats.embeddings import Embeddings
from lface_tf.runtime import start_tensorflow

if TYPE_CHECKING:
    from lface_tf.recognition.model import LoadedModel

_log = logging.getLogger(__name__)
_CHUNK = 512


def open_model(path: str | Path) -> "LoadedModel":
    start_tensorflow()
    from lface_tf.recognition.loading import load_model

    return load_model(path)


def embed_faces(model: "LoadedModel", faces: Sequence[Face], align: str = "auto") -> Embeddings:
    """`align` is "auto", "none" or "detect". Faces that carry landmarks are aligned by them."""
    spec = model.info.spec
    if any(face.landmarks is not None for face in faces):
        align = "landmarks"
    elif align == "auto":
        align = "none" if spec.alignment == "none" else "detect"
    if (align == "none") != (spec.alignment == "none"):
        _log.warning(
            "The model was trained with alignment '%s', and these images get '%s'. Its scores "
            "mean little unless the faces end up framed alike.",
            spec.alignment,
            align,
        )
    paths, failed, crops, parts, large = [], {}, [], [], 0
    results = Cropper(spec.image_size, align).map(_pixels, faces, "Embedding")
    for face, result in zip(faces, results, strict=True):
        if isinstance(result, images.BadImage):
            failed[face.name] = str(result)
            continue
        paths.append(face.name)
        crops.append(result[0])
        large += result[1] > max(2 * spec.image_size, 200)
        if len(crops) == _CHUNK:
            parts.append(model.embed(np.stack(crops)))
            crops = []
    if crops:
        parts.append(model.embed(np.stack(crops)))
    if not paths:
        reasons = "; ".join(f"{path}: {reason}" for path, reason in list(failed.items())[:3])
        raise LfaceError(f"No image could be embedded. {reasons}.")
    if align == "none" and 2 * large > len(paths):
        _log.warning(
            "Most images are far larger than the model's %d pixels, and were only resized. "
            "If they are not already cropped like the training images, the scores mean little.",
            spec.image_size,
        )
    return Embeddings(paths, np.concatenate(parts), failed, model.info.fingerprint)


def _pixels(cropper: Cropper, face: Face) -> tuple[np.ndarray, int]:
    """The crop, and the photo's shorter side."""
    image = images.decode(face.read()).image
    return np.asarray(cropper.crop(image, face.landmarks)), min(image.size)
