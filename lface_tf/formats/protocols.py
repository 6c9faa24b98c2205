"""Verification protocols, which say what is compared with what.

These are LFW's, CPLFW's, CALFW's, AgeDB's, RFW's, CFP's, BFW's and IJB's lists, and plain tables of
pairs or of scores.
"""

from __future__ import annotations

import dataclasses
import itertools
import warnings
from pathlib import Path

import numpy as np

from lface_tf.errors import LfaceError
from lface_tf.formats.attributes import categories
from lface_tf.formats.folders import (
    NOT_HIDDEN,
    clean_path,
    is_image_name,
    lfw_path,
    person_of,
    rfw_files,
)
from lface_tf.formats.lines import (
    content_lines,
    is_missing,
    is_number,
    line_error,
    split_fields,
    to_count,
)
from lface_tf.formats.tables import (
    HEADER_WITHIN,
    Table,
    column_key,
    find_header,
    first_row,
    read_columns,
    read_table,
    to_flag,
)

# The columns by which each kind of table is known.
_PLAIN, _BFW = ("path_a", "path_b"), ("p1", "p2", "label")
_IJB_ENDING = "_template_pair_label.txt"
_IJB_PAIRS = NOT_HIDDEN + _IJB_ENDING


@dataclasses.dataclass(frozen=True)
class PairList:
    """Pairs of images. A scores file with no paths has empty `first` and `second`.

    Attributes:
        places: each pair's file and line.
        folds: each pair's fold, where the protocol defines folds.
        groups: a mask over the pairs for each group that the protocol itself defines.
        unscored: the places of the pairs that a scores file has no score for. They are left out.
        unscored_genuine: how many of those pairs are of one person.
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
    """Reads a list of pairs of images, or RFW's or CFP's folder. The content says which it is."""
    if ijb_pair_list(path) or path.match(_IJB_PAIRS):
        raise _ijb_needs_benchmarks(path)
    if path.is_dir():
        return _read_cfp(path) or _read_rfw(path)
    if find_header(path, _PLAIN, _BFW):
        return _from_table(read_table(path, _PLAIN, _BFW))
    first = first_row(path, is_image_name)
    if first and len(first[1]) == 2 and not is_image_name(first[1][1]):
        return _read_cplfw(path)
    if _names_images(path):
        return _read_two_images_and_a_label(path)
    return _read_lfw(path)


def read_scores(path: Path, column: str = "score") -> tuple[PairList, np.ndarray]:
    """Reads a table of scored pairs, or bob.measure's two columns."""
    key = column_key(column)
    has_header = find_header(path, ("same",), _BFW, ("score",))
    if key == "score" and not has_header and first_row(path, is_number):
        return _read_bob(path)
    table = read_table(path, ("same",), _BFW)
    if key not in table.cells:
        raise LfaceError(
            f"{path} has no column '{column}'. Choose one with `score_column`: "
            f"{', '.join(table.names.values())}."
        )
    return _from_table(table), table.numbers(key)


def default_folds(same: np.ndarray, count: int = 10) -> np.ndarray:
    """Consecutive tenths, as in LFW, if each has both kinds of pair; else pairs dealt in turn."""
    folds = np.arange(len(same)) * count // len(same)
    if len(set(zip(folds.tolist(), same.tolist(), strict=True))) == 2 * count:
        return folds
    return (np.where(same, np.cumsum(same), np.cumsum(~same)) - 1) % count


# Tables


def _read_bob(path: Path) -> tuple[PairList, np.ndarray]:
    """Reads bob.measure's label and score. A score of nan means that no face was acquired."""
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
    """Without a column of labels, two images are of one person if they are in one folder."""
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


# Lists with no names for their columns


def _read_lfw(path: Path, prefix: str = "") -> PairList:
    """Reads `name i j` and `name1 i name2 j`, below an optional count of folds and of pairs."""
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
        if len(fields) == 3 and all(map(str.isdecimal, fields)) and fields[2] == "0":
            raise _ijb_needs_benchmarks(path)  # LFW numbers a person's images from 1.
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
    """A pair takes two lines. Its label is 0 for two people, and from 1 to 10 for one person."""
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


def _names_images(path: Path) -> bool:
    """Whether one of the first lines has a file name, which LFW's lists never have."""
    lines = itertools.islice(content_lines(path), HEADER_WITHIN)
    return any(is_image_name(field) for _, line in lines for field in split_fields(line))


def _read_two_images_and_a_label(path: Path) -> PairList:
    """Reads lines of `a.jpg b.jpg 1` or of `1 a.jpg b.jpg`, below any title or header."""
    first, second, same, places = [], [], [], list[tuple[Path, int]]()
    for number, line in content_lines(path):
        fields = split_fields(line)
        if not places and not any(map(is_image_name, fields)):
            continue
        images = [clean_path(field) for field in fields if is_image_name(field)]
        labels = [to_flag(field) for field in fields if not is_image_name(field)]
        if len(images) != 2 or labels not in ([True], [False]):
            raise line_error(
                path,
                number,
                "expected two images and 1 or 0, as in `a.jpg b.jpg 1` or `1 a.jpg b.jpg`; "
                f"got {line!r:.200}.",
            )
        first.append(images[0])
        second.append(images[1])
        same.append(labels[0])
        places.append((path, number))
    return PairList(first, second, np.array(same), places)


# Folders


def _read_cfp(folder: Path) -> PairList | None:
    """Reads CFP's folder, or its `Protocol`, `Split`, `FF` or `FP`. Any other folder gives None.

    If the folder holds both frontal (FF) and profile (FP) pairs, each kind is a group.
    """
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
    """Each image's `<person>/<pose>/<file>`, by the number that the lists of pairs call it."""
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


# IJB-B and IJB-C, as InsightFace packs them


@dataclasses.dataclass(frozen=True, eq=False)
class IjbLists:
    """IJB compares templates. A template is some media of one person: photos and videos.

    Attributes:
        names, landmarks, detector_scores, templates, media: each has a row for each image.
            Templates are numbered from 0.
        pairs: the numbers of the two templates of each pair, with shape (2, pairs).
    """

    names: list[str]
    landmarks: np.ndarray
    detector_scores: np.ndarray
    templates: np.ndarray
    media: np.ndarray
    pairs: np.ndarray
    same: np.ndarray


def ijb_pair_list(folder: Path) -> Path | None:
    """The list of pairs, if this is IJB's folder."""
    return min(folder.glob(f"meta/{_IJB_PAIRS}"), default=None)


def read_ijb(folder: Path) -> IjbLists:
    pair_list, *others = sorted(folder.glob(f"meta/{_IJB_PAIRS}"))
    if others:
        raise LfaceError(f"{folder} has both {pair_list.name} and {others[0].name}. Move one.")
    prefix = pair_list.name.removesuffix(_IJB_ENDING)
    face_list = pair_list.with_name(f"{prefix}_name_5pts_score.txt")
    media_list = pair_list.with_name(f"{prefix}_face_tid_mid.txt")
    names, landmarks, scores = _read_ijb_list(
        face_list, "O,(5,2)f8,f8", "a name, ten coordinates and a score"
    )
    media_names, template_ids, media = _read_ijb_list(
        media_list, "O,i8,i8", "a name, a template and a medium"
    )
    paired_ids, labels = _read_ijb_list(pair_list, "(2,)i4,i4", "two templates, then 1 or 0")

    if not len(names) or names.tolist() != media_names.tolist():
        raise LfaceError(f"{face_list} and {media_list} must list the same images in one order.")
    if not (np.isfinite(landmarks).all() and ((scores >= 0) & (scores <= 1)).all()):
        raise LfaceError(f"{face_list}: points must be finite, and the last number from 0 to 1.")
    if set(np.unique(labels)) != {0, 1}:
        raise LfaceError(f"{pair_list}: the last number must be 1 or 0, and both must occur.")
    known, templates = np.unique(template_ids, return_inverse=True)
    pairs = np.searchsorted(known, paired_ids.T).clip(max=len(known) - 1).astype(np.int32)
    if (unknown := paired_ids.T[known[pairs] != paired_ids.T]).size:
        raise LfaceError(f"{pair_list}: template {unknown[0]} has no image in {media_list.name}.")
    return IjbLists(names.tolist(), landmarks, scores, templates, media, pairs, labels == 1)


def _read_ijb_list(path: Path, types: str, expected: str) -> list[np.ndarray]:
    """Returns a column of each type. NumPy reads them, since IJB-C has over 15 million pairs."""
    if not path.is_file():
        raise LfaceError(f"IJB's folder needs {path}, with {expected} on each line.")
    try:
        with warnings.catch_warnings(action="ignore"):  # NumPy warns of an empty file.
            rows = np.loadtxt(path, np.dtype(types), encoding="utf-8-sig", ndmin=1, quotechar='"')
    except ValueError as error:
        raise LfaceError(
            f"{path}: expected UTF-8 lines of {expected}, with spaces between them and no header "
            f"({str(error).partition(';')[0]:.200})"
        ) from None
    return [rows[name] for name in rows.dtype.names or ()]


def _ijb_needs_benchmarks(path: Path) -> LfaceError:
    return LfaceError(
        f"{path} pairs templates, as IJB does, and not images. Give the folder that holds "
        "loose_crop and meta as `benchmarks`."
    )
