"""A photo as a program holds it."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

from lface_tf.formats import images

Photo = str | os.PathLike | bytes | bytearray | memoryview | Image.Image | np.ndarray


def is_one_photo(photos: object) -> bool:
    """Whether it is a photo, as opposed to a list or an array of them."""
    if isinstance(photos, np.ndarray):
        return photos.ndim == 2 or (photos.ndim == 3 and photos.shape[2] <= 4)
    return isinstance(photos, Photo)


def open_photo(photo: Photo) -> Image.Image:
    """Upright RGB. Whatever is wrong with it is a `BadImage`."""
    if isinstance(photo, str | os.PathLike):
        photo = images.read_file(Path(os.fsdecode(photo)))
    if isinstance(photo, bytes | bytearray | memoryview):
        return images.decode(bytes(photo)).image
    if isinstance(photo, np.ndarray):
        if not (photo.size and is_one_photo(photo)):
            raise images.BadImage(f"an array of shape {photo.shape}, not (height, width, 3)")
        pixels = whole_pixels(photo)
        photo = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    if not isinstance(photo, Image.Image):
        raise images.BadImage(f"a {type(photo).__name__}, not a path, bytes, an image or an array")
    return images.upright_rgb(photo)


def whole_pixels(pixels: np.ndarray) -> np.ndarray:
    """As uint8. Floats from 0 to 1, or scaled for a network, would be read as black."""
    if pixels.dtype == np.uint8 or not pixels.size:
        return pixels.astype(np.uint8, copy=False)
    if pixels.dtype.kind not in "fiu" or not (pixels.min() >= 0 and 1 < pixels.max() <= 255):
        raise images.BadImage(f"pixels of {pixels.dtype} that do not run from 0 to 255")
    return pixels.astype(np.uint8)
