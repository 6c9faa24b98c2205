"""Reads tables as people and spreadsheets save them, and writes CSV that stays text."""

from __future__ import annotations

import csv
import dataclasses
import io
import itertools
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lface_tf.errors import LfaceError, some_of
from lface_tf.formats.folders import is_image_name
from lface_tf.formats.lines import (
    content_lines,
    is_comment,
    is_number,
    line_error,
    raw_lines,
    split_fields,
    to_number,
)

_FLAGS: dict[str | float, bool] = {
    **dict.fromkeys((1, "true", "yes", "y", "t"), True),
    **dict.fromkeys((0, -1, "false", "no", "n", "f"), False),
}
# A header, or the first row, is looked for in this many lines.
HEADER_WITHIN = 50
# What FairFace, Kaggle's CelebA and others call the column of paths.
PATH_KEYS = ("path", "file", "filename", "file_name", "image", "image_id")


def column_key(name: str) -> str:
    """A column's name without its letter case or spacing."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


@dataclasses.dataclass(frozen=True)
class Table:
    """The cells of a table as text, with errors that name the file and the line.

    Attributes:
        names: each column's name as it was written, by its `column_key`.
        cells: each column's stripped cells, by its `column_key`.
        lines: each row's line in the file.
    """

    path: Path
    names: dict[str, str]
    cells: dict[str, list[str]]
    lines: list[int]

    def error(self, row: int, problem: str) -> LfaceError:
        return line_error(self.path, self.lines[row], problem)

    def filled(self, key: str) -> list[str]:
        """The cells of a column in which none may be empty."""
        cells = self.cells[key]
        if "" in cells:
            raise self.error(cells.index(""), f"'{self.names[key]}' is empty.")
        return cells

    def renamed(self, key: str, new: str) -> Table:
        names = {new if old == key else old: name for old, name in self.names.items()}
        return Table(
            self.path, names, dict(zip(names, self.cells.values(), strict=True)), self.lines
        )

    def without(self, rows: Collection[int]) -> Table:
        kept = [row for row in range(len(self.lines)) if row not in rows]
        cells = {key: [column[row] for row in kept] for key, column in self.cells.items()}
        return dataclasses.replace(self, cells=cells, lines=[self.lines[row] for row in kept])

    def numbers(self, key: str) -> np.ndarray:
        values = {cell: to_number(cell) for cell in set(self.cells[key])}
        # One plain decimal comma settles what 1,234 means in the rest of the column.
        if any("," in cell and value is not None for cell, value in values.items()):
            values = {cell: to_number(cell.replace(",", ".")) for cell in values}
        wanted = "a finite number such as 0.75, with no thousands separator"
        return np.array(self._parsed(key, values, wanted), np.float64)

    def flags(self, key: str) -> np.ndarray:
        values = {cell: to_flag(cell) for cell in set(self.cells[key])}
        return np.array(self._parsed(key, values, "1 or 0, yes or no, or true or false"), bool)

    def counts(self, key: str) -> list[int]:
        numbers = self.numbers(key)
        if (bad := (numbers < 0) | (numbers != numbers.round())).any():
            raise self.error(int(bad.argmax()), f"'{self.names[key]}' must be a whole number.")
        return [*map(int, numbers)]

    def _parsed(self, key: str, values: Mapping[str, Any], wanted: str) -> list[Any]:
        parsed = [values[cell] for cell in self.cells[key]]
        if None in values.values():
            row = parsed.index(None)
            got = self.cells[key][row]
            raise self.error(row, f"'{self.names[key]}' must be {wanted}; got {got!r:.200}.")
        return parsed


def to_flag(cell: str) -> bool | None:
    """Reads 1, 0 or −1, however it is written, or a word for yes or no. Anything else is None."""
    number = to_number(cell.replace(",", "."))
    return _FLAGS.get(cell.casefold() if number is None else number)


# Files with a header


def read_table(path: Path, *layouts: Sequence[str]) -> Table:
    """Reads the table whose header has every column of one of `layouts`."""
    found = find_header(path, *layouts)
    if found is None:
        wanted = ", or ".join(" and ".join(f"'{key}'" for key in keys) for keys in layouts)
        raise LfaceError(f"{path} has no header row with the columns {wanted}.")
    skipped, separator = found
    lines = itertools.islice(raw_lines(path), skipped, None)
    header = _cells(next(lines), separator)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    skipped += 1
    if header[0] == "#" and "imagenum" in header:  # In lfw_attributes.txt, "#" has no column.
        del header[0]
    keys = _keys(path, skipped, header)
    width = max(index for index, key in enumerate(keys) if key) + 1
    columns: list[list[str]] = [[] for _ in range(width)]
    numbers = []
    try:
        for row in reader:
            row, number = [cell.strip() for cell in row], skipped + reader.line_num
            if not any(row) or row == header or (is_comment(row[0]) and not any(row[1:])):
                continue
            if len(row) < width or any(row[width:]):
                raise line_error(path, number, f"expected {width} fields, found {len(row)}.")
            if any("\n" in cell for cell in row):
                raise line_error(path, number, "a field spans lines; is a quote left open?")
            numbers.append(number)
            for column, cell in zip(columns, row, strict=False):
                column.append(sys.intern(cell))
    except csv.Error as error:
        raise line_error(path, skipped + reader.line_num, f"{error}.") from None
    if not numbers:
        raise LfaceError(f"{path} has a header but no rows.")
    return Table(
        path,
        {key: name for key, name in zip(keys, header, strict=True) if key},
        {key: column for key, column in zip(keys, columns, strict=False) if key},
        numbers,
    )


def find_header(path: Path, *layouts: Sequence[str]) -> tuple[int, str] | None:
    """The index and separator of the first line that has every column of one layout."""
    for index, line in enumerate(itertools.islice(raw_lines(path), HEADER_WITHIN)):
        for separator in ",;\t|":
            if any(map({*map(column_key, _cells(line, separator))}.issuperset, layouts)):
                return index, separator
    return None


def _cells(header: str, separator: str) -> list[str]:
    cells = next(csv.reader([header[:100_000]], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _keys(path: Path, line: int, header: Sequence[str]) -> list[str]:
    keys = [column_key(name) for name in header]
    for key, count in Counter(filter(None, keys)).items():
        if count > 1:
            raise line_error(path, line, f"the column '{key}' appears twice.")
    return keys


# Files with no header


def read_columns(path: Path, names: Sequence[str], opens_row: Callable[[str], bool]) -> Table:
    """Reads a file with no header as these columns. `opens_row` tests a row's first field."""
    first = first_row(path, opens_row)
    if first is None:
        raise LfaceError(f"{path} has no rows of {some_of(names)}.")
    keys = _keys(path, first[0] - 1, names)
    columns, numbers = [list[str]() for _ in keys], []
    for number, line in content_lines(path):
        if number < first[0] and _is_title(split_fields(line), len(keys)):
            continue
        fields = _fields(line, opens_row)
        if len(fields) != len(keys) or not opens_row(fields[0]):
            raise line_error(path, number, f"expected {some_of(names)}; got {line!r:.200}.")
        numbers.append(number)
        for column, cell in zip(columns, fields, strict=True):
            column.append(sys.intern(cell))
    named = dict(zip(keys, names, strict=True))
    return Table(path, named, dict(zip(keys, columns, strict=True)), numbers)


def first_row(path: Path, opens_row: Callable[[str], bool]) -> tuple[int, list[str]] | None:
    """In a file with no header, the line and the fields of the first row below any titles."""
    for number, line in itertools.islice(content_lines(path), HEADER_WITHIN):
        if (fields := _fields(line, opens_row)) and opens_row(fields[0]):
            return number, fields
    return None


def _is_title(fields: list[str], width: int) -> bool:
    """A line that is as wide as a row, and ends as one does, is a damaged row."""
    return len(fields) != width or not (is_number(fields[-1]) or is_image_name(fields[-1]))


def _fields(line: str, opens_row: Callable[[str], bool]) -> list[str]:
    """Where spaces separate, a comma may be a decimal one, and a name may hold spaces."""
    fields, words = split_fields(line), line.split()
    if fields and opens_row(fields[0]) and (len(fields) > 1 or len(words) < 2):
        return fields
    words = [word.strip('"') for word in line.rstrip(",;").split()]
    end = next((n + 1 for n, word in enumerate(words) if opens_row(word)), 0)
    return [" ".join(words[:end]), *words[end:]] if end else fields


# Writing


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    """CSV in which text that a spreadsheet would run as a formula starts with an apostrophe."""
    return "".join(map(_csv_line, rows))


def _csv_line(row: Sequence[object]) -> str:
    # The writer quotes a carriage return only where its line ending has one.
    csv.writer(out := io.StringIO(), lineterminator="\r\n").writerow(map(_not_a_formula, row))
    return out.getvalue()[:-2] + "\n"


def _not_a_formula(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    cell = cell.encode(errors="backslashreplace").decode()
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
