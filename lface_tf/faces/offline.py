"""Runs the finder on NumPy, Pillow and ONNX Runtime, with no TensorFlow."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from lface_tf.faces import align as quality
from lface_tf.faces.align import Crop, Decoded
from lface_tf.faces.detect import (
    MIN_SCORE,
    SEARCHES,
    Aligned,
    Finder,
    Sighting,
    distinct_faces,
    grid,
    joined,
    search_ratio,
)
from lface_tf.formats import images
from lface_tf.formats.networks import proto
from lface_tf.onnx_session import Session

# MERGED: Runs the finder on NumPy, Pillow and ONNX Runtime, with no TensorFlow.


class NumPyOps:
    """NumPy, with what `served.GraphOps` has beside it. Pixels are a `framed` image.

    The arrays are small, so it takes Python's own numbers and NumPy's barest calls for speed.
    """

    def __init__(self) -> None:
        self.abs, self.nearest, self.floats = abs, round, np.float32
        self.real, self.imag = operator.attrgetter("real"), operator.attrgetter("imag")
        self.reshape, self.transpose = np.ndarray.reshape, np.ndarray.transpose
        self.max = functools.partial(np.maximum.reduce, axis=None)

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, function := getattr(np, name))
        return function

    def complex(self, x: Any, y: Any = 0) -> Any:
        return x + 1j * y

    def clip(self, value: int, least: int, most: int) -> int:
        return int(min(max(value, least), most))

    def sum(self, array: np.ndarray, axis: int | None = None) -> Any:
        return np.add.reduce(array, axis)

    def mean(self, array: np.ndarray, axis: int = 0) -> Any:
        return np.add.reduce(array, axis) / array.shape[axis]

    def take(self, array: Any, places: Any, axis: int) -> Any:
        return np.asarray(array).take(places, axis)

    def rows(self, array: np.ndarray) -> np.ndarray:
        return np.arange(len(array))

    def top_values(self, rows: np.ndarray, count: int) -> np.ndarray:
        return np.partition(rows, -count)[..., -count:]

    def top_places(self, values: np.ndarray, count: int) -> np.ndarray:
        return np.argsort(-values, kind="stable")[:count]

    def cond(self, condition: bool, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return then() if condition else otherwise()

    def while_loop(self, goes_on: Callable[..., bool], step: Callable[..., Any], state: Any) -> Any:
        while goes_on(*state):
            state = step(*state)
        return state

    def shared(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    @functools.lru_cache(maxsize=8)  # noqa: B019  # There is one of these, and it lasts.
    def grid(self, side: int) -> tuple[np.ndarray, np.ndarray]:
        return grid(self, side)

    def sides(self, pixels: Image.Image) -> tuple[int, int]:
        return pixels.width - 2, pixels.height - 2

    def sample(
        self, pixels: Image.Image, corner: Any, step: Any, size: int, samples: int
    ) -> np.ndarray:
        """`size` pixels a side from `corner`, each the mean of `samples`², `step` apart."""
        matrix = step.real, -step.imag, corner.real + 1, step.imag, step.real, corner.imag + 1
        shape = (int(size * samples),) * 2
        sampled = pixels.transform(shape, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
        return np.asarray(sampled.reduce(samples) if samples > 1 else sampled)


NUMPY = NumPyOps()


def framed(image: Image.Image) -> Image.Image:
    """In a black frame of one pixel, so that Pillow fades its edges as TensorFlow does."""
    return image.crop((-1, -1, image.width + 1, image.height + 1))


@functools.lru_cache(maxsize=4)
def finder_for(detector: bytes, size: int) -> Finder:
    model = proto.ModelProto.FromString(detector)
    # The file declares one size of image, though the network takes any.
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    session, names = Session(model.SerializeToString()), [out.name for out in model.graph.output]

    def network(views: np.ndarray) -> np.ndarray:
        planes = views.transpose(0, 3, 1, 2)[:, ::-1].astype("f4", order="C")
        return joined(NUMPY, dict(zip(names, session.run(planes), strict=True)), len(views))

    return Finder(NUMPY, network, size)


# MERGED: Every face of a photo, by a search at all scales. It is never served, so it is plain NumPy.


# The last search has the photo's own size, up to this side. A view's side is a multiple of 64.
_FINEST, _MULTIPLE = 2048, 64
_MAX_CELLS = 4096


def every_face(finder: Finder, photo: Decoded) -> list[Sighting]:
    """The largest first. Each is seen in a search, and then confirmed in a view of its own."""
    middle, longer = finder.extent(photo)
    finest = min(_FINEST, _MULTIPLE * math.ceil(longer / _MULTIPLE))
    coarse = SEARCHES[:-1]
    candidates: list[tuple[float, complex, float]] = []
    for side in [*coarse, finest] if finest > coarse[-1] else coarse:
        cells = finder.look(photo, middle, longer / side, side, side in coarse)
        candidates += zip(*distinct_faces(NUMPY, cells, _MAX_CELLS), strict=True)
    faces: list[Sighting] = []
    for score, centre, side in sorted(candidates, key=lambda candidate: -candidate[0]):
        if score > MIN_SCORE and not _is_taken(centre, faces):
            face = finder.sighting(finder.look_closely(photo, centre, side), centre, side)
            if face.found and not _overlaps(face, faces):
                faces.append(face)
    return sorted(faces, key=lambda face: -_side(face))


def _centre(face: Sighting) -> complex:
    return complex(*(face.box[:2] + face.box[2:] / 2))


def _side(face: Sighting) -> float:
    return float(np.sqrt(face.box[2] * face.box[3]))


def _is_taken(point: complex, faces: list[Sighting]) -> bool:
    return any(abs(point - _centre(face)) < _side(face) / 2 for face in faces)


def _overlaps(face: Sighting, faces: list[Sighting]) -> bool:
    """Whether it is one of them again, a part of one, or several heads taken for one."""
    holds_another = any(_is_taken(_centre(other), [face]) for other in faces)
    return holds_another or _is_taken(_centre(face), faces)


# MERGED: Crops of the faces that YuNet finds, offline.


def find_main_face(finder: Finder, content: bytes | Image.Image) -> tuple[Sighting, Aligned]:
    def decode(ratio_for: Callable[[tuple[int, int]], float]) -> Decoded:
        if isinstance(content, Image.Image):
            return Decoded(framed(content), 1)
        image, ratio = images.decode_reduced(content, ratio_for)
        return Decoded(framed(image), ratio)

    photo = decode(lambda sides: search_ratio(NUMPY, np.array(sides)))
    face = finder.main_face(photo)
    if not face.found:
        raise images.NoFace("no face found")
    return face, finder.aligned(photo, face, lambda ratio: decode(lambda _: ratio).pixels)


def crop_main_face(detector: bytes, size: int, content: bytes | Image.Image) -> Crop:
    return _crop(*find_main_face(finder_for(detector, size), content))


def crop_every_face(detector: bytes, size: int, image: Image.Image) -> list[Crop]:
    finder, photo = finder_for(detector, size), Decoded(framed(image), 1.0)
    return [
        _crop(face, finder.aligned(photo, face, lambda _: photo.pixels))
        for face in every_face(finder, photo)
    ]


def _crop(face: Sighting, aligned: Aligned) -> Crop:
    shortfalls = tuple(itertools.compress(quality.LEAST, quality.shortfalls(aligned.quality)))
    return Crop(aligned.crop, tuple(face.box.tolist()), bool(face.several_faces), shortfalls)
