"""Lists with a line for each image: a choice of images, their landmarks, or their people."""

from __future__ import annotations

import itertools
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np

from lface_tf.errors import LfaceError, some_of
from lface_tf.formats.folders import (
    PathIndex,
    clean_path,
    escaped,
    is_image_name,
    lfw_path,
    rfw_files,
)
from lface_tf.formats.lines import (
    content_lines,
    is_missing,
    label_key,
    line_error,
    split_fields,
    to_count,
    to_number,
)
from lface_tf.formats.tables import (
    PATH_KEYS,
    Table,
    find_header,
    first_row,
    read_columns,
    read_table,
)

# A line of UTF-8 text cannot hold these characters, or would lose them on being read.
_AWKWARD = re.compile(r'[\x00-\x1f\\\udc80-\udcff]|[\s,;"]\Z')
# A list for the wrong folder is refused after this many missing images, without reading on.
_MISSING_COUNTED = 10_000
_LARGEST_COORDINATE = 1e6
_CELEBA = "identity_CelebA.txt"


# A choice of images: a list of paths, or an LFW people file


def subset_text(paths: Iterable[str]) -> str:
    """Writes a list that `select_subset` reads back, whatever the files are called."""
    return "".join(f"./{escaped(path, _AWKWARD)}\n" for path in paths)


def select_subset(path: Path, known: Sequence[str]) -> list[int]:
    """The sorted indices in `known` of the images that the file names."""
    index, chosen, missing = PathIndex(known), dict[int, int](), list[tuple[int, str]]()
    for number, name in _listed_paths(path):
        spellings = (name, unquote(name, errors="surrogateescape"))
        exact = [row for row in map(index.exactly, spellings) if row is not None]
        found = exact[0] if exact else index.find(name)
        if found is None:
            missing.append((number, name))
        elif found in chosen:
            raise line_error(path, number, f"{name} is already on line {chosen[found]}.")
        else:
            chosen[found] = number
        if len(missing) == _MISSING_COUNTED:
            break
    if missing:
        number, name = missing[0]
        count = f"{len(missing):,}{' or more' * (len(missing) == _MISSING_COUNTED)}"
        raise line_error(
            path, number, f"{name!r} is not among the images ({count} missing in all)."
        )
    if not chosen:
        raise LfaceError(f"{path} names no images.")
    return sorted(chosen)


def _listed_paths(path: Path) -> Iterator[tuple[int, str]]:
    is_plain = next(content_lines(path), (0, ""))[1].startswith("./")
    if not is_plain and (key := next((k for k in PATH_KEYS if find_header(path, [k])), None)):
        table = read_table(path, [key])
        yield from zip(table.lines, table.filled(key), strict=True)
        return
    for number, line in content_lines(path):
        fields = split_fields(line)
        if len(fields) == 1 and fields[0].isdecimal():  # A people file counts each fold's people.
            continue
        if len(fields) == 2 and (count := to_count(fields[1])) is not None and "/" not in fields[0]:
            if is_image_name(fields[0]):
                raise line_error(path, number, "expected a path, or a name and its image count.")
            yield from ((number, lfw_path(fields[0], n + 1)) for n in range(count))
        else:
            yield number, line.rstrip(",;").strip('"')


# Landmarks: the eyes, the nose and the corners of the mouth


def read_landmarks(path: Path, known: Sequence[str]) -> np.ndarray:
    """Returns x and y with shape (images, 5, 2), and NaN for an image of `known` that has no line.

    `path` is a file, or RFW's folder, which has a file for each race.
    """
    index, points = PathIndex(known), np.full((len(known), 5, 2), np.nan, np.float32)
    files = rfw_files(path, "lmk") if path.is_dir() else [path]
    if not files:
        raise LfaceError(f"{path} is a folder, but not RFW's: it has no txts/<Race>/*_lmk.txt.")
    for file in files:
        race = "" if file == path else file.parent.name
        lines = list(_landmark_lines(file))
        _refuse_lost_column(file, lines)
        coordinates = _coordinate_columns([values for _, _, values in lines])
        for number, name, values in lines:
            if np.abs(values[coordinates]).max() > _LARGEST_COORDINATE:
                raise line_error(file, number, "a point lies far outside any image.")
            parts = clean_path(name).split("/")
            found = index.find("/".join([race, *parts[-2:]]) if race else name)
            if found is None:
                continue
            if not np.isnan(points[found]).all():
                raise line_error(file, number, f"{name} has landmarks on an earlier line too.")
            points[found] = values[coordinates].reshape(5, 2)
    if np.isnan(points).all():
        raise LfaceError(f"{path} has landmarks for none of the images, such as {known[0]}.")
    return points


def _coordinate_columns(rows: list[np.ndarray]) -> slice:
    """If most rows end in a number from 0 to 1, that is IJB's score: no mouth is so high up."""
    scores = sum(len(row) == 11 and 0 <= row[-1] <= 1 < row[-2] for row in rows)
    return slice(0, 10) if 2 * scores > len(rows) else slice(-10, None)


def _refuse_lost_column(path: Path, lines: list[tuple[int, str, np.ndarray]]) -> None:
    """Refuses eleven columns that have lost one, and so would be read as ten coordinates."""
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
    if all(0 <= row[-1] <= 1 < row[-2] for row in numbers):
        raise line_error(
            path,
            lines[0][0],
            "every line ends in a number from 0 to 1, like IJB's score, and has only nine "
            "coordinates before it. Is a column empty or missing?",
        )


def _landmark_lines(path: Path) -> Iterator[tuple[int, str, np.ndarray]]:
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
        # RFW has a label before the points, and IJB has the detector's score after them.
        if count not in (10, 11) or count != (width or count):
            raise line_error(
                path,
                number,
                f"expected a path and {width or 10} numbers such as 98.5; got {line[:200]!r}.",
            )
        width = count
        numbers = np.array(values[-count:], np.float64)
        yield number, " ".join(fields[:-count]), numbers


# Each image's person: a CSV, or CelebA's list


class Identities(NamedTuple):
    """The folder that the paths start from, each path's person, and why others were left out."""

    folder: Path
    people: dict[str, str]
    left_out: dict[str, str]


def read_identities(path: Path, folder: Path | None = None) -> Identities:
    """Reads a list of images and their people. Other columns, such as a race, are never read.

    Paths start from `folder`, or else from the list's own folder. Bare file names may also be in
    one folder near the list.
    """
    table = _read_people(path)
    names = [Path(name.replace("\\", "/")).as_posix() for name in table.filled("path")]
    rows, spellings = dict[str, int](), dict[str, str]()
    people, left_out = {}, {}
    for row, (name, person) in enumerate(zip(names, table.filled("person"), strict=True)):
        if rows.setdefault(name, row) != row:
            raise table.error(row, f"{name} is already on line {table.lines[rows[name]]}.")
        # Na and Nan are also names, so only the capitals of R's NA count.
        if is_missing(person) and (person in ("NA", "nan", "NaN", "NULL") or not person.isalpha()):
            left_out[name] = "the list gives no person"
            continue
        if (spelling := spellings.setdefault(label_key(person), person)) != person:
            raise table.error(row, f"are {person!r} and {spelling!r} one person? Spell them alike.")
        # A slash in a name is escaped, so that it is not taken for a folder above the person.
        people[name] = person.replace("/", "%2F")
    if folder and not folder.is_dir():
        raise LfaceError(f"`images`: {folder} is not a folder.")
    folder = folder or (
        path.parent if any("/" in name for name in names) else _folder_of_images(path, rows)
    )
    for name in [name for name in people if not os.path.lexists(folder / name)]:
        # macOS and other systems write an accented letter in different ways.
        forms = {unicodedata.normalize(form, name) for form in ("NFC", "NFD")}
        person = people.pop(name)
        if found := [form for form in forms if form not in rows and os.path.lexists(folder / form)]:
            people[found[0]] = person
        else:
            left_out[name] = "listed, but not in the folder"
    if not people:
        raise LfaceError(
            f"No image of {path}, such as {names[0]}, has a person and is in {folder}. "
            "Say where they are with `images`."
        )
    return Identities(folder, people, left_out)


def find_celeba(root: Path, folder: Path | None = None) -> Path | None:
    """The list of a CelebA download, unless its images have been sorted into people's folders."""
    for path in (root / _CELEBA, root / "Anno" / _CELEBA):
        if path.is_file() and (folder or 0 < len(_folders_with_images(path, is_image_name)) < 4):
            return path
    return None


def _read_people(path: Path) -> Table:
    for key in PATH_KEYS:
        if find_header(path, [key, "person"]):
            return read_table(path, [key, "person"]).renamed(key, "path")
    first = first_row(path, is_image_name)
    # Under an unknown header, words in the second column could be anything, such as a race.
    if first and len(first[1]) == 2 and first[1][1].isdecimal():
        above = [] if first[0] == 1 else [find_header(path, [key]) for key in PATH_KEYS]
        if not any(above) or any(find_header(path, [key]) for key in ("identity", "label", "id")):
            return read_columns(path, ("path", "person"), is_image_name)
    raise LfaceError(
        f"{path} has no header row with the columns 'path' and 'person', and is not lines such as "
        "CelebA's `000001.jpg 2880`."
    )


def _folder_of_images(path: Path, names: Collection[str]) -> Path:
    homes = _folders_with_images(path, names.__contains__)
    if len(homes) > 1 and homes[0] != path.parent:
        raise LfaceError(f"The images of {path} are in {some_of(homes)}. Choose one with `images`.")
    return homes[0] if homes else path.parent


def _folders_with_images(path: Path, is_listed: Callable[[str], bool]) -> list[Path]:
    """The first few folders near the list that hold a listed file."""

    def search(folder: Path, depth: int) -> Iterator[Path]:
        with os.scandir(folder) as found:
            entries = [(entry.name, entry.is_dir()) for entry in found]
        if any(is_listed(name) for name, _ in entries):
            yield folder
        for name, is_folder in sorted(entries) if depth else ():
            if is_folder and not name.startswith(".") and os.access(folder / name, os.R_OK):
                yield from search(folder / name, depth - 1)

    root = path.parent.parent if path.parent.name == "Anno" else path.parent
    return list(itertools.islice(search(root, 2), 4))
