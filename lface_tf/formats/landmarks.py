"""Five points for each image: the eyes, the nose and the corners of the mouth."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from lface_tf.errors import LfaceError
from lface_tf.formats.folder import rfw_files
from lface_tf.formats.paths import PathIndex, clean_path, is_image_name
from lface_tf.formats.text import content_lines, line_error, split_fields, to_number

_FURTHEST = 1e6


def read_landmarks(path: Path, known: Sequence[str]) -> np.ndarray:
    """(images, 5, 2) as x and y, with NaN for an image of `known` that has no line.

    `path` is a file, or RFW's folder, which has a file for each race.
    """
    index, points = PathIndex(known), np.full((len(known), 5, 2), np.nan, np.float32)
    files = rfw_files(path, "lmk") if path.is_dir() else [path]
    if not files:
        raise LfaceError(f"{path} is a folder, but not RFW's: it has no txts/<Race>/*_lmk.txt.")
    for file in files:
        race = "" if file == path else file.parent.name
        for number, name, values in _lines(file):
            parts = clean_path(name).split("/")
            found = index.find("/".join([race, *parts[-2:]]) if race else name)
            if found is None:
                continue
            if not np.isnan(points[found]).all():
                raise line_error(file, number, f"{name} has landmarks on an earlier line too.")
            points[found] = values.reshape(5, 2)
    if np.isnan(points).all():
        raise LfaceError(f"{path} has landmarks for none of the images, such as {known[0]}.")
    return points


def _lines(path: Path) -> Iterator[tuple[int, str, np.ndarray]]:
    width = 0
    for number, line in content_lines(path):
        fields = split_fields(line)
        if len(fields) < 11:  # A tab after the path, and spaces between the numbers.
            fields = line.split()
        values = [to_number(field) for field in fields]
        is_row = re.search(r"[/\\]", line) or any(map(is_image_name, fields))
        if not width and not is_row and (len(values) < 10 or None in values[-10:]):
            continue  # A title, a count or a header.
        count = next((n for n, value in enumerate(values[::-1]) if value is None), 0)
        # RFW has a label between the path and the points.
        if count not in (10, 11) or count != (width or count):
            raise line_error(
                path,
                number,
                f"expected a path and {width or 10} numbers such as 98.5; got {line[:200]!r}.",
            )
        width = count
        points = np.array(values[-10:], np.float64)
        if np.abs(points).max() > _FURTHEST:
            raise line_error(path, number, "a point lies far outside any image.")
        yield number, " ".join(fields[:-count]), points
