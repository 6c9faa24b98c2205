"""Turns photos into a network's input. Training, evaluation and verification all come this way.

MTCNN, joblib and the reader of landmarks are imported where they are needed, so that
`lface verify` starts without waiting for those that it does not use.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lface_tf.errors import missing_extra
from lface_tf.faces import numpy_backend, pixel_checks
from lface_tf.faces.align import align
from lface_tf.faces.detect import Aligned, DetectedFace
from lface_tf.formats import images
from lface_tf.formats.images import Failure, HeldPhoto, Photo, Spans
from lface_tf.progress import progress_bar
from lface_tf.runtime import end_with, start_tensorflow
from lface_tf.threads import become_worker, map_ahead

Result = TypeVar("Result")
# For each alignment, worker processes repay the time of their start from this many images on.
_PARALLEL_FROM = {"none": 4000, "landmarks": 1000, "detect": 500}
_CHUNKS_IN_MEMORY_PER_CORE = 16


@dataclasses.dataclass(frozen=True)
class Cropper:
    """Turns a photo into the crop of `size` pixels a side that a network takes.

    Attributes:
        alignment: "none" stretches the photo to a square. "landmarks" aligns it by points that
            the caller gives, and "detect" finds those points.
        detector: YuNet's ONNX graph. Without it, "detect" uses MTCNN.
    """

    size: int
    alignment: str = "none"
    detector: bytes | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.uses_mtcnn and not importlib.util.find_spec("mtcnn"):
            raise missing_extra(
                "Finding faces with MTCNN (or pass `detector=yunet`, or `align=none` if yours are "
                "aligned)",
                "detect",
            )

    @property
    def uses_mtcnn(self) -> bool:
        return self.alignment == "detect" and not self.detector

    def crop(self, photo: HeldPhoto, landmarks: np.ndarray | None = None) -> Crop:
        """Crops the main face. It raises `BadImage` for anything that is wrong with the photo."""
        if self.alignment == "detect" and self.detector:
            finder = numpy_backend.finder_for(self.detector, self.size)
            return _crop_of(*numpy_backend.find_main_face(finder, images.read_photo(photo)))
        image = images.decode_photo(photo)
        box: tuple[float, ...] = (0, 0, *image.size)
        several_faces = False
        if self.uses_mtcnn:
            start_tensorflow()
            from lface_tf.faces.mtcnn import find_face

            (landmarks, box), several_faces = find_face(image)
        if landmarks is None:
            return Crop(np.asarray(images.resize(image, self.size)), box)
        return Crop(np.asarray(align(image, landmarks, self.size)), box, several_faces)

    def crop_each(self, photos: Iterable[Photo]) -> Iterator[Crop | Failure]:
        """Yields the main face of each photo, in order, or the reason why it has none."""

        def finish(photo: HeldPhoto | Failure) -> Crop | Failure:
            return photo if isinstance(photo, Failure) else attempt(self.crop, photo)

        held = (attempt(images.hold_photo, photo) for photo in photos)
        return map(finish, held) if self.uses_mtcnn else map_ahead(finish, held)

    def crop_every_face(self, photo: Photo) -> list[Crop]:
        """Crops all the faces, the largest first. It raises `BadImage` as `crop` does."""
        image = images.decode_photo(images.hold_photo(photo))
        if self.detector:
            finder = numpy_backend.finder_for(self.detector, self.size)
            return [_crop_of(*face) for face in numpy_backend.find_every_face(finder, image)]
        start_tensorflow()
        from lface_tf.faces.mtcnn import find_faces

        tried = [
            (attempt(align, image, points, self.size), box) for points, box in find_faces(image)
        ]
        return [Crop(np.asarray(crop), box) for crop, box in tried if not isinstance(crop, Failure)]


class Crop(NamedTuple):
    """A face as a network takes it.

    Attributes:
        pixels: uint8 (size, size, 3).
        box: the face's x, y, width and height, or the whole photo's if no face was looked for.
        several_faces: whether the photo has a larger face than this one.
        defects: the faults of `pixel_checks.LEAST` that it has, if YuNet found it.
    """

    pixels: np.ndarray
    box: tuple[float, ...]
    several_faces: bool = False
    defects: tuple[str, ...] = ()


class SourceImage(NamedTuple):
    """One image of one person in a data set, which is read only when it is needed.

    Attributes:
        name: its path under the folder `origin`, or only a name if it has `spans` or `content`.
        spans: where its bytes lie in the record file `origin`.
        content: its bytes, if they are in memory already.
    """

    name: str
    person: str
    origin: Path
    spans: Spans = ()
    landmarks: np.ndarray | None = None
    content: bytes | None = None

    def read(self) -> bytes:
        if self.content is not None:
            return self.content
        if self.spans:
            with self.origin.open("rb") as file:
                return images.read_spans(file, self.spans)
        return images.read_file(self.origin / self.name)


def with_landmarks(faces: list[SourceImage], path: Path) -> list[SourceImage]:
    """Gives each image its five points from the landmarks file at `path`."""
    from lface_tf.formats.image_lists import read_landmarks

    points = read_landmarks(path, [face.name for face in faces])
    return [face._replace(landmarks=row) for face, row in zip(faces, points, strict=True)]


def crop_images(cropper: Cropper, faces: Sequence[SourceImage]) -> Iterator[Crop | Failure]:
    """Yields the crops of a data set. Threads make them while the caller embeds others."""
    if cropper.uses_mtcnn:  # MTCNN holds Python's lock, so it needs processes.
        yield from map_images(_read_and_crop, cropper, faces, "Embedding")
        return
    with progress_bar("Embedding", len(faces), "images") as bar:
        for result in map_ahead(functools.partial(attempt, _read_and_crop, cropper), faces):
            yield result
            bar.update()


def map_images(
    work: Callable[[Cropper, SourceImage], Result],
    cropper: Cropper,
    faces: Sequence[SourceImage],
    description: str,
) -> Iterator[Result | Failure]:
    """Yields the result of `work` on each image, or its failure, in order. It uses all cores."""
    import joblib

    cores = joblib.cpu_count() if len(faces) >= _PARALLEL_FROM[cropper.alignment] else 1
    size = 16 if cropper.alignment == "detect" else 128
    window = size * cores * _CHUNKS_IN_MEMORY_PER_CORE
    task = joblib.delayed(functools.partial(_attempt_all, work, cropper, os.getpid()))
    with (
        joblib.Parallel(cores, batch_size=1) as parallel,
        progress_bar(description, len(faces), "images") as bar,
    ):
        for start in range(0, len(faces), window):
            part = faces[start : start + window]
            for chunk in parallel(task(part[i : i + size]) for i in range(0, len(part), size)):
                yield from chunk
                bar.update(len(chunk))


def attempt(work: Callable[..., Result], *arguments: Any) -> Result | Failure:
    """Returns `work(*arguments)`, or a `Failure` if that raises `BadImage`."""
    try:
        return work(*arguments)
    except images.BadImage as error:
        return error.failure


def _crop_of(face: DetectedFace, aligned: Aligned) -> Crop:
    defects = tuple(itertools.compress(pixel_checks.LEAST, pixel_checks.defects(aligned.quality)))
    return Crop(aligned.crop, tuple(face.box.tolist()), bool(face.several_faces), defects)


def _read_and_crop(cropper: Cropper, face: SourceImage) -> Crop:
    return cropper.crop(face.read(), face.landmarks)


def _attempt_all(
    work: Callable[[Cropper, SourceImage], Result],
    cropper: Cropper,
    parent: int,
    faces: Sequence[SourceImage],
) -> list[Result | Failure]:
    if os.getpid() != parent:
        _start_worker(parent)
        if cropper.uses_mtcnn:
            start_tensorflow(threads=1, gpus=False)
    return [attempt(work, cropper, face) for face in faces]


@functools.cache
def _start_worker(parent: int) -> None:
    end_with(parent)
    become_worker()
    warnings.filterwarnings("ignore", module="PIL")
