"""The images that a command can draw on: photos with a model, or stored embeddings."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from lface_tf.config.options import PathLike
from lface_tf.config.photos import PhotoOptions
from lface_tf.data.prepared import is_prepared
from lface_tf.errors import LfaceError, some_of
from lface_tf.faces.face import Face, with_landmarks
from lface_tf.formats.embeddings import Embeddings, read_embeddings
from lface_tf.formats.folder import list_folder
from lface_tf.formats.paths import person_of
from lface_tf.formats.subset import select_subset
from lface_tf.recognition.photos import embed_faces, open_model

if TYPE_CHECKING:
    from lface_tf.recognition.model import LoadedModel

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


def photo_set(model: "LoadedModel", folder: Path, options: PhotoOptions) -> ImageSet:
    if is_prepared(folder):
        raise LfaceError(f"`images`: {folder} is prepared data. Give the folder of photos.")
    faces = [Face(path, person_of(path), folder) for path in list_folder(folder).paths]
    if options.landmarks:
        faces = with_landmarks(faces, Path(options.landmarks))
    return face_set(model, folder, faces, options.align)


def face_set(model: "LoadedModel", origin: Path, faces: Sequence[Face], align: str) -> ImageSet:
    named = {face.name: face for face in faces}
    return ImageSet(
        origin, sorted(named), lambda paths: embed_faces(model, [named[p] for p in paths], align)
    )


def open_photos(config: PhotoOptions) -> ImageSet:
    if not config.images:
        raise LfaceError("`model` needs `images`, a folder of <person>/<photo>.")
    model = open_model(config.model).deciding_by(**config.decisions())
    return photo_set(model, Path(config.images), config)


def embed_subset(gallery: ImageSet, subset: PathLike) -> Embeddings:
    embedded = gallery.embed(gallery.subset(subset))
    if embedded.failed:
        reasons = some_of([f"{path!r} ({reason})" for path, reason in embedded.failed.items()])
        _log.warning("No embedding for %d of the images: %s.", len(embedded.failed), reasons)
    return embedded
