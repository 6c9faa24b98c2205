"""The bootstrap over people.

A replicate draws people with replacement. A genuine pair counts once for each copy of its person,
and an impostor pair once for each two copies of its two people, so two copies of one person never
form an impostor pair.

Replicates run on a thinned set of pairs. The pair ranked r from the hard end is kept with
probability min(1, KEPT / r), and weighted by the inverse. So every rate is unbiased, is exact
where it has fewer than KEPT errors, and otherwise has a relative standard error of at most
1 / sqrt(2 · KEPT), which is 0.4%. Point estimates never use the thinned set.
"""

import math
from collections.abc import Iterator

import numpy as np

from lface_tf.metrics.curve import Curve, tally
from lface_tf.metrics.trials import Pairs, join

KEPT = 32_000
LEVEL = 0.95
_CHUNK = 1_000_000


def person_weights(num_people: int, replicates: int, seed: int) -> Iterator[np.ndarray]:
    """The copies of each person. Equal seeds give equal draws, which pairs two evaluations."""
    generator = np.random.default_rng([seed, num_people])
    for _ in range(replicates):
        draws = generator.integers(num_people, size=num_people)
        yield np.bincount(draws, minlength=num_people).astype(np.float64)


def pair_weights(pairs: Pairs, copies: np.ndarray) -> np.ndarray:
    return copies[pairs.a] * np.where(pairs.a == pairs.b, 1.0, copies[pairs.b])


def interval(replicates: np.ndarray) -> tuple[float, float]:
    """The percentile interval, or NaN where more than a fifth of the replicates are undefined."""
    defined = replicates[~np.isnan(replicates)]
    if len(defined) < max(1, 0.8 * len(replicates)):
        return math.nan, math.nan
    low = np.quantile(defined, (1 - LEVEL) / 2, method="lower")
    return float(low), float(np.quantile(defined, (1 + LEVEL) / 2, method="higher"))


class Thinner:
    """Gathers the thinned impostors of a curve, a block at a time."""

    def __init__(self, curve: Curve, seed: int) -> None:
        self._random, self._curve = np.random.default_rng(seed), curve
        self._edges = curve.edges[::-1]
        # A score's rank is at least the count above the next edge, so this keeps more, not fewer.
        ranks = np.append(curve.impostors_accepted[1:-1:2][::-1], 0)
        self._chances = KEPT / np.maximum(ranks, KEPT)
        # Below this edge, one comparison rules out nearly every pair.
        self._split = np.searchsorted(self._chances, math.sqrt(KEPT / max(curve.impostors, KEPT)))
        self._parts: list[Pairs] = []

    def _chance(self, scores: np.ndarray) -> np.ndarray:
        return self._chances[np.searchsorted(self._edges, scores)]

    def add(self, block: Pairs) -> None:
        draws = self._random.random(block.scores.shape, np.float32)
        possible = block.scores > (self._edges[self._split - 1] if self._split else -np.inf)
        possible |= (draws < self._chances[self._split]) & ~np.isnan(block.scores)
        pairs = block.where(possible)
        self._parts.append(pairs.where(draws[possible] < self._chance(pairs.scores)))

    def finish(self, genuine: Pairs) -> "Resampler":
        below = self._curve.genuine - self._curve.genuine_accepted[2:-1:2][::-1]
        chances = KEPT / np.maximum(np.append(0, below), KEPT)
        parts = []
        for start in range(0, len(genuine.scores), _CHUNK):
            some = Pairs(*(values[start : start + _CHUNK] for values in genuine))
            chance = chances[np.searchsorted(self._edges, some.scores, side="right")]
            parts.append(some.where(self._random.random(len(chance)) < chance))
        genuine, impostors = join(parts), join(self._parts)
        return Resampler(
            _Side(genuine, 1 / chances[np.searchsorted(self._edges, genuine.scores, side="right")]),
            _Side(impostors, 1 / self._chance(impostors.scores)),
        )


class _Side:
    """Weighted genuine or impostor pairs, from the highest score down."""

    def __init__(self, pairs: Pairs, weights: np.ndarray) -> None:
        order = np.argsort(pairs.scores)[::-1]
        self.pairs, self._weights = Pairs(*(values[order] for values in pairs)), weights[order]
        self.rising = self.pairs.scores[::-1].astype(np.float64)

    def running(self, copies: np.ndarray) -> np.ndarray:
        """The weight of the highest 0, 1, 2, ... pairs."""
        return np.append(0, np.cumsum(self._weights * pair_weights(self.pairs, copies)))

    def share_above(self, running: np.ndarray, threshold: float) -> float:
        above = len(self.rising) - np.searchsorted(self.rising, threshold, side="right")
        return float(running[above] / (running[-1] or math.nan))


class Resampler:
    def __init__(self, genuine: _Side, impostors: _Side) -> None:
        self.sides = genuine, impostors
        self.edges = np.unique(genuine.rising)[::-1]
        self.places = [tally(side.rising, self.edges) for side in self.sides]


class Replicate:
    """Thinned pairs, weighted by one draw of the people."""

    def __init__(self, source: Resampler, copies: np.ndarray) -> None:
        self._genuine, self._impostors = source.sides
        self._running = [side.running(copies) for side in source.sides]
        accepted = map(np.take, self._running, source.places)
        self.curve = Curve(source.edges, *accepted)

    def threshold_at(self, fmr: float) -> float:
        rank = int(np.searchsorted(self._running[1], self.curve.allowed(fmr), side="right")) - 1
        scores = self._impostors.pairs.scores
        return float(scores[min(rank, len(scores) - 1)])

    def rates_at(self, threshold: float) -> tuple[float, float]:
        """The FMR and the FNMR."""
        accepted = self._genuine.share_above(self._running[0], threshold)
        return self._impostors.share_above(self._running[1], threshold), 1 - accepted
