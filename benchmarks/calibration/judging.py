"""The audit's faces, and the figures of one way to score them."""

import dataclasses
from pathlib import Path

import numpy as np

from lface_tf.calibration.calibration import Calibration
from lface_tf.calibration.templates import unit
from lface_tf.formats.attributes import read_attributes
from lface_tf.formats.embeddings import read_embeddings
from lface_tf.formats.folders import person_of
from lface_tf.formats.image_lists import select_subset
from lface_tf.metrics.fairness import gini, individuals
from lface_tf.metrics.identification import Search, identify
from lface_tf.metrics.pairs import AllPairs
from lface_tf.metrics.rates import measure_curve, safe_threshold, thresholds_at

FMR, FPIR = 1e-3, 0.1
GROUPS = ("Male", "Female", "Asian", "White", "Black", "Youth", "Middle Aged", "Senior")


@dataclasses.dataclass(frozen=True)
class Sample:
    """Some images, in the order of their paths."""

    embeddings: np.ndarray
    features: np.ndarray | None
    people: np.ndarray
    groups: dict[str, np.ndarray]

    @classmethod
    def read(cls, files: str, subset: Path | None = None, labels: Path | None = None) -> "Sample":
        """`files` is an embeddings file; then `+` and one to take the features from, or nothing."""
        first, plus, second = files.partition("+")
        stored = read_embeddings(Path(first))
        rows = select_subset(subset, stored.paths) if subset else range(len(stored.paths))
        stored = stored.only(sorted(stored.paths[row] for row in rows))
        features = stored.features
        if plus:
            features = read_embeddings(Path(second)).only(stored.paths).features if second else None
        people = np.unique([*map(person_of, stored.paths)], return_inverse=True)[1]
        groups = read_attributes(labels, stored.paths, GROUPS).groups if labels else {}
        return cls(unit(stored.vectors), features, people, groups)

    def of_people(self, count: int, seed: int) -> "Sample":
        kept = np.random.default_rng(seed).permutation(self.people.max() + 1)[self.people] < count
        features = None if self.features is None else self.features[kept]
        return Sample(self.embeddings[kept], features, self.people[kept], {})

    def repeated(self, images: int) -> "Sample":
        copy, rows = np.divmod(np.arange(images), len(self.people))
        noise = np.random.default_rng(0).normal
        embeddings, features = (
            None if x is None else x[rows] + 0.1 * x.std(axis=0) * noise(size=x[rows].shape)
            for x in (self.embeddings, self.features)
        )
        return Sample(embeddings, features, self.people[rows] + copy * len(self.people), {})

    def fit(self, method: str, fmr: float = FMR) -> Calibration:
        """These tables compare the methods' scores, so the threshold is everyone's."""
        asked = {"fmr": fmr, "method": method, "threshold_for": "everyone"}
        return Calibration.fit(self.embeddings, self.people, features=self.features, **asked)


def verify(test: Sample, templates, people: bool = True) -> dict:
    """The 1:1 figures, with or without those of each person."""
    pairs = AllPairs(templates, test.people, test.people.max() + 1)
    curve = measure_curve(pairs)
    shared, equal = thresholds_at(pairs, curve, [FMR, curve.eer])
    safe = safe_threshold(pairs, test.groups, FMR, shared)
    found = {
        "worst": safe.worst_over_target,
        "group": safe.worst_group,
        "safe": safe.fnmr,
        "fnmr": 1 - curve.tar_at(FMR),
    }
    if people:
        matched = (block.where(block.scores > shared) for block in pairs.impostors())
        each = sum(some.per_person(pairs.num_people) for some in matched)
        found["gini"] = gini(each / pairs.impostors_per_person())
        found["spread"] = individuals(pairs, equal).spread
    return found


def search(test: Sample, templates) -> dict:
    """The 1:N figures. Every other person is enrolled by their first image."""
    enrolled = (test.people % 2 == 0) & (np.diff(test.people, prepend=-1) > 0)
    asked = Search(templates, test.people, test.people.max() + 1, enrolled, ~enrolled, test.groups)
    found = identify(asked, FPIR)
    rates = {name: own.fpir[0] for name, own in found.groups.items()}
    return {"fnir": found.everyone.fnir[0], "fpirs": rates}
