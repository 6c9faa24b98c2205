"""Whether error rates meet some limits: `meets`, `fails` or `undecided`."""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from lface_tf.evaluation.lookalikes import Neighbourhoods
from lface_tf.metrics import catalogue
from lface_tf.metrics.bounds import Evidence, RatioEvidence
from lface_tf.metrics.catalogue import RATES, Figure, Rate
from lface_tf.metrics.neighbourhoods import LookalikeEvidence, Tail, high_percentile
from lface_tf.metrics.tallies import Errors, tally_errors
from lface_tf.metrics.trials import Trials

Verdict = Literal["meets", "fails", "undecided"]
Checked = Literal["fmr", "fnmr", "fmr_ratio", "fnmr_ratio"]
_FIGURES: dict[Checked, Figure] = {
    "fmr": catalogue.FMR,
    "fnmr": catalogue.FNMR,
    "fmr_ratio": catalogue.FMR_RATIO,
    "fnmr_ratio": catalogue.FNMR_RATIO,
}
# What stands for the groups where there are no attributes.
LOOKALIKES = "lookalikes"


class Limits(NamedTuple):
    max_group_fmr: float | None = None
    max_fnmr: float | None = None
    max_group_fnmr: float | None = None
    max_group_ratio: float | None = None
    max_fmr: float | None = None

    @property
    def overall_fmr(self) -> float | None:
        return min(filter(None, (self.max_fmr, self.max_group_fmr)), default=None)

    @property
    def overall_fnmr(self) -> float | None:
        """Everyone is a group too."""
        return min(filter(None, (self.max_fnmr, self.max_group_fnmr)), default=None)

    @property
    def of_groups(self) -> list[str]:
        """The names of those that are set, and need labelled groups."""
        return [name for name in ("max_group_fnmr", "max_group_ratio") if getattr(self, name)]


@dataclasses.dataclass(frozen=True)
class Sample:
    """The pairs that a verdict rests on.

    Attributes:
        columns: for each attribute, a mask for `trials.within` of each of its values.
        judged: the values that the limits apply to. Two columns may have the same members.
        lost: each person's genuine pairs that a missed face left unscored, by value. None is
            everyone. They are refusals.
        lookalikes: where no value is judged, the neighbourhoods that are, or why there are none.
    """

    trials: Trials
    columns: Mapping[str, Mapping[str, np.ndarray]] = dataclasses.field(default_factory=dict)
    judged: Sequence[str] = ()
    lost: Mapping[str | None, np.ndarray] = dataclasses.field(default_factory=dict)
    lookalikes: Neighbourhoods | str | None = None


@dataclasses.dataclass(frozen=True)
class Check:
    """One rate against its limit. A `group` of None is everyone.

    Attributes:
        people_needed: about how many more would decide it; None if it is decided, or too many.
    """

    rate: Checked
    group: str | None
    value: float
    interval: tuple[float, float]
    limit: float
    verdict: Verdict
    errors: int
    pairs: int
    people: int
    people_needed: int | None

    @classmethod
    def of(
        cls,
        rate: Checked,
        group: str | None,
        evidence: Evidence | RatioEvidence | LookalikeEvidence,
        limit: float,
    ) -> "Check":
        interval = evidence.interval()
        verdict = against_limit(*interval, limit)
        own = evidence if isinstance(evidence, Evidence) else evidence.group
        return cls(
            rate=rate,
            group=group,
            value=evidence.rate,
            interval=interval,
            limit=limit,
            verdict=verdict,
            errors=own.errors,
            pairs=own.pairs,
            people=own.people,
            people_needed=evidence.people_needed(limit) if verdict == "undecided" else None,
        )

    @property
    def figure(self) -> Figure:
        return _FIGURES[self.rate]


@dataclasses.dataclass(frozen=True)
class LimitedRate:
    """The errors that one limit applies to. For a ratio, `rest` are the others that it is over."""

    rate: Checked
    group: str | None
    limit: float
    errors: Errors
    rest: Errors | None = None

    def values(self) -> np.ndarray:
        """At each threshold; NaN where there is none."""
        if self.rest is None:
            return self.errors.rates
        with np.errstate(invalid="ignore"):
            ratios = self.errors.rates / (self.errors + self.rest).rates
        return ratios if self.rest.pairs else ratios * math.nan

    def check(self) -> Check:
        """At the first threshold."""
        own = self.errors.evidence()
        evidence = own if self.rest is None else RatioEvidence(own, self.rest.evidence())
        return Check.of(self.rate, self.group, evidence, self.limit)


@dataclasses.dataclass(frozen=True)
class LimitedLookalikes:
    """As `LimitedRate`, for the look-alikes' FMR. With no `tails` it is undecided."""

    limit: float
    tails: list[Tail]
    thresholds: np.ndarray
    rate: Checked = "fmr"
    group: str = LOOKALIKES

    def values(self) -> np.ndarray:
        """Far above the limit, they are too low, though still above it."""
        if not self.tails:
            return np.full(len(self.thresholds), math.nan)
        return high_percentile(np.array([tail.fmrs(self.thresholds) for tail in self.tails]))

    def check(self) -> Check:
        evidence = LookalikeEvidence.of(self.tails, self.thresholds[0])
        return Check.of(self.rate, self.group, evidence, self.limit)


def against_limit(low: float, high: float, limit: float) -> Verdict:
    return "meets" if high <= limit else "fails" if low > limit else "undecided"


def overall(verdicts: Iterable[str]) -> Verdict:
    found = set(verdicts)
    return "fails" if "fails" in found else "meets" if found == {"meets"} else "undecided"


def judge(sample: Sample, limits: Limits, threshold: float) -> list[Check]:
    """One check for each rate that has a limit."""
    return [limited.check() for limited in limited_rates(sample, limits, np.array([threshold]))]


def judge_strictly(
    samples: Sequence[Sample], limits: Limits, threshold: float
) -> tuple[Sample, list[Check]]:
    """The first of `samples` that does not meet the limits, with its checks; else the first."""
    met = []
    for sample in samples:
        checks = judge(sample, limits, threshold)
        if overall(check.verdict for check in checks) != "meets":
            return sample, checks
        met.append((sample, checks))
    return met[0]


def limited_rates(
    sample: Sample, limits: Limits, thresholds: np.ndarray
) -> Iterator[LimitedRate | LimitedLookalikes]:
    masks = {name: mask for values in sample.columns.values() for name, mask in values.items()}

    @functools.cache
    def errors_of(group: str | None) -> dict[Rate, Errors]:
        trials = sample.trials if group is None else sample.trials.within(masks[group])
        tally = tally_errors(trials, thresholds)
        errors = {rate: tally.errors(rate) for rate in RATES}
        if group in sample.lost:
            errors["fnmr"] = errors["fnmr"].with_lost(sample.lost[group])
        return errors

    if limits.overall_fnmr:
        yield LimitedRate("fnmr", None, limits.overall_fnmr, errors_of(None)["fnmr"])
    if limits.overall_fmr:
        yield LimitedRate("fmr", None, limits.overall_fmr, errors_of(None)["fmr"])
    if limits.max_group_fmr:
        for name in sample.judged:
            yield LimitedRate("fmr", name, limits.max_group_fmr, errors_of(name)["fmr"])
        if (drawn := sample.lookalikes) is not None:
            limit = limits.max_group_fmr
            tails = [] if isinstance(drawn, str) else drawn.tails(thresholds[0], limit)
            yield LimitedLookalikes(limit, tails, thresholds)
    if limits.max_group_fnmr:
        for name in sample.judged:
            yield LimitedRate("fnmr", name, limits.max_group_fnmr, errors_of(name)["fnmr"])
    if ratio := limits.max_group_ratio:
        for values in sample.columns.values():
            # Over everyone's FMR even a fair model would fail, as unlike faces seldom match.
            alike = functools.reduce(operator.add, (errors_of(name)["fmr"] for name in values))
            for name in filter(sample.judged.__contains__, values):
                matches, refusals = errors_of(name)["fmr"], errors_of(name)["fnmr"]
                others = errors_of(None)["fnmr"] - refusals
                yield LimitedRate("fmr_ratio", name, ratio, matches, alike - matches)
                yield LimitedRate("fnmr_ratio", name, ratio, refusals, others)


def subject_of(rate: str, group: str | None) -> str:
    """Such as "the overall FNMR"."""
    if group is None:
        return f"the overall {_short_name(rate)}"
    if group == LOOKALIKES:
        return f"the look-alikes' {_short_name(rate)}"
    return f"the {_short_name(rate)} of “{group}”"


def label_of(rate: str, group: str | None) -> str:
    """For a row of a table."""
    if group == LOOKALIKES:
        return f"{_short_name(rate)}, look-alikes"
    return f"{_short_name(rate)}, everyone" if group is None else f"{_short_name(rate)}, “{group}”"


def _short_name(rate: str) -> str:
    return rate.upper().replace("_RATIO", " ratio")
