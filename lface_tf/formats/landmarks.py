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
        lines = list(_lines(file))
        _refuse_label_as_coordinate(file, lines)
        for number, name, values in lines:
            parts = clean_path(name).split("/")
            found = index.find("/".join([race, *parts[-2:]]) if race else name)
            if found is None:
                continue
            if not np.isnan(points[found]).all():
                raise line_error(file, number, f"{name} has landmarks on an earlier line too.")
            points[found] = values[-10:].reshape(5, 2)
    if np.isnan(points).all():
        raise LfaceError(f"{path} has landmarks for none of the images, such as {known[0]}.")
    return points


def _refuse_label_as_coordinate(path: Path, lines: list[tuple[int, str, np.ndarray]]) -> None:
    """RFW's lines with their last coordinate lost have ten numbers too, but the first is whole."""
    numbers = np.array([values for _, _, values in lines])
    if not lines or numbers.shape[1] != 10:
        return
    whole = (numbers == numbers.round()).all(axis=0)
    # On a line or two of another file, the first coordinate may be whole by chance.
    telling = len(lines) > 2 or path.name.lower().endswith("_lmk.txt")
    if whole[0] and not whole[1:].any() and telling:
        raise line_error(
            path,
            lines[0][0],
            "every line has a whole number, like RFW's label, and only nine coordinates after it. "
            "Is a column empty or missing?",
        )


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
        numbers = np.array(values[-count:], np.float64)
        if np.abs(numbers[-10:]).max() > _FURTHEST:
            raise line_error(path, number, "a point lies far outside any image.")
        yield number, " ".join(fields[:-count]), numbers
