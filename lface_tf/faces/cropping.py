"""The one path from a photo to a network's input, for training, evaluation and verification."""

import dataclasses
import functools
import importlib.util
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import joblib
import numpy as np
from PIL import Image

from lface_tf.errors import missing_extra
from lface_tf.faces.alignment import align
from lface_tf.faces.photo import Photo, open_photo
from lface_tf.faces.source_image import SourceImage
from lface_tf.formats import images
from lface_tf.formats.status import Failure
from lface_tf.progress import progress_bar
from lface_tf.runtime import start_tensorflow

Result = TypeVar("Result")
# Worker processes pay for their start from this many images on.
_PARALLEL_FROM = {"none": 4000, "landmarks": 1000, "detect": 500}
_CHUNKS_IN_MEMORY_PER_CORE = 16


class Crop(NamedTuple):
    """
    Attributes:
        pixels: uint8 (size, size, 3).
        box: the face's x, y, width and height, or the whole photo's if none was looked for.
        several_faces: whether the photo has a larger face than this one.
        shortfalls: the measures of `quality` that it fails, if YuNet found it.
    """

    pixels: np.ndarray
    box: tuple[float, ...]
    several_faces: bool = False
    shortfalls: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Cropper:
    """
    Attributes:
        alignment: "none" (stretch to a square), "landmarks" or "detect".
        detector: YuNet's graph. Without it, "detect" uses MTCNN.
    """

    size: int
    alignment: str = "none"
    detector: bytes | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.alignment == "detect" and not (self.detector or importlib.util.find_spec("mtcnn")):
            raise missing_extra(
                "Finding faces with MTCNN (or pass `detector=yunet`, or `align=none` if yours are "
                "aligned)",
                "detect",
            )

    def crop(self, image: Image.Image, landmarks: np.ndarray | None = None) -> Image.Image:
        return Image.fromarray(self.locate(image, landmarks).pixels)

    def locate(self, image: Image.Image, landmarks: np.ndarray | None = None) -> Crop:
        box: tuple[float, ...] = (0, 0, *image.size)
        if self.alignment == "detect":
            start_tensorflow()
            if self.detector:
                return self._found(image, self.detector)
            from lface_tf.faces.mtcnn import find_face

            landmarks, box = find_face(image)
        if landmarks is None:
            return Crop(np.asarray(images.resize(image, self.size)), box)
        return Crop(np.asarray(align(image, landmarks, self.size)), box)

    def _found(self, image: Image.Image, detector: bytes) -> Crop:
        from lface_tf.faces import quality
        from lface_tf.faces.finder import finder_for

        face = finder_for(detector, self.size).find(np.asarray(image))
        if not face["found"]:
            raise images.NoFace("no face found")
        faults = itertools.compress(quality.LEAST, quality.shortfalls(face["quality"].numpy()))
        return Crop(face["crop"].numpy(), tuple(face["box"].numpy().tolist()), False, tuple(faults))

    def crop_photos(self, photos: Iterable[Photo]) -> Iterator[Crop | Failure]:
        for photo in photos:
            try:
                yield self.locate(open_photo(photo))
            except images.BadImage as error:
                yield error.failure

    def crop_sources(
        self, faces: Sequence[SourceImage], description: str
    ) -> Iterator[Crop | Failure]:
        return self.map(_crop_source, faces, description)

    def map(
        self,
        work: Callable[["Cropper", SourceImage], Result],
        faces: Sequence[SourceImage],
        description: str,
    ) -> Iterator[Result | Failure]:
        """`work` on each face, in order and on all cores, or the reason that it failed."""
        cores = joblib.cpu_count() if len(faces) >= _PARALLEL_FROM[self.alignment] else 1
        size = 16 if self.alignment == "detect" else 128
        window = size * cores * _CHUNKS_IN_MEMORY_PER_CORE
        task = joblib.delayed(functools.partial(_attempt_all, work, self, os.getpid()))
        with (
            joblib.Parallel(cores, batch_size=1) as parallel,
            progress_bar(description, len(faces), "images") as bar,
        ):
            for start in range(0, len(faces), window):
                part = faces[start : start + window]
                for chunk in parallel(task(part[i : i + size]) for i in range(0, len(part), size)):
                    yield from chunk
                    bar.update(len(chunk))


def _crop_source(cropper: Cropper, face: SourceImage) -> Crop:
    return cropper.locate(images.decode(face.read()).image, face.landmarks)


@functools.cache
def _end_with(parent: int) -> None:
    """A worker would otherwise outlive a command that is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    if os.getppid() == parent:  # Not so where a launcher stands between them, as on Windows.
        threading.Thread(target=watch, daemon=True).start()


def _attempt_all(
    work: Callable[[Cropper, SourceImage], Result],
    cropper: Cropper,
    parent: int,
    faces: Sequence[SourceImage],
) -> list[Result | Failure]:
    if os.getpid() != parent:
        _end_with(parent)
        if cropper.alignment == "detect":
            start_tensorflow(threads=1, gpus=False)
    results: list[Result | Failure] = []
    for face in faces:
        try:
            results.append(work(cropper, face))
        except images.BadImage as error:
            results.append(error.failure)
    return results
