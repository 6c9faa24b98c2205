"""The exact ROC of any number of pairs. A pair is accepted when its score is above a threshold.

Between two neighbouring genuine scores the ROC is a straight line. So it is enough to count the
impostors on each side of every genuine score, and no impostor score needs to be kept. Past two
million genuine pairs, evenly spaced ones stand for them, which moves no rate by more than 1e-6.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from lface_tf.metrics.trials import Pooled, Trials

_EDGES = 2_000_000


def allowed_errors(fmr: float, impostors: float) -> int:
    """The most false matches within `fmr`."""
    return math.floor(fmr * impostors * (1 + 1e-12))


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

    def with_lost(self, lost: float) -> "Curve":
        """With `lost` more genuine pairs, which score below every other pair."""
        return Curve(
            self.edges,
            np.append(self.genuine_accepted, self.genuine + lost),
            np.append(self.impostors_accepted, self.impostors),
        )

    def allowed(self, fmr: float) -> int:
        return allowed_errors(fmr, self.impostors)

    def tar_at(self, fmr: float) -> float:
        """The share of genuine pairs accepted at the lowest threshold within `fmr`."""
        last = np.searchsorted(self.impostors_accepted, self.allowed(fmr), side="right") - 1
        return float(1 - self.fnmr[last]) if self.impostors else math.nan


def tally(scores: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Counts of rising `scores` at falling `edges`, laid out as in `Curve`."""
    below = np.stack([np.searchsorted(scores, edges, side) for side in ("right", "left")], axis=1)
    return np.concatenate([[0], len(scores) - below.ravel(), [len(scores)]]).astype(np.int64)


def measure_curve(trials: Trials | Pooled) -> Curve:
    genuine = np.sort(trials.genuine.scores)
    edges = np.unique(np.append(genuine[:: 1 + len(genuine) // _EDGES], trials.probes()))[::-1]
    impostors = np.zeros(2 * len(edges) + 2, np.int64)
    for block in trials.impostors():
        scores = np.sort(block.scores, axis=None)
        impostors += tally(scores[: np.searchsorted(scores, scores.dtype.type("nan"))], edges)
    return Curve(edges, tally(genuine, edges), impostors)


def threshold_at(trials: Trials | Pooled, curve: Curve, fmr: float) -> float:
    """The lowest threshold whose FMR is within `fmr`: an impostor's exact score."""
    return thresholds_at(trials, curve, [fmr])[0]


def thresholds_at(trials: Trials | Pooled, curve: Curve, fmrs: Sequence[float]) -> list[float]:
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
