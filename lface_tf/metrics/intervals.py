"""Intervals for error rates: a cautious one for a rate at a fixed threshold, and the bootstrap.

A verdict rests on the first. A percentile interval is too narrow where errors are few or fall on a
few people, and is a single point where there are none. `RateEvidence` gives a beta interval with
the variance seen between people. Its upper end adds one more person, who is served very badly,
since the sample may happen to lack them.

Every other interval, and every paired difference, comes from the bootstrap. A replicate draws
people with replacement. A genuine pair counts once for each copy of its person, and an impostor
pair once for each two copies of its two people, so two copies of one person never form one.

Replicates run on a thinned set of pairs. The pair ranked r from the hard end is kept with
probability min(1, KEPT / r), and weighted by the inverse. So every rate is unbiased, is exact
where it has fewer than KEPT errors, and otherwise has a relative standard error of at most
1 / sqrt(2 · KEPT), which is 0.4%. Point estimates never use the thinned set.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import scipy  # Its subpackages load when they are first used, which `lface verify` is spared.
from numpy.typing import ArrayLike

from lface_tf.metrics.pairs import Pairs, Trials, join
from lface_tf.metrics.rates import Curve, Errors, count_accepted, measure_curve

LEVEL = 0.95
_TAIL = (1 - LEVEL) / 2
_GROWTHS = np.geomspace(1.05, 100, 60).tolist()
KEPT = 32_000
_CHUNK = 1_000_000


# The interval of a rate at a fixed threshold.


def _independent_trials(people: float, false_matches: float | None) -> float:
    """How many independent trials some people's pairs are worth.

    A person is one trial. Each false match that is seen tells how errors fall among the pairs of
    people, so an FMR's trials grow with them, up to one for each two people.
    """
    return max(people, min(people * (1 + (false_matches or 0)), people * (people - 1) / 2))


def bound_unseen_rate(people: float, false_matches: float | None = None) -> float:
    """The highest rate that could have shown no error at all. For an FMR, give its errors."""
    return 1 - _TAIL ** (1 / _independent_trials(people, false_matches)) if people else 1.0


def count_effective_people(own_pairs: np.ndarray) -> float:
    """How many people with equally many pairs these people are worth: Kish's sample size."""
    pairs = own_pairs.astype(np.float64)
    return float(pairs.sum() ** 2 / (pairs @ pairs)) if pairs.any() else 0.0


@dataclasses.dataclass(frozen=True)
class RateEvidence:
    """The errors among some people's pairs, which give a rate and its interval.

    Attributes:
        effective_people: see `count_effective_people`.
        variance: of the rate, between samples of people.
        most_errors: those of the person who has most.
        between_people: whether a pair is of two people, as for an FMR.
        own_errors, own_pairs: the errors and the pairs that each person is in.
    """

    errors: int
    pairs: int
    people: int
    effective_people: float
    variance: float
    most_errors: int
    between_people: bool
    own_errors: np.ndarray = dataclasses.field(repr=False, compare=False)
    own_pairs: np.ndarray = dataclasses.field(repr=False, compare=False)

    @classmethod
    def of(
        cls, errors: int, pairs: int, own_errors: np.ndarray, own_pairs: np.ndarray
    ) -> "RateEvidence":
        """From the totals, and the errors and the pairs that each person is in."""
        people, variance = int(np.count_nonzero(own_pairs)), 0.0
        if people > 1:
            rate = errors / pairs
            variance = np.sum((own_errors - rate * own_pairs) ** 2) / pairs**2
            variance = max(variance * people / (people - 1), rate * (1 - rate) / pairs)
            variance *= (scipy.special.stdtrit(people - 1, _TAIL) / scipy.special.ndtri(_TAIL)) ** 2
        effective, most = count_effective_people(own_pairs), int(own_errors.max())
        between_people = bool(own_pairs.sum() > pairs)
        return cls(
            errors, pairs, people, effective, variance, most, between_people, own_errors, own_pairs
        )

    @classmethod
    def of_errors(cls, errors: Errors) -> "RateEvidence":
        """The evidence at the first of the thresholds at which `errors` were counted."""
        return cls.of(int(errors.counts[0]), errors.pairs, errors.own_errors, errors.own_pairs)

    @property
    def rate(self) -> float:
        return self.errors / (self.pairs or math.nan)

    def interval(self, growth: float = 1) -> tuple[float, float]:
        """The 95% interval, or the one that `growth` times the people would give at this rate."""
        rate, people, variance = self.rate, self.effective_people * growth, self.variance / growth
        if not self.errors:
            return 0.0, bound_unseen_rate(people)
        size = rate * (1 - rate) / variance if variance else people
        low = scipy.special.betaincinv(rate * size, (1 - rate) * size + 1, _TAIL)
        matches = self.errors * growth**2 if self.between_people else None
        # False matches gather on a few people in a longer tail than any sample shows.
        worst = self.most_errors * (2 if self.between_people else 1) / self.pairs
        extra = max(1 / _independent_trials(people, matches), worst / growth)
        if (mean := rate + extra) >= 1:
            return float(low), 1.0
        size = mean * (1 - mean) / (variance + extra**2)
        high = scipy.special.betaincinv(mean * size, (1 - mean) * size, 1 - _TAIL)
        return float(low), float(high)

    def people_needed(self, limit: float) -> int | None:
        """About how many more people would decide `limit`. It is None if that is too many."""
        return count_more_people(self.interval, self.people, limit) if self.pairs else None


@dataclasses.dataclass(frozen=True)
class RatioEvidence:
    """A group's rate over that of its pairs and the `rest` together.

    The two have no pair in common, so the interval of their quotient follows from their own, by
    Donner and Zou's method of variance estimates recovery.
    """

    group: RateEvidence
    rest: RateEvidence

    @property
    def rate(self) -> float:
        group, rest = self.group, self.rest
        if not (group.pairs and rest.pairs and group.errors + rest.errors):
            return math.nan
        return group.rate * (group.pairs + rest.pairs) / (group.errors + rest.errors)

    def interval(self, growth: float = 1) -> tuple[float, float]:
        if not (self.group.pairs and self.rest.pairs):
            return 0.0, math.inf
        group, other = self.group.rate, self.rest.rate
        group_low, group_high = self.group.interval(growth)
        other_low, other_high = self.rest.interval(growth)
        lowest = _lowest_quotient(group, group_low, other, other_high)
        lowest_inverse = _lowest_quotient(other, other_low, group, group_high)
        share = self.group.pairs / (self.group.pairs + self.rest.pairs)
        return lowest / (share * lowest + 1 - share), 1 / (share + (1 - share) * lowest_inverse)

    def people_needed(self, limit: float) -> int | None:
        """How many more people the group needs, if the rest grow in proportion."""
        if math.isnan(self.rate):
            return None
        return count_more_people(self.interval, self.group.people, limit)


@dataclasses.dataclass(frozen=True)
class ScaledEvidence:
    """A group's rate over another that rests on so much more data that it counts as exact."""

    group: RateEvidence
    over: float

    def interval(self, growth: float = 1) -> tuple[float, float]:
        if not (self.group.pairs and self.over > 0):
            return 0.0, math.inf
        low, high = self.group.interval(growth)
        return low / self.over, high / self.over

    def people_needed(self, limit: float) -> int | None:
        return self.group.people_needed(limit * self.over)


def fewest_people(own_pairs: np.ndarray, limit: float, between_people: bool) -> int:
    """About how many people like these it takes for any model to be shown within `limit`.

    `own_pairs` has each one's pairs. It is no more than their number where they are enough.
    """
    people = int(np.count_nonzero(own_pairs))
    effective, pairs = count_effective_people(own_pairs), own_pairs.sum() / 2
    if not people:
        people, effective, pairs = 2, 2.0, 1.0
    with_no_error = people / effective * math.log(_TAIL) / math.log1p(-limit)
    growth = 1.0
    while between_people and people * growth < with_no_error:
        if _lowest_fmr_bound(effective * growth, round(pairs * growth**2), limit) <= limit:
            return people if growth == 1 else rounded_up(people * growth)
        growth *= 1.05
    return people if with_no_error <= people else rounded_up(with_no_error)


def _lowest_fmr_bound(people: float, pairs: int, limit: float) -> float:
    """A few false matches, each of other people, bound an FMR more tightly than none do."""
    bounds, nobody = [1.0], np.empty(0)
    for errors in np.geomspace(1, max(1, limit * pairs), 12).astype(int).tolist():
        variance = errors / pairs**2 * (1 - errors / pairs)
        spread_evenly = RateEvidence(
            errors, pairs, round(people), people, variance, 1, True, nobody, nobody
        )
        bounds.append(spread_evenly.interval()[1])
    return min(bounds)


def _lowest_quotient(top: float, top_low: float, bottom: float, bottom_high: float) -> float:
    """The lower end of the interval of `top` over `bottom`, by Donner and Zou's formula."""
    if not top_low:
        return 0.0
    product, reach = top * bottom, top_low * (2 * top - top_low)
    root = math.sqrt(max(0, product**2 - reach * bottom_high * (2 * bottom - bottom_high)))
    return reach / (product + root)


def count_more_people(
    interval: Callable[[float], tuple[float, float]], people: int, limit: float
) -> int | None:
    """About how many people must be added for `interval` to lie on one side of `limit`."""
    for growth in _GROWTHS:
        low, high = interval(growth)
        if high <= limit or low > limit:
            return rounded_up(people * (growth - 1))
    return None


def rounded_up(count: float) -> int:
    """Rounds a count up to two significant digits."""
    whole = math.ceil(count)
    step = 10 ** max(0, len(str(whole)) - 2)
    return int(math.ceil(whole / step) * step)


# The bootstrap.


@dataclasses.dataclass(frozen=True)
class Bootstrap:
    """The settings of a bootstrap. `drawn` is the number of people that each replicate draws."""

    replicates: int
    seed: int
    drawn: int
    level: float = LEVEL

    def draws(self) -> Iterator[np.ndarray]:
        """The copies of each person: one each for the data itself, then each replicate's."""
        yield np.ones(self.drawn)
        yield from person_weights(self.drawn, self.replicates, self.seed)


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


def interval_around(estimate: float, replicates: np.ndarray) -> tuple[float, float]:
    """The percentile interval of a figure that is never negative, made to hold its estimate.

    Resampling adds noise, which widens a gap between groups, so nearly every replicate of a Gini
    can lie to one side of it. The interval then also covers the replicates with that bias removed.
    """
    low, high = interval(replicates)
    if estimate < low:
        floor = float(estimate >= 1)  # The highest rate over the lowest is never below 1.
        centre = float(np.nanmedian(replicates))
        low = floor + (estimate - floor) * (low - floor) / (centre - floor)
        low = floor if math.isnan(low) else low
    elif estimate > high:
        high += estimate - float(np.nanmedian(replicates))
        high = min(high, 1.0) if estimate <= 1 else high
    return low, high


def resample_rate(evidence: RateEvidence, copies: np.ndarray) -> np.ndarray:
    """A rate at a fixed threshold, for each row of `copies`, from each person's own errors.

    This is exact for an FNMR. An impostor pair is weighted by two people, so for an FMR it is
    right to the first order.
    """
    with np.errstate(invalid="ignore"):
        rates = copies @ evidence.own_errors / (copies @ evidence.own_pairs)
    return rates**2 / evidence.rate if evidence.between_people and evidence.errors else rates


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

    def finish(self, genuine: Pairs) -> "ThinnedPairs":
        below = self._curve.genuine - self._curve.genuine_accepted[2:-1:2][::-1]
        chances = KEPT / np.maximum(np.append(0, below), KEPT)
        parts = []
        for start in range(0, len(genuine.scores), _CHUNK):
            some = Pairs(*(values[start : start + _CHUNK] for values in genuine))
            chance = chances[np.searchsorted(self._edges, some.scores, side="right")]
            parts.append(some.where(self._random.random(len(chance)) < chance))
        genuine, impostors = join(parts), join(self._parts)
        return ThinnedPairs(
            _SortedPairs(
                genuine, 1 / chances[np.searchsorted(self._edges, genuine.scores, side="right")]
            ),
            _SortedPairs(impostors, 1 / self._chance(impostors.scores)),
        )


class _SortedPairs:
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


class ThinnedPairs:
    """Thinned pairs, sorted once so that each replicate only has to weight them."""

    def __init__(self, genuine: _SortedPairs, impostors: _SortedPairs) -> None:
        self.sides = genuine, impostors
        self.edges = np.unique(genuine.rising)[::-1]
        self.places = [count_accepted(side.rising, self.edges) for side in self.sides]


class Replicate:
    """Thinned pairs, weighted by one draw of the people."""

    def __init__(self, source: ThinnedPairs, copies: np.ndarray) -> None:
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


class Estimate(float):
    """A measured figure: a float that also has an interval. It is NaN where it is undefined.

    Attributes:
        interval: the 95% one. It is None where none was sought, and NaNs where none was found.
        replicates: its values on the bootstrap's draws of people.
        reason: why it is undefined, if it is.
    """

    interval: tuple[float, float] | None
    replicates: np.ndarray
    reason: str

    def __new__(
        cls,
        value: float,
        replicates: ArrayLike = (),
        *,
        interval: tuple[float, float] | None = None,
        reason: str = "",
    ) -> "Estimate":
        """Without an `interval`, it takes the replicates' percentiles."""
        known = math.isfinite(value)
        self = super().__new__(cls, value if known else math.nan)
        self.replicates = np.asarray(replicates, np.float64)
        self.interval = interval if known else None
        self.reason = "" if known else reason
        if known and interval is None and len(self.replicates):
            low, high = interval_around(value, self.replicates)
            # With no error to resample, [0, 0] would claim a certainty that the data cannot give.
            self.interval = (low, high) if low < high else (math.nan, math.nan)
        return self

    @classmethod
    def of_draws(cls, values: ArrayLike, reason: str = "") -> "Estimate":
        """Takes a figure's value on each of `Bootstrap.draws`. The first is the data itself."""
        values = np.asarray(values, np.float64)
        return cls(values[0], values[1:], reason=reason)

    @classmethod
    def of_thresholds(cls, values: ArrayLike, reason: str = "") -> "Estimate":
        """As `of_draws`, for a threshold, which may be negative and may be the same in all."""
        first, *replicates = np.asarray(values, np.float64).tolist()
        low, high = interval(np.array(replicates))
        bounds = (min(low, first), max(high, first)) if replicates else None
        return cls(first, replicates, interval=bounds, reason=reason)

    @property
    def known(self) -> bool:
        return not math.isnan(self)

    @property
    def low(self) -> float:
        return self.interval[0] if self.interval else math.nan

    @property
    def high(self) -> float:
        return self.interval[1] if self.interval else math.nan


def estimate_eer(trials: Trials, replicates: int, seed: int = 0) -> Estimate:
    """The EER alone, with the replicates that an audit would give it."""
    curve = measure_curve(trials)
    if not (curve.genuine and curve.impostors):
        return Estimate(math.nan, reason="it needs both genuine and impostor pairs")
    thinner = Thinner(curve, seed)
    for block in trials.impostors():
        thinner.add(block)
    thinned = thinner.finish(trials.genuine)
    draws = person_weights(trials.num_people, replicates, seed)
    return Estimate(curve.eer, [Replicate(thinned, copies).curve.eer for copies in draws])


class Runs(NamedTuple):
    """One figure: its value for each seed, and (seeds, replicates) on the same draws of people."""

    values: np.ndarray
    replicates: np.ndarray

    @classmethod
    def of(cls, *seeds: Estimate) -> "Runs":
        """Stacks the seeds' estimates, with as many replicates as they all have."""
        count = min(len(seed.replicates) for seed in seeds)
        return cls(np.array(seeds, float), np.array([seed.replicates[:count] for seed in seeds]))


class Difference(NamedTuple):
    """A paired difference. Its interval and p are NaN if too few replicates are usable."""

    estimate: float
    low: float
    high: float
    p: float


def paired_difference(baseline: Runs, other: Runs, *, relative: bool = False) -> Difference:
    """`other` less `baseline`, or `other` over `baseline` if `relative`, as means over seeds.

    The variance adds that from resampling people to that between seeds, and the interval is
    Student's, with Welch's degrees of freedom. A method with one seed borrows the other's spread.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        if relative:
            baseline, other = (Runs(*map(np.log, runs)) for runs in (baseline, other))
        estimate = float(other.values.mean() - baseline.values.mean())
        drawn = other.replicates.mean(axis=0) - baseline.replicates.mean(axis=0)
    usable = drawn[np.isfinite(drawn)]
    back = math.exp if relative else float
    if not math.isfinite(estimate) or len(usable) < max(2, 0.9 * len(drawn)):
        return Difference(back(estimate), math.nan, math.nan, math.nan)
    parts = [(usable.var(ddof=1), len(usable) - 1)]
    seeded = [runs.values for runs in (baseline, other) if len(runs.values) > 1]
    for values in seeded:
        share = 1 / len(values) + (len(seeded) == 1)
        parts.append((values.var(ddof=1) * share, len(values) - 1))
    variance = sum(part for part, _ in parts)
    if variance < 1e-24:
        exact = back(estimate)
        return Difference(exact, exact, exact, float(abs(estimate) < 1e-12))
    degrees = variance**2 / sum(part**2 / freedom for part, freedom in parts)
    reach = scipy.special.stdtrit(degrees, (1 + LEVEL) / 2) * math.sqrt(variance)
    p = 2 * scipy.special.stdtr(degrees, -abs(estimate) / math.sqrt(variance))
    return Difference(back(estimate), back(estimate - reach), back(estimate + reach), float(p))


def direction(found: Difference, better: str, *, relative: bool = False) -> str:
    """What a difference shows, for a figure of which "lower" or "higher" is better."""
    if math.isnan(found.p):
        return "cannot tell"
    if found.p >= 1 - LEVEL:
        return "no detectable difference"
    return "better" if (found.estimate > relative) == (better == "higher") else "worse"
