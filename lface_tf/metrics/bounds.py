"""An interval for an error rate at a fixed threshold, cautious enough to decide by.

A percentile interval is too narrow where errors are few or fall on a few people, and is a single
point where there are none. This one is a beta interval with the variance seen between people. Its
upper end adds one more person, who is served very badly, since the sample may happen to lack them.
"""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
import scipy  # Its subpackages load when they are first used, which `lface verify` is spared.

LEVEL = 0.95
_TAIL = (1 - LEVEL) / 2
_GROWTHS = np.geomspace(1.05, 100, 60).tolist()


def _trials(people: float, false_matches: float | None) -> float:
    """A person is one trial. Each false match that is seen tells how errors fall among the pairs
    of people, so an FMR's trials grow with them, up to one for each two people."""
    return max(people, min(people * (1 + (false_matches or 0)), people * (people - 1) / 2))


def bound_unseen_rate(people: float, false_matches: float | None = None) -> float:
    """The highest rate that could have shown no error at all. For an FMR, give its errors."""
    return 1 - _TAIL ** (1 / _trials(people, false_matches)) if people else 1.0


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

    @property
    def rate(self) -> float:
        return self.errors / (self.pairs or math.nan)

    def interval(self, growth: float = 1) -> tuple[float, float]:
        """With `growth`, what that many times the people would give at the same rate."""
        rate, people, variance = self.rate, self.effective_people * growth, self.variance / growth
        if not self.errors:
            return 0.0, bound_unseen_rate(people)
        size = rate * (1 - rate) / variance if variance else people
        low = scipy.special.betaincinv(rate * size, (1 - rate) * size + 1, _TAIL)
        matches = self.errors * growth**2 if self.between_people else None
        # False matches gather on a few people in a longer tail than any sample shows.
        worst = self.most_errors * (2 if self.between_people else 1) / self.pairs
        extra = max(1 / _trials(people, matches), worst / growth)
        if (mean := rate + extra) >= 1:
            return float(low), 1.0
        size = mean * (1 - mean) / (variance + extra**2)
        high = scipy.special.betaincinv(mean * size, (1 - mean) * size, 1 - _TAIL)
        return float(low), float(high)

    def people_needed(self, limit: float) -> int | None:
        """About how many more would put the interval on one side of `limit`; None if too many."""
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
        own, other = self.group.rate, self.rest.rate
        own_low, own_high = self.group.interval(growth)
        other_low, other_high = self.rest.interval(growth)
        lowest = _lowest_quotient(own, own_low, other, other_high)
        lowest_inverse = _lowest_quotient(other, other_low, own, own_high)
        share = self.group.pairs / (self.group.pairs + self.rest.pairs)
        return lowest / (share * lowest + 1 - share), 1 / (share + (1 - share) * lowest_inverse)

    def people_needed(self, limit: float) -> int | None:
        """How many more of the group, if the rest grow in proportion."""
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
            return people if growth == 1 else _rounded_up(people * growth)
        growth *= 1.05
    return people if with_no_error <= people else _rounded_up(with_no_error)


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
    if not top_low:
        return 0.0
    product, reach = top * bottom, top_low * (2 * top - top_low)
    root = math.sqrt(max(0, product**2 - reach * bottom_high * (2 * bottom - bottom_high)))
    return reach / (product + root)


def count_more_people(
    interval: Callable[[float], tuple[float, float]], people: int, limit: float
) -> int | None:
    for growth in _GROWTHS:
        low, high = interval(growth)
        if high <= limit or low > limit:
            return _rounded_up(people * (growth - 1))
    return None


def _rounded_up(count: float) -> int:
    """To two digits."""
    whole = math.ceil(count)
    step = 10 ** max(0, len(str(whole)) - 2)
    return int(math.ceil(whole / step) * step)
