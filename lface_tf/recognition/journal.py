"""Keeps the finished parts of a long embedding, so that a command that was killed goes on."""

import contextlib
import hashlib
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lface_tf import __version__
from lface_tf.errors import LfaceError
from lface_tf.faces.source_image import SourceImage
from lface_tf.faces.workers import crop_images
from lface_tf.formats.status import Failure
from lface_tf.recognition.model import LoadedModel
from lface_tf.recognition.photos import Outcomes, PhotoEmbedder
from lface_tf.storage import clear_partials, open_arrays, write_arrays

_log = logging.getLogger(__name__)
PART = 256


class Journal:
    """A hidden folder beside `output`, with a file for each `PART` images that are done.

    A file's name is the hash of all that it depends on: the model, its settings, and each image's
    name, size and time. So what has changed is done again, and nothing stale is ever read.
    """

    def __init__(self, output: Path, model: LoadedModel) -> None:
        self._folder = output.with_name(f".{output.name}.parts")
        detector = hashlib.sha256(model.detector or b"").hexdigest()
        self._settings = (__version__, model.info, model.features_model, detector)

    def embed(self, embedder: PhotoEmbedder, images: Sequence[SourceImage]) -> Outcomes:
        parts = [images[start : start + PART] for start in range(0, len(images), PART)]
        files = [self._file(embedder.cropper.alignment, part) for part in parts]
        done = [_read(file) for file in files]
        left = [image for part, kept in zip(parts, done, strict=True) if not kept for image in part]
        if len(left) < len(images):
            already = len(images) - len(left)
            _log.info("Resuming: %s of %s images are done.", f"{already:,}", f"{len(images):,}")
        crops, outcomes = crop_images(embedder.cropper, left), []
        for part, file, kept in zip(parts, files, done, strict=True):
            outcomes.append(kept or embedder.embed_part(itertools.islice(crops, len(part))))
            if not kept and len(parts) > 1:
                _write(file, outcomes[-1])
        next(crops, None)  # Its end closes the progress bar and the workers.
        return embedder.joined(outcomes)

    def discard(self) -> None:
        if self._folder.is_dir():
            clear_partials(self._folder)
            for file in self._folder.glob(f"{'[0-9a-f]' * 32}.npz"):
                file.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # It holds something that is not ours.
                self._folder.rmdir()

    def _file(self, alignment: str, part: Sequence[SourceImage]) -> Path:
        described = repr((self._settings, alignment, list(map(_state, part))))
        return self._folder / f"{hashlib.sha256(described.encode()).hexdigest()[:32]}.npz"


def _state(image: SourceImage) -> tuple[object, ...]:
    landmarks = None if image.landmarks is None else image.landmarks.tolist()
    try:
        found = (image.origin / image.name).stat()
    except OSError:
        return image.name, landmarks
    return image.name, landmarks, found.st_size, found.st_mtime_ns, found.st_mode


def _write(file: Path, outcomes: Outcomes) -> None:
    failures = [(why.status, why.reason) if why else ("", "") for why in outcomes.failures]
    arrays = outcomes._asdict() | {"failures": np.array(failures, str)}
    write_arrays(file, {name: array for name, array in arrays.items() if array is not None})


def _read(file: Path) -> Outcomes | None:
    """None for a part that is not done, or is damaged."""
    try:
        with open_arrays(file) as stored:
            arrays = {name: stored[name] for name in stored.names}
    except (OSError, LfaceError):
        return None
    failures = [Failure(*pair) if pair[0] else None for pair in arrays.pop("failures").tolist()]
    return Outcomes(failures, features=arrays.pop("features", None), **arrays)
