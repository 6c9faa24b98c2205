"""Error rates of scored pairs: the ROC, the threshold for an FMR, and errors person by person.

A pair is accepted when its score is above the threshold. Between two neighbouring genuine scores
the ROC is a straight line, so it is enough to count the impostors on each side of every genuine
score, and no impostor score is kept. Past two million genuine pairs, evenly spaced ones stand for
them, which moves no rate by more than 1e-6.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from lface_tf.metrics.pairs import Pairs, Trials

Rate = Literal["fmr", "fnmr"]
RATES: tuple[Rate, ...] = ("fmr", "fnmr")
# A rate or a threshold that rests on fewer errors than this is mostly noise.
MIN_ERRORS = 10
# Guessing gives an EER of 0.5. Scores with this EER or more are no better than chance.
CHANCE_EER = 0.45
_EDGES = 2_000_000
# The FMRs at which the TAR is given, by their keys in metrics.json.
TAR_FMRS = {f"{10.0**-power:.0e}": float(f"1e-{power}") for power in range(1, 7)}


def allowed_errors(fmr: float, impostors: float) -> int:
    """The most false matches within `fmr`."""
    return math.floor(fmr * impostors * (1 + 1e-12))


def supports(impostors: float, fmr: float) -> bool:
    """Whether there are enough impostor pairs to set a threshold for `fmr`."""
    return allowed_errors(fmr, impostors) >= MIN_ERRORS


@dataclasses.dataclass(frozen=True)
class Curve:
    """The pairs accepted as the threshold falls, from none to all.

    Entry 1 + 2i counts the scores above `edges[i]`, and the next counts those that reach it.
    Every rate is NaN where it has no pairs.
    """

    edges: np.ndarray
    genuine_accepted: np.ndarray
    impostors_accepted: np.ndarray

    @property
    def genuine(self) -> float:
        return float(self.genuine_accepted[-1])

    @property
    def impostors(self) -> float:
        return float(self.impostors_accepted[-1])

    @functools.cached_property
    def fmr(self) -> np.ndarray:
        return self.impostors_accepted / (self.impostors or math.nan)

    @functools.cached_property
    def fnmr(self) -> np.ndarray:
        return 1 - self.genuine_accepted / (self.genuine or math.nan)

    @property
    def eer(self) -> float:
        """Where the linearly interpolated ROC crosses FMR = FNMR."""
        if not (self.genuine and self.impostors):
            return math.nan
        gap = self.fmr - self.fnmr
        after = int(np.searchsorted(gap, 0))
        return float(np.interp(0, gap[after - 1 : after + 1], self.fmr[after - 1 : after + 1]))

    @property
    def auc(self) -> float:
        return float(1 - np.diff(self.fmr) @ (self.fnmr[1:] + self.fnmr[:-1]) / 2)

    def allowed(self, fmr: float) -> int:
        return allowed_errors(fmr, self.impostors)

    def tar_at(self, fmr: float) -> float:
        """The share of genuine pairs accepted at the lowest threshold within `fmr`."""
        last = np.searchsorted(self.impostors_accepted, self.allowed(fmr), side="right") - 1
        return float(1 - self.fnmr[last]) if self.impostors else math.nan


def count_accepted(scores: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Counts of rising `scores` at falling `edges`, laid out as in `Curve`."""
    below = np.stack([np.searchsorted(scores, edges, side) for side in ("right", "left")], axis=1)
    return np.concatenate([[0], len(scores) - below.ravel(), [len(scores)]]).astype(np.int64)


def measure_curve(trials: Trials) -> Curve:
    genuine = np.sort(trials.genuine.scores)
    edges = np.unique(np.append(genuine[:: 1 + len(genuine) // _EDGES], trials.sample_scores()))[
        ::-1
    ]
    impostors = np.zeros(2 * len(edges) + 2, np.int64)
    for block in trials.impostors():
        scores = np.sort(block.scores, axis=None)
        impostors += count_accepted(
            scores[: np.searchsorted(scores, scores.dtype.type("nan"))], edges
        )
    return Curve(edges, count_accepted(genuine, edges), impostors)


def threshold_at(trials: Trials, curve: Curve, fmr: float) -> float:
    """The lowest threshold whose FMR is within `fmr`: an impostor's exact score."""
    return thresholds_at(trials, curve, [fmr])[0]


def thresholds_at(trials: Trials, curve: Curve, fmrs: Sequence[float]) -> list[float]:
    """`threshold_at` for each of `fmrs`, in one pass over the pairs."""
    allowed = np.minimum([curve.allowed(fmr) for fmr in fmrs], int(curve.impostors) - 1)
    entries = np.searchsorted(curve.impostors_accepted, allowed, side="right")
    edges = np.concatenate([[np.inf], curve.edges, [-np.inf]]).astype(curve.edges.dtype)
    # An even entry is the scores at an edge. An odd one is those between two, which are gathered.
    between: dict[int, list[np.ndarray]] = {entry: [] for entry in entries if entry % 2}
    for block in trials.impostors() if between else ():
        scores = block.scores
        for entry in sorted(between, reverse=True):
            scores = scores[scores > edges[entry // 2 + 1]]
            between[entry].append(scores[scores < edges[entry // 2]])
    ranks = allowed - curve.impostors_accepted[entries - 1]
    return [
        float(np.sort(np.concatenate(between[at]))[-1 - rank] if at % 2 else edges[at // 2])
        for at, rank in zip(entries, ranks, strict=True)
    ]


@dataclasses.dataclass(frozen=True)
class Errors:
    """One kind of error among some pairs. Sets of pairs can be added, and taken from each other.

    Attributes:
        counts: the errors at each of some thresholds.
        own_errors: the errors that each person is in, at the first threshold.
        own_pairs: the pairs that each person is in.
    """

    counts: np.ndarray
    pairs: int
    own_errors: np.ndarray
    own_pairs: np.ndarray

    @property
    def rates(self) -> np.ndarray:
        return self.counts / (self.pairs or math.nan)

    def with_lost(self, lost: np.ndarray) -> "Errors":
        """Adds each person's pairs that got no score, which are errors at every threshold."""
        return self + Errors(np.array(lost.sum()), int(lost.sum()), lost, lost)

    def __add__(self, other: "Errors") -> "Errors":
        return self._combined(other, 1)

    def __sub__(self, other: "Errors") -> "Errors":
        return self._combined(other, -1)

    def _combined(self, other: "Errors", sign: int) -> "Errors":
        return Errors(
            self.counts + sign * other.counts,
            self.pairs + sign * other.pairs,
            self.own_errors + sign * other.own_errors,
            self.own_pairs + sign * other.own_pairs,
        )


def count_errors(
    trials: Trials,
    thresholds: Sequence[float] | np.ndarray,
    watch: Callable[[Pairs], None] | None = None,
) -> dict[Rate, Errors]:
    """The false matches and the false non-matches, in one pass over the pairs.

    `watch` is shown each block of impostors on the way. A threshold of NaN makes no errors.
    """
    size, genuine = trials.num_people, trials.genuine
    cuts = np.array(thresholds, genuine.scores.dtype)
    own_matches, matches = np.zeros(size, np.int64), np.zeros(len(cuts), np.int64)
    for block in trials.impostors():
        own_matches += block.where(block.scores > cuts[0]).per_person(size)
        tail = np.sort(block.scores[block.scores > cuts.min()])
        matches += len(tail) - np.searchsorted(tail, cuts, side="right")
        if watch:
            watch(block)
    own_refusals = genuine.where(genuine.scores <= cuts[0]).per_person(size)
    refusals = np.searchsorted(np.sort(genuine.scores), cuts, side="right")
    refusals[np.isnan(cuts)] = 0
    return {
        "fmr": Errors(matches, trials.num_impostors, own_matches, trials.impostors_per_person()),
        "fnmr": Errors(refusals, len(genuine.scores), own_refusals, genuine.per_person(size)),
    }


def cross_validate(scores: np.ndarray, same: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """LFW's accuracy: whether the best threshold of the other folds decides each pair rightly."""
    right = np.empty(len(scores), bool)
    for fold in np.unique(folds):
        held = folds == fold
        right[held] = (scores[held] > _best_threshold(scores[~held], same[~held])) == same[held]
    return right


def _best_threshold(scores: np.ndarray, same: np.ndarray) -> float:
    """Midway between two scores, and the lowest of those that tie."""
    values, places = np.unique(scores.astype(np.float64), return_inverse=True)
    gain = np.append(0, np.cumsum(np.bincount(places, np.where(same, -1, 1))))
    cuts = np.concatenate([[-np.inf], (values[1:] + values[:-1]) / 2, [np.inf]])
    return cuts[gain.argmax()]


def fold_mean(right: np.ndarray, folds: np.ndarray, weights: np.ndarray) -> float:
    """The mean over folds of each fold's weighted accuracy."""
    totals, hits = np.bincount(folds, weights), np.bincount(folds, weights * right)
    return float(np.mean(hits[totals > 0] / totals[totals > 0])) if totals.any() else np.nan
