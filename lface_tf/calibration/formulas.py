"""What every method takes, and what it makes."""

import abc
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import scipy

from lface_tf.calibration.templates import Templates, unit
from lface_tf.errors import LfaceError
from lface_tf.metrics.pairs import first_of_each
from lface_tf.storage import Arrays

# MERGED: The array operations that formulas are written in, so that a served graph runs the same code.
#
# A formula takes `ops`, which is `keras.ops` in a graph and `NUMPY` everywhere else.


Ops = Any
Tensor = Any


class _NumPy:
    """NumPy, with the one function that `keras.ops` adds to it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    @staticmethod
    def top_k(x: np.ndarray, k: int, sorted: bool) -> tuple[np.ndarray]:
        return (np.partition(x, -k, axis=1)[:, -k:],)


NUMPY = _NumPy()


def cosines(ops: Ops, rows: Tensor, others: Tensor) -> Tensor:
    """Every row against every row of `others`, all of unit length."""
    return ops.matmul(rows, ops.transpose(others))


def largest(ops: Ops, values: Tensor, count: int) -> Tensor:
    """Each row's `count` largest values, in no order."""
    return ops.top_k(values, count, sorted=False)[0]


def mean_of_largest(ops: Ops, values: Tensor, count: int) -> Tensor:
    return ops.mean(largest(ops, values, count), axis=1)


def unit_rows(ops: Ops, rows: Tensor) -> Tensor:
    return rows / ops.maximum(ops.sqrt(ops.sum(rows * rows, axis=1, keepdims=True)), 1e-30)


# MERGED: What every method takes, and what it makes.


FOLDS = 5
# A cohort gains little past this many faces, and the time to fit it grows as their square.
MOST_FACES = 5000


@dataclasses.dataclass(frozen=True)
class CohortSample:
    """A cohort's unit embeddings, each one's person as a number, and any features."""

    embeddings: np.ndarray
    people: np.ndarray
    features: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.people)

    def take(self, rows: np.ndarray | slice) -> "CohortSample":
        features = None if self.features is None else self.features[rows]
        return CohortSample(self.embeddings[rows], self.people[rows], features)

    def folds(self, count: int) -> np.ndarray:
        """Each face's part, when the people are dealt at random into `count`."""
        return self._places() % count

    def sample(self, count: int, per_person: int = 2) -> "CohortSample":
        """Each person's first few faces, of people drawn at random until there are `count`."""
        return self.take(self.sample_rows(count, per_person))

    def sample_rows(self, count: int, per_person: int = 2) -> np.ndarray:
        return np.sort(first_of_each(self._places(), per_person)[:count])

    def _places(self) -> np.ndarray:
        names, ids = np.unique(self.people, return_inverse=True)
        return np.random.default_rng(0).permutation(len(names))[ids]


class Formula(abc.ABC):
    """A method fitted to a cohort: it makes each face's template from that face alone.

    Attributes:
        method: a dataclass of the settings, which are stored as JSON.
        embeddings: the unit embeddings of the cohort's faces that were kept.
    """

    method: Any
    embeddings: np.ndarray

    @abc.abstractmethod
    def arrays(self) -> dict[str, np.ndarray]:
        """The float32 arrays that are stored, and that `apply` reads."""

    @abc.abstractmethod
    def apply(
        self, ops: Ops, arrays: Mapping[str, Tensor], embeddings: Tensor, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The vectors and the offsets of unit embeddings. `arrays` are of the kind of `ops`."""

    @abc.abstractmethod
    def refit(self, faces: CohortSample) -> "Formula":
        """The same formula on the cohort less one of its `FOLDS`, to score that fold."""

    @property
    def feature_size(self) -> int:
        """How many features a face must bring."""
        return 0

    @property
    def reason(self) -> str:
        """What the method chose for this cohort and why, if it had a choice."""
        return ""

    def likenesses(
        self, embeddings: np.ndarray, features: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Unit vectors by which it finds like faces: those of these faces, and the cohort's."""
        return embeddings, self.embeddings

    def templates(self, embeddings: np.ndarray, features: np.ndarray | None = None) -> Templates:
        vectors, offsets = unit(embeddings), np.zeros(len(embeddings))
        for rows in chunks(len(vectors)):
            own = None if features is None else features[rows]
            vectors[rows], offsets[rows] = self.apply(NUMPY, self._exact, vectors[rows], own)
        return Templates(vectors, offsets)

    @functools.cached_property
    def _exact(self) -> dict[str, np.ndarray]:
        """In float64, a template does not depend on the batch that it is made in."""
        return {name: values.astype("f8") for name, values in self.arrays().items()}


def chunks(count: int) -> Iterator[slice]:
    return (slice(start, start + 256) for start in range(0, count, 256))


# MERGED: The formula of the methods that look at an embedding's neighbours in the cohort.
#
# A template removes some of what a face shares with its neighbours, and carries an offset for how
# crowded that neighbourhood still is and how far it lies from everyone else.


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


# MERGED: The formula that finds small groups in a network's last feature map.
#
# A good embedding has had most of a face's broad appearance trained out of it. The features that it
# is made from still have it, beside pose and lighting, which the cohort's discriminants drop. A
# face's direction among those discriminants is called its look.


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
