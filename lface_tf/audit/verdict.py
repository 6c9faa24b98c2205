"""Whether the list of groups meets some limits: `meets`, `fails` or `undecided`."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from lface_tf.audit.dataset import AuditSet
from lface_tf.audit.groups import GroupRow
from lface_tf.audit.settings import RateLimits
from lface_tf.errors import LfaceError
from lface_tf.metrics.intervals import fewest_people
from lface_tf.metrics.pairs import Pairs, Trials
from lface_tf.metrics.rates import RATES, Rate

_log = logging.getLogger(__name__)

Verdict = Literal["meets", "fails", "undecided"]
# Thresholds are advised as a page writes them, so that one can be pasted.
_DIGITS, _MOST_TRIED = 4, 20_001


@dataclasses.dataclass(frozen=True)
class Check:
    """One rate against its limit. A `group` of None is everyone.

    Attributes:
        people_needed: about how many more would decide it; None if it is decided, or too many.
        rests_on_duplicates: whether it is undecided only because it would not meet the limit
            with each photo and each person counted once.
    """

    rate: str
    group: str | None
    value: float
    interval: tuple[float, float]
    limit: float
    verdict: Verdict
    errors: int
    pairs: int
    people: int
    people_needed: int | None
    rests_on_duplicates: bool = False


class NeededRange(NamedTuple):
    """The lowest and the highest threshold at which one rate is within its limit, if any is."""

    rate: str
    group: str | None
    low: float | None
    high: float | None


class ExampleThreshold(NamedTuple):
    threshold: float
    fmr: float
    fnmr: float


class MeetingRange(NamedTuple):
    """The thresholds at which every rate with enough data is within its limit.

    Attributes:
        low, high: an end is None where no limit sets it.
        example: one from the range. It is None if no threshold meets the limits.
        colliding: the two limits that no threshold meets together, or the one that none meets.
    """

    low: float | None
    high: float | None
    example: ExampleThreshold | None
    colliding: list[NeededRange]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Requirement:
    """The limits that were asked for, and how each rate stands.

    Attributes:
        threshold, role: the audit's threshold, and where it came from.
        meeting_range: advice on other thresholds, where a rate is outside its limit at this one.
    """

    max_group_fmr: float | None
    max_fnmr: float | None
    max_group_fnmr: float | None
    max_group_ratio: float | None
    max_fmr: float | None
    threshold: float
    role: str
    checks: list[Check]
    meeting_range: MeetingRange | None


def against_limit(low: float, high: float, limit: float) -> Verdict:
    return "meets" if high <= limit else "fails" if low > limit else "undecided"


def overall(verdicts: Iterable[str]) -> Verdict:
    found = set(verdicts)
    return "fails" if "fails" in found else "meets" if found == {"meets"} else "undecided"


def judge(rows: list[GroupRow], limits: RateLimits) -> list[Check]:
    """One check for each rate that has a limit, at the first threshold."""
    checks = []
    for row, rate, limit in _limited(rows, limits):
        evidence, counts = row.rates[rate].evidence, row.rates[rate].counts
        interval = evidence.interval()
        verdict = against_limit(*interval, limit)
        check = Check(
            rate=rate,
            group=_group_of(row),
            value=float(row.rates[rate].values[0]),
            interval=interval,
            limit=limit,
            verdict=verdict,
            errors=counts.errors,
            pairs=counts.pairs,
            people=counts.people,
            people_needed=evidence.people_needed(limit) if verdict == "undecided" else None,
        )
        checks.append(check)
    return checks


def discount_duplicates(checks: list[Check], without: list[Check]) -> list[Check]:
    """Leaves undecided each check that is met only thanks to copies, or to people named twice.

    `without` are the same checks with each photo and each person once.
    """
    unmet = {(check.rate, check.group): check for check in without if check.verdict != "meets"}
    return [
        dataclasses.replace(
            check, verdict="undecided", people_needed=other.people_needed, rests_on_duplicates=True
        )
        if check.verdict == "meets" and (other := unmet.get((check.rate, check.group)))
        else check
        for check in checks
    ]


def thresholds_to_try(trials: Trials) -> np.ndarray:
    """Rising thresholds over the whole range of the scores."""
    scores = np.append(trials.sample_scores(), trials.genuine.scores).astype(np.float64)
    step = 10.0**-_DIGITS
    tried = np.linspace(scores.min() - step, scores.max() + step, _MOST_TRIED)
    return np.unique(tried.round(_DIGITS))


def find_meeting_range(
    rows: list[GroupRow], limits: RateLimits, tried: np.ndarray
) -> MeetingRange | None:
    """The longest unbroken range among `tried`, which are the rows' last thresholds.

    A rate with too little data takes no part. It is None if the others are within their limits.
    """
    limited = [limit for limit in _limited(rows, limits) if limit[0].has_enough_data(limit[1])]
    limited = [limit for limit in limited if not np.isnan(limit[0].rates[limit[1]].values).all()]
    if not any(row.rates[rate].values[0] > limit for row, rate, limit in limited):
        return None
    within = np.array([row.rates[r].values[-len(tried) :] <= limit for row, r, limit in limited])
    changes = np.diff(within.all(axis=0), prepend=False, append=False)
    starts, ends = np.flatnonzero(changes).reshape(-1, 2).T
    if not len(starts):
        needs = []
        for place in _colliding(within):
            (row, rate, _), met = limited[place], tried[within[place]].tolist() or [None]
            needs.append(NeededRange(rate, _group_of(row), met[0], met[-1]))
        return MeetingRange(None, None, None, needs)
    longest = np.argmax(ends - starts)
    first, last = starts[longest], ends[longest] - 1
    low = float(tried[first]) if first else None
    high = float(tried[last]) if last + 1 < len(tried) else None
    place = last if low is None else first if high is None else (first + last) // 2
    rates = (float(rows[0].rates[rate].values[place - len(tried)]) for rate in RATES)
    return MeetingRange(low, high, ExampleThreshold(float(tried[place]), *rates), [])


def _limited(rows: list[GroupRow], limits: RateLimits) -> Iterator[tuple[GroupRow, str, float]]:
    for row in rows:
        row_limits = limits.of_everyone() if row.kind == "everyone" else limits.of_groups()
        yield from ((row, rate, limit) for rate, limit in row_limits.items() if rate in row.rates)


def _group_of(row: GroupRow) -> str | None:
    return None if row.kind == "everyone" else row.name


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


def check_sample_size(limits: RateLimits, dataset: AuditSet) -> None:
    """Says, before any photo is embedded, if there are too few people for a limit to be met.

    The audit goes on, since a limit that cannot be met can still be failed.
    """
    if limits.max_group_ratio and not dataset.groups:
        raise LfaceError("`max_group_ratio` needs groups to judge, and there are none.")
    if not (any(limits) and dataset.paths):
        return
    people = np.unique(dataset.people, return_inverse=True)[1]
    groups = [("everyone", dataset.everyone, limits.of_everyone())]
    for name, selection in (dataset.groups | dataset.complements).items():
        groups.append((f"“{name}”", selection, limits.of_groups()))
    short = []
    for (name, selection, own_limits), rate in itertools.product(groups, RATES):
        if rate in own_limits:
            own_pairs = _own_pairs(dataset, people, selection, rate)
            has = int(np.count_nonzero(own_pairs))
            if (needs := fewest_people(own_pairs, own_limits[rate], rate == "fmr")) > has:
                short.append((has / needs, name, has, needs, rate.upper()))
    if short:
        _log.warning(
            "Too few people for any model to pass: %s has %d and needs %d for its %s.",
            *min(short)[1:],
        )


def _own_pairs(
    dataset: AuditSet, people: np.ndarray, selection: np.ndarray, rate: Rate
) -> np.ndarray:
    """The pairs that each person is in, of the kind that `rate` is over."""
    size = people.max() + 1
    if listed := dataset.pairs:
        pairs = Pairs(listed.same, *people[listed.ends])
        return pairs.where(selection & (listed.same == (rate == "fnmr"))).per_person(size)
    photos = np.bincount(people[selection], minlength=size)
    return photos * (photos.sum() - photos) if rate == "fmr" else photos * (photos - 1) // 2
