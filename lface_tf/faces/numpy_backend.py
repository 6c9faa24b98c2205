"""Runs `detect.FaceFinder` on NumPy, Pillow and ONNX Runtime, with no TensorFlow."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from lface_tf.faces.align import ReducedPhoto
from lface_tf.faces.detect import (
    MIN_SCORE,
    SEARCHES,
    Aligned,
    DetectedFace,
    FaceFinder,
    distinct_faces,
    grid,
    join_outputs,
    search_ratio,
)
from lface_tf.formats import images

# The last search for every face is at the photo's own size, up to `_FINEST` pixels. Its side is
# rounded up to a multiple of `_MULTIPLE`.
_FINEST, _MULTIPLE = 2048, 64
_MAX_CELLS = 4096


@functools.lru_cache(maxsize=4)
def finder_for(detector: bytes, size: int) -> FaceFinder:
    """Returns a finder that runs YuNet's graph, `detector`, on ONNX Runtime."""
    # A model that has no detector still uses `IMAGE_OPS`, and need not wait for ONNX Runtime.
    from lface_tf.formats.networks import proto
    from lface_tf.onnx_session import Session

    model = proto.ModelProto.FromString(detector)
    # The file declares one size of image, though the network takes any.
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    session, names = Session(model.SerializeToString()), [out.name for out in model.graph.output]

    def network(views: np.ndarray) -> np.ndarray:
        planes = views.transpose(0, 3, 1, 2)[:, ::-1].astype("f4", order="C")
        return join_outputs(
            IMAGE_OPS, dict(zip(names, session.run(planes), strict=True)), len(views)
        )

    return FaceFinder(IMAGE_OPS, network, size)


def find_main_face(
    finder: FaceFinder, content: bytes | Image.Image
) -> tuple[DetectedFace, Aligned]:
    """Finds and aligns the main face of a file's bytes or an image, or raises `NoFace`."""

    def decode(ratio_for: Callable[[tuple[int, int]], float]) -> ReducedPhoto:
        if isinstance(content, Image.Image):
            return ReducedPhoto(with_black_border(content), 1)
        image, ratio = images.decode_reduced(content, ratio_for)
        return ReducedPhoto(with_black_border(image), ratio)

    photo = decode(lambda sides: search_ratio(IMAGE_OPS, np.array(sides)))
    face = finder.main_face(photo)
    if not face.found:
        raise images.NoFace("no face found")
    return face, finder.aligned(photo, face, lambda ratio: decode(lambda _: ratio).pixels)


def find_every_face(finder: FaceFinder, image: Image.Image) -> list[tuple[DetectedFace, Aligned]]:
    """Finds and aligns all the faces, the largest first. An export has no such search."""
    photo = ReducedPhoto(with_black_border(image), 1.0)
    return [
        (face, finder.aligned(photo, face, lambda _: photo.pixels))
        for face in _search_every_scale(finder, photo)
    ]


def with_black_border(image: Image.Image) -> Image.Image:
    """Adds a border of one pixel, so that Pillow fades an image's edges as TensorFlow does."""
    return image.crop((-1, -1, image.width + 1, image.height + 1))


def _search_every_scale(finder: FaceFinder, photo: ReducedPhoto) -> list[DetectedFace]:
    """Finds candidates in views of every size, and confirms each in a close view."""
    middle, longer = finder.extent(photo)
    finest = min(_FINEST, _MULTIPLE * math.ceil(longer / _MULTIPLE))
    coarse = SEARCHES[:-1]
    candidates: list[tuple[float, complex, float]] = []
    for side in [*coarse, finest] if finest > coarse[-1] else coarse:
        cells = finder.look(photo, middle, longer / side, side, side in coarse)
        candidates += zip(*distinct_faces(IMAGE_OPS, cells, _MAX_CELLS), strict=True)
    faces: list[DetectedFace] = []
    for score, centre, side in sorted(candidates, key=lambda candidate: -candidate[0]):
        if score > MIN_SCORE and not _is_taken(centre, faces):
            face = finder.average_cells(finder.look_closely(photo, centre, side), centre, side)
            if face.found and not _overlaps(face, faces):
                faces.append(face)
    return sorted(faces, key=lambda face: -_side(face))


def _overlaps(face: DetectedFace, faces: list[DetectedFace]) -> bool:
    """Returns whether `face` repeats one of `faces`, is part of one, or holds one."""
    holds_another = any(_is_taken(_centre(other), [face]) for other in faces)
    return holds_another or _is_taken(_centre(face), faces)


def _is_taken(point: complex, faces: list[DetectedFace]) -> bool:
    return any(abs(point - _centre(face)) < _side(face) / 2 for face in faces)


def _centre(face: DetectedFace) -> complex:
    return complex(*(face.box[:2] + face.box[2:] / 2))


def _side(face: DetectedFace) -> float:
    return float(np.sqrt(face.box[2] * face.box[3]))


class NumPyOps:
    """The array operations that `detect` is written in, on NumPy. `served.GraphOps` is its twin.

    Any other name is NumPy's own function. A photo's pixels come from `with_black_border`. The
    arrays are small, so Python's numbers and NumPy's lowest-level calls are used for speed.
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

    @functools.lru_cache(maxsize=8)  # noqa: B019  # The only instance lives as long as the process.
    def grid(self, side: int) -> tuple[np.ndarray, np.ndarray]:
        return grid(self, side)

    def sides(self, pixels: Image.Image) -> tuple[int, int]:
        return pixels.width - 2, pixels.height - 2

    def sample(
        self, pixels: Image.Image, corner: Any, step: Any, size: int, samples: int
    ) -> np.ndarray:
        """Samples a square of `size` pixels from `corner`. Each averages `samples`² points."""
        matrix = step.real, -step.imag, corner.real + 1, step.imag, step.real, corner.imag + 1
        shape = (int(size * samples),) * 2
        sampled = pixels.transform(shape, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
        return np.asarray(sampled.reduce(samples) if samples > 1 else sampled)


IMAGE_OPS = NumPyOps()
