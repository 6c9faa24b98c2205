"""The formula that finds small groups in a network's last feature map.

A good embedding has had most of a face's broad appearance trained out of it. The features that it
is made from still have it, beside pose and lighting, which the cohort's discriminants drop. A
face's direction among those discriminants is called its look.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import scipy

from lface_tf.calibration.formula import MOST_FACES, CohortSample, Formula, chunks
from lface_tf.calibration.neighbours import isolation, reaches
from lface_tf.calibration.ops import NUMPY, Ops, Tensor, cosines, mean_of_largest, unit_rows
from lface_tf.errors import LfaceError
from lface_tf.storage import Arrays

MAX_FEATURES = 4096
_DISCRIMINANTS, _RIDGE, _NEAR_SHARE = 32, 0.2, 0.03
# Floors, so that the rounding of something that hardly varies is never magnified into an offset:
# a channel's deviation over the mean one, isolation's, and crowding's over that of the cosines.
_DEAD_CHANNEL, _FLAT, _EVEN = 0.05, 0.02, 0.1


@dataclasses.dataclass(frozen=True)
class AppearanceMethod:
    """How an offset is made, from two terms. The vector stays the embedding.

    Attributes:
        isolation: what a deviation of the look's isolation adds, in deviations of impostor cosines.
        crowding: the same for the embedding's mean cosine to the nearest 3% of the cohort.
        isolation_weight, crowding_weight: those as multiples of the terms, which `fit` sets.
        mean: the cohort's mean offset, which is taken off, so that scores stay near cosines.
    """

    isolation: float
    crowding: float
    isolation_weight: float = 0.0
    crowding_weight: float = 0.0
    mean: float = 0.0

    def fit(self, faces: CohortSample) -> "Appearance":
        centre, projection = discriminants(faces)
        kept = faces.sample(MOST_FACES)
        looks = looks_of(NUMPY, kept.features, centre, projection).astype("f4")
        embeddings = kept.embeddings.astype("f4")
        apart, near, (total, squares, pairs) = *np.empty((2, len(kept))), np.zeros(3)
        # No face is compared with its own person, who would not be in the cohort in use.
        for rows in chunks(len(kept)):
            own = kept.people[rows, None] == kept.people
            alike, similar = (np.where(own, -2, x[rows] @ x.T) for x in (embeddings, looks))
            apart[rows], near[rows] = _terms(NUMPY, similar, alike)
            impostors = alike[~own].astype("f8")
            total, squares = total + impostors.sum(), squares + impostors @ impostors
            pairs += len(impostors)
        deviation = np.sqrt(max(squares / pairs - (total / pairs) ** 2, 0))
        first = float(self.isolation * deviation / max(apart.std(), _FLAT))
        second = float(self.crowding * deviation / max(near.std(), _EVEN * deviation, 1e-9))
        mean = float(np.mean(first * apart + second * near))
        method = AppearanceMethod(self.isolation, self.crowding, first, second, mean)
        return Appearance(method, embeddings, centre, projection, looks)


@dataclasses.dataclass(frozen=True)
class Appearance(Formula):
    """The cohort's embeddings and looks, and what turns features into a look."""

    ARRAYS: ClassVar = ("embeddings", "centre", "projection", "looks")

    method: AppearanceMethod
    embeddings: np.ndarray
    centre: np.ndarray
    projection: np.ndarray
    looks: np.ndarray

    @classmethod
    def load(cls, settings: Mapping[str, Any], arrays: Arrays) -> "Appearance":
        return cls(AppearanceMethod(**settings), *(arrays[name] for name in cls.ARRAYS))

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in self.ARRAYS}

    def refit(self, faces: CohortSample) -> "Appearance":
        return self.method.fit(faces)

    @property
    def feature_size(self) -> int:
        return len(self.centre)

    def likenesses(
        self, embeddings: np.ndarray, features: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        return looks_of(NUMPY, features, self.centre, self.projection), self.looks

    def apply(
        self, ops: Ops, arrays: Mapping[str, Tensor], embeddings: Tensor, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        looks = looks_of(ops, features, arrays["centre"], arrays["projection"])
        similar = cosines(ops, looks, arrays["looks"])
        apart, near = _terms(ops, similar, cosines(ops, embeddings, arrays["embeddings"]))
        method = self.method
        offsets = method.isolation_weight * apart + method.crowding_weight * near
        return embeddings, offsets - method.mean


def looks_of(ops: Ops, features: Tensor, centre: Tensor, projection: Tensor) -> Tensor:
    return unit_rows(ops, ops.matmul(features - centre, projection))


def discriminants(faces: CohortSample) -> tuple[np.ndarray, np.ndarray]:
    """The features' centre, and the projection that best tells the cohort's people apart."""
    faces = faces.sample(4 * MOST_FACES, per_person=10)
    if faces.features is None:
        raise LfaceError(
            "The appearance method needs each image's features beside its embedding. "
            "`lface embed` writes them; `appearance_from` takes them from a second model."
        )
    if (size := faces.features.shape[1]) > MAX_FEATURES:
        raise LfaceError(
            f"There are {size:,} features an image, past the limit of {MAX_FEATURES:,}. "
            "Average the feature map over its positions."
        )
    centre, spread = faces.features.mean(axis=0), faces.features.std(axis=0)
    spread = np.maximum(spread, _DEAD_CHANNEL * spread.mean() or 1)
    standard = (faces.features - centre) / spread
    _, ids, counts = np.unique(faces.people, return_inverse=True, return_counts=True)
    means = np.zeros((len(counts), size))
    np.add.at(means, ids, standard / counts[ids, None])
    residuals = (standard - means[ids])[counts[ids] > 1]
    within = residuals.T @ residuals / max(len(ids) - len(counts), 1)
    # With one photo a person there is no scatter, and these are principal components.
    within += max(_RIDGE * np.trace(within) / size, 1e-3) * np.eye(size)
    best = size - min(_DISCRIMINANTS, size, len(counts) - 1), size - 1
    directions = scipy.linalg.eigh(means.T @ means, within, subset_by_index=best)[1]
    return centre.astype("f4"), (directions / spread[:, None]).astype("f4")


def _terms(ops: Ops, looks: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """From their cosines to the cohort: the look's isolation, and the embedding's crowding."""
    size = looks.shape[1]
    near = mean_of_largest(ops, embeddings, max(1, round(_NEAR_SHARE * size)))
    return isolation(ops, looks, *reaches(size)), near
