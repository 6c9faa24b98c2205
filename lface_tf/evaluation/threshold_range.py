"""The thresholds at which every measured rate would be within its limit."""

import dataclasses
import itertools

import numpy as np

from lface_tf.evaluation.verdict import (
    Checked,
    Limits,
    Sample,
    Verdict,
    judge,
    limited_rates,
    overall,
)
from lface_tf.metrics.tallies import tally_errors

# Thresholds are tried as a page writes them, so that one can be pasted. Cosines all are.
_DIGITS, _MOST_TRIED = 4, 20_001


@dataclasses.dataclass(frozen=True)
class Need:
    """The lowest and the highest threshold at which one rate is within its limit, if any is."""

    rate: Checked
    group: str | None
    low: float | None
    high: float | None


@dataclasses.dataclass(frozen=True)
class Trial:
    """What one threshold gives: the overall rates, and the verdict that these people would give."""

    threshold: float
    fmr: float
    fnmr: float
    verdict: Verdict


@dataclasses.dataclass(frozen=True)
class ThresholdRange:
    """An end is None where no limit sets it.

    Attributes:
        example: one from the range. It is None if no threshold meets the limits.
        colliding: the two limits that no threshold meets together, or the one that none meets.
    """

    low: float | None
    high: float | None
    example: Trial | None
    colliding: list[Need]


def find_threshold_range(sample: Sample, limits: Limits) -> ThresholdRange:
    """The longest unbroken range. A rate with no pairs to measure it on takes no part."""
    scores = np.append(sample.trials.probes(), sample.trials.genuine.scores).astype(np.float64)
    step = 10.0**-_DIGITS
    tried = np.linspace(scores.min() - step, scores.max() + step, _MOST_TRIED)
    tried = np.unique(tried.round(_DIGITS))
    # Falling, since each person's errors are counted at the first, where they are few.
    limited = list(limited_rates(sample, limits, tried[::-1]))
    limited = [own for own in limited if not np.isnan(own.values()).all()]
    within = np.array([own.values()[::-1] <= own.limit for own in limited])
    if (run := _longest_run(np.logical_and.reduce(within))) is None:
        needs = [
            Need(limited[row].rate, limited[row].group, *_ends(tried[within[row]]))
            for row in _colliding(within)
        ]
        return ThresholdRange(None, None, None, needs)
    first, last = run
    low = float(tried[first]) if first else None
    high = float(tried[last]) if last + 1 < len(tried) else None
    place = last if low is None else first if high is None else (first + last) // 2
    return ThresholdRange(low, high, _try(sample, limits, float(tried[place])), [])


def _try(sample: Sample, limits: Limits, threshold: float) -> Trial:
    tally = tally_errors(sample.trials, [threshold])
    refusals = tally.errors("fnmr")
    if None in sample.lost:
        refusals = refusals.with_lost(sample.lost[None])
    verdict = overall(check.verdict for check in judge(sample, limits, threshold))
    return Trial(threshold, tally.rates_at(0)[0], float(refusals.rates[0]), verdict)


def _longest_run(mask: np.ndarray) -> tuple[int, int] | None:
    """Its first and its last place."""
    starts, ends = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).T
    if not len(starts):
        return None
    longest = np.argmax(ends - starts)
    return int(starts[longest]), int(ends[longest]) - 1


def _ends(thresholds: np.ndarray) -> tuple[float | None, float | None]:
    return (float(thresholds[0]), float(thresholds[-1])) if len(thresholds) else (None, None)


def _colliding(within: np.ndarray) -> list[int]:
    """The rows that are furthest apart, the stricter first. None, where it takes three or more."""
    if (never := ~within.any(axis=1)).any():
        return [int(never.argmax())]
    firsts = within.argmax(axis=1)
    lasts = within.shape[1] - 1 - within[:, ::-1].argmax(axis=1)
    ones = within.astype(np.float32)
    shared = ones @ ones.T
    apart = [pair for pair in itertools.permutations(range(len(within)), 2) if not shared[pair]]
    return list(max(apart, key=lambda pair: firsts[pair[0]] - lasts[pair[1]], default=()))
