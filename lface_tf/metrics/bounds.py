"""An interval for an error rate at a fixed threshold, cautious enough to decide by.

A percentile interval is too narrow where errors are few or fall on a few people, and is a single
point where there are none. This one is a beta interval with the variance seen between people. Its
upper end adds one more person, who is served very badly, since the sample may happen to lack them.
"""

import dataclasses
import math

import numpy as np
from scipy import special

from lface_tf.metrics.resampling import LEVEL

_TAIL = (1 - LEVEL) / 2
_GROWTHS = np.geomspace(1.05, 100, 60).tolist()


def _trials(people: float, false_matches: float | None) -> float:
    """A person is one trial. Each false match that is seen tells how errors fall among the pairs
    of people, so an FMR's trials grow with them, up to one for each two people."""
    return max(people, min(people * (1 + (false_matches or 0)), people * (people - 1) / 2))


def unseen(people: float, false_matches: float | None = None) -> float:
    """The highest rate that could have shown no error at all. For an FMR, give its errors."""
    return 1 - _TAIL ** (1 / _trials(people, false_matches)) if people else 1.0


def worth(own_pairs: np.ndarray) -> float:
    """How many people with equally many pairs these people are worth: Kish's sample size."""
    pairs = own_pairs.astype(np.float64)
    return float(pairs.sum() ** 2 / (pairs @ pairs)) if pairs.any() else 0.0


@dataclasses.dataclass(frozen=True)
class Evidence:
    """The errors among some people's pairs.

    Attributes:
        worth: of the people.
        variance: of the rate, between samples of people.
        most_errors: those of the person who has most.
        between_people: whether a pair is of two people, as for an FMR.
    """

    errors: int
    pairs: int
    people: int
    worth: float
    variance: float
    most_errors: int
    between_people: bool

    @classmethod
    def of(
        cls, errors: int, pairs: int, own_errors: np.ndarray, own_pairs: np.ndarray
    ) -> "Evidence":
        """From the totals, and the errors and the pairs that each person is in."""
        people, variance = int(np.count_nonzero(own_pairs)), 0.0
        if people > 1:
            rate = errors / pairs
            variance = np.sum((own_errors - rate * own_pairs) ** 2) / pairs**2
            variance = max(variance * people / (people - 1), rate * (1 - rate) / pairs)
            variance *= (special.stdtrit(people - 1, _TAIL) / special.ndtri(_TAIL)) ** 2
        most, between = int(own_errors.max()), bool(own_pairs.sum() > pairs)
        return cls(errors, pairs, people, worth(own_pairs), variance, most, between)

    @property
    def rate(self) -> float:
        return self.errors / (self.pairs or math.nan)

    def interval(self, growth: float = 1) -> tuple[float, float]:
        """With `growth`, what that many times the people would give at the same rate."""
        rate, people, variance = self.rate, self.worth * growth, self.variance / growth
        if not self.errors:
            return 0.0, unseen(people)
        size = rate * (1 - rate) / variance if variance else people
        low = special.betaincinv(rate * size, (1 - rate) * size + 1, _TAIL)
        matches = self.errors * growth**2 if self.between_people else None
        # False matches gather on a few people in a longer tail than any sample shows.
        worst = self.most_errors * (2 if self.between_people else 1) / self.pairs
        extra = max(1 / _trials(people, matches), worst / growth)
        if (mean := rate + extra) >= 1:
            return float(low), 1.0
        size = mean * (1 - mean) / (variance + extra**2)
        return float(low), float(special.betaincinv(mean * size, (1 - mean) * size, 1 - _TAIL))

    def people_needed(self, limit: float) -> int | None:
        """About how many more would put the interval on one side of `limit`; None if too many."""
        for growth in _GROWTHS if self.pairs else ():
            low, high = self.interval(growth)
            if high <= limit or low > limit:
                more = math.ceil(self.people * (growth - 1))
                step = 10 ** max(0, len(str(more)) - 2)
                return math.ceil(more / step) * step
        return None
