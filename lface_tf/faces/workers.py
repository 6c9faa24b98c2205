"""Crops a large set of images in worker processes."""

import functools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import joblib

from lface_tf.faces.crop import Crop
from lface_tf.faces.cropping import Cropper, attempt
from lface_tf.faces.source_image import SourceImage
from lface_tf.formats.status import Failure
from lface_tf.progress import progress_bar
from lface_tf.runtime import end_with, start_tensorflow
from lface_tf.threads import become_worker, map_ahead

Result = TypeVar("Result")
Work = Callable[[Cropper, SourceImage], Result]
# Worker processes pay for their start from this many images on.
_PARALLEL_FROM = {"none": 4000, "landmarks": 1000, "detect": 500}
_CHUNKS_IN_MEMORY_PER_CORE = 16


def map_images(
    work: Work[Result], cropper: Cropper, faces: Sequence[SourceImage], description: str
) -> Iterator[Result | Failure]:
    """`work` on each image, in order and on all cores, or why it failed."""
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


def crop_images(cropper: Cropper, faces: Sequence[SourceImage]) -> Iterator[Crop | Failure]:
    """Crops for an embedder. Threads make them as it works, unless they need MTCNN."""
    if cropper.uses_mtcnn:
        yield from map_images(_crop, cropper, faces, "Embedding")
        return
    with progress_bar("Embedding", len(faces), "images") as bar:
        for result in map_ahead(functools.partial(attempt, _crop, cropper), faces):
            yield result
            bar.update()


def _crop(cropper: Cropper, face: SourceImage) -> Crop:
    return cropper.crop(face.read(), face.landmarks)


@functools.cache
def _start_worker(parent: int) -> None:
    end_with(parent)
    become_worker()
    warnings.filterwarnings("ignore", module="PIL")


def _attempt_all(
    work: Work[Result], cropper: Cropper, parent: int, faces: Sequence[SourceImage]
) -> list[Result | Failure]:
    if os.getpid() != parent:
        _start_worker(parent)
        if cropper.uses_mtcnn:
            start_tensorflow(threads=1, gpus=False)
    return [attempt(work, cropper, face) for face in faces]
