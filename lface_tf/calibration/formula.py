"""What every method takes, and what it makes."""

import abc
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from lface_tf.calibration.ops import NUMPY, Ops, Tensor
from lface_tf.metrics.pairs import first_of_each
from lface_tf.metrics.templates import Templates, unit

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
