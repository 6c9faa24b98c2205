"""Turns a photo, as a file of any common kind or as a program holds it, into upright RGB.

A photo that cannot be used raises `BadImage`, whose `status` says why.
"""

from __future__ import annotations

import contextlib
import importlib.util
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from lface_tf.errors import LfaceError

_Name = str | os.PathLike
_Bytes = bytes | bytearray | memoryview
# The Python interface takes any of these as a photo.
Photo = _Name | _Bytes | IO[bytes] | Image.Image | np.ndarray
# `hold_photo` leaves a file that is still to be read, a file's bytes, or an upright RGB image.
HeldPhoto = Path | bytes | Image.Image
# An image in a record file is made of these byte ranges, each given as (start, length).
Spans = tuple[tuple[int, int], ...]

# These statuses say what became of a photo, in Python, in stored files and in an export.
OK, NO_FACE, LOW_QUALITY = "ok", "no_face", "low_quality"
UNREADABLE, TOO_LARGE = "unreadable", "too_large"
# The photo has a larger face than the one that was taken, so it is unclear who is meant.
SEVERAL_FACES = "several_faces"

MAX_PIXELS = 80_000_000
MAX_SIDE = 32_768
MAX_BYTES = 256 * 2**20
# The formats are listed, because some of Pillow's other readers start external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")
_HEIC = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_TOO_MANY_PIXELS = f"more than {MAX_PIXELS:,} pixels"
_START_OF_SCAN, _END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"
_JPEG_START = b"\xff\xd8\xff"
# These turn an image upright, for each EXIF orientation.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT, 3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM, 5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270, 7: Image.Transpose.TRANSVERSE, 8: Image.Transpose.ROTATE_90,
}  # fmt: skip
# This finds a JPEG's markers. The bytes that it leaves out are part of the compressed pixels.
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")


def decode(data: bytes) -> Decoded:
    """Decodes an image file to upright RGB, or raises `BadImage`."""
    image = _open(data)
    rgb = upright_rgb(image)
    plain = (
        image.format == "JPEG"
        and image.mode in ("RGB", "L")
        and _orientation(image) not in _TRANSPOSES
        and _is_well_formed(data, progressive="progressive" in image.info)
    )
    return Decoded(rgb, plain)


class Decoded(NamedTuple):
    """An RGB image. `plain_jpeg` says that its file is a JPEG that every decoder reads alike."""

    image: Image.Image
    plain_jpeg: bool


def decode_reduced(
    data: bytes, ratio_for: Callable[[tuple[int, int]], float]
) -> tuple[Image.Image, int]:
    """Returns the image at 1 / ratio of its size, and that ratio. This is much faster.

    `ratio_for` chooses 1, 2, 4 or 8 from a JPEG's two sides. Any other format has a ratio of 1.
    """
    image = _open(data)
    ratio = int(ratio_for(image.size)) if data.startswith(_JPEG_START) else 1
    if ratio > 1:
        image.draft(None, (image.width // ratio, image.height // ratio))
    return upright_rgb(image), ratio


def upright_rgb(image: Image.Image) -> Image.Image:
    """Returns 8-bit RGB, as a browser shows the image on a white page. It may be `image` itself."""
    _check_size(*image.size)
    with _as_bad_image():
        image.load()
        _check_depth(image)
        transpose = _TRANSPOSES.get(_orientation(image))
        rgb = _over_white(image)
        if transpose is None:
            return rgb
        rgb = rgb.transpose(transpose)
        rgb.info.clear()
        return rgb


def read_file(path: Path) -> bytes:
    try:
        _check_length(path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise BadImage(f"cannot be read: {error.strerror}") from None
    except BadImage:
        raise
    except ValueError:  # The path has a NUL, or a character that cannot be encoded.
        raise BadImage("cannot be read: not a possible path") from None


def read_spans(file: BinaryIO, spans: Spans, limit: int | None = None) -> bytes:
    """Reads and joins byte ranges of a file, taking at most `limit` bytes of each."""
    parts = []
    for start, length in spans:
        file.seek(start)
        parts.append(file.read(min(length, limit or length)))
    return b"".join(parts)


def _check_length(length: int) -> None:
    if length > MAX_BYTES:
        raise TooLarge(f"larger than {MAX_BYTES >> 20} MiB")


def resize(image: Image.Image, size: int) -> Image.Image:
    """Stretches an image to a square. `faces.served.resize` gives the very same pixels."""
    # The width goes first. In one call, the rounding would vary with Pillow's version.
    narrowed = image.resize((size, image.height), Image.Resampling.BILINEAR)
    return narrowed.resize((size, size), Image.Resampling.BILINEAR)


def encode_jpeg(image: Image.Image) -> bytes:
    """Encodes an image at a quality of 95, and keeps its colours at their full resolution."""
    out = io.BytesIO()
    image.save(out, "JPEG", quality=95, subsampling=0)
    return out.getvalue()


def encode_png(image: Image.Image, software: str = "") -> bytes:
    """Encodes an image without its metadata. `software` marks the file as ours."""
    out, text = io.BytesIO(), PngImagePlugin.PngInfo()
    if software:
        text.add_text("Software", software)
    image.info.clear()
    image.save(out, "PNG", compress_level=1, pnginfo=text)
    return out.getvalue()


class Failure(NamedTuple):
    """Says why a photo has no embedding: `status` is for programs, and `reason` for people."""

    status: str
    reason: str


class BadImage(LfaceError):
    """An image that cannot be used. The message is the reason, without the file's name."""

    status = UNREADABLE

    @property
    def failure(self) -> Failure:
        return Failure(self.status, str(self))


class TooLarge(BadImage):
    """An image past a limit on its size."""

    status = TOO_LARGE


class NoFace(BadImage):
    """An image that could be read, but in which no face was found."""

    status = NO_FACE


def is_one_photo(photos: object) -> bool:
    """Returns whether the argument is meant as one photo, and not as a list or array of them."""
    if isinstance(photos, np.ndarray) and photos.dtype.kind not in "USO":
        return photos.ndim < 3 or _has_channels_last(photos) or _has_channels_first(photos)
    is_file = isinstance(photos, _Name | _Bytes) or hasattr(photos, "read")
    return is_file or not isinstance(photos, Iterable)


def hold_photo(photo: Photo) -> HeldPhoto:
    """Takes hold of a photo, so that its owner may close or reuse it while another thread works.

    It raises `BadImage` for anything that is wrong with the photo.
    """
    if isinstance(photo, _Name):
        return Path(os.fsdecode(photo))
    if isinstance(photo, _Bytes):
        return bytes(photo)
    if isinstance(photo, np.ndarray):
        return upright_rgb(_image_of(photo))
    if isinstance(photo, Image.Image):
        upright = upright_rgb(photo)
        return upright.copy() if upright is photo else upright
    if hasattr(photo, "read"):
        return _content_of(photo)
    raise BadImage(f"a {type(photo).__name__}, not a path, a file, an image or an array")


def read_photo(photo: HeldPhoto) -> bytes | Image.Image:
    """Returns the bytes of a photo's file, or its image if it has no file."""
    return read_file(photo) if isinstance(photo, Path) else photo


def decode_photo(photo: HeldPhoto) -> Image.Image:
    """Returns the photo as upright RGB, at its full size."""
    content = read_photo(photo)
    return decode_reduced(content, lambda _: 1)[0] if isinstance(content, bytes) else content


def whole_pixels(pixels: np.ndarray) -> np.ndarray:
    """Converts pixels to uint8. It refuses floats from 0 to 1, which would come out black."""
    if pixels.dtype == np.uint8 or not pixels.size:
        return pixels.astype(np.uint8, copy=False)
    if pixels.dtype.kind not in "fiu" or not (pixels.min() >= 0 and 1 < pixels.max() <= 255):
        raise BadImage(f"pixels of {pixels.dtype} that do not run from 0 to 255")
    return pixels.astype(np.uint8)


def _open(data: bytes) -> Image.Image:
    _check_length(len(data))
    if not data:
        raise BadImage("empty file")
    with _as_bad_image():
        is_heic = data[4:12] in _HEIC and b"avif" not in data[: int.from_bytes(data[:4])]
        image = _open_heic(data) if is_heic else Image.open(io.BytesIO(data), formats=_FORMATS)
    _check_size(*image.size)
    return image


def _open_heic(data: bytes) -> Image.Image:
    if not importlib.util.find_spec("pillow_heif"):
        raise BadImage("a HEIC image, which needs the 'heic' extra: pip install '.[heic]'")
    import pillow_heif

    file = pillow_heif.open_heif(data)
    _check_size(*file.size)
    return file.to_pillow()


@contextlib.contextmanager
def _as_bad_image() -> Iterator[None]:
    """Turns whatever Pillow raises into a `BadImage` with a plain reason."""
    try:
        yield
    except BadImage:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise TooLarge(_TOO_MANY_PIXELS) from None
    except MemoryError:
        raise TooLarge("too large for the memory that is free") from None
    except UnidentifiedImageError:
        raise BadImage(f"not an image that can be read ({', '.join(_FORMATS)}, HEIC)") from None
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        raise BadImage("truncated or damaged image") from error


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise TooLarge(_TOO_MANY_PIXELS)
    if max(width, height) > MAX_SIDE:
        raise TooLarge(f"more than {MAX_SIDE:,} pixels on a side")
    if not width * height:
        raise BadImage("an image with no pixels")


def _check_depth(image: Image.Image) -> None:
    """Refuses an image that does not say which value is white, since it would come out black."""
    if image.mode == "F" or (image.mode == "I" and image.format not in ("PNG", "PPM")):
        raise BadImage("float, signed or 32-bit samples; save it with 8 or 16 bits")
    if image.mode.startswith("I") and 0 < np.asarray(image).max() < 2**12:
        raise BadImage("16-bit samples that use 12 bits or fewer; save it with 8 bits")


def _orientation(image: Image.Image) -> int:
    """Reads the orientation from the EXIF block alone, as a browser and the served graph do.

    Pillow's own function would also take it from XMP, and from ImageMagick's text in a PNG. A TIFF
    needs none, since Pillow turns it upright as it loads it.
    """
    if "exif" not in image.info:
        return 1
    exif = Image.Exif()
    with contextlib.suppress(Exception):  # A damaged block says nothing, and spoils no pixel.
        exif.load(image.info["exif"])
        return int(exif.get(ExifTags.Base.Orientation, 1))
    return 1


def _over_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # This is 16-bit grey, which `convert` would clip to white.
        samples = np.asarray(image)
        grey = np.where(samples == image.info.get("transparency"), 255, samples >> 8)
        image = Image.fromarray(grey.clip(0, 255).astype(np.uint8))
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    page, layer = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    page.paste(layer, mask=layer)
    return page


def _is_well_formed(jpeg: bytes, *, progressive: bool) -> bool:
    """Returns whether a JPEG is sound up to its last marker.

    Pillow stops once it has every row. TensorFlow reads on, and fails on any damage after that.
    """
    position, scanned = 2, False
    while (marker := _MARKER.search(jpeg, position)) and marker[0] != _END_OF_IMAGE:
        if scanned and not progressive:
            return False
        scanned |= marker[0] == _START_OF_SCAN
        position = marker.end() + int.from_bytes(jpeg[marker.end() : marker.end() + 2])
    return scanned and bool(marker)


def _has_channels_last(array: np.ndarray) -> bool:
    return array.ndim == 3 and array.shape[2] <= 4


def _has_channels_first(array: np.ndarray) -> bool:
    return array.ndim == 3 and len(array) in (3, 4)


def _image_of(array: np.ndarray) -> Image.Image:
    if not (array.size and (array.ndim == 2 or _has_channels_last(array))):
        cure = "; put its channels last, or list grey photos" * _has_channels_first(array)
        raise BadImage(f"an array of shape {array.shape}, not (height, width, 3){cure}")
    pixels = whole_pixels(array)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _content_of(file: Any) -> bytes:
    """Reads a file from its start, as Pillow does: one that was just written stands at its end."""
    content = bytearray()
    try:
        if getattr(file, "seekable", bool)():
            file.seek(0)
        while len(content) <= MAX_BYTES and (part := file.read(1 << 24)):
            content += part
    except (TypeError, UnicodeError):
        raise BadImage("a file that does not give bytes; open it with 'rb'") from None
    except (OSError, ValueError) as error:
        raise BadImage(f"cannot be read: {error}") from None
    return bytes(content)
