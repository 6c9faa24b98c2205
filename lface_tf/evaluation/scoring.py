"""Builds the protocol that `evaluate`'s flags ask for, and scores its pairs."""

import dataclasses
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from lface_tf.calibration import Calibration
from lface_tf.config.evaluate import EvaluateConfig
from lface_tf.data.split import shuffled
from lface_tf.errors import LfaceError, some_of
from lface_tf.evaluation.protocol import (
    Protocol,
    digest_of,
    images_digest,
    people_by_folder,
    people_of_pairs,
)
from lface_tf.formats.attributes import Attributes, read_attributes
from lface_tf.formats.embeddings import Embeddings
from lface_tf.formats.folder import check_one_folder_each
from lface_tf.formats.images import NO_FACE
from lface_tf.formats.pairs import PairList, default_folds
from lface_tf.formats.paths import PathIndex, loose_tail, person_of
from lface_tf.formats.subset import select_subset
from lface_tf.formats.text import line_error
from lface_tf.metrics.clusters import cluster_people
from lface_tf.metrics.templates import Templates
from lface_tf.metrics.trials import AllPairs, ListedPairs, Pairs
from lface_tf.recognition.image_sets import ImageSet

_MISSING = "missing"


@dataclasses.dataclass(frozen=True)
class Scorer:
    config: EvaluateConfig
    calibration: Calibration | None = None

    def all_pairs(self, gallery: ImageSet) -> Protocol:
        wanted = gallery.subset(self.config.subset)
        loose = dict.fromkeys((p for p in wanted if "/" not in p), "not in a person's folder")
        wanted = self._capped([path for path in wanted if path not in loose])
        if not wanted:
            raise LfaceError(f"{gallery.origin} has no paths of the form <person>/<file>.")
        check_one_folder_each(gallery.origin, wanted)
        attributes = self._attributes(gallery.paths, wanted)
        embedded = gallery.embed(wanted)
        if not embedded.paths:
            raise LfaceError(f"{gallery.origin} has no embedding of any chosen image.")
        present = np.array([path not in embedded.failed for path in wanted])
        names, people = people_by_folder(embedded.paths)
        details = self._image_details(wanted, embedded.failed | loose, attributes)
        templates = self._templates(embedded, names, details)
        families = {
            "groups": {name: mask[present] for name, mask in attributes.groups.items()},
            "clusters": cluster_people(embedded.vectors, people, self.config.seed),
        }
        trials = AllPairs(templates, people, len(names))
        return Protocol(trials, names, families, images_digest(embedded.paths), None, details)

    def listed(self, gallery: ImageSet, pairs: PairList) -> Protocol:
        """Scores the pairs of a protocol."""
        index, found = PathIndex(gallery.paths), dict[str, str | None]()
        for name in dict.fromkeys(pairs.first + pairs.second):
            row = index.find(name)
            found[name] = None if row is None else gallery.paths[row]
        pairs = dataclasses.replace(
            pairs,
            first=[found[name] or name for name in pairs.first],
            second=[found[name] or name for name in pairs.second],
        )
        failed = {name: _MISSING for name, path in found.items() if path is None}
        keep = _among(pairs, set(gallery.subset(self.config.subset)) | failed.keys())
        self._require(pairs, keep, failed, gallery.origin)
        wanted = _paths_of(pairs, keep)
        attributes = self._attributes([*gallery.paths, *failed], wanted)
        embedded = gallery.embed([path for path in wanted if path not in failed])
        unreadable = {
            path: why for path, why in embedded.failed.items() if not why.startswith(NO_FACE)
        }
        self._require(pairs, keep, unreadable, gallery.origin)
        details = self._image_details(wanted, failed | embedded.failed, attributes)
        scored = keep & _among(pairs, set(embedded.paths))
        details["pairs_left_out"] = int(keep.sum() - scored.sum())
        first, second = _rows(pairs, scored, embedded.paths)
        names = sorted({person_of(path) for path in embedded.paths})
        scores = self._templates(embedded, names, details).pair_scores(first, second)
        present = np.array([path not in details["images_left_out"] for path in wanted])
        groups = {name: mask[present] for name, mask in attributes.groups.items()}
        return self._listed(pairs, scored, scores, embedded, groups, details)

    def given(self, pairs: PairList, scores: np.ndarray) -> Protocol:
        """Takes the scores of a scores file as they are."""
        keep, config = np.ones(len(scores), bool), self.config
        if not pairs.first:
            if config.attributes or config.subset:
                raise LfaceError("--attributes and --subset need path_a and path_b in --scores.")
            own = np.arange(len(scores))
            trials = ListedPairs(Pairs(scores, own, own), pairs.same, len(own))
            families = {"groups": self._own_groups(pairs, keep), "clusters": {}}
            digest, folds = digest_of([pairs.same.tobytes()]), _folds(pairs, keep)
            return Protocol(trials, [], families, digest, folds, {"resampled": "pairs"})
        known = _paths_of(pairs, keep)
        if config.subset:
            keep = _among(pairs, {known[i] for i in select_subset(Path(config.subset), known)})
        paths = _paths_of(pairs, keep)
        attributes = self._attributes(known, paths)
        details = self._image_details(paths, {}, attributes)
        unembedded = Embeddings(paths, np.empty((len(paths), 0)))
        return self._listed(pairs, keep, scores[keep], unembedded, attributes.groups, details)

    def _listed(
        self,
        pairs: PairList,
        keep: np.ndarray,
        scores: np.ndarray,
        images: Embeddings,
        image_groups: dict[str, np.ndarray],
        details: dict[str, Any],
    ) -> Protocol:
        if not keep.any():
            raise LfaceError("No pair is left to evaluate.")
        (first, second), same = _rows(pairs, keep, images.paths), pairs.same[keep]
        names, people, by_folder = people_of_pairs(images.paths, first, second, same)
        details["resampled"] = "people" if by_folder else "linked images"
        clusters = {}
        if images.vectors.size:
            clusters = cluster_people(images.vectors, people, self.config.seed)
        families = {
            family: {name: mask[first] & mask[second] for name, mask in masks.items()}
            for family, masks in (("groups", image_groups), ("clusters", clusters))
        }
        if not self.config.attributes:
            families["groups"] = self._own_groups(pairs, keep)
        tails = [loose_tail(path) for path in images.paths]
        ends = np.sort([first, second], axis=0)
        digest = digest_of([tails, np.unique([*ends, same], axis=1).tobytes(), len(same)])
        trials = ListedPairs(Pairs(scores, people[first], people[second]), same, len(names))
        return Protocol(trials, names, families, digest, _folds(pairs, keep), details)

    def _capped(self, paths: list[str]) -> list[str]:
        cap, by_person = self.config.max_per_person, defaultdict(list)
        if not cap:
            return paths
        for path in shuffled(paths, self.config.seed):
            by_person[person_of(path)].append(path)
        return sorted(path for own in by_person.values() for path in own[:cap])

    @property
    def _chosen(self) -> list[str]:
        return [name.strip() for name in self.config.groups.split(",") if name.strip()]

    def _attributes(self, known: list[str], wanted: list[str]) -> Attributes:
        """Rows are matched among all `known` images, so none lands on a similar path instead."""
        if not self.config.attributes:
            if self._chosen and not (self.config.pairs or self.config.scores):
                raise LfaceError("--groups has no effect without --attributes.")
            return Attributes({}, np.ones(len(wanted), bool))
        read = read_attributes(Path(self.config.attributes), known, self._chosen)
        places = {path: row for row, path in enumerate(known)}
        rows = [places[path] for path in wanted]
        if not read.described[rows].any():
            raise LfaceError(f"{self.config.attributes} matches none of the evaluated images.")
        return Attributes({n: mask[rows] for n, mask in read.groups.items()}, read.described[rows])

    def _own_groups(self, pairs: PairList, keep: np.ndarray) -> dict[str, np.ndarray]:
        names = {name.casefold(): name for name in pairs.groups}
        chosen = [name.casefold() for name in self._chosen if name.casefold() != "group"]
        if unknown := [name for name in chosen if name not in names]:
            raise LfaceError(
                f"--groups: the pairs have no group {some_of(unknown)}. They have: "
                f"{some_of(pairs.groups, 30) or 'none, so pass --attributes'}."
            )
        return {names[key]: pairs.groups[names[key]][keep] for key in chosen or names}

    def _require(
        self, pairs: PairList, keep: np.ndarray, failed: dict[str, str], origin: Path
    ) -> None:
        if self.config.skip_missing or not failed:
            return
        touched = [
            (row, path)
            for row in np.flatnonzero(keep)
            for path in (pairs.first[row], pairs.second[row])
            if path in failed
        ]
        if touched:
            row, path = touched[0]
            count = len({row for row, _ in touched})
            raise line_error(
                *pairs.places[row],
                f"{path} in {origin}: {failed[path]}. Pairs with such an image: {count:,}. "
                "--skip_missing lists them and goes on without them.",
            )

    def _image_details(
        self, wanted: list[str], failed: dict[str, str], attributes: Attributes
    ) -> dict[str, Any]:
        no_face = np.array([failed.get(path, "").startswith(NO_FACE) for path in wanted], bool)
        details: dict[str, Any] = {
            "images": sum(path not in failed for path in wanted),
            "images_left_out": dict(sorted(failed.items())),
            "no_face": int(no_face.sum()),
            "groups": {
                name: {"images": int(mask.sum()), "no_face": int(no_face[mask].sum())}
                for name, mask in attributes.groups.items()
            },
        }
        if self.config.attributes:
            details["images_without_attributes"] = int((~attributes.described).sum())
        return details

    def _templates(
        self, embedded: Embeddings, people: list[str], details: dict[str, Any]
    ) -> Templates:
        if self.calibration is None:
            return Templates.of(embedded.vectors)
        self.calibration.check_model(embedded.model, embedded.vectors.shape[1])
        vouched = bool(embedded.model and self.calibration.model)
        details["calibration"] = self.calibration.summary() | {
            "people_in_cohort": self.calibration.overlap(people),
            "looks_foreign": not vouched and self.calibration.looks_foreign(embedded.vectors),
        }
        return self.calibration.templates(embedded.vectors)


def _among(pairs: PairList, paths: set[str]) -> np.ndarray:
    both = zip(pairs.first, pairs.second, strict=True)
    return np.array([a in paths and b in paths for a, b in both], bool)


def _paths_of(pairs: PairList, keep: np.ndarray) -> list[str]:
    return sorted({side[row] for side in (pairs.first, pairs.second) for row in keep.nonzero()[0]})


def _rows(pairs: PairList, keep: np.ndarray, paths: list[str]) -> np.ndarray:
    """The places in `paths` of each kept pair's two images, (2, pairs)."""
    rows, kept = {path: row for row, path in enumerate(paths)}, np.flatnonzero(keep)
    return np.array([[rows[side[i]] for i in kept] for side in (pairs.first, pairs.second)], int)


def _folds(pairs: PairList, keep: np.ndarray) -> np.ndarray:
    return (default_folds(pairs.same) if pairs.folds is None else pairs.folds)[keep]
