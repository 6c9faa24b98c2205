"""Runs the finder on NumPy, Pillow and ONNX Runtime, with no TensorFlow."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from PIL import Image

from lface_tf.faces.cells import joined
from lface_tf.faces.finder import Finder
from lface_tf.onnx_session import Session


class NumPyOps:
    """NumPy, with what `served.GraphOps` has beside it. Pixels are a `framed` image."""

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    def complex(self, x: Any, y: Any = 0) -> Any:
        return np.float32(x) + np.complex64(1j) * np.float32(y)

    def floats(self, values: Any) -> Any:
        return np.float32(values)

    def nearest(self, value: float) -> int:
        return round(value)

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

    def sides(self, pixels: Image.Image) -> tuple[int, int]:
        return pixels.width - 2, pixels.height - 2

    def sample(
        self, pixels: Image.Image, corner: Any, step: Any, size: int, samples: int
    ) -> np.ndarray:
        """`size` pixels a side from `corner`, each the mean of `samples`², `step` apart."""
        matrix = step.real, -step.imag, corner.real + 1, step.imag, step.real, corner.imag + 1
        shape = (int(size * samples),) * 2
        sampled = pixels.transform(shape, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
        return np.asarray(sampled.reduce(int(samples)))


NUMPY = NumPyOps()


def framed(image: Image.Image) -> Image.Image:
    """In a black frame of one pixel, so that Pillow fades its edges as TensorFlow does."""
    return image.crop((-1, -1, image.width + 1, image.height + 1))


@functools.lru_cache(maxsize=4)
def finder_for(detector: bytes, size: int) -> Finder:
    model = onnx.load_model_from_string(detector)
    # The file declares one size of image, though the network takes any.
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    session, names = Session(model.SerializeToString()), [out.name for out in model.graph.output]

    def network(views: np.ndarray) -> np.ndarray:
        planes = views[..., ::-1].transpose(0, 3, 1, 2).astype("f4", order="C")
        return joined(NUMPY, dict(zip(names, session.run(planes), strict=True)), len(views))

    return Finder(NUMPY, network, size)
