"""The formula of the methods that look at an embedding's neighbours in the cohort.

A template removes some of what a face shares with its neighbours, and carries an offset for how
crowded that neighbourhood still is and how far it lies from everyone else.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from lface_tf.calibration.formula import FOLDS, CohortSample, Formula, chunks
from lface_tf.calibration.ops import (
    NUMPY,
    Ops,
    Tensor,
    cosines,
    largest,
    mean_of_largest,
    unit_rows,
)
from lface_tf.metrics.pairs import first_of_each
from lface_tf.metrics.templates import unit
from lface_tf.storage import Arrays

# A neighbourhood larger than a minority's share of the cohort would be mostly other people.
_NEIGHBOURHOOD_SHARE, _FEWEST_NEIGHBOURS = 0.05, 10
# And this one must be larger, so that it reaches past a minority.
_WIDE_SHARE = 0.3


@dataclasses.dataclass(frozen=True)
class Method:
    """How a template is made.

    Attributes:
        recentre: how much of the neighbours' weighted mean is taken off the embedding.
        neighbours: how many cohort faces make that mean, at most.
        offset: the offset, as a multiple of the mean cosine to the nearest recentred faces.
        nearest: how many of those there are.
        isolation: what the offset gains, as a multiple of how much closer the embedding is to
            its `nearest` cohort faces than to its `wide` nearest.
        wide: how many of those there are, at most.
        per_person: how many of each person's faces the cohort keeps, or 0 for all. With many, one
            person would pass for a small group, and be offset so far that they never matched.
    """

    recentre: float
    neighbours: int
    offset: float
    nearest: int
    isolation: float = 0.0
    wide: int = 0
    per_person: int = 0

    def fit(self, faces: CohortSample) -> "Cohort":
        return Cohort.build(self, faces.embeddings, faces.people)


@dataclasses.dataclass(frozen=True)
class Cohort(Formula):
    """Unit embeddings of the cohort, as they came and as recentred among themselves."""

    method: Method
    embeddings: np.ndarray
    recentred: np.ndarray

    @classmethod
    def build(cls, method: Method, embeddings: np.ndarray, people: np.ndarray) -> "Cohort":
        """No face is recentred on its own person, who would not be in the cohort in use."""
        if method.per_person:
            kept = np.sort(first_of_each(people, method.per_person))
            embeddings, people = embeddings[kept], people[kept]
        strangers = len(people) - int(np.bincount(people).max())
        local = max(_FEWEST_NEIGHBOURS, round(_NEIGHBOURHOOD_SHARE * len(people)))
        method = dataclasses.replace(
            method,
            neighbours=min(method.neighbours, local, strangers // 2),
            nearest=min(method.nearest, strangers),
            wide=min(method.wide, max(method.nearest, round(_WIDE_SHARE * len(people))), strangers),
        )
        embeddings = unit(embeddings)
        recentred = embeddings.copy()
        for rows in chunks(len(people)) if method.recentre and method.neighbours else ():
            alike = cosines(NUMPY, embeddings[rows], embeddings)
            alike[people[rows, None] == people] = -2
            recentred[rows] = _recentre(NUMPY, method, embeddings[rows], alike, embeddings)
        return cls(method, embeddings.astype("f4"), recentred.astype("f4"))

    @classmethod
    def load(cls, settings: Mapping[str, Any], arrays: Arrays) -> "Cohort":
        return cls(Method(**settings), arrays["embeddings"], arrays["recentred"])

    def arrays(self) -> dict[str, np.ndarray]:
        return {"embeddings": self.embeddings, "recentred": self.recentred}

    def refit(self, faces: CohortSample) -> "Cohort":
        """With a fold left out, the same share of the cohort is fewer faces."""
        counts = ("neighbours", "nearest", "wide")
        fewer = {name: round(getattr(self.method, name) * (1 - 1 / FOLDS)) for name in counts}
        return dataclasses.replace(self.method, **fewer).fit(faces)

    def apply(
        self, ops: Ops, arrays: Mapping[str, Tensor], embeddings: Tensor, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        method, vectors, offsets = self.method, embeddings, ops.zeros_like(embeddings[:, 0])
        recentres = method.recentre and method.neighbours
        if method.isolation or recentres:
            alike = cosines(ops, embeddings, arrays["embeddings"])
        if method.isolation:
            offsets += method.isolation * isolation(ops, alike, method.nearest, method.wide)
        if recentres:
            vectors = _recentre(ops, method, embeddings, alike, arrays["embeddings"])
        if method.offset:
            alike = cosines(ops, vectors, arrays["recentred"])
            offsets += method.offset * mean_of_largest(ops, alike, method.nearest)
        return vectors, offsets


def isolation(ops: Ops, alike: Tensor, nearest: int, wide: int) -> Tensor:
    """How much higher each row's `nearest` highest cosines are than its `wide` highest."""
    widely = largest(ops, alike, wide)
    return mean_of_largest(ops, widely, nearest) - ops.mean(widely, axis=1)


def reaches(faces: int) -> tuple[int, int]:
    """The `nearest` and `wide` of an isolation against so many. The first is always fewer."""
    return min(_FEWEST_NEIGHBOURS, max(1, round(0.02 * faces))), max(2, round(_WIDE_SHARE * faces))


def _recentre(ops: Ops, method: Method, rows: Tensor, alike: Tensor, cohort: Tensor) -> Tensor:
    # Weights fall to zero at the edge of the neighbourhood, so a template never jumps.
    edge = ops.min(largest(ops, alike, method.neighbours + 1), axis=1, keepdims=True)
    weights = ops.maximum(alike - edge, 0.0)
    total = ops.maximum(ops.sum(weights, axis=1, keepdims=True), 1e-12)
    return unit_rows(ops, rows - method.recentre * ops.matmul(weights, cohort) / total)
