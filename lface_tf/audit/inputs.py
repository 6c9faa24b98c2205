"""Reads what says which images and pairs are audited, whose they are, and their groups.

The command gives files, which are all read before any photo is embedded, so that a mistake in one
is found at once. A program gives arrays, lists or pandas columns.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lface_tf.audit.dataset import AuditSet, ImagePairs
from lface_tf.calibration.calibration import checked_rows
from lface_tf.data.prepared import shuffled
from lface_tf.errors import LfaceError, some_of
from lface_tf.formats.attributes import attributes_of, read_attributes
from lface_tf.formats.embeddings import Embeddings
from lface_tf.formats.folders import NOBODY, PathIndex, people_of, person_of
from lface_tf.formats.image_lists import select_subset
from lface_tf.formats.protocols import PairList, default_folds, read_scores
from lface_tf.formats.text import line_error
from lface_tf.options import PathLike


@dataclasses.dataclass(frozen=True)
class LabelFiles:
    """The files that narrow and label the images.

    Attributes:
        groups: the attributes' columns to use. With none, all are used.
    """

    subset: PathLike
    attributes: PathLike
    groups: list[str]
    person_depth: int

    def all_pairs(
        self, known: list[str], origin: Path, cap: int, seed: int, enrolled: PathLike
    ) -> AuditSet:
        """The chosen images among `known`, with at most `cap` of each person if that is given."""
        if self.groups and not self.attributes:
            raise LfaceError("`groups` has no effect without `attributes`.")
        people = dict(zip(known, people_of(known, self.person_depth, origin), strict=True))
        chosen = self._subset(known)
        wanted = [path for path in chosen if people[path]]
        if not wanted:
            raise LfaceError(f"{origin} has no paths of the form <person>/<file>.")
        if cap:
            by_person = defaultdict(list)
            for path in shuffled(wanted, seed):
                by_person[people[path]].append(path)
            wanted = sorted(path for own in by_person.values() for path in own[:cap])
        images = self._labelled(people, wanted, {p: NOBODY for p in chosen if not people[p]})
        gallery = _enrolled(wanted, Path(enrolled), known) if enrolled else None
        return dataclasses.replace(images, enrolled=gallery)

    def listed_pairs(self, pairs: PairList, known: list[str], origin: Path) -> AuditSet:
        """The pairs whose images are chosen or missing, and those images."""
        index, found = PathIndex(known), dict[str, str]()
        for name in dict.fromkeys(pairs.first + pairs.second):
            row = index.find(name)
            found[name] = name if row is None else known[row]
        missing = dict.fromkeys(sorted(set(found.values()) - set(known)), "missing")
        allowed = {*self._subset(known), *missing}
        sides = [[found[name] for name in side] for side in (pairs.first, pairs.second)]
        kept = np.flatnonzero([a in allowed and b in allowed for a, b in zip(*sides, strict=True)])
        if not len(kept):
            raise LfaceError("No pair is left to evaluate.")
        wanted = sorted({side[row] for side in sides for row in kept})
        rows = {path: row for row, path in enumerate(wanted)}
        ends = np.array([[rows[side[row]] for row in kept] for side in sides])
        # The pairs themselves say who is who where the folders do not, so no layout is refused.
        paths, depth = [*known, *missing], self.person_depth
        people = people_of(paths, depth, origin) if depth else [*map(person_of, paths)]
        images = self._labelled(dict(zip(paths, people, strict=True)), wanted, missing)
        return dataclasses.replace(images, pairs=self._image_pairs(pairs, kept, ends))

    def scored_pairs(self, file: Path, column: str, distances: bool) -> AuditSet:
        """The pairs of a scores file. Distances get a minus sign, so that higher is more alike."""
        pairs, scores = read_scores(file, column)
        if pairs.first:
            dataset = self.listed_pairs(pairs, sorted({*pairs.first, *pairs.second}), file)
        elif self.attributes or self.subset or self.person_depth:
            raise LfaceError(
                "`attributes`, `subset` and `person_depth` need path_a and path_b in `scores`."
            )
        else:
            rows = np.arange(len(scores))
            listed = self._image_pairs(pairs, rows, np.stack([rows, rows]))
            dataset = AuditSet([], [], pairs=listed, unscored_genuine=pairs.unscored_genuine)
        assert dataset.pairs
        return dataclasses.replace(
            dataset,
            scores=(-scores if distances else scores)[dataset.pairs.rows],
            distances=distances,
            unscored_lines=[line for _, line in pairs.unscored],
        )

    def _subset(self, known: list[str]) -> list[str]:
        if not self.subset:
            return known
        return [known[row] for row in select_subset(Path(self.subset), known)]

    def _labelled(
        self, people: dict[str, str], wanted: list[str], left_out: dict[str, str]
    ) -> AuditSet:
        """Rows are matched among all the images, so that none lands on a similar path instead."""
        images = AuditSet(wanted, [people[path] for path in wanted], left_out=left_out)
        if not self.attributes:
            return images
        read = read_attributes(Path(self.attributes), [*people], self.groups, [*people.values()])
        places = {path: row for row, path in enumerate(people)}
        rows = [places[path] for path in wanted]
        if not read.described[rows].any():
            raise LfaceError(f"{self.attributes} matches none of the evaluated images.")
        return images.labelled(read, rows)

    def _image_pairs(self, pairs: PairList, kept: np.ndarray, ends: np.ndarray) -> ImagePairs:
        folds = default_folds(pairs.same) if pairs.folds is None else pairs.folds
        groups = {} if self.attributes else self._own_groups(pairs)
        groups = {name: mask[kept] for name, mask in groups.items()}
        return ImagePairs(kept, ends, pairs.same[kept], folds[kept], groups)

    def _own_groups(self, pairs: PairList) -> dict[str, np.ndarray]:
        names = {name.casefold(): name for name in pairs.groups}
        chosen = [name.casefold() for name in self.groups if name.casefold() != "group"]
        if unknown := [name for name in chosen if name not in names]:
            raise LfaceError(
                f"`groups`: the pairs have no group {some_of(unknown)}. They have: "
                f"{some_of(pairs.groups, 30) or 'none, so pass `attributes`'}."
            )
        return {names[key]: pairs.groups[names[key]] for key in chosen or names}


def _enrolled(wanted: list[str], file: Path, known: list[str]) -> np.ndarray:
    """The mask over `wanted` of those that `file` lists."""
    listed = {known[row] for row in select_subset(file, known)}
    if outside := sorted(listed - set(wanted)):
        raise LfaceError(
            f"`enrolled`: {file} lists images that are not evaluated: {some_of(outside)}. "
            "Each must be in a person's folder, and in `subset` if that is given."
        )
    return np.array([path in listed for path in wanted])


def refuse_failed_images(
    pairs: PairList, dataset: AuditSet, failed: Mapping[str, str], origin: Path
) -> None:
    """Refuses pairs that have one of the `failed` images, at the first such line."""
    listed, paths = dataset.pairs, dataset.paths
    assert listed
    bad = np.array([path in failed for path in paths])[listed.ends]
    if (touched := bad.any(axis=0)).any():
        first = touched.argmax()
        path = paths[listed.ends[bad[:, first].argmax(), first]]
        file, line = pairs.places[listed.rows[first]]
        raise line_error(
            file,
            line,
            f"{path} in {origin}: {failed[path]}. Pairs with such an image: {touched.sum():,}. "
            "`skip_missing` lists them and goes on without them.",
        )


def read_arrays(
    embeddings: Any, people: Any, groups: Any, features: Any, enrolled: Any, paths: Any
) -> tuple[AuditSet, Embeddings]:
    """The images and their embeddings, in the order of any `paths`."""
    columns = _columns(groups)
    given = {"embeddings": embeddings, "people": people, "features": features}
    given |= {"enrolled": enrolled, "paths": paths}
    _check_aligned(given | {f"groups[{name!r}]": column for name, column in columns.items()})
    vectors = _rows("embeddings", embeddings)
    if (blank := ~vectors.any(axis=1)).any():
        raise LfaceError(f"embeddings: row {blank.argmax()} is all zeros.")
    if (count := len(vectors)) < 2:
        raise LfaceError(f"embeddings: an audit needs two rows or more; got {count}.")
    owners, order = _names("people", people, count), np.arange(count)
    images = AuditSet([*map(str, order)], owners, named=False)
    if paths is not None:
        names = _names("paths", paths, count)
        if (most := Counter(names).most_common(1)[0])[1] > 1:
            raise LfaceError(f"paths: {most[0]} is there {most[1]} times.")
        order = np.argsort(names)
        images = AuditSet(sorted(names), [owners[row] for row in order])
    if columns:
        cells = {name: _cells(f"groups[{name!r}]", own, count) for name, own in columns.items()}
        images = images.labelled(attributes_of(cells, "groups"), order)
    described = None if features is None else _rows("features", features, count)[order]
    embedded = Embeddings(images.paths, vectors[order], features=described)
    if enrolled is not None:
        images = dataclasses.replace(images, enrolled=_mask(enrolled, count)[order])
    return images, embedded


def _columns(groups: Any) -> dict[str, Any]:
    if groups is None:
        return {}
    if hasattr(groups, "items") and getattr(groups, "ndim", 2) == 2:
        columns = {str(name): column for name, column in groups.items()}
        if len(columns) < len(list(groups)):
            raise LfaceError("groups: two columns have the same name.")
        return columns
    return {str(getattr(groups, "name", None) or "group"): groups}


def _check_aligned(given: dict[str, Any]) -> None:
    """Rows are taken by position, which pandas indexes in different orders would contradict."""
    indexes = [(name, v.index) for name, v in given.items() if hasattr(v, "iloc")]
    for name, index in indexes[1:]:
        first, own = indexes[0]
        if not index.equals(own) and set(index) == set(own):
            raise LfaceError(
                f"{first} and {name} have the same pandas index in different orders. Reindex one, "
                "or pass .to_numpy() if their rows do match by position."
            )


def _rows(name: str, values: Any, count: int | None = None) -> np.ndarray:
    a_column_of_vectors = getattr(values, "ndim", 2) == 1 and values.dtype == object
    return checked_rows(name, list(values) if a_column_of_vectors else values, count)


def _cells(name: str, values: Any, count: int) -> list[str]:
    """As a CSV file would hold them. A missing value is an empty cell."""
    column = np.asarray(values, object)
    if column.shape != (count,):
        got = f"shape {column.shape}" if column.ndim else f"{values!r:.80}"
        raise LfaceError(f"{name} must have one value for each of the {count:,} images; got {got}.")
    return [_cell(value) for value in column]


def _cell(value: object) -> str:
    if isinstance(value, bool | np.bool_):
        return str(int(value))
    if isinstance(value, float | np.floating):
        return "" if np.isnan(value) else repr(float(value)).removesuffix(".0")
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None or type(value).__name__ in ("NAType", "NaTType") else str(value)


def _names(name: str, values: Any, count: int) -> list[str]:
    names = _cells(name, values, count)
    if "" in names:
        raise LfaceError(f"{name}: row {names.index('')} is missing.")
    return names


def _mask(enrolled: Any, count: int) -> np.ndarray:
    cells = _cells("enrolled", enrolled, count)
    if not {"1"} <= set(cells) <= {"0", "1"}:
        raise LfaceError("enrolled must be True for the gallery's images, and False for the rest.")
    return np.array(cells) == "1"
