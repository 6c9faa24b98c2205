"""What is audited: images with their people and groups, and their pairs' scores."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from typing import Any

import numpy as np
import scipy

from lface_tf.audit.duplicates import Copies, Recurring, find_copies, find_recurring
from lface_tf.audit.provenance import Roster, digest_of
from lface_tf.calibration.calibration import Calibration
from lface_tf.formats.attributes import Attributes
from lface_tf.formats.embeddings import Embeddings
from lface_tf.formats.folders import loose_tail
from lface_tf.formats.images import LOW_QUALITY, NO_FACE, TOO_LARGE
from lface_tf.metrics.pairs import AllPairs, ListedPairs, Pairs, Trials
from lface_tf.metrics.templates import Templates

Masks = dict[str, np.ndarray]
# A user would be turned away for these, so their genuine pairs count as refused.
REFUSED = (NO_FACE, LOW_QUALITY, TOO_LARGE)
_LINES_KEPT = 100


@dataclasses.dataclass(frozen=True)
class ImagePairs:
    """The pairs of a list.

    Attributes:
        rows: their places in the file that they came from.
        ends: the places of their two images, (2, pairs).
        groups: the list's own groups, as masks over the pairs.
    """

    rows: np.ndarray
    ends: np.ndarray
    same: np.ndarray
    folds: np.ndarray
    groups: Masks


@dataclasses.dataclass(frozen=True, eq=False)
class AuditSet:
    """Images sorted by path, of which all pairs are audited unless `pairs` lists some.

    It starts with labels alone, and `with_embeddings` or `scores` completes it. A scores file
    without paths has no images, and each of its pairs then stands for a person.

    Attributes:
        people: each image's person.
        attributes: masks over the images.
        left_out: the images that are known to be of no use, with the reasons.
        named: False for the rows of an array, whose paths are just their numbers.
        enrolled: a mask of the gallery's images, if identification is audited.
        embedded, templates, thumbnails: they have a row for each image that is `present`.
        scores: each listed pair's, if they came from a file.
        distances: whether that file held distances.
        unscored_lines, unscored_genuine: that file's failures to acquire.
    """

    paths: list[str]
    people: list[str]
    attributes: Attributes | None = None
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    named: bool = True
    pairs: ImagePairs | None = None
    enrolled: np.ndarray | None = None
    embedded: Embeddings | None = None
    templates: Templates | None = None
    calibration: Calibration | None = None
    thumbnails: np.ndarray | None = None
    scores: np.ndarray | None = None
    distances: bool | None = None
    unscored_lines: list[int] = dataclasses.field(default_factory=list)
    unscored_genuine: int = 0

    def labelled(self, attributes: Attributes, rows: np.ndarray | list[int]) -> AuditSet:
        """Adds groups. `rows` has each image's place in the masks of `attributes`."""

        def taken(masks: Masks) -> Masks:
            return {name: mask[rows] for name, mask in masks.items()}

        selected = Attributes(
            groups=taken(attributes.groups),
            described=attributes.described[rows],
            missing=taken(attributes.missing),
            columns={column: taken(values) for column, values in attributes.columns.items()},
        )
        return dataclasses.replace(self, attributes=selected)

    def with_embeddings(
        self,
        embedded: Embeddings,
        calibration: Calibration | None = None,
        thumbnails: np.ndarray | None = None,
    ) -> AuditSet:
        """Adds the embeddings, which are in the order of `paths`, and their templates."""
        vectors, features = embedded.vectors, embedded.features
        if calibration:
            calibration.check_model(embedded.model, vectors.shape[1])
            channels = 0 if features is None else features.shape[1]
            calibration.check_features(embedded.features_model, channels)
            templates = calibration.templates(vectors, features)
        else:
            templates = Templates.of(vectors)
        return dataclasses.replace(
            self,
            embedded=embedded,
            templates=templates,
            calibration=calibration,
            thumbnails=thumbnails,
        )

    # Masks over the images.

    @functools.cached_property
    def statuses(self) -> np.ndarray:
        """Why each image gave no embedding, as a code, or "" where it gave one."""
        failures = self.embedded.failures if self.embedded else {}
        return np.array([failures[p].status if p in failures else "" for p in self.paths], str)

    @functools.cached_property
    def present(self) -> np.ndarray:
        """The images that can be scored."""
        usable = np.array([path not in self.left_out for path in self.paths], bool)
        return np.asarray(usable & (self.statuses == ""))

    @functools.cached_property
    def asked(self) -> np.ndarray:
        """The images that are present, and those in which the model found no usable face."""
        return np.asarray(self.present | np.isin(self.statuses, REFUSED))

    # Who is who. Someone whose every face was missed still counts, so that all models of a
    # comparison are resampled with the same draws of people.

    @property
    def names(self) -> list[str]:
        """People's names by their numbers. It is empty where the pairs have no paths."""
        return self._identities[0]

    @property
    def ids(self) -> np.ndarray:
        """Each asked image's person, as a number."""
        return self._identities[1]

    @property
    def resampled(self) -> str:
        """What stands for a person in the intervals: "people", "linked images" or "pairs"."""
        return self._identities[2]

    @property
    def num_people(self) -> int:
        return len(self.names) or len(self.ids)

    @functools.cached_property
    def _identities(self) -> tuple[list[str], np.ndarray, str]:
        if self.pairs and not self.paths:
            return [], np.arange(len(self.pairs.same) + self.unscored_genuine), "pairs"
        asked, ids = self.asked, np.zeros(len(self.paths), int)
        names, ids[asked] = np.unique(np.array(self.people)[asked], return_inverse=True)
        if not self.pairs:
            return names.tolist(), ids, "people"
        wanted = self.select(asked)
        (first, second), same = self.pairs.ends[:, wanted], self.pairs.same[wanted]
        if ((ids[first] == ids[second]) == same).mean() > 0.99:
            return names.tolist(), ids, "people"
        # The folders contradict the pairs, so a person is the images that genuine pairs connect.
        genuine = np.ones(same.sum()), (first[same], second[same])
        links = scipy.sparse.coo_array(genuine, (len(asked),) * 2)
        linked = scipy.sparse.csgraph.connected_components(links, directed=False)[1][asked]
        _, starts, ids[asked] = np.unique(linked, return_index=True, return_inverse=True)
        return np.array(self.paths)[asked][starts].tolist(), ids, "linked images"

    # A selection is a mask over the listed pairs if there are any, and else over the images.

    def select(self, images: np.ndarray) -> np.ndarray:
        """The selection of the pairs whose two images are both in a mask."""
        if not self.pairs:
            return images
        return np.asarray(images[self.pairs.ends].all(axis=0)) if self.paths else self.everyone

    @property
    def everyone(self) -> np.ndarray:
        return np.ones(len(self.pairs.same if self.pairs else self.paths), bool)

    @property
    def image_groups(self) -> Masks:
        return self.attributes.groups if self.attributes else {}

    @functools.cached_property
    def groups(self) -> Masks:
        """The selection of each labelled group."""
        of_list = self.pairs.groups if self.pairs else {}
        return of_list | {name: self.select(mask) for name, mask in self.image_groups.items()}

    @functools.cached_property
    def columns(self) -> dict[str, Masks]:
        """The selection of each value of each attribute. A list's own groups are one attribute."""
        columns = {"group": self.pairs.groups} if self.pairs and self.pairs.groups else {}
        for column, values in self.attributes.columns.items() if self.attributes else ():
            columns[column] = {name: self.select(mask) for name, mask in values.items()}
        return columns

    @functools.cached_property
    def complements(self) -> Masks:
        """The opposite of each yes-or-no group, such as "not Male", unless it is a group too."""
        seen = {np.packbits(mask).tobytes() for mask in self.groups.values()}
        found = {}
        for values in self.columns.values():
            for name, mask in values.items():
                if mask.any() and (members := np.packbits(mask).tobytes()) not in seen:
                    found[name] = mask
                    seen.add(members)
        return found

    # The scores.

    @functools.cached_property
    def scored(self) -> np.ndarray:
        """The selection of what has a score."""
        return self.select(self.present)

    @functools.cached_property
    def trials(self) -> Trials:
        if not self.pairs:
            assert self.templates
            return AllPairs(self.templates, self.ids[self.present], self.num_people)
        ends = self.pairs.ends[:, self.scored]
        if self.templates:
            scores = self.templates.pair_scores(*(np.cumsum(self.present) - 1)[ends])
        else:
            scores = np.asarray(self.scores)
        same = self.pairs.same[self.scored]
        return ListedPairs(Pairs(scores, *self.ids[ends]), same, self.num_people)

    def within(self, selection: np.ndarray | None) -> Trials:
        """The scored pairs of a selection. None is everyone."""
        return self.trials if selection is None else self.trials.within(selection[self.scored])

    def lost(self, selection: np.ndarray | None) -> np.ndarray:
        """Each person's genuine pairs in a selection that got no score, and count as refused."""
        size = self.num_people
        if not self.paths:
            unscored = np.arange(size) >= size - self.unscored_genuine
            return (unscored & (selection is None)).astype(int)
        wanted = self.select(self.asked) & (True if selection is None else selection)
        if self.pairs:
            missed = wanted & ~self.scored & self.pairs.same
            return np.bincount(self.ids[self.pairs.ends[0, missed]], minlength=size)
        asked = np.bincount(self.ids[wanted], minlength=size)
        scored = np.bincount(self.ids[wanted & self.scored], minlength=size)
        return (asked * (asked - 1) - scored * (scored - 1)) // 2

    # Photos and people that are there more than once. These need embeddings.

    @functools.cached_property
    def copies(self) -> Copies:
        assert self.embedded
        labels = [mask[self.present] for mask in self.image_groups.values()]
        return find_copies(self.embedded.vectors, self.ids[self.present], self.thumbnails, labels)

    @functools.cached_property
    def recurring(self) -> Recurring:
        assert self.embedded
        people = self.ids[self.present]
        return find_recurring(self.embedded.vectors, people, self.num_people, self.calibration)

    def without_duplicates(self) -> AuditSet | None:
        """The same pairs with each photo and each person once, or None if that changes nothing."""
        if not (self.embedded and self.templates):
            return None
        copied, people = self.copies.of_anyone, self.people
        if not self.pairs and self.recurring.sets():
            people = [self.names[person] for person in self.recurring.same_as[self.ids]]
        elif not copied.any():
            return None
        copies = dict.fromkeys(itertools.compress(self.embedded.paths, copied), "a copy")
        return dataclasses.replace(
            self,
            people=people,
            left_out=self.left_out | copies,
            templates=self.templates.take(~copied),
        )

    # What is stored about the set.

    def coverage(self) -> dict[str, Any]:
        """Which photos and pairs were scored and which were not, by their keys in metrics.json."""
        found: dict[str, Any] = {"resampled": self.resampled, "distances": self.distances}
        found["pairs_digest"] = self._digest(self.present)
        if self.paths:
            failures = self.embedded.failures if self.embedded else {}
            reasons = self.left_out | {path: why.reason for path, why in failures.items()}
            found |= self.count_photos(np.ones(len(self.paths), bool))
            found["images"] = int(self.present.sum())
            found["images_left_out"] = dict(sorted(reasons.items()))
            found["statuses_left_out"] = {path: failures[path].status for path in sorted(failures)}
        if self.attributes:
            missing = {column: int(mask.sum()) for column, mask in self.attributes.missing.items()}
            found["images_without_attributes"] = int((~self.attributes.described).sum())
            found["missing_values"] = {column: count for column, count in missing.items() if count}
        if self.embedded:
            found["several_faces"] = len(self.embedded.several_faces)
        if self.embedded and self.pairs:
            found["pairs_left_out"] = int((~self.scored).sum())
        if self.unscored_lines:
            found["pairs_left_out"] = len(self.unscored_lines)
            found["unscored_lines"] = self.unscored_lines[:_LINES_KEPT]
        return found

    def count_photos(self, images: np.ndarray) -> dict[str, int]:
        """How many of some images there are, and how many gave no face and why."""
        statuses = self.statuses[images]
        return {
            "images": len(statuses),
            "no_face": int(np.isin(statuses, REFUSED).sum()),
            "low_quality": int((statuses == LOW_QUALITY).sum()),
            "too_large": int((statuses == TOO_LARGE).sum()),
        }

    @functools.cached_property
    def roster(self) -> Roster:
        asked, listed = self.asked, self.pairs
        paths = [*itertools.compress(self.paths, asked)] if self.named else []
        if listed and not self.paths:
            codes = listed.same
            groups = [(n, _sorted_digest(listed.rows[m]), "") for n, m in self.groups.items()]
        elif listed:
            wanted = self.select(asked)
            every = _pair_codes((np.cumsum(asked) - 1)[listed.ends], listed.same, len(paths))
            codes = np.sort(every[wanted])
            groups = [(n, _sorted_digest(every[m & wanted]), "") for n, m in self.groups.items()]
        else:
            codes = np.empty(0)
            groups = [
                (name, self._digest(mask & asked), _sorted_digest(self.ids[mask & asked]))
                for name, mask in self.groups.items()
            ]
        return Roster(
            digest=self._digest(asked),
            source=_sorted_digest(self._model_sample().astype(np.float32)),
            images=np.array(paths, str),
            people=np.array(self.names, str)[self.ids[asked] if self.paths else []],
            pairs=codes.astype(np.int64),
            groups=np.array(groups, str),
        )

    def _model_sample(self) -> np.ndarray:
        """Numbers that tell one model from another, whatever the calibration."""
        if not self.embedded:
            return np.asarray(self.scores)
        if not self.pairs:
            return self.embedded.vectors[:, 0]
        rows = (np.cumsum(self.present) - 1)[self.pairs.ends[:, self.scored]]
        return Templates.of(self.embedded.vectors).pair_scores(*rows)

    def _digest(self, images: np.ndarray) -> str:
        """A digest of some images' pairs, which ignores the folder's place and file extensions."""
        if not self.named:
            return digest_of(sorted(itertools.compress(self.people, images)))
        tails = [*map(loose_tail, itertools.compress(self.paths, images))]
        if not self.pairs:
            return digest_of(tails)
        if not self.paths:
            return digest_of([self.pairs.same.tobytes()])
        chosen = self.select(images)
        ends = np.sort((np.cumsum(images) - 1)[self.pairs.ends[:, chosen]], axis=0)
        same = self.pairs.same[chosen]
        return digest_of([tails, np.unique([*ends, same], axis=1).tobytes(), len(same)])


def _pair_codes(ends: np.ndarray, same: np.ndarray, images: int) -> np.ndarray:
    """One number for each pair, whichever of its images comes first."""
    low, high = np.sort(ends, axis=0).astype(np.int64)
    return (low * images + high) * 2 + same


def _sorted_digest(values: np.ndarray) -> str:
    return digest_of([np.sort(values).tobytes()])
