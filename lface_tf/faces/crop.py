"""A face as a network takes it."""

from typing import NamedTuple

import numpy as np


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
