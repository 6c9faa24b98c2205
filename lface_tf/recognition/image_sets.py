"""The images that a command can draw on: photos with a model, or stored embeddings."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from lface_tf.config.options import PathLike
from lface_tf.config.photos import PhotoOptions
from lface_tf.data.prepared import is_prepared
from lface_tf.errors import LfaceError, some_of
from lface_tf.faces.source_image import SourceImage, with_landmarks
from lface_tf.faces.workers import crop_images
from lface_tf.formats.embeddings import Embeddings, read_embeddings
from lface_tf.formats.folder import list_folder
from lface_tf.formats.paths import person_of
from lface_tf.formats.subset import select_subset
from lface_tf.recognition.journal import Journal
from lface_tf.recognition.loading import load_model
from lface_tf.recognition.model import LoadedModel, photo_embedder

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class ImageSet:
    """Sorted paths. Nothing is embedded until it is asked for, so other input is checked first."""

    origin: Path
    paths: list[str]
    embed: Callable[[list[str]], Embeddings]

    def subset(self, file: PathLike) -> list[str]:
        """The paths that a `subset` file names, or all of them."""
        if not file:
            return self.paths
        return [self.paths[row] for row in select_subset(Path(file), self.paths)]


def stored_set(path: Path) -> ImageSet:
    stored = read_embeddings(path)
    return ImageSet(path, sorted({*stored.paths, *stored.failed}), stored.only)


def photo_set(
    model: LoadedModel, folder: Path, options: PhotoOptions, journal: Journal | None = None
) -> ImageSet:
    if is_prepared(folder):
        raise LfaceError(f"`images`: {folder} is prepared data. Give the folder of photos.")
    faces = [SourceImage(path, person_of(path), folder) for path in list_folder(folder).paths]
    if options.landmarks:
        faces = with_landmarks(faces, Path(options.landmarks))
    return face_set(model, folder, faces, options.align, journal)


def face_set(
    model: LoadedModel,
    origin: Path,
    faces: Sequence[SourceImage],
    align: str,
    journal: Journal | None = None,
) -> ImageSet:
    named = {face.name: face for face in faces}
    return ImageSet(
        origin,
        sorted(named),
        lambda paths: embed_faces(model, [named[p] for p in paths], align, journal),
    )


def embed_faces(
    model: LoadedModel,
    faces: Sequence[SourceImage],
    align: str = "auto",
    journal: Journal | None = None,
) -> Embeddings:
    """`align` is "auto", "none" or "detect". Faces that carry landmarks are aligned by them."""
    has_landmarks = any(face.landmarks is not None for face in faces)
    alignment = "landmarks" if has_landmarks else model.alignment_for(align)
    # A data set that comes aligned is taken whole, so that every model is judged on the same faces.
    gated = model if alignment == "detect" else model.with_settings(quality_gate=False)
    path = photo_embedder(gated, alignment)
    outcomes = (
        journal.embed(path, faces) if journal else path.embed(crop_images(path.cropper, faces))
    )
    names = [face.name for face in faces]
    failures = {name: why for name, why in zip(names, outcomes.failures, strict=True) if why}
    if not outcomes.ok.any():
        reasons = [f"{name!r} ({failure.reason})" for name, failure in failures.items()]
        raise LfaceError(f"No image could be embedded: {some_of(reasons, 3)}.")
    return Embeddings(
        paths=list(itertools.compress(names, outcomes.ok)),
        vectors=outcomes.embeddings,
        failures=failures,
        model=model.info.fingerprint,
        features=outcomes.features,
        features_model="" if outcomes.features is None else model.features_model,
        several_faces=frozenset(itertools.compress(names, outcomes.ok & outcomes.several_faces)),
    )


def open_photos(config: PhotoOptions) -> ImageSet:
    if not config.images:
        raise LfaceError("`model` needs `images`, a folder of <person>/<photo>.")
    model = load_model(config.model).with_settings(**config.decisions())
    return photo_set(model, Path(config.images), config)


def embed_subset(gallery: ImageSet, subset: PathLike) -> Embeddings:
    embedded = gallery.embed(gallery.subset(subset))
    if embedded.failed:
        reasons = some_of([f"{path!r} ({reason})" for path, reason in embedded.failed.items()])
        _log.warning("No embedding for %d of the images: %s.", len(embedded.failed), reasons)
    return embedded
