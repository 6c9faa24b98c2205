"""Turns an image file of any common kind into upright RGB."""

import contextlib
import importlib.util
import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from lface_tf.errors import LfaceError

# MERGED: What became of a photo, in the codes that the Python interface, files and an export share.


OK, NO_FACE, LOW_QUALITY = "ok", "no_face", "low_quality"
UNREADABLE, TOO_LARGE = "unreadable", "too_large"
# A gallery's answer where the largest face is not the one that was taken.
SEVERAL_FACES = "several_faces"
# The offset of a photo that is not ok, whose vector is zero. No score with it can be a match.
NO_MATCH = 100.0

# Release 0.2 stored a reason with no code. These are the ways in which its reasons began.
_STORED_REASONS = {
    "no face good enough": LOW_QUALITY,
    "no face": NO_FACE,
    "more than": TOO_LARGE,
    "too large": TOO_LARGE,
    "larger than": TOO_LARGE,
}


class Failure(NamedTuple):
    """Why a photo has no embedding: a code for programs, and a reason for people."""

    status: str
    reason: str

    @property
    def missed_face(self) -> bool:
        """Whether the file was sound, and it was the face that failed."""
        return self.status in (NO_FACE, LOW_QUALITY)

    @classmethod
    def of_stored_reason(cls, reason: str) -> "Failure":
        """For a file that release 0.2 wrote, and for nothing else."""
        codes = (code for start, code in _STORED_REASONS.items() if reason.startswith(start))
        return cls(next(codes, UNREADABLE), reason)


# MERGED: Turns an image file of any common kind into upright RGB.


MAX_PIXELS = 80_000_000
MAX_SIDE = 32_768
MAX_BYTES = 256 * 2**20
# Named, because some of Pillow's other readers start external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")
_HEIC = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_TOO_MANY_PIXELS = f"more than {MAX_PIXELS:,} pixels"
_START_OF_SCAN, _END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"
_JPEG_START = b"\xff\xd8\xff"
# What rights each EXIF orientation.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT, 3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM, 5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270, 7: Image.Transpose.TRANSVERSE, 8: Image.Transpose.ROTATE_90,
}  # fmt: skip
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # Within a scan, these others are its data.


class BadImage(LfaceError):
    """An image that cannot be used. The message is the reason alone, and `status` the code."""

    status = UNREADABLE

    @property
    def failure(self) -> Failure:
        return Failure(self.status, str(self))


class TooLarge(BadImage):
    """An image past a limit on its size."""

    status = TOO_LARGE


class NoFace(BadImage):
    """A sound image in which no face was found."""

    status = NO_FACE


class Decoded(NamedTuple):
    """An RGB image, and whether its file is a JPEG that every decoder reads as that image."""

    image: Image.Image
    plain_jpeg: bool


def read_file(path: Path) -> bytes:
    try:
        check_length(path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise BadImage(f"cannot be read: {error.strerror}") from None
    except BadImage:
        raise
    except ValueError:  # A NUL, or a character that the file system cannot encode.
        raise BadImage("cannot be read: not a possible path") from None


def check_length(length: int) -> None:
    if length > MAX_BYTES:
        raise TooLarge(f"larger than {MAX_BYTES >> 20} MiB")


def decode(data: bytes) -> Decoded:
    image = _open(data)
    rgb = upright_rgb(image)
    plain = (
        image.format == "JPEG"
        and image.mode in ("RGB", "L")
        and _orientation(image) not in _TRANSPOSES
        and _is_well_formed(data, progressive="progressive" in image.info)
    )
    return Decoded(rgb, plain)


def decode_reduced(
    data: bytes, ratio_for: Callable[[tuple[int, int]], float]
) -> tuple[Image.Image, int]:
    """`decode`'s image, and its ratio: what `ratio_for` makes of a JPEG's sides, and otherwise 1.

    A JPEG is decoded much faster when it is reduced by 2, 4 or 8.
    """
    image = _open(data)
    ratio = int(ratio_for(image.size)) if data.startswith(_JPEG_START) else 1
    if ratio > 1:
        image.draft(None, (image.width // ratio, image.height // ratio))
    return upright_rgb(image), ratio


def _open(data: bytes) -> Image.Image:
    check_length(len(data))
    if not data:
        raise BadImage("empty file")
    with _as_bad_image():
        is_heic = data[4:12] in _HEIC and b"avif" not in data[: int.from_bytes(data[:4])]
        image = _open_heic(data) if is_heic else Image.open(io.BytesIO(data), formats=_FORMATS)
    _check_size(*image.size)
    return image


def upright_rgb(image: Image.Image) -> Image.Image:
    """8-bit RGB as a browser shows it on a white page. It is itself if it is so already."""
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


def _over_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white.
        samples = np.asarray(image)
        grey = np.where(samples == image.info.get("transparency"), 255, samples >> 8)
        image = Image.fromarray(grey.clip(0, 255).astype(np.uint8))
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    page, layer = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    page.paste(layer, mask=layer)
    return page


@contextlib.contextmanager
def _as_bad_image() -> Iterator[None]:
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


def _open_heic(data: bytes) -> Image.Image:
    if not importlib.util.find_spec("pillow_heif"):
        raise BadImage("a HEIC image, which needs the 'heic' extra: pip install '.[heic]'")
    import pillow_heif

    file = pillow_heif.open_heif(data)
    _check_size(*file.size)
    return file.to_pillow()


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise TooLarge(_TOO_MANY_PIXELS)
    if max(width, height) > MAX_SIDE:
        raise TooLarge(f"more than {MAX_SIDE:,} pixels on a side")
    if not width * height:
        raise BadImage("an image with no pixels")


def _check_depth(image: Image.Image) -> None:
    """Refuses samples whose white is unknown: they would come out black."""
    if image.mode == "F" or (image.mode == "I" and image.format not in ("PNG", "PPM")):
        raise BadImage("float, signed or 32-bit samples; save it with 8 or 16 bits")
    if image.mode.startswith("I") and 0 < np.asarray(image).max() < 2**12:
        raise BadImage("16-bit samples that use 12 bits or fewer; save it with 8 bits")


def _is_well_formed(jpeg: bytes, *, progressive: bool) -> bool:
    """Pillow stops once it has every row. TensorFlow reads on, and fails on any damage after."""
    position, scanned = 2, False
    while (marker := _MARKER.search(jpeg, position)) and marker[0] != _END_OF_IMAGE:
        if scanned and not progressive:
            return False
        scanned |= marker[0] == _START_OF_SCAN
        position = marker.end() + int.from_bytes(jpeg[marker.end() : marker.end() + 2])
    return scanned and bool(marker)


def _orientation(image: Image.Image) -> int:
    """From the EXIF block alone, as in a browser and in the served graph.

    Pillow would also take it from XMP, and from ImageMagick's text in a PNG. It rights a TIFF
    as it loads it.
    """
    if "exif" not in image.info:
        return 1
    exif = Image.Exif()
    with contextlib.suppress(Exception):  # A damaged block says nothing, and spoils no pixel.
        exif.load(image.info["exif"])
        return int(exif.get(ExifTags.Base.Orientation, 1))
    return 1


def resize(image: Image.Image, size: int) -> Image.Image:
    """Stretches to a square. `faces.resizing` does the same inside a graph, bit for bit."""
    # Width first. In one call, the order and so the rounding would depend on Pillow's version.
    narrowed = image.resize((size, image.height), Image.Resampling.BILINEAR)
    return narrowed.resize((size, size), Image.Resampling.BILINEAR)


def encode_png(image: Image.Image, software: str = "") -> bytes:
    out, text = io.BytesIO(), PngImagePlugin.PngInfo()
    if software:
        text.add_text("Software", software)
    image.info.clear()
    image.save(out, "PNG", compress_level=1, pnginfo=text)
    return out.getvalue()
