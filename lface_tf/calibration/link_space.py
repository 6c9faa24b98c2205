"""The scores that photos are linked by.

Plain cosines would link strangers of a small group that the model packs close together. So faces
are compared after a mild whitening, less how crowded their surroundings are. A bar is a number of
deviations above the median of such scores, which lets one bar suit any model.
"""

import dataclasses

import numpy as np

from lface_tf.calibration.formula import chunks
from lface_tf.calibration.ops import NUMPY, largest
from lface_tf.metrics.templates import unit

# A face's crowding is its mean cosine to its nearest others, past a few who may be its own person.
_NEAREST, _SKIPPED = 13, 3
# Among fewer people, the nearest few say less about a small group, and crowding counts for less.
_MANY_PEOPLE = 300
_REPEAT = 4.5
_PAIRS = 200_000


@dataclasses.dataclass(frozen=True)
class Scale:
    """Impostors' scores, after Fisher's transform.

    The deviation is that of their lower half, which repeat visitors do not reach.
    """

    median: float
    deviation: float

    @classmethod
    def of(cls, vectors: np.ndarray, offsets: np.ndarray) -> "Scale":
        scores = vectors @ vectors.T - offsets[:, None] / 2 - offsets / 2
        pairs = scores[~np.tri(len(scores), dtype=bool)]
        quantiles = np.quantile(pairs[:: 1 + len(pairs) // _PAIRS], [0.1587, 0.5])
        low, median = np.arctanh(np.clip(quantiles, -0.999, 0.999))
        return cls(median, median - low)

    def score(self, deviations: float) -> float:
        return float(np.tanh(self.median + deviations * self.deviation))


class LinkSpace:
    """Fitted to unit embeddings of different people, as far as that is known."""

    def __init__(self, strangers: np.ndarray) -> None:
        self._weight = min(1, len(strangers) / _MANY_PEOPLE)
        self._centre = strangers.mean(axis=0)
        _, spreads, self._axes = np.linalg.svd(strangers - self._centre, full_matrices=False)
        variances = np.maximum(spreads**2, 1e-12)
        ridge = variances @ variances / variances.sum() / self._weight
        self._shrinkage = 1 - np.sqrt(ridge / (variances + ridge))
        self._strangers = self._whiten(strangers)
        crowding = self._crowding(self._strangers)
        self._usual_crowding = np.median(crowding)
        self.scale = Scale.of(self._strangers, crowding - self._usual_crowding)

    def place(self, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Unit vectors and offsets, which score as templates do."""
        vectors = self._whiten(embeddings)
        return vectors, self._crowding(vectors) - self._usual_crowding

    def _whiten(self, embeddings: np.ndarray) -> np.ndarray:
        rows = embeddings - self._centre
        along_axes = rows @ self._axes.T
        return unit(rows - (along_axes * self._shrinkage) @ self._axes).astype("f4")

    def _crowding(self, vectors: np.ndarray) -> np.ndarray:
        crowding = np.zeros(len(vectors), "f4")
        if len(self._strangers) > _NEAREST:
            for rows in chunks(len(vectors)):
                nearest = np.sort(largest(NUMPY, vectors[rows] @ self._strangers.T, _NEAREST))
                crowding[rows] = self._weight * nearest[:, :-_SKIPPED].mean(axis=1)
        return crowding


def without_repeats(embeddings: np.ndarray) -> np.ndarray:
    """A first guess at one row a person: each row, unless an earlier one is very like it."""
    vectors = unit(embeddings - embeddings.mean(axis=0)).astype("f4")
    bar = Scale.of(vectors, np.zeros(len(vectors), "f4")).score(_REPEAT)
    distinct = vectors @ vectors.T <= bar
    kept = np.ones(len(vectors), bool)
    for row in range(len(vectors)):
        if kept[row]:
            kept[row + 1 :] &= distinct[row, row + 1 :]
    return np.flatnonzero(kept)
