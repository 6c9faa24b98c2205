"""Runs the finder on NumPy, Pillow and ONNX Runtime, with no TensorFlow."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from lface_tf.faces.cells import grid, joined
from lface_tf.faces.finder import Finder
from lface_tf.formats.onnx_schema import proto
from lface_tf.onnx_session import Session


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
