"""The one path from a photo to a network's input, for training, evaluation and verification."""

import dataclasses
import functools
import importlib.util
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import joblib
import numpy as np
from PIL import Image

from lface_tf.errors import missing_extra
from lface_tf.faces.alignment import align
from lface_tf.faces.face import Face
from lface_tf.faces.status import POOR
from lface_tf.formats import images
from lface_tf.progress import progress_bar
from lface_tf.runtime import start_tensorflow

Result = TypeVar("Result")
# Worker processes pay for their start from this many images on.
_PARALLEL_FROM = {"none": 4000, "landmarks": 1000, "detect": 500}
_CHUNKS_IN_MEMORY_PER_CORE = 16


class Crop(NamedTuple):
    """`box` is the face's x, y, width and height, or the whole photo's if none was looked for."""

    image: Image.Image
    box: tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class Cropper:
    """
    Attributes:
        alignment: "none" (stretch to a square), "landmarks" or "detect".
        detector: YuNet's graph. Without it, "detect" uses MTCNN.
        quality_gate: whether to turn away a face that YuNet finds too poor to trust.
    """

    size: int
    alignment: str = "none"
    detector: bytes | None = dataclasses.field(default=None, repr=False)
    quality_gate: bool = False

    def __post_init__(self) -> None:
        if self.alignment == "detect" and not (self.detector or importlib.util.find_spec("mtcnn")):
            raise missing_extra(
                "Finding faces with MTCNN (or pass `detector=yunet`, or `align=none` if yours are "
                "aligned)",
                "detect",
            )

    def crop(self, image: Image.Image, landmarks: np.ndarray | None = None) -> Image.Image:
        return self.locate(image, landmarks).image

    def locate(self, image: Image.Image, landmarks: np.ndarray | None = None) -> Crop:
        box: tuple[float, ...] = (0, 0, *image.size)
        if self.alignment == "detect":
            start_tensorflow()
            if self.detector:
                return self._found(image, self.detector)
            from lface_tf.faces.mtcnn import find_face

            landmarks, box = find_face(image)
        if landmarks is None:
            return Crop(images.resize(image, self.size), box)
        return Crop(align(image, landmarks, self.size), box)

    def _found(self, image: Image.Image, detector: bytes) -> Crop:
        from lface_tf.faces import quality
        from lface_tf.faces.finder import finder_for

        face = finder_for(detector, self.size).find(np.asarray(image))
        if not face["found"]:
            raise images.BadImage(f"{images.NO_FACE} found")
        faults = list(
            itertools.compress(quality.LEAST, quality.shortfalls(face["quality"].numpy()))
        )
        if faults and self.quality_gate:
            raise images.BadImage(f"{POOR}: {', '.join(faults)}")
        return Crop(Image.fromarray(face["crop"].numpy()), tuple(face["box"].numpy().tolist()))

    def map(
        self, work: Callable[["Cropper", Face], Result], faces: Sequence[Face], description: str
    ) -> Iterator[Result | images.BadImage]:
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
    work: Callable[[Cropper, Face], Result], cropper: Cropper, parent: int, faces: Sequence[Face]
) -> list[Result | images.BadImage]:
    if os.getpid() != parent:
        _end_with(parent)
        if cropper.alignment == "detect":
            start_tensorflow(threads=1, gpus=False)
    results: list[Result | images.BadImage] = []
    for face in faces:
        try:
            results.append(work(cropper, face))
        except images.BadImage as error:
            results.append(type(error)(str(error)))
    return results
