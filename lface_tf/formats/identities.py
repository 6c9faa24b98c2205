"""Lists of images and their people: a CSV, or CelebA's `identity_CelebA.txt`."""

import itertools
import os
import unicodedata
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from lface_tf.errors import LfaceError, some_of
from lface_tf.formats.paths import is_image_name
from lface_tf.formats.table import (
    PATH_KEYS,
    Table,
    find_header,
    first_row,
    read_columns,
    read_table,
)
from lface_tf.formats.text import is_missing, label_key

_CELEBA = "identity_CelebA.txt"


class Identities(NamedTuple):
    """The folder that the paths start from, each path's person, and what is listed in vain."""

    folder: Path
    people: dict[str, str]
    left_out: dict[str, str]


def read_identities(path: Path, folder: Path | None = None) -> Identities:
    """A table's other columns are never read.

    Paths start from `folder`, else from the list. Bare names may be in one folder beside it.
    """
    table = _read(path)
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
        # Quoted, so that a slash in a name is not taken for a folder above the person.
        people[name] = person.replace("/", "%2F")
    if folder and not folder.is_dir():
        raise LfaceError(f"`images`: {folder} is not a folder.")
    folder = folder or (path.parent if any("/" in name for name in names) else _home(path, rows))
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
        if path.is_file() and (folder or 0 < len(_homes(path, is_image_name)) < 4):
            return path
    return None


def _read(path: Path) -> Table:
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


def _home(path: Path, names: Collection[str]) -> Path:
    homes = _homes(path, names.__contains__)
    if len(homes) > 1 and homes[0] != path.parent:
        raise LfaceError(f"The images of {path} are in {some_of(homes)}. Choose one with `images`.")
    return homes[0] if homes else path.parent


def _homes(path: Path, is_listed: Callable[[str], bool]) -> list[Path]:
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
