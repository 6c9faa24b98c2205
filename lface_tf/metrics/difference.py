"""The paired difference of one figure between two methods, each run with one or more seeds."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from lface_tf.metrics.estimate import Estimate
from lface_tf.metrics.resampling import LEVEL

NO_DIFFERENCE = "no detectable difference"


class Runs(NamedTuple):
    """One figure: its value for each seed, and (seeds, replicates) on the same draws of people."""

    values: np.ndarray
    replicates: np.ndarray

    @classmethod
    def of(cls, *seeds: Estimate) -> "Runs":
        """With as many replicates as they all have."""
        count = min(len(seed.replicates) for seed in seeds)
        return cls(np.array(seeds, float), np.array([seed.replicates[:count] for seed in seeds]))


class Difference(NamedTuple):
    """The interval and p are NaN where there are too few usable replicates."""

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
    reach = special.stdtrit(degrees, (1 + LEVEL) / 2) * math.sqrt(variance)
    p = 2 * special.stdtr(degrees, -abs(estimate) / math.sqrt(variance))
    return Difference(back(estimate), back(estimate - reach), back(estimate + reach), float(p))


def direction(found: Difference, better: str, *, relative: bool = False) -> str:
    """What a difference shows, for a figure of which "lower" or "higher" is better."""
    if math.isnan(found.p):
        return "cannot tell"
    if found.p >= 1 - LEVEL:
        return NO_DIFFERENCE
    return "better" if (found.estimate > relative) == (better == "higher") else "worse"
