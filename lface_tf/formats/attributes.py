"""Reads groups of images from LFW's, CelebA's or FairFace's labels, or any CSV of labels."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from lface_tf.errors import LfaceError, some_of
from lface_tf.formats.folders import (
    PathIndex,
    clean_path,
    is_image_name,
    last_name,
    lfw_path,
    loose_name,
    person_of,
)
from lface_tf.formats.lines import (
    content_lines,
    is_missing,
    is_number,
    label_key,
    split_fields,
    to_count,
    to_number,
)
from lface_tf.formats.tables import (
    PATH_KEYS,
    Table,
    column_key,
    find_header,
    first_row,
    read_columns,
    read_table,
    to_flag,
)

MAX_GROUPS = 500
_KEYS = ("path", "person", "imagenum")
# A number in a form that is not read, such as (0.75) or 0.75-, is an error and not a category.
_NUMBER_LIKE = re.compile(r"[-+(]?[\d.,]+[-)%]?")


@dataclasses.dataclass(frozen=True)
class Attributes:
    """Which images have which labels. Every array is a mask over the images.

    Attributes:
        groups: the members of each group, by its name.
        described: the images that have a row at all.
        columns: each column's values: its groups, and for a yes-or-no column "not <name>" too.
        missing: for each column that has any, the images whose cell is empty, NA or the like.
    """

    groups: dict[str, np.ndarray]
    described: np.ndarray
    missing: dict[str, np.ndarray]
    columns: dict[str, dict[str, np.ndarray]]


def read_attributes(
    path: Path, images: Sequence[str], chosen: Sequence[str] = (), people: Sequence[str] = ()
) -> Attributes:
    """Reads the `chosen` columns, or all of them, for these images. Rows name a path or a person.

    `people` has each image's person, where that is not the folder that holds the image.
    """
    table = _read_labels(path)
    subjects = table.cells["path" if "path" in table.cells else "person"]
    if label_key(subjects[-1]) in ("total", "totals", "sum") and len(subjects) > 1:
        table = table.without([len(subjects) - 1])
    if table.cells.keys() & {"path", "imagenum"}:
        rows = _rows_by_path(table, images)
    else:
        rows = _rows_by_person(table, people or [*map(person_of, images)])
    described = rows >= 0
    if not described.any():
        raise table.error(
            0, f"no row matches an image: compare {subjects[0]!r} with {images[0]!r}."
        )
    keys = [key for key in table.cells if key not in _KEYS]
    if unknown := [name for name in chosen if column_key(name) not in keys]:
        raise LfaceError(
            f"`groups`: {path} has no column {some_of([repr(name) for name in unknown])}. "
            f"It has {some_of([table.names[key] for key in keys], 80)}."
        )
    used = [*dict.fromkeys(map(column_key, chosen))] or keys
    signed = "imagenum" in table.cells or any(_has_negative_score(table.cells[k]) for k in keys)
    return _attributes(table, used, signed, rows)


def attributes_of(columns: Mapping[str, Sequence[str]], origin: str) -> Attributes:
    """Reads columns that a program holds by the same rules as a file. Errors count rows from 1."""
    cells = {name: [cell.strip() for cell in column] for name, column in columns.items()}
    rows = np.arange(max(map(len, cells.values()), default=0))
    table = Table(Path(origin), {name: name for name in cells}, cells, (rows + 1).tolist())
    return _attributes(table, list(cells), any(map(_has_negative_score, cells.values())), rows)


def categories(cells: Sequence[str], what: str) -> dict[str, np.ndarray]:
    """A mask for each value, however it is typed. A missing value is in none."""
    spellings: dict[str, str] = {}
    keys = {cell: label_key(cell) for cell in dict.fromkeys(cells) if not is_missing(cell)}
    for cell, key in keys.items():
        spellings.setdefault(key, cell)
    if len(spellings) > MAX_GROUPS:
        raise LfaceError(
            f"{what} has {len(spellings):,} different values, past the limit of {MAX_GROUPS} "
            "groups. Merge them, or choose other columns with `groups`."
        )
    numbers = {key: number for number, key in enumerate(sorted(spellings))}
    codes = np.array([numbers[keys[cell]] if cell in keys else -1 for cell in cells], np.int16)
    return {spellings[key]: codes == number for key, number in numbers.items()}


# Reading the file


def _read_labels(path: Path) -> Table:
    if find_header(path, ["path"], ["person"]):
        return read_table(path, ["path"], ["person"])
    if key := next((key for key in PATH_KEYS if find_header(path, [key])), None):
        return read_table(path, [key]).renamed(key, "path")
    if first := first_row(path, is_image_name):
        above = [split_fields(line) for number, line in content_lines(path) if number < first[0]]
        if above and not any(map(is_number, above[-1])) and len(above[-1]) < len(first[1]):
            return _read_celeba(path, above)
    raise LfaceError(
        f"{path} has no header row with the column 'path', 'file' or 'person', nor, as CelebA's "
        "has, one with a name for each column after the first."
    )


def _read_celeba(path: Path, above: list[list[str]]) -> Table:
    """CelebA's header is a count of the rows, and then the names of every column but the first."""
    table = read_columns(path, ["path", *above[-1]], is_image_name)
    promised = to_count("".join(above[-2])) if len(above) > 1 else None
    if promised not in (None, len(table.lines)):
        raise LfaceError(
            f"{path}: the count promises {promised:,} rows, and there are {len(table.lines):,}. "
            "If the file is whole, correct or remove its count."
        )
    return table


# Matching its rows to the images


def _rows_by_path(table: Table, images: Sequence[str]) -> np.ndarray:
    if "path" in table.cells:
        paths = table.filled("path")
    else:
        numbered = zip(table.filled("person"), table.numbers("imagenum"), strict=True)
        paths = [lfw_path(person, int(number)) for person, number in numbered]
    index, rows = PathIndex(images), np.full(len(images), -1)
    for row, path in enumerate(paths):
        if (image := index.find(path)) is not None:
            _assign_row(table, rows, [image], row, path)
    return rows


def _rows_by_person(table: Table, people: Sequence[str]) -> np.ndarray:
    exact, loose = defaultdict(list), defaultdict(list)
    for image, person in enumerate(people):
        exact[person].append(image)
        for name in {person, last_name(person)}:
            loose[_person_key(name)].append(image)
    rows = np.full(len(people), -1)
    for row, person in enumerate(table.filled("person")):
        found = exact.get(clean_path(person)) or loose.get(_person_key(clean_path(person)), [])
        if len(folders := sorted({people[image] for image in found})) > 1:
            raise table.error(row, f"{person!r} could be any of {some_of(folders)}.")
        _assign_row(table, rows, found, row, person)
    return rows


def _person_key(name: str) -> str:
    """Spreadsheets drop the leading zeros of a numeric name."""
    return name.lstrip("0") if name.isdecimal() else loose_name(name)


def _assign_row(table: Table, rows: np.ndarray, images: list[int], row: int, name: str) -> None:
    if images and rows[images[0]] >= 0:
        raise table.error(row, f"{name} is already on line {table.lines[rows[images[0]]]}.")
    rows[images] = row


# Turning its columns into groups


def _attributes(table: Table, keys: list[str], signed: bool, rows: np.ndarray) -> Attributes:
    """`rows` has each image's row of the table, or -1 if it has none.

    `signed` says that the table holds a classifier's scores, in which above zero means yes.
    """
    described, found = rows >= 0, _groups(table, keys, signed)
    groups = {name: mask[rows] & described for name, (_, _, mask) in found.items()}
    missing: dict[str, np.ndarray] = {}
    for key in keys:
        if marks := {*filter(is_missing, set(table.cells[key]))}:
            mask = np.array([cell in marks for cell in table.cells[key]])[rows] & described
            missing |= {table.names[key]: mask} if mask.any() else {}
    columns: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for name, (column, value, _) in found.items():
        columns[column][name] = groups[name]
        if not value:
            noes = ~groups[name] & described & ~missing.get(column, ~described)
            label = f"{name}=0" if f"not {name}" in groups else f"not {name}"
            # A column with no "no" at all lists its members, and leaves the others out or blank.
            columns[column][label] = noes if noes.any() else ~groups[name]
    return Attributes(groups, described, missing, dict(columns))


def _groups(table: Table, keys: list[str], signed: bool) -> dict[str, tuple[str, str, np.ndarray]]:
    """Each group's column, value and rows. A yes-or-no column's value is empty."""
    found = []
    for key in keys:
        found += [
            (table.names[key], *group) for group in _column_groups(table, key, signed).items()
        ]
        if len(found) > MAX_GROUPS:
            break
    if not 0 < len(found) <= MAX_GROUPS:
        raise LfaceError(
            f"{table.path} gives {'too many' if found else 'no'} groups, and 1 to {MAX_GROUPS} are "
            "needed. Choose columns with `groups`."
        )
    plain = [value or column for column, value, _ in found]
    groups = {}
    for column, value, mask in found:
        unclear = value and (plain.count(value) > 1 or to_number(value) is not None)
        groups[f"{column}={value}" if unclear else value or column] = column, value, mask
    return groups


def _has_negative_score(cells: list[str]) -> bool:
    values = (to_number(cell) for cell in set(cells) if cell.startswith(("-", "−")))
    return any(value not in (None, 0, -1) for value in values)


def _column_groups(table: Table, key: str, signed: bool) -> dict[str, np.ndarray]:
    """A mask over the rows for each value. A yes-or-no column has one mask, under an empty name."""
    name, cells = table.names[key], table.cells[key]
    marks = {*filter(is_missing, set(cells))}
    known = {cell: count for cell, count in Counter(cells).items() if cell not in marks}
    flags = {cell: to_flag(cell) for cell in known if "," not in cell}
    if {"m", "M"} & known.keys():  # F beside M is not "false".
        flags |= {"f": None, "F": None}
    words = {cell for cell in known if flags.get(cell) is not None}
    odd = {cell for cell in known.keys() - words if to_number(cell) is None}
    odd = {cell for cell in odd if not _NUMBER_LIKE.fullmatch(cell)}
    if 2 * sum(known[cell] for cell in odd) >= sum(known.values()):
        return categories(cells, f"{table.path}: '{name}'")
    if words == known.keys():
        return {"": np.array([flags.get(cell) for cell in cells], bool)}
    if odd and any(to_number(cell) is None for cell in words):
        row = next(row for row, cell in enumerate(cells) if cell in odd)
        raise table.error(row, f"'{name}' must be yes, no or empty; got {cells[row]!r}.")
    filled = ["0" if cell in marks else cell for cell in cells]
    values = dataclasses.replace(table, cells={key: filled}).numbers(key)
    whole = (values == values.round()).all()
    if (values < 0).any() or (signed and not whole) or set(values) <= {0, 1}:
        return {"": values > 0}
    if not whole:
        raise table.error(
            int(np.argmax(values != values.round())),
            f"'{name}' has fractions and no negative value, so it is unclear who is in the group. "
            "Write 0 or 1, or leave the column out with `groups`.",
        )
    codes = ["" if cell in marks else f"{v:.0f}" for cell, v in zip(cells, values, strict=True)]
    return categories(codes, f"{table.path}: '{name}'")
