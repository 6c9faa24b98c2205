"""Groups of images, from `lfw_attributes.txt` or a CSV by path or by person."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lface_tf.errors import LfaceError, some_of
from lface_tf.formats.paths import PathIndex, clean_path, lfw_path, loose_name, person_of
from lface_tf.formats.table import NO, YES, Table, column_key, read_table
from lface_tf.formats.text import label_key, to_number

MAX_GROUPS = 500
_KEYS = ("path", "person", "imagenum")
_UNKNOWN = frozenset({"", "na", "n/a", "#n/a", "?"})
# Numbers in a form that is not read, such as (0.75) or 0.75-. They are errors, not categories.
_NUMBER_LIKE = re.compile(r"[-+(]?[\d.,]+[-)%]?")


@dataclasses.dataclass(frozen=True)
class Attributes:
    """Masks over the images: of each group, and of those that have a row at all."""

    groups: dict[str, np.ndarray]
    described: np.ndarray


def read_attributes(
    path: Path, images: Sequence[str], chosen: Sequence[str] = (), people: Sequence[str] = ()
) -> Attributes:
    """`people` has each image's person, where that is not the folder that holds it."""
    table = read_table(path, ["path"], ["person"])
    last = table.cells["path" if "path" in table.cells else "person"][-1]
    if label_key(last) in ("total", "totals", "sum") and len(table.lines) > 1:
        cells = {key: column[:-1] for key, column in table.cells.items()}
        table = dataclasses.replace(table, cells=cells, lines=table.lines[:-1])
    by_path = table.cells.keys() & {"path", "imagenum"}
    people = people or [*map(person_of, images)]
    rows = _rows_by_path(table, images) if by_path else _rows_by_person(table, people)
    if (rows < 0).all():
        example = table.cells["path" if "path" in table.cells else "person"][0]
        raise table.error(0, f"no row matches an image: compare {example!r} with {images[0]!r}.")
    keys = [key for key in table.cells if key not in _KEYS]
    if unknown := [name for name in chosen if column_key(name) not in keys]:
        raise LfaceError(
            f"--groups: {path} has no column {some_of([repr(name) for name in unknown])}. "
            f"It has {some_of([table.names[key] for key in keys], 80)}."
        )
    signed = "imagenum" in table.cells or any(_has_negative_score(table.cells[k]) for k in keys)
    found = [
        (table.names[key], value, mask)
        for key in (dict.fromkeys(map(column_key, chosen)) or keys)
        for value, mask in _column_groups(table, key, signed).items()
    ]
    if not 0 < len(found) <= MAX_GROUPS:
        raise LfaceError(
            f"{path} gives {len(found):,} groups, and 1 to {MAX_GROUPS} are needed. "
            "Choose columns with --groups."
        )
    plain = [value or column for column, value, _ in found]
    groups = {}
    for column, value, mask in found:
        unclear = value and (plain.count(value) > 1 or to_number(value) is not None)
        groups[f"{column}={value}" if unclear else value or column] = mask[rows] & (rows >= 0)
    return Attributes(groups, rows >= 0)


def categories(cells: Sequence[str], what: str) -> dict[str, np.ndarray]:
    """A mask for each value, however it is typed. An empty cell is in none."""
    spellings: dict[str, str] = {}
    keys = {cell: label_key(cell) for cell in dict.fromkeys(cells)}
    for cell, key in keys.items():
        spellings.setdefault(key, cell)
    spellings.pop("", None)
    if len(spellings) > MAX_GROUPS:
        raise LfaceError(
            f"{what} has {len(spellings):,} different values, past the limit of {MAX_GROUPS} "
            "groups. Merge them, or choose other columns with --groups."
        )
    numbers = {key: number for number, key in enumerate(sorted(spellings))}
    codes = np.array([numbers.get(keys[cell], -1) for cell in cells], np.int16)
    return {spellings[key]: codes == number for key, number in numbers.items()}


def _has_negative_score(cells: list[str]) -> bool:
    values = (to_number(cell) for cell in set(cells) if cell.startswith(("-", "−")))
    return any(value not in (None, 0, -1) for value in values)


def _column_groups(table: Table, key: str, signed: bool) -> dict[str, np.ndarray]:
    """Masks over rows by value. A binary column has one, whose value is empty."""
    name, cells = table.names[key], [cell.casefold() for cell in table.cells[key]]
    known = [cell for cell in cells if cell not in _UNKNOWN]
    words = (YES | NO) - {"f"} if "m" in known else YES | NO  # F beside M is not "false".
    odd = {cell for cell in set(known) - words if to_number(cell) is None}
    odd = {cell for cell in odd if not _NUMBER_LIKE.fullmatch(cell)}
    if 2 * sum(cell in odd for cell in known) >= len(known) > 0:
        return categories(table.cells[key], f"{table.path}: '{name}'")
    if words.issuperset(known):
        return {"": np.array([cell in YES for cell in cells])}
    if odd and any(cell in words and to_number(cell) is None for cell in known):
        row = next(row for row, cell in enumerate(cells) if cell in odd)
        raise table.error(row, f"'{name}' must be yes, no or empty; got {table.cells[key][row]!r}.")
    filled = ["0" if cell.casefold() in _UNKNOWN else cell for cell in table.cells[key]]
    values = dataclasses.replace(table, cells={key: filled}).numbers(key)
    whole = (values == values.round()).all()
    if (values < 0).any() or (signed and not whole) or set(values) <= {0, 1}:
        return {"": values > 0}
    if not whole:
        raise table.error(
            int(np.argmax(values != values.round())),
            f"'{name}' has fractions and no negative value, so it is unclear who is in the group. "
            "Write 0 or 1, or leave the column out with --groups.",
        )
    codes = ["" if cell in _UNKNOWN else f"{v:.0f}" for cell, v in zip(cells, values, strict=True)]
    return categories(codes, f"{table.path}: '{name}'")


def _rows_by_path(table: Table, images: Sequence[str]) -> np.ndarray:
    if "path" in table.cells:
        paths = table.filled("path")
    else:
        numbered = zip(table.filled("person"), table.numbers("imagenum"), strict=True)
        paths = [lfw_path(person, int(number)) for person, number in numbered]
    index, rows = PathIndex(images), np.full(len(images), -1)
    for row, path in enumerate(paths):
        if (image := index.find(path)) is not None:
            _claim(table, rows, [image], row, path)
    return rows


def _rows_by_person(table: Table, people: Sequence[str]) -> np.ndarray:
    exact, loose = defaultdict(list), defaultdict(list)
    for image, person in enumerate(people):
        exact[person].append(image)
        for name in {person, person.rpartition("/")[2]}:
            loose[_person_key(name)].append(image)
    rows = np.full(len(people), -1)
    for row, person in enumerate(table.filled("person")):
        found = exact.get(clean_path(person)) or loose.get(_person_key(clean_path(person)), [])
        if len(folders := sorted({people[image] for image in found})) > 1:
            raise table.error(row, f"{person!r} could be any of {some_of(folders)}.")
        _claim(table, rows, found, row, person)
    return rows


def _person_key(name: str) -> str:
    """Spreadsheets drop the leading zeros of a numeric name."""
    return name.lstrip("0") if name.isdecimal() else loose_name(name)


def _claim(table: Table, rows: np.ndarray, images: list[int], row: int, name: str) -> None:
    if images and rows[images[0]] >= 0:
        raise table.error(row, f"{name} is already on line {table.lines[rows[images[0]]]}.")
    rows[images] = row
