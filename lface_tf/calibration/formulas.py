"""The formulas that turn a face's embedding into its template, by comparing it with a cohort.

A cohort is a sample of faces like those that the model will see. There are two kinds of formula:

- `NeighbourFormula` looks at the embedding's nearest neighbours in the cohort.
- `AppearanceFormula` also looks at the network's features, which are its last feature map averaged
  over positions. `CombinedFormula` adds one term to it.

Each formula is written once, against `ops`. That is `keras.ops` in a served graph, and `NUMPY`
everywhere else. Each has a dataclass of settings, which a calibration's file stores as JSON.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from lface_tf.errors import LfaceError
from lface_tf.metrics.pairs import first_of_each
from lface_tf.metrics.templates import Templates, unit
from lface_tf.storage import Arrays

Ops = Any
Tensor = Any

# A threshold is measured on each of this many parts of the cohort, with the formula of the rest.
FOLDS = 5
# A formula gains little from more faces than this, and the time to fit it grows as their square.
MOST_FACES = 5000
MAX_FEATURES = 4096
# A face's wide neighbourhood is this share of the cohort, so that it reaches past a minority.
_WIDE_SHARE = 0.3
_NEAREST = 10


@dataclasses.dataclass(frozen=True)
class CohortSample:
    """Some faces: their unit embeddings, each one's person as a number, and any features."""

    embeddings: np.ndarray
    people: np.ndarray
    features: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.people)

    @property
    def num_people(self) -> int:
        return len(np.unique(self.people))

    def take(self, rows: np.ndarray | slice) -> CohortSample:
        features = None if self.features is None else self.features[rows]
        return CohortSample(self.embeddings[rows], self.people[rows], features)

    def folds(self, count: int) -> np.ndarray:
        """Deals the people at random into `count` parts, and returns each face's part."""
        return self._shuffled_people() % count

    def sample(self, count: int, per_person: int = 2) -> CohortSample:
        """Draws people at random, with their first few faces, until there are `count` faces."""
        return self.take(self.sample_rows(count, per_person))

    def sample_rows(self, count: int, per_person: int = 2) -> np.ndarray:
        return np.sort(first_of_each(self._shuffled_people(), per_person)[:count])

    def _shuffled_people(self) -> np.ndarray:
        names, ids = np.unique(self.people, return_inverse=True)
        return np.random.default_rng(0).permutation(len(names))[ids]


class Formula(abc.ABC):
    """A method that has been fitted to a cohort. It makes a template from one face alone.

    Attributes:
        settings: a dataclass of plain values.
        embeddings: the unit embeddings of the cohort's faces that the formula keeps.
    """

    settings: Any
    embeddings: np.ndarray

    @abc.abstractmethod
    def arrays(self) -> dict[str, np.ndarray]:
        """The float32 arrays that a calibration's file stores, and that `apply` reads."""

    @abc.abstractmethod
    def apply(
        self, ops: Ops, arrays: Mapping[str, Tensor], embeddings: Tensor, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the vectors and the offsets of unit embeddings. All tensors are of `ops`."""

    @abc.abstractmethod
    def refit(self, faces: CohortSample) -> Formula:
        """Fits the same settings to the cohort without one of its `FOLDS`, to score that fold."""

    @property
    def feature_size(self) -> int:
        """How many features the formula needs for each face."""
        return 0

    @property
    def reason(self) -> str:
        """What the method chose for this cohort and why, if it had a choice."""
        return ""

    def likenesses(
        self, embeddings: np.ndarray, features: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The unit vectors by which it finds similar faces: these faces', and the cohort's."""
        return embeddings, self.embeddings

    def templates(self, embeddings: np.ndarray, features: np.ndarray | None = None) -> Templates:
        vectors, offsets = unit(embeddings), np.zeros(len(embeddings))
        for rows in chunks(len(vectors)):
            of_rows = None if features is None else features[rows]
            vectors[rows], offsets[rows] = self.apply(NUMPY, self._float64, vectors[rows], of_rows)
        return Templates(vectors, offsets)

    @functools.cached_property
    def _float64(self) -> dict[str, np.ndarray]:
        """In float64, a template does not depend on the batch that it is made in."""
        return {name: values.astype("f8") for name, values in self.arrays().items()}


# The formula on an embedding's neighbours
#
# The vector loses some of what the face shares with its neighbours. The offset grows with how
# crowded that neighbourhood still is, and with how far it lies from everyone else.

# A neighbourhood that was larger than a minority's share of the cohort would be mostly others.
_NEIGHBOURHOOD_SHARE = 0.05


@dataclasses.dataclass(frozen=True)
class NeighbourSettings:
    """The settings of a `NeighbourFormula`. `fit` lowers the counts to suit a small cohort.

    Attributes:
        recentre: how much of the neighbours' weighted mean is taken off the embedding.
        neighbours: how many of the cohort's faces make that mean.
        offset: the weight of the vector's mean cosine to the nearest recentred faces.
        nearest: how many faces count as the nearest.
        isolation: the weight of how much closer the embedding is to its `nearest` faces than to
            its `wide` nearest.
        wide: how many faces that wider neighbourhood has.
        per_person: how many of each person's faces the formula keeps, or 0 for all. A person with
            many would pass for a small group, and get so large an offset that they never matched.
    """

    recentre: float
    neighbours: int
    offset: float
    nearest: int
    isolation: float = 0.0
    wide: int = 0
    per_person: int = 0

    def fit(self, faces: CohortSample) -> NeighbourFormula:
        if self.per_person:
            faces = faces.take(np.sort(first_of_each(faces.people, self.per_person)))
        people, embeddings = faces.people, unit(faces.embeddings)
        strangers = len(people) - int(np.bincount(people).max())
        local = max(_NEAREST, round(_NEIGHBOURHOOD_SHARE * len(people)))
        settings = dataclasses.replace(
            self,
            neighbours=min(self.neighbours, local, strangers // 2),
            nearest=min(self.nearest, strangers),
            wide=min(self.wide, max(self.nearest, round(_WIDE_SHARE * len(people))), strangers),
        )
        recentred = embeddings.copy()
        if settings.recentre and settings.neighbours:
            for rows in chunks(len(people)):
                alike = _cosines_to_strangers(embeddings, people, rows)
                recentred[rows] = _recentre(NUMPY, settings, embeddings[rows], alike, embeddings)
        return NeighbourFormula(settings, embeddings.astype("f4"), recentred.astype("f4"))


@dataclasses.dataclass(frozen=True)
class NeighbourFormula(Formula):
    """It keeps the cohort's embeddings, both as they came and as recentred among themselves."""

    settings: NeighbourSettings
    embeddings: np.ndarray
    recentred: np.ndarray

    @classmethod
    def load(cls, settings: Mapping[str, Any], arrays: Arrays) -> NeighbourFormula:
        return cls(NeighbourSettings(**settings), arrays["embeddings"], arrays["recentred"])

    def arrays(self) -> dict[str, np.ndarray]:
        return {"embeddings": self.embeddings, "recentred": self.recentred}

    def apply(
        self, ops: Ops, arrays: Mapping[str, Tensor], embeddings: Tensor, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        settings, vectors, offsets = self.settings, embeddings, ops.zeros_like(embeddings[:, 0])
        recentres = settings.recentre and settings.neighbours
        if settings.isolation or recentres:
            alike = cosines(ops, embeddings, arrays["embeddings"])
        if settings.isolation:
            offsets += settings.isolation * isolation(ops, alike, settings.nearest, settings.wide)
        if recentres:
            vectors = _recentre(ops, settings, embeddings, alike, arrays["embeddings"])
        if settings.offset:
            alike = cosines(ops, vectors, arrays["recentred"])
            offsets += settings.offset * mean_of_largest(ops, alike, settings.nearest)
        return vectors, offsets

    def refit(self, faces: CohortSample) -> NeighbourFormula:
        """With a fold left out, the same share of the cohort is fewer faces."""
        counts = ("neighbours", "nearest", "wide")
        fewer = {name: round(getattr(self.settings, name) * (1 - 1 / FOLDS)) for name in counts}
        return dataclasses.replace(self.settings, **fewer).fit(faces)


def _recentre(
    ops: Ops, settings: NeighbourSettings, rows: Tensor, alike: Tensor, cohort: Tensor
) -> Tensor:
    # The weights fall to zero at the edge of the neighbourhood, so a template never jumps.
    edge = ops.min(largest(ops, alike, settings.neighbours + 1), axis=1, keepdims=True)
    weights = ops.maximum(alike - edge, 0.0)
    total = ops.maximum(ops.sum(weights, axis=1, keepdims=True), 1e-12)
    return _unit_rows(ops, rows - settings.recentre * ops.matmul(weights, cohort) / total)


# The formula on a network's features
#
# Training removes most of a face's broad appearance from a good embedding. The features still have
# it, along with pose and lighting. The linear discriminants of the cohort's people keep the
# appearance and drop the rest. We call a face's direction among those discriminants its look.

_DISCRIMINANTS = 32
# The ridge of the within-person covariance, as a share of its mean variance.
_RIDGE = 0.2
# A face's crowding is its mean cosine to this share of the cohort.
_CROWDING_SHARE = 0.03
# These floors keep the rounding error of a quantity that hardly varies out of the offsets. They
# are for a channel's deviation as a share of the channels' mean, for the deviation of isolation,
# and for the deviation of crowding as a share of that of the impostors' cosines.
_CHANNEL_FLOOR, _ISOLATION_FLOOR, _CROWDING_FLOOR = 0.05, 0.02, 0.1


@dataclasses.dataclass(frozen=True)
class AppearanceSettings:
    """The settings of an `AppearanceFormula`. `fit` sets the last three from the first two.

    Attributes:
        isolation: what one standard deviation of the look's isolation adds to the offset, in
            standard deviations of the impostors' cosines.
        crowding: the same for the embedding's mean cosine to the nearest 3% of the cohort.
        isolation_weight, crowding_weight: the factors of the two terms that give that effect.
        mean: the cohort's mean offset. It is taken off, so that scores stay near cosines.
    """

    isolation: float
    crowding: float
    isolation_weight: float = 0.0
    crowding_weight: float = 0.0
    mean: float = 0.0

    def fit(self, faces: CohortSample) -> AppearanceFormula:
        centre, projection = discriminants(faces)
        kept = faces.sample(MOST_FACES)
        looks = looks_of(NUMPY, kept.features, centre, projection).astype("f4")
        embeddings = kept.embeddings.astype("f4")
        isolated, crowded = np.empty((2, len(kept)))
        total, squares, pairs = np.zeros(3)
        for rows in chunks(len(kept)):
            by_embedding = _cosines_to_strangers(embeddings, kept.people, rows)
            by_look = _cosines_to_strangers(looks, kept.people, rows)
            isolated[rows], crowded[rows] = _isolation_and_crowding(NUMPY, by_look, by_embedding)
            impostors = by_embedding[kept.people[rows, None] != kept.people].astype("f8")
            total += impostors.sum()
            squares += impostors @ impostors
            pairs += len(impostors)
        deviation = np.sqrt(max(squares / pairs - (total / pairs) ** 2, 0))
        isolation_spread = max(isolated.std(), _ISOLATION_FLOOR)
        crowding_spread = max(crowded.std(), _CROWDING_FLOOR * deviation, 1e-9)
        isolation_weight = float(self.isolation * deviation / isolation_spread)
        crowding_weight = float(self.crowding * deviation / crowding_spread)
        mean = float(np.mean(isolation_weight * isolated + crowding_weight * crowded))
        settings = AppearanceSettings(
            self.isolation, self.crowding, isolation_weight, crowding_weight, mean
        )
        return AppearanceFormula(settings, embeddings, centre, projection, looks)


@dataclasses.dataclass(frozen=True)
class AppearanceFormula(Formula):
    """It leaves the vector as it is, and offsets faces whose look belongs to a small group.

    It keeps the cohort's embeddings and looks, and the projection that turns features into a look.
    """

    ARRAYS: ClassVar = ("embeddings", "centre", "projection", "looks")
    SETTINGS: ClassVar[type[AppearanceSettings]] = AppearanceSettings

    settings: AppearanceSettings
    embeddings: np.ndarray
    centre: np.ndarray
    projection: np.ndarray
    looks: np.ndarray

    @classmethod
    def load(cls, settings: Mapping[str, Any], arrays: Arrays) -> AppearanceFormula:
        return cls(cls.SETTINGS(**settings), *(arrays[name] for name in cls.ARRAYS))

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in self.ARRAYS}

    def apply(
        self, ops: Ops, arrays: Mapping[str, Tensor], embeddings: Tensor, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        looks = looks_of(ops, features, arrays["centre"], arrays["projection"])
        by_look = cosines(ops, looks, arrays["looks"])
        by_embedding = cosines(ops, embeddings, arrays["embeddings"])
        isolated, crowded = _isolation_and_crowding(ops, by_look, by_embedding)
        settings = self.settings
        offsets = settings.isolation_weight * isolated + settings.crowding_weight * crowded
        return embeddings, offsets - settings.mean

    def refit(self, faces: CohortSample) -> AppearanceFormula:
        return self.settings.fit(faces)

    @property
    def feature_size(self) -> int:
        return len(self.centre)

    def likenesses(
        self, embeddings: np.ndarray, features: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        return looks_of(NUMPY, features, self.centre, self.projection), self.looks


@dataclasses.dataclass(frozen=True)
class CombinedSettings(AppearanceSettings):
    """The settings of a `CombinedFormula`.

    Attributes:
        knee: the offset gains however much the face's mean cosine to its nearest few exceeds this.
    """

    knee: float = 0.0

    def fit(self, faces: CohortSample) -> CombinedFormula:
        fitted, kept = super().fit(faces), faces.sample(MOST_FACES)
        nearness = np.empty(len(kept))
        for rows in chunks(len(kept)):
            alike = _cosines_to_strangers(fitted.embeddings, kept.people, rows)
            nearness[rows] = _nearness(NUMPY, alike)
        median, deviation = median_and_deviation(nearness)
        knee = float(median + deviation)
        settings = CombinedSettings(**dataclasses.asdict(fitted.settings), knee=knee)
        return CombinedFormula(settings, **fitted.arrays())


@dataclasses.dataclass(frozen=True)
class CombinedFormula(AppearanceFormula):
    """It adds a further offset for the faces that the embeddings crowd far more than most.

    That suits a good model that fails on one kind of face, such as small children. A
    `NeighbourFormula` would offset every face by its neighbours, which is noise for the others.
    """

    SETTINGS: ClassVar = CombinedSettings

    settings: CombinedSettings

    def apply(
        self, ops: Ops, arrays: Mapping[str, Tensor], embeddings: Tensor, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        vectors, offsets = super().apply(ops, arrays, embeddings, features)
        nearness = _nearness(ops, cosines(ops, embeddings, arrays["embeddings"]))
        return vectors, offsets + ops.maximum(nearness - self.settings.knee, 0.0)


def discriminants(faces: CohortSample) -> tuple[np.ndarray, np.ndarray]:
    """Returns the features' centre, and the projection that best tells the people apart."""
    import scipy.linalg  # Only fitting needs SciPy, and `lface verify` starts faster without it.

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
    spread = np.maximum(spread, _CHANNEL_FLOOR * spread.mean() or 1)
    standard = (faces.features - centre) / spread
    _, ids, counts = np.unique(faces.people, return_inverse=True, return_counts=True)
    means = np.zeros((len(counts), size))
    np.add.at(means, ids, standard / counts[ids, None])
    residuals = (standard - means[ids])[counts[ids] > 1]
    within = residuals.T @ residuals / max(len(ids) - len(counts), 1)
    # With one photo of each person only the ridge is left, and we get the principal components.
    within += max(_RIDGE * np.trace(within) / size, 1e-3) * np.eye(size)
    best = size - min(_DISCRIMINANTS, size, len(counts) - 1), size - 1
    directions = scipy.linalg.eigh(means.T @ means, within, subset_by_index=best)[1]
    return centre.astype("f4"), (directions / spread[:, None]).astype("f4")


def looks_of(ops: Ops, features: Tensor, centre: Tensor, projection: Tensor) -> Tensor:
    return _unit_rows(ops, ops.matmul(features - centre, projection))


def _isolation_and_crowding(
    ops: Ops, by_look: Tensor, by_embedding: Tensor
) -> tuple[Tensor, Tensor]:
    """Takes the cosines of some faces' looks, and of their embeddings, to the cohort's."""
    size = by_look.shape[1]
    crowding = mean_of_largest(ops, by_embedding, max(1, round(_CROWDING_SHARE * size)))
    return isolation(ops, by_look, *neighbourhood_sizes(size)), crowding


def _nearness(ops: Ops, alike: Tensor) -> Tensor:
    return mean_of_largest(ops, alike, neighbourhood_sizes(alike.shape[1])[0])


# The operations that the formulas share


def isolation(ops: Ops, alike: Tensor, nearest: int, wide: int) -> Tensor:
    """How much higher each row's `nearest` highest cosines are than its `wide` highest.

    It is high for a face of a small group, which is close to a few faces and far from the rest.
    """
    widely = largest(ops, alike, wide)
    return mean_of_largest(ops, widely, nearest) - ops.mean(widely, axis=1)


def neighbourhood_sizes(faces: int) -> tuple[int, int]:
    """The `nearest` and `wide` of `isolation` for a cohort of this size. The first is smaller."""
    return min(_NEAREST, max(1, round(0.02 * faces))), max(2, round(_WIDE_SHARE * faces))


def cosines(ops: Ops, rows: Tensor, others: Tensor) -> Tensor:
    """The cosine of every row to every row of `others`. All must have unit length."""
    return ops.matmul(rows, ops.transpose(others))


def largest(ops: Ops, values: Tensor, count: int) -> Tensor:
    """Each row's `count` largest values, in no order."""
    return ops.top_k(values, count, sorted=False)[0]


def mean_of_largest(ops: Ops, values: Tensor, count: int) -> Tensor:
    return ops.mean(largest(ops, values, count), axis=1)


def median_and_mad(values: np.ndarray) -> tuple[float, float]:
    """The median, and the standard deviation as the median absolute deviation estimates it."""
    median = np.median(values)
    return float(median), 1.4826 * float(np.median(np.abs(values - median)))


def median_and_deviation(values: np.ndarray) -> tuple[float, float]:
    """Takes the standard deviation from the lower half, so that high outliers do not move it."""
    low, median = np.quantile(values, [0.1587, 0.5])
    return median, median - low


def chunks(count: int) -> Iterator[slice]:
    """Splits `count` rows into slices whose cosines to a whole cohort fit in memory."""
    return (slice(start, start + 256) for start in range(0, count, 256))


def _unit_rows(ops: Ops, rows: Tensor) -> Tensor:
    return rows / ops.maximum(ops.sqrt(ops.sum(rows * rows, axis=1, keepdims=True)), 1e-30)


def _cosines_to_strangers(vectors: np.ndarray, people: np.ndarray, rows: slice) -> np.ndarray:
    """A face's own person gets -2, since a face that is verified later is not in the cohort."""
    return np.where(people[rows, None] == people, -2, vectors[rows] @ vectors.T)


class _NumPy:
    """NumPy, with the one function that the formulas need and only `keras.ops` has."""

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    @staticmethod
    def top_k(x: np.ndarray, k: int, sorted: bool) -> tuple[np.ndarray]:
        return (np.partition(x, -k, axis=1)[:, -k:],)


NUMPY = _NumPy()
