"""The one path from a photo to a network's input, for training, evaluation and verification."""

import dataclasses
import functools
import importlib.util
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import joblib
import numpy as np
from PIL import Image

from lface_tf.errors import missing_extra
from lface_tf.faces.alignment import align
from lface_tf.faces.face import Face
from lface_tf.formats import images
from lface_tf.progress import progress_bar
from lface_tf.runtime import start_tensorflow

Result = TypeVar("Result")
# Worker processes pay for their start from this many images on.
_PARALLEL_FROM = {"none": 4000, "landmarks": 1000, "detect": 500}
_CHUNKS_IN_MEMORY_PER_CORE = 16


@dataclasses.dataclass(frozen=True)
class Cropper:
    """`alignment` is "none" (stretch to a square), "landmarks" or "detect"."""

    size: int
    alignment: str = "none"

    def __post_init__(self) -> None:
        if self.alignment == "detect" and not importlib.util.find_spec("mtcnn"):
            raise missing_extra("Finding faces (if yours are aligned, pass --align=none)", "detect")

    def crop(self, image: Image.Image, landmarks: np.ndarray | None = None) -> Image.Image:
        if self.alignment == "detect":
            start_tensorflow()
            from lface_tf.faces.detection import find_landmarks

            landmarks = find_landmarks(image)
        if landmarks is None:
            return images.resize(image, self.size)
        return align(image, landmarks, self.size)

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
            results.append(images.BadImage(str(error)))
    return results
