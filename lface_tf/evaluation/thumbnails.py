"""Tiny grey pictures of whole photos. They tell a copy whose embedding has drifted."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from lface_tf.faces.source_image import SourceImage
from lface_tf.formats.images import BadImage, decode_reduced
from lface_tf.metrics.templates import unit

_SIDE = 16
# A JPEG is decoded at no less than this, so that rounding its sides hardly shifts the picture.
_LEAST_DECODED = 100


def thumbnail(data: bytes) -> np.ndarray:
    """A unit vector. The dot product of two is the correlation of their pixels."""
    image, _ = decode_reduced(data, _reduction)
    small = image.convert("L").resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
    pixels = np.asarray(small, np.float64).reshape(1, -1)
    return np.asarray(unit(pixels - pixels.mean())[0])


def read_thumbnails(folder: Path, paths: Sequence[str]) -> np.ndarray:
    """Zeros for a photo that can no longer be read."""
    thumbnails = np.zeros((len(paths), _SIDE**2), np.float32)
    for row, path in enumerate(paths):
        try:
            thumbnails[row] = thumbnail(SourceImage(path, "", folder).read())
        except BadImage:
            continue
    return thumbnails


def _reduction(size: tuple[int, int]) -> int:
    return next((ratio for ratio in (8, 4, 2) if min(size) >= ratio * _LEAST_DECODED), 1)
