"""A sheet of faces, so that a person can see who is in a group."""

import io
import math
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageOps

from lface_tf.errors import LfaceError
from lface_tf.formats.images import BadImage, decode, read_file
from lface_tf.recognition.model import LoadedModel

_SIDE, _COLUMNS, _MARGIN = 96, 8, 0.15


def draw_sheet(folder: Path, model: LoadedModel | None, align: str, paths: Sequence[str]) -> bytes:
    """As a JPEG. Without a model to find the faces, it shows the whole photos."""
    files = [folder / path for path in paths]
    boxes = model.embed_photos(files, align).boxes if model else None
    rows = math.ceil(len(files) / _COLUMNS)
    sheet = Image.new("RGB", (_COLUMNS * _SIDE, rows * _SIDE), "white")
    for place, file in enumerate(files):
        try:
            photo = decode(read_file(file)).image
        except BadImage as error:
            raise LfaceError(f"`show_faces` needs {file}: {error}.") from None
        if boxes is not None and boxes[place].any():
            photo = _around(photo, *boxes[place])
        row, column = divmod(place, _COLUMNS)
        sheet.paste(
            ImageOps.pad(photo, (_SIDE, _SIDE), color="white"), (column * _SIDE, row * _SIDE)
        )
    encoded = io.BytesIO()
    sheet.save(encoded, "JPEG", quality=85)
    return encoded.getvalue()


def _around(photo: Image.Image, x: float, y: float, width: float, height: float) -> Image.Image:
    margin = _MARGIN * max(width, height)
    left, top = max(0, x - margin), max(0, y - margin)
    right, bottom = min(photo.width, x + width + margin), min(photo.height, y + height + margin)
    return photo.crop((left, top, right, bottom))
