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
_ANCHORS = 16
# Two quantiles of a face's scores, and where a normal distribution has them.
_UPPER, _UPPER_DEVIATIONS = (0.66, 0.82), (0.412, 0.915)
# Real models' upper tails are a little wider than their lower halves, and the bars allow for that.
_TAIL_SLACK = 0.75


@dataclasses.dataclass(frozen=True)
class Scale:
    """Impostors' scores, after Fisher's transform.

    `deviation` is that of their lower half, which repeat visitors do not reach. Where the people
    form groups that never match across, that half says nothing of the scores within a group. So
    `tail_centre` and `tail_deviation` describe a typical face's highest scores as well.
    """

    median: float
    deviation: float
    tail_centre: float
    tail_deviation: float

    @classmethod
    def of(cls, vectors: np.ndarray, offsets: np.ndarray) -> "Scale":
        rows = slice(None, None, 1 + len(vectors) ** 2 // _PAIRS)
        scores = vectors[rows] @ vectors.T - offsets[rows, None] / 2 - offsets / 2
        others = np.arange(len(vectors))[rows, None] != np.arange(len(vectors))
        scores = np.arctanh(np.clip(scores[others], -0.999, 0.999)).reshape(len(scores), -1)
        low, median = np.quantile(scores, [0.1587, 0.5])
        near, far = np.quantile(scores, _UPPER, axis=1)
        spread = np.median(far - near) / np.ptp(_UPPER_DEVIATIONS)
        return cls(median, median - low, np.median(near) - _UPPER_DEVIATIONS[0] * spread, spread)

    def score(self, deviations: float) -> float:
        by_lower_half = self.median + deviations * self.deviation
        by_tail = self.tail_centre + _TAIL_SLACK * deviations * self.tail_deviation
        return float(np.tanh(max(by_lower_half, by_tail)))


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
    """A first guess at one row a person: each row, unless an earlier one is very like it.

    A frequent visitor drags the mean of all rows, and widens their scale. Faces that lie far apart
    are free of that, but are few. A poor start leaves repeats in, so the shorter guess is taken.
    """
    starts = np.arange(len(embeddings)), _far_apart(embeddings)
    return min((_thin(embeddings, start) for start in starts), key=len)


def _thin(embeddings: np.ndarray, strangers: np.ndarray) -> np.ndarray:
    """Each pass takes its centre and its scale from the rows that the last one kept."""
    for _ in range(2):
        vectors = unit(embeddings - embeddings[strangers].mean(axis=0)).astype("f4")
        bar = Scale.of(vectors[strangers], np.zeros(len(strangers), "f4")).score(_REPEAT)
        distinct = vectors @ vectors.T <= bar
        kept = np.ones(len(vectors), bool)
        for row in range(len(vectors)):
            if kept[row]:
                kept[row + 1 :] &= distinct[row, row + 1 :]
        strangers = np.flatnonzero(kept)
        if len(strangers) < _ANCHORS:
            break
    return strangers


def _far_apart(embeddings: np.ndarray) -> np.ndarray:
    """Some rows, each the one that is least like any row chosen before it."""
    rows, nearest = [0], embeddings @ embeddings[0]
    while len(rows) < min(_ANCHORS, len(embeddings)):
        rows.append(int(nearest.argmin()))
        nearest = np.maximum(nearest, embeddings @ embeddings[rows[-1]])
    return np.array(rows)
