"""A photo as a program holds it."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from lface_tf.formats import images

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
