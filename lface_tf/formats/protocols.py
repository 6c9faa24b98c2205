"""Verification protocols: LFW, CPLFW, CALFW, RFW, CFP, BFW, and files of pairs or of scores."""

import dataclasses
from pathlib import Path

import numpy as np

from lface_tf.errors import LfaceError
from lface_tf.formats.attributes import categories
from lface_tf.formats.folders import (
    clean_path,
    is_image_name,
    lfw_path,
    person_of,
    rfw_files,
)
from lface_tf.formats.tables import (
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
    line_error,
    split_fields,
    to_count,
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
