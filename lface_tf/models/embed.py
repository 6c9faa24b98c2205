"""Embeds a folder of photos: for `lface embed`, and for the commands that work on many faces."""

import contextlib
import dataclasses
import hashlib
import itertools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from lface_tf import __version__
from lface_tf.data.prepared import is_prepared
from lface_tf.errors import LfaceError, some_of
from lface_tf.faces.crops import SourceImage, crop_images, with_landmarks
from lface_tf.formats.embeddings import Embeddings, read_embeddings, write_embeddings
from lface_tf.formats.folders import list_folder, person_of
from lface_tf.formats.image_lists import select_subset
from lface_tf.formats.images import Failure
from lface_tf.models.model import LoadedModel, Outcomes, PhotoEmbedder, load_model
from lface_tf.models.settings import CALIBRATION, MODEL, PhotoOptions
from lface_tf.options import PathLike, command, reads, writes
from lface_tf.storage import clear_partials, open_arrays, write_arrays

_log = logging.getLogger(__name__)
# `embed` saves its progress after each of this many images.
PART = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class EmbedConfig(PhotoOptions):
    """Write the embeddings of a folder of photos. Run again after a kill, it resumes."""

    model: PathLike = reads(MODEL, required=True)
    images: PathLike = reads("A folder of photos.", required=True)
    output: PathLike = writes("The .npz file to write.", required=True, kind="embeddings")
    calibration: PathLike = reads(
        f"{CALIBRATION} Its templates are written too, as vectors and offsets. "
        "Default: an export's own."
    )


@command(EmbedConfig)
def embed(config: EmbedConfig) -> Embeddings:
    """Writes all that `calibrate` and `evaluate` need of a folder of photos, and returns it.

    It takes `lface embed`'s flags. With a calibration, the result has `templates` too. Those are
    for decisions, so the quality gate then applies even to images that come aligned.

    >>> found = lf.embed(model="run", images="photos", output="embeddings.npz")
    >>> found.paths[0], found.vectors.shape
    ('p000/p000_0001.jpg', (96, 16))
    """
    model = load_model(config.model).with_settings(**config.decisions())
    saved = SavedParts(Path(config.output))
    photos = photo_set(
        model, Path(config.images), config, saved, gate_aligned=bool(model.calibration)
    )
    embedded = embed_subset(photos, photos.subset(config.subset))
    if model.calibration:
        # As in `embed_photos`, a photo whose largest face was passed over matches nothing.
        crowded = np.array([path in embedded.several_faces for path in embedded.paths])
        templates = model.templates(embedded.vectors, embedded.features).refusing(crowded)
        embedded = dataclasses.replace(embedded, templates=templates)
    write_embeddings(Path(config.output), embedded)
    saved.discard()
    return embedded


def embed_command(config: EmbedConfig) -> None:
    print(f"Wrote {len(embed(**vars(config)).paths):,} embeddings to {config.output}.")


@dataclasses.dataclass(frozen=True)
class ImageSet:
    """The images that a command can draw on: photos with a model, or stored embeddings.

    The paths are sorted. Nothing is embedded until it is asked for, so that a command can check
    its other input first.

    Attributes:
        try_to_embed: embeds some of the paths. Its result may hold nothing but failures.
    """

    origin: Path
    paths: list[str]
    try_to_embed: Callable[[list[str]], Embeddings]

    def embed(self, paths: list[str]) -> Embeddings:
        """Embeds these paths. It is an error if every one of them fails."""
        embedded = self.try_to_embed(paths)
        if not embedded.paths:
            reasons = [f"{path!r} ({reason})" for path, reason in embedded.failed.items()]
            raise LfaceError(f"No image could be embedded: {some_of(reasons, 3)}.")
        return embedded

    def subset(self, file: PathLike) -> list[str]:
        """The paths that a `subset` file names, or all of them."""
        if not file:
            return self.paths
        return [self.paths[row] for row in select_subset(Path(file), self.paths)]


def open_images(config: PhotoOptions, embeddings: PathLike, gate_aligned: bool = False) -> ImageSet:
    """The file of `embeddings` if there is one, and otherwise the model and its photos."""
    if embeddings:
        return stored_set(Path(embeddings))
    if not config.images:
        raise LfaceError("`model` needs `images`, a folder of <person>/<photo>.")
    model = load_model(config.model).with_settings(**config.decisions())
    return photo_set(model, Path(config.images), config, gate_aligned=gate_aligned)


def stored_set(path: Path) -> ImageSet:
    stored = read_embeddings(path)
    return ImageSet(path, sorted({*stored.paths, *stored.failed}), stored.only)


def photo_set(
    model: LoadedModel,
    folder: Path,
    options: PhotoOptions,
    saved: "SavedParts | None" = None,
    gate_aligned: bool = False,
) -> ImageSet:
    if is_prepared(folder):
        raise LfaceError(f"`images`: {folder} is prepared data. Give the folder of photos.")
    faces = [SourceImage(path, person_of(path), folder) for path in list_folder(folder).paths]
    if options.landmarks:
        faces = with_landmarks(faces, Path(options.landmarks))
    return face_set(
        model, folder, faces, options.align, saved, gate_aligned or bool(options.quality_gate)
    )


def face_set(
    model: LoadedModel,
    origin: Path,
    faces: Sequence[SourceImage],
    align: str,
    saved: "SavedParts | None" = None,
    gate_aligned: bool = False,
) -> ImageSet:
    """`align` is "auto", "none" or "detect". Faces that carry landmarks are aligned by them.

    Images that come aligned skip the quality gate, so that every model is judged on the same
    faces. A command that stands in for a server sets `gate_aligned`, since a server gates them.
    """
    named = {face.name: face for face in faces}
    has_landmarks = any(face.landmarks is not None for face in faces)
    alignment = "landmarks" if has_landmarks else model.alignment_for(align)
    if alignment != "detect" and not gate_aligned:
        model = model.with_settings(quality_gate=False)
    embedder = PhotoEmbedder(model, alignment)
    return ImageSet(
        origin,
        sorted(named),
        lambda paths: _embed_faces(embedder, [named[p] for p in paths], saved),
    )


def embed_subset(images: ImageSet, paths: list[str]) -> Embeddings:
    embedded = images.embed(paths)
    if embedded.failed:
        reasons = some_of([f"{path!r} ({reason})" for path, reason in embedded.failed.items()])
        _log.warning("No embedding for %d of the images: %s.", len(embedded.failed), reasons)
    return embedded


def _embed_faces(
    embedder: PhotoEmbedder, faces: Sequence[SourceImage], saved: "SavedParts | None"
) -> Embeddings:
    if saved:
        outcomes = saved.embed(embedder, faces)
    else:
        outcomes = embedder.embed(crop_images(embedder.cropper, faces))
    model, names = embedder.model, [face.name for face in faces]
    failures = {name: why for name, why in zip(names, outcomes.failures, strict=True) if why}
    return Embeddings(
        paths=list(itertools.compress(names, outcomes.ok)),
        vectors=outcomes.embeddings,
        failures=failures,
        model=model.info.fingerprint,
        features=outcomes.features,
        features_model="" if outcomes.features is None else model.features_model,
        several_faces=frozenset(itertools.compress(names, outcomes.ok & outcomes.several_faces)),
    )


class SavedParts:
    """Keeps the finished parts of a long embedding, so that a command that was killed goes on.

    It is a hidden folder beside `output`, with a file for each `PART` images that are done.
    A file's name is the hash of all that it depends on: the model, its settings, and each image's
    name, size and time. So what has changed is done again, and nothing stale is ever read.
    """

    def __init__(self, output: Path) -> None:
        self._folder = output.with_name(f".{output.name}.parts")

    def embed(self, embedder: PhotoEmbedder, images: Sequence[SourceImage]) -> Outcomes:
        parts = [images[start : start + PART] for start in range(0, len(images), PART)]
        model, alignment = embedder.model, embedder.cropper.alignment
        detector = hashlib.sha256(model.detector or b"").hexdigest()
        settings = __version__, model.info, model.features_model, detector, alignment
        files = [self._file(settings, part) for part in parts]
        done = [_read_part(file) for file in files]
        left = [image for part, kept in zip(parts, done, strict=True) if not kept for image in part]
        if len(left) < len(images):
            already = len(images) - len(left)
            _log.info("Resuming: %s of %s images are done.", f"{already:,}", f"{len(images):,}")
        crops, outcomes = crop_images(embedder.cropper, left), []
        for part, file, kept in zip(parts, files, done, strict=True):
            outcomes.append(kept or embedder.embed_part(itertools.islice(crops, len(part))))
            if not kept and len(parts) > 1:
                _write_part(file, outcomes[-1])
        next(crops, None)  # Its end closes the progress bar and the workers.
        return embedder.joined(outcomes)

    def discard(self) -> None:
        if self._folder.is_dir():
            clear_partials(self._folder)
            for file in self._folder.glob(f"{'[0-9a-f]' * 32}.npz"):
                file.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # It holds something that is not ours.
                self._folder.rmdir()

    def _file(self, settings: object, part: Sequence[SourceImage]) -> Path:
        described = repr((settings, list(map(_file_state, part))))
        return self._folder / f"{hashlib.sha256(described.encode()).hexdigest()[:32]}.npz"


def _file_state(image: SourceImage) -> tuple[object, ...]:
    landmarks = None if image.landmarks is None else image.landmarks.tolist()
    try:
        found = (image.origin / image.name).stat()
    except OSError:
        return image.name, landmarks
    return image.name, landmarks, found.st_size, found.st_mtime_ns, found.st_mode


def _write_part(file: Path, outcomes: Outcomes) -> None:
    failures = [(why.status, why.reason) if why else ("", "") for why in outcomes.failures]
    arrays = outcomes._asdict() | {"failures": np.array(failures, str)}
    write_arrays(file, {name: array for name, array in arrays.items() if array is not None})


def _read_part(file: Path) -> Outcomes | None:
    """A stored part, or None if it is not done or is damaged."""
    try:
        with open_arrays(file) as stored:
            arrays = {name: stored[name] for name in stored.names}
    except (OSError, LfaceError):
        return None
    failures = [Failure(*pair) if pair[0] else None for pair in arrays.pop("failures").tolist()]
    return Outcomes(failures, features=arrays.pop("features", None), **arrays)
