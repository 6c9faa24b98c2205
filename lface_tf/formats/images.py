"""Turns an image file of any common kind into upright RGB."""

import io
import warnings
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from lface_tf.errors import LfaceError

MAX_PIXELS = 80_000_000
MAX_BYTES = 256 * 2**20
# Named, because some of Pillow's other readers start external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_TOO_LARGE = f"more than {MAX_PIXELS:,} pixels"
# How the reasons begin that blame the finding of the face, and not the file.
NO_FACE = "no face"


class BadImage(LfaceError):
    """An image that cannot be used. The message is the reason alone."""


class Decoded(NamedTuple):
    """An RGB image, and whether its file is a JPEG that every decoder reads as that image."""

    image: Image.Image
    plain_jpeg: bool


def decode(data: bytes) -> Decoded:
    if not data:
        raise BadImage("empty file")
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.load()
            upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
            plain = upright and image.format == "JPEG" and image.mode in ("RGB", "L")
            if not upright:
                ImageOps.exif_transpose(image, in_place=True)
            return Decoded(_rgb(image), plain)
    except Image.DecompressionBombError:
        raise BadImage(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise BadImage(f"not an image that can be read ({', '.join(_FORMATS)})") from None
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        raise BadImage("truncated or damaged image") from error


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    return image if image.mode == "RGB" else image.convert("RGB")


def resize(image: Image.Image, size: int) -> Image.Image:
    """Stretches to a square. `faces.resizing` does the same inside a graph, bit for bit."""
    # Width first. In one call, the order and so the rounding would depend on Pillow's version.
    narrowed = image.resize((size, image.height), Image.Resampling.BILINEAR)
    return narrowed.resize((size, size), Image.Resampling.BILINEAR)


def encode_png(image: Image.Image) -> bytes:
    out = io.BytesIO()
    image.info.clear()
    image.save(out, "PNG", compress_level=1)
    return out.getvalue()
