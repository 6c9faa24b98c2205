"""The one path from a photo to a network's input, for training, evaluation and verification."""

import dataclasses
import functools
import importlib.util
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import joblib
import numpy as np
from PIL import Image

from lface_tf.errors import missing_extra
from lface_tf.faces.align import Crop, align
from lface_tf.formats import images
from lface_tf.formats.archives import Spans, read_spans
from lface_tf.formats.image_lists import read_landmarks
from lface_tf.formats.images import Failure, read_file
from lface_tf.progress import progress_bar
from lface_tf.runtime import end_with, start_tensorflow
from lface_tf.threads import become_worker, map_ahead

# MERGED: A photo as a program holds it.


_Name = str | os.PathLike
_Bytes = bytes | bytearray | memoryview
Photo = _Name | _Bytes | IO[bytes] | Image.Image | np.ndarray
# A file that is still to be read, a file's bytes, or upright RGB.
Held = Path | bytes | Image.Image


def is_one_photo(photos: object) -> bool:
    """Whether it is meant as one photo, as opposed to a list or an array of them."""
    if isinstance(photos, np.ndarray) and photos.dtype.kind not in "USO":
        return photos.ndim < 3 or _has_channels_last(photos) or _has_channels_first(photos)
    is_file = isinstance(photos, _Name | _Bytes) or hasattr(photos, "read")
    return is_file or not isinstance(photos, Iterable)


def hold(photo: Photo) -> Held:
    """What is left to do on another thread, after which its owner may close or reuse the photo.

    Whatever is wrong with it is a `BadImage`.
    """
    if isinstance(photo, _Name):
        return Path(os.fsdecode(photo))
    if isinstance(photo, _Bytes):
        return bytes(photo)
    if isinstance(photo, np.ndarray):
        return images.upright_rgb(_image_of(photo))
    if isinstance(photo, Image.Image):
        upright = images.upright_rgb(photo)
        return upright.copy() if upright is photo else upright
    if hasattr(photo, "read"):
        return _content_of(photo)
    raise images.BadImage(f"a {type(photo).__name__}, not a path, a file, an image or an array")


def read(photo: Held) -> bytes | Image.Image:
    return images.read_file(photo) if isinstance(photo, Path) else photo


def decoded(photo: Held) -> Image.Image:
    """Upright RGB, at its full size."""
    content = read(photo)
    return images.decode_reduced(content, lambda _: 1)[0] if isinstance(content, bytes) else content


def whole_pixels(pixels: np.ndarray) -> np.ndarray:
    """As uint8. Floats from 0 to 1, or scaled for a network, would be read as black."""
    if pixels.dtype == np.uint8 or not pixels.size:
        return pixels.astype(np.uint8, copy=False)
    if pixels.dtype.kind not in "fiu" or not (pixels.min() >= 0 and 1 < pixels.max() <= 255):
        raise images.BadImage(f"pixels of {pixels.dtype} that do not run from 0 to 255")
    return pixels.astype(np.uint8)


def _has_channels_last(array: np.ndarray) -> bool:
    return array.ndim == 3 and array.shape[2] <= 4


def _has_channels_first(array: np.ndarray) -> bool:
    return array.ndim == 3 and len(array) in (3, 4)


def _image_of(array: np.ndarray) -> Image.Image:
    if not (array.size and (array.ndim == 2 or _has_channels_last(array))):
        cure = "; put its channels last, or list grey photos" * _has_channels_first(array)
        raise images.BadImage(f"an array of shape {array.shape}, not (height, width, 3){cure}")
    pixels = whole_pixels(array)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _content_of(file: Any) -> bytes:
    """From its start, as Pillow reads it: a file that was just written stands at its end."""
    content = bytearray()
    try:
        if getattr(file, "seekable", bool)():
            file.seek(0)
        while len(content) <= images.MAX_BYTES and (part := file.read(1 << 24)):
            content += part
    except (TypeError, UnicodeError):
        raise images.BadImage("a file that does not give bytes; open it with 'rb'") from None
    except (OSError, ValueError) as error:
        raise images.BadImage(f"cannot be read: {error}") from None
    return bytes(content)


# MERGED: The one path from a photo to a network's input, for training, evaluation and verification.


Result = TypeVar("Result")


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
        if self.uses_mtcnn and not importlib.util.find_spec("mtcnn"):
            raise missing_extra(
                "Finding faces with MTCNN (or pass `detector=yunet`, or `align=none` if yours are "
                "aligned)",
                "detect",
            )

    @property
    def uses_mtcnn(self) -> bool:
        return self.alignment == "detect" and not self.detector

    def crop(self, photo: Held, landmarks: np.ndarray | None = None) -> Crop:
        """The main face. Whatever is wrong with the photo is a `BadImage`."""
        if self.alignment == "detect" and self.detector:
            from lface_tf.faces.offline import crop_main_face

            return crop_main_face(self.detector, self.size, read(photo))
        image = decoded(photo)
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
        """The main face of each, in order, or why it has none."""

        def finish(photo: Held | Failure) -> Crop | Failure:
            return photo if isinstance(photo, Failure) else attempt(self.crop, photo)

        held = (attempt(hold, photo) for photo in photos)
        return map(finish, held) if self.uses_mtcnn else map_ahead(finish, held)

    def crop_every_face(self, photo: Photo) -> list[Crop]:
        """The largest first. Whatever is wrong with the photo is a `BadImage`."""
        image = decoded(hold(photo))
        if self.detector:
            from lface_tf.faces.offline import crop_every_face

            return crop_every_face(self.detector, self.size, image)
        start_tensorflow()
        from lface_tf.faces.mtcnn import find_faces

        tried = [
            (attempt(align, image, points, self.size), box) for points, box in find_faces(image)
        ]
        return [Crop(np.asarray(crop), box) for crop, box in tried if not isinstance(crop, Failure)]


def attempt(work: Callable[..., Result], *arguments: Any) -> Result | Failure:
    try:
        return work(*arguments)
    except images.BadImage as error:
        return error.failure


# MERGED: One image of one person, wherever its bytes are.


class SourceImage(NamedTuple):
    """`name` is a file under `origin`, or a label for `spans` of the record file `origin`.

    An image that is already in memory has its `content`.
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
                return read_spans(file, self.spans)
        return read_file(self.origin / self.name)


def with_landmarks(faces: list[SourceImage], path: Path) -> list[SourceImage]:
    points = read_landmarks(path, [face.name for face in faces])
    return [face._replace(landmarks=row) for face, row in zip(faces, points, strict=True)]


# MERGED: Crops a large set of images in worker processes.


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
