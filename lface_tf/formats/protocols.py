"""Verification protocols: LFW, CPLFW, CALFW, RFW, CFP, BFW, and files of pairs or of scores."""

import dataclasses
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
from lface_tf.formats.attributes import categories
from lface_tf.formats.folders import (
    PathIndex,
    clean_path,
    escaped,
    is_image_name,
    lfw_path,
    person_of,
    rfw_files,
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
from lface_tf.formats.text import (
    content_lines,
    is_missing,
    is_number,
    label_key,
    line_error,
    split_fields,
    to_count,
    to_number,
)

# MERGED: Verification protocols: LFW, CPLFW, CALFW, RFW, CFP, BFW, and files of pairs or of scores.


_PLAIN, _BFW = ("path_a", "path_b"), ("p1", "p2", "label")


@dataclasses.dataclass(frozen=True)
class PairList:
    """Pairs of images. A scores file with no paths has empty `first` and `second`.

    Attributes:
        places: each pair's file and line.
        folds: each pair's fold, where the protocol defines them.
        groups: the pairs of each group that the protocol itself defines.
        unscored: the places of a scores file's failures to acquire, which are not among the pairs.
        unscored_genuine: how many of those are of one person.
    """

    first: list[str]
    second: list[str]
    same: np.ndarray
    places: list[tuple[Path, int]]
    folds: np.ndarray | None = None
    groups: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    unscored: list[tuple[Path, int]] = dataclasses.field(default_factory=list)
    unscored_genuine: int = 0


def read_pairs(path: Path) -> PairList:
    if path.is_dir():
        return _read_cfp(path) or _read_rfw(path)
    if find_header(path, _PLAIN, _BFW):
        return _from_table(read_table(path, _PLAIN, _BFW))
    first = first_row(path, is_image_name)
    return _read_cplfw(path) if first and len(first[1]) == 2 else _read_lfw(path)


def read_scores(path: Path, column: str = "score") -> tuple[PairList, np.ndarray]:
    key = column_key(column)
    if (
        key == "score"
        and not find_header(path, ("same",), _BFW, ("score",))
        and first_row(path, is_number)
    ):
        return _read_bob(path)
    table = read_table(path, ("same",), _BFW)
    if key not in table.cells:
        raise LfaceError(
            f"{path} has no column '{column}'. Choose one with `score_column`: "
            f"{', '.join(table.names.values())}."
        )
    return _from_table(table), table.numbers(key)


def _read_bob(path: Path) -> tuple[PairList, np.ndarray]:
    """bob.measure's two columns. A score of nan is a failure to acquire."""
    table = read_columns(path, ("same", "score"), is_number)
    if not (same := table.flags("same")).any() or same.all() or _only_flags(table.cells["score"]):
        raise LfaceError(
            f"{path} has no header, and is not bob.measure's `-1 SCORE` and `1 SCORE`. "
            "Add a header row with the columns 'score' and 'same'."
        )
    failed = {row for row, cell in enumerate(table.cells["score"]) if is_missing(cell)}
    unscored = [(path, table.lines[row]) for row in sorted(failed)]
    table = table.without(failed)
    genuine = int(same[sorted(failed)].sum())
    pairs = dataclasses.replace(_from_table(table), unscored=unscored, unscored_genuine=genuine)
    return pairs, table.numbers("score")


def _only_flags(cells: list[str]) -> bool:
    return all(is_missing(cell) or to_flag(cell) is not None for cell in set(cells))


def _from_table(table: Table) -> PairList:
    is_bfw = set(_BFW) <= table.cells.keys()
    a, b, label = _BFW if is_bfw else (*_PLAIN, "same")
    if (a in table.cells) != (b in table.cells):
        raise LfaceError(f"{table.path} needs both '{a}' and '{b}', or neither.")
    first, second = (
        [*map(clean_path, table.filled(k))] if k in table.cells else [] for k in (a, b)
    )
    if label in table.cells:
        same = table.flags(label)
    elif "label" not in table.cells and all("/" in path for path in first + second):
        same = np.array([person_of(x) == person_of(y) for x, y in zip(first, second, strict=True)])
    else:
        raise LfaceError(
            f"{table.path} needs a column 'same', with 1 for one person and 0 for two."
        )
    names = table.cells.get("group", [])
    if is_bfw and {"att1", "att2"} <= table.cells.keys():
        both = zip(table.cells["att1"], table.cells["att2"], strict=True)
        names = [x if x.casefold() == y.casefold() else "" for x, y in both]
    folds = None
    if "fold" in table.cells:
        if marks := [*filter(is_missing, dict.fromkeys(table.cells["fold"]))]:
            raise table.error(table.cells["fold"].index(marks[0]), "the fold is missing.")
        folds = np.unique(table.cells["fold"], return_inverse=True)[1]
    places = [(table.path, line) for line in table.lines]
    return PairList(first, second, same, places, folds, categories(names, f"{table.path}: 'group'"))


def _read_lfw(path: Path, prefix: str = "") -> PairList:
    rows = [(number, split_fields(line)) for number, line in content_lines(path)]
    counts = None
    for index, (_, fields) in enumerate(rows):
        if _lfw_pair(fields):
            break
        if 0 < len(fields) <= 2 and None not in map(to_count, fields):
            counts, rows = [int(field) for field in fields], rows[index + 1 :]
            break
    first, second, same = [], [], []
    for number, fields in rows:
        pair = _lfw_pair(fields)
        if pair is None:
            raise line_error(
                path,
                number,
                "expected `name i j` or `name1 i name2 j`, or a CSV whose header has path_a, "
                "path_b and same.",
            )
        first.append(prefix + pair[0])
        second.append(prefix + pair[1])
        same.append(len(fields) == 3)
    if not rows:
        raise LfaceError(f"{path} holds no pairs.")
    folds = None
    if counts:
        per_fold = 2 * counts[-1]
        promised = per_fold * (counts[0] if len(counts) == 2 else 1)
        if len(rows) != promised:
            raise LfaceError(
                f"{path}: the header promises {promised:,} pairs, and there are {len(rows):,}. "
                "If the file is whole, correct or remove its header."
            )
        folds = np.arange(promised) // per_fold if promised > per_fold else None
    return PairList(first, second, np.array(same), [(path, number) for number, _ in rows], folds)


def _lfw_pair(fields: list[str]) -> tuple[str, str] | None:
    if len(fields) == 3:
        fields = [fields[0], fields[1], fields[0], fields[2]]
    elif len(fields) != 4 or fields[0] == fields[2]:
        return None
    if not all(field.isdecimal() and len(field) < 10 for field in fields[1::2]):
        return None
    return lfw_path(fields[0], int(fields[1])), lfw_path(fields[2], int(fields[3]))


def _read_cplfw(path: Path) -> PairList:
    """Two lines a pair. The label is 0 for two people; CALFW's others run from 1 to 10."""
    table = read_columns(path, ("image", "label"), is_image_name)
    names, same = [*map(clean_path, table.cells["image"])], table.numbers("label")
    if (same < 0).any():
        raise table.error(int(same.argmin()), "a label is 0 for two people, and above 0 for one.")
    same = same > 0
    if (differ := np.flatnonzero(same[:-1:2] != same[1::2])).size:
        raise table.error(2 * differ[0] + 1, "the two lines of this pair have different labels.")
    if len(names) % 2:
        raise table.error(-1, "a pair takes two lines, and this is the last. Is one missing?")
    return PairList(names[::2], names[1::2], same[::2], [(path, n) for n in table.lines[::2]])


def _read_cfp(folder: Path) -> PairList | None:
    """CFP's folder, or its `Protocol`, `Split`, `FF` or `FP`. Both kinds together are groups."""
    folder = folder.resolve()
    homes = (folder / "Protocol", folder, *folder.parents[:2])
    home = next((home for home in homes if (home / "Pair_list_F.txt").is_file()), None)
    folds = sorted((home or folder).glob("Split/F[FP]/[0-9]*"))
    folds = [fold for fold in folds if fold.is_relative_to(folder)]
    if home is None or not folds:
        return None
    images = {
        kind: _cfp_images(home / f"Pair_list_{kind}.txt")
        for kind in {"F", *(f.parent.name[1] for f in folds)}
    }
    parts = []
    for fold in folds:
        for name, same in (("same.txt", True), ("diff.txt", False)):
            table = read_columns(fold / name, ("first", "second"), is_number)
            sides = []
            for key, kind in zip(table.cells, fold.parent.name, strict=True):
                sides.append([images[kind].get(index, "") for index in table.counts(key)])
                if "" in sides[-1]:
                    raise table.error(
                        sides[-1].index(""), f"Pair_list_{kind}.txt has no such image."
                    )
            places = [(table.path, line) for line in table.lines]
            parts.append(PairList(sides[0], sides[1], np.full(len(places), same), places))
    joined = _joined(parts)
    kinds = categories([file.parents[1].name for file, _ in joined.places], str(folder))
    numbers = np.unique([file.parent.name for file, _ in joined.places], return_inverse=True)[1]
    return dataclasses.replace(joined, folds=numbers, groups=kinds if len(kinds) > 1 else {})


def _cfp_images(path: Path) -> dict[int, str]:
    """`<person>/<pose>/<file>` by index."""
    table = read_columns(path, ("index", "path"), is_number)
    images: dict[int, str] = {}
    for row, (index, name) in enumerate(
        zip(table.counts("index"), table.cells["path"], strict=True)
    ):
        if index in images:
            raise table.error(row, f"{index} is on an earlier line too.")
        images[index] = "/".join(clean_path(name).split("/")[-3:])
    return images


def _read_rfw(root: Path) -> PairList:
    if not (files := rfw_files(root, "pairs")):
        raise LfaceError(
            f"{root} is a folder, but neither RFW's, with txts/<Race>/*_pairs.txt, nor CFP's, "
            "with Pair_list_F.txt and Split."
        )
    parts = [_read_lfw(file, f"{file.parent.name}/") for file in files]
    joined = _joined(parts)
    return dataclasses.replace(
        joined,
        folds=np.concatenate([default_folds(part.same) for part in parts]),
        groups=categories([file.parent.name for file, _ in joined.places], str(root)),
    )


def _joined(parts: list[PairList]) -> PairList:
    return PairList(
        [path for part in parts for path in part.first],
        [path for part in parts for path in part.second],
        np.concatenate([part.same for part in parts]),
        [place for part in parts for place in part.places],
    )


def default_folds(same: np.ndarray, count: int = 10) -> np.ndarray:
    """Consecutive tenths, as in LFW, if each has both kinds of pair; else pairs dealt in turn."""
    folds = np.arange(len(same)) * count // len(same)
    if len(set(zip(folds.tolist(), same.tolist(), strict=True))) == 2 * count:
        return folds
    return (np.where(same, np.cumsum(same), np.cumsum(~same)) - 1) % count


# MERGED: A choice of images: a list of paths, or an LFW people file.


# What a line of UTF-8 text cannot hold, or would lose on being read.
_AWKWARD = re.compile(r'[\x00-\x1f\\\udc80-\udcff]|[\s,;"]\Z')
_MISSING_COUNTED = 10_000


def subset_text(paths: Iterable[str]) -> str:
    """A list that `select_subset` reads back, whatever the files are called."""
    return "".join(f"./{escaped(path, _AWKWARD)}\n" for path in paths)


def select_subset(path: Path, known: Sequence[str]) -> list[int]:
    """The sorted indices in `known` of the images that the file names."""
    index, chosen, missing = PathIndex(known), dict[int, int](), list[tuple[int, str]]()
    for number, name in _entries(path):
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


def _entries(path: Path) -> Iterator[tuple[int, str]]:
    is_plain = next(content_lines(path), (0, ""))[1].startswith("./")
    if not is_plain and (key := next((k for k in PATH_KEYS if find_header(path, [k])), None)):
        table = read_table(path, [key])
        yield from zip(table.lines, table.filled(key), strict=True)
        return
    for number, line in content_lines(path):
        fields = split_fields(line)
        if len(fields) == 1 and fields[0].isdecimal():  # A people file's count of a fold.
            continue
        if len(fields) == 2 and (count := to_count(fields[1])) is not None and "/" not in fields[0]:
            if is_image_name(fields[0]):
                raise line_error(path, number, "expected a path, or a name and its image count.")
            yield from ((number, lfw_path(fields[0], n + 1)) for n in range(count))
        else:
            yield number, line.rstrip(",;").strip('"')


# MERGED: Five points for each image: the eyes, the nose and the corners of the mouth.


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


# MERGED: Lists of images and their people: a CSV, or CelebA's `identity_CelebA.txt`.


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
