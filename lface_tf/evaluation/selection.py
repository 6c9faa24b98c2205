"""From files to a protocol: which images and pairs are evaluated, whose, and in which groups."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from lface_tf.calibration import Calibration
from lface_tf.config.options import PathLike
from lface_tf.data.split import shuffled
from lface_tf.errors import LfaceError, some_of
from lface_tf.evaluation.images import Images, Listed
from lface_tf.evaluation.protocol import Protocol, all_pairs, listed_pairs, unnamed_pairs
from lface_tf.evaluation.sample_size import check_sample_size, require_groups
from lface_tf.evaluation.sections.coverage import REFUSED
from lface_tf.evaluation.thumbnails import read_thumbnails
from lface_tf.evaluation.verdict import Limits
from lface_tf.formats.attributes import read_attributes
from lface_tf.formats.pairs import PairList, default_folds, read_scores
from lface_tf.formats.paths import PathIndex, person_of
from lface_tf.formats.people import NOBODY, people_of
from lface_tf.formats.subset import select_subset
from lface_tf.formats.text import line_error
from lface_tf.recognition.image_sets import ImageSet

_MISSING = "missing"
_LINES_KEPT = 100


@dataclasses.dataclass(frozen=True)
class Selection:
    """The files that narrow and label the images. They are read before anything is embedded.

    Attributes:
        groups: the attributes' columns to use; none means all.
        limits: those that the images are to be judged by, and may be too few for.
    """

    subset: PathLike = ""
    attributes: PathLike = ""
    groups: Sequence[str] = ()
    person_depth: int = 0
    seed: int = 0
    limits: Limits = dataclasses.field(default_factory=Limits)

    def every_pair(
        self, faces: ImageSet, calibration: Calibration | None, cap: int, enrolled: PathLike
    ) -> Protocol:
        """With at most `cap` images of each person, if it is given."""
        if self.groups and not self.attributes:
            raise LfaceError("`groups` has no effect without `attributes`.")
        owners = people_of(faces.paths, self.person_depth, faces.origin)
        people, chosen = dict(zip(faces.paths, owners, strict=True)), self._subset(faces.paths)
        wanted = [path for path in chosen if people[path]]
        if not wanted:
            raise LfaceError(f"{faces.origin} has no paths of the form <person>/<file>.")
        if cap:
            by_person = defaultdict(list)
            for path in shuffled(wanted, self.seed):
                by_person[people[path]].append(path)
            wanted = sorted(path for own in by_person.values() for path in own[:cap])
        images = self._labelled(people, wanted, {p: NOBODY for p in chosen if not people[p]})
        gallery = _enrolled(wanted, Path(enrolled), faces.paths) if enrolled else None
        check_sample_size(self.limits, images)
        embedded = faces.embed(wanted)
        if not embedded.paths:
            raise LfaceError(f"{faces.origin} has no embedding of any chosen image.")
        thumbnails = _thumbnails(faces, embedded.paths)
        return all_pairs(images, embedded, calibration, self.seed, gallery, thumbnails)

    def listed(
        self, faces: ImageSet, pairs: PairList, calibration: Calibration | None, skip_missing: bool
    ) -> Protocol:
        images, listed = self._pairs(pairs, faces.paths, faces.origin)
        if not skip_missing:
            _require(pairs, listed, images.paths, images.left_out, faces.origin)
        check_sample_size(self.limits, images, listed)
        embedded = faces.embed([path for path in images.paths if path not in images.left_out])
        if not skip_missing:
            failures = embedded.failures.items()
            unread = {path: why.reason for path, why in failures if why.status not in REFUSED}
            _require(pairs, listed, images.paths, unread, faces.origin)
        thumbnails = _thumbnails(faces, embedded.paths)
        return listed_pairs(images, listed, embedded, calibration, self.seed, thumbnails)

    def given(self, file: Path, column: str, distances: bool) -> Protocol:
        """The scores of a scores file as they are, or with a minus sign if they are distances."""
        pairs, scores = read_scores(file, column)
        scores = -scores if distances else scores
        if pairs.first:
            images, listed = self._pairs(pairs, sorted({*pairs.first, *pairs.second}), file)
            check_sample_size(self.limits, images, listed)
            protocol = listed_pairs(images, listed, scores[listed.rows])
        elif self.attributes or self.subset or self.person_depth:
            raise LfaceError(
                "`attributes`, `subset` and `person_depth` need path_a and path_b in `scores`."
            )
        else:
            rows = np.arange(len(scores))
            listed = self._listed(pairs, rows, np.stack([rows, rows]))
            require_groups(self.limits, listed.groups)
            protocol = unnamed_pairs(listed, scores, pairs.unscored_genuine)
        coverage = dataclasses.replace(protocol.coverage, distances=distances)
        if lines := [line for _, line in pairs.unscored]:
            coverage = dataclasses.replace(
                coverage, pairs_left_out=len(lines), unscored_lines=lines[:_LINES_KEPT]
            )
        return dataclasses.replace(protocol, coverage=coverage)

    def _pairs(self, pairs: PairList, known: list[str], origin: Path) -> tuple[Images, Listed]:
        """The pairs whose images are chosen or missing, and those images."""
        index, found = PathIndex(known), dict[str, str]()
        for name in dict.fromkeys(pairs.first + pairs.second):
            row = index.find(name)
            found[name] = name if row is None else known[row]
        missing = dict.fromkeys(sorted(set(found.values()) - set(known)), _MISSING)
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
        return images, self._listed(pairs, kept, ends)

    def _subset(self, known: list[str]) -> list[str]:
        if not self.subset:
            return known
        return [known[row] for row in select_subset(Path(self.subset), known)]

    def _labelled(
        self, people: dict[str, str], wanted: list[str], left_out: dict[str, str]
    ) -> Images:
        """Rows are matched among all the images, so none lands on a similar path instead."""
        images = Images(wanted, [people[path] for path in wanted], left_out=left_out)
        if not self.attributes:
            return images
        read = read_attributes(Path(self.attributes), [*people], self.groups, [*people.values()])
        places = {path: row for row, path in enumerate(people)}
        rows = [places[path] for path in wanted]
        if not read.described[rows].any():
            raise LfaceError(f"{self.attributes} matches none of the evaluated images.")
        return images.labelled(read, rows)

    def _listed(self, pairs: PairList, kept: np.ndarray, ends: np.ndarray) -> Listed:
        folds = default_folds(pairs.same) if pairs.folds is None else pairs.folds
        groups = {} if self.attributes else self._own_groups(pairs)
        groups = {name: mask[kept] for name, mask in groups.items()}
        return Listed(kept, ends, pairs.same[kept], folds[kept], groups)

    def _own_groups(self, pairs: PairList) -> dict[str, np.ndarray]:
        names = {name.casefold(): name for name in pairs.groups}
        chosen = [name.casefold() for name in self.groups if name.casefold() != "group"]
        if unknown := [name for name in chosen if name not in names]:
            raise LfaceError(
                f"`groups`: the pairs have no group {some_of(unknown)}. They have: "
                f"{some_of(pairs.groups, 30) or 'none, so pass `attributes`'}."
            )
        return {names[key]: pairs.groups[names[key]] for key in chosen or names}


def _thumbnails(faces: ImageSet, paths: list[str]) -> np.ndarray | None:
    return read_thumbnails(faces.origin, paths) if faces.origin.is_dir() else None


def _enrolled(wanted: list[str], file: Path, known: list[str]) -> np.ndarray:
    """The mask over `wanted` of those that `file` lists."""
    listed = {known[row] for row in select_subset(file, known)}
    if outside := sorted(listed - set(wanted)):
        raise LfaceError(
            f"`enrolled`: {file} lists images that are not evaluated: {some_of(outside)}. "
            "Each must be in a person's folder, and in `subset` if that is given."
        )
    return np.array([path in listed for path in wanted])


def _require(
    pairs: PairList, listed: Listed, paths: list[str], failed: Mapping[str, str], origin: Path
) -> None:
    """Refuses pairs that have one of the `failed` images, at the first such line."""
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
