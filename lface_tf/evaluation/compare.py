"""Several evaluations of the same pairs, side by side, with paired differences."""

import dataclasses
import math
from typing import Literal

import numpy as np

from lface_tf.errors import LfaceError
from lface_tf.evaluation.changes import GroupChange
from lface_tf.evaluation.entries import Entry
from lface_tf.evaluation.provenance import Provenance, portable_path
from lface_tf.evaluation.record import MISSED, Record, Size
from lface_tf.evaluation.result import COMPARED
from lface_tf.evaluation.verdict import Verdict, against_limit, overall
from lface_tf.metrics.catalogue import RATES, Figure, Key, Rate
from lface_tf.metrics.difference import Runs, direction, paired_difference
from lface_tf.metrics.resampling import LEVEL, interval
from lface_tf.metrics.result import UNSTORED

# These are of the scored pairs alone, so a model that missed the hard faces would gain by it.
_SCORED_ONLY = ("accuracy", "individuals", "per_person", "identification", "lookalikes")


@dataclasses.dataclass(frozen=True)
class OverSeeds:
    """One figure of an entry. The interval is of its mean, from resampling people."""

    mean: float
    seed_std: float
    seeds: list[float]
    interval: tuple[float, float]


@dataclasses.dataclass(frozen=True)
class EntryFigures:
    """`shown_as` and `shown_folders` hold no absolute path. `threshold` is a mean over seeds."""

    folders: list[str]
    no_face: list[int]
    threshold: float
    metrics: dict[str, OverSeeds]
    shown_as: str = dataclasses.field(metadata=UNSTORED)
    shown_folders: list[str] = dataclasses.field(metadata=UNSTORED)


@dataclasses.dataclass(frozen=True)
class FigureChange:
    """`robust` is whether it holds with Bonferroni's allowance for every test in the table."""

    kind: Literal["ratio", "difference"]
    estimate: float
    interval: tuple[float, float]
    p: float
    verdict: str
    robust: bool


@dataclasses.dataclass(frozen=True)
class RiseCheck:
    """One rate's rise against the tolerance. A `group` of None is everyone."""

    rate: Literal["eer", "fmr", "fnmr"]
    group: str | None
    baseline: float
    value: float
    change: float
    interval: tuple[float, float]
    limit: float
    verdict: Verdict
    people: int


@dataclasses.dataclass(frozen=True)
class Tolerance:
    tolerance: float
    fmr_tolerance: float
    verdicts: dict[str, Verdict]
    checks: dict[str, list[RiseCheck]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compared:
    """The content of comparison.json.

    Attributes:
        paired: whether all were resampled with the same draws of people.
        tests: how many differences are judged at once.
        counting_missed: whether each model's missed faces count against it.
    """

    verdict: Verdict | None = None
    baseline: str
    target_fmr: float
    people: int | None
    genuine: int
    impostor: int
    replicates: int
    paired: bool
    tests: int
    counting_missed: bool
    entries: dict[str, EntryFigures]
    differences: dict[str, dict[str, FigureChange]]
    group_changes: dict[str, list[GroupChange]]
    requirement: Tolerance | None = None
    provenance: Provenance


@dataclasses.dataclass(frozen=True)
class _Reader:
    """Reads one figure from each seed, with its missed faces counted if `charged`."""

    replicates: int
    charged: bool

    def runs(self, entry: Entry, key: Key) -> Runs:
        seeds = [
            seed.figures[(MISSED, *key) if self.charged and seed.missed_faces else key]
            for seed in entry.seeds
        ]
        drawn = [seed.replicates[0, : self.replicates] for seed in seeds]
        return Runs(np.concatenate([seed.values for seed in seeds]), np.array(drawn))


def compare(
    entries: list[Entry],
    provenance: Provenance,
    tolerance: float | None = None,
    fmr_tolerance: float | None = None,
) -> Compared:
    """The first entry is the baseline."""
    records = [record for entry in entries for record in entry.seeds]
    charged = len({record.missed_faces for record in records}) > 1
    for record in records:
        if charged and record.missed_faces and (MISSED, "fnmr") not in record.figures:
            raise LfaceError(f"Evaluate {record.label} again, so that its missed faces can count.")
    reader = _Reader(min(record.replicates for record in records), charged)
    figures = [figure for figure in COMPARED.values() if _is_compared(figure, records, charged)]
    baseline, *others = entries
    tests = len(figures) * len(others)
    requirement = None
    if tolerance is not None:
        fmr_tolerance = tolerance if fmr_tolerance is None else fmr_tolerance
        requirement = _judge(baseline, others, reader, tolerance, fmr_tolerance)
    return Compared(
        verdict=overall(requirement.verdicts.values()) if requirement else None,
        baseline=baseline.name,
        target_fmr=records[0].target_fmr,
        people=records[0].everyone.people,
        genuine=records[0].everyone.genuine,
        impostor=records[0].everyone.impostor,
        replicates=reader.replicates,
        paired=len({record.drawn for record in records} - {None}) <= 1,
        tests=tests,
        counting_missed=charged,
        entries={entry.name: _entry_figures(entry, figures, reader) for entry in entries},
        differences={
            other.name: {
                figure.compared_as: _change(figure, baseline, other, reader, tests)
                for figure in figures
            }
            for other in others
        },
        group_changes={other.name: _group_changes(baseline, other, reader) for other in others},
        requirement=requirement,
        provenance=provenance,
    )


def _is_compared(figure: Figure, records: list[Record], charged: bool) -> bool:
    key, first = figure.key, records[0]
    if not all(key in record.figures for record in records):
        return False
    if charged and key[0] in _SCORED_ONLY:
        return False
    if key[0] in ("fairness", "safe"):
        return bool(first.groups)
    if key[0] == "tar_at_fmr":
        return key[1] not in first.tar_unsupported and float(key[1]) != first.target_fmr
    if key[0] == "identification":
        return len({record.search for record in records}) == 1
    return key[0] not in _SCORED_ONLY or not math.isnan(first.value(key))


def _entry_figures(entry: Entry, figures: list[Figure], reader: _Reader) -> EntryFigures:
    seeds = entry.seeds
    return EntryFigures(
        folders=[seed.label for seed in seeds],
        no_face=[len(seed.missed_faces) for seed in seeds],
        threshold=float(np.mean([seed.value(("threshold",)) for seed in seeds])),
        metrics={own.compared_as: _over_seeds(reader.runs(entry, own.key)) for own in figures},
        shown_as=entry.shown_as,
        shown_folders=[portable_path(seed.folder) for seed in seeds if seed.folder],
    )


def _over_seeds(runs: Runs) -> OverSeeds:
    return OverSeeds(
        mean=float(runs.values.mean()),
        seed_std=float(runs.values.std(ddof=1)) if len(runs.values) > 1 else math.nan,
        seeds=runs.values.tolist(),
        interval=interval(runs.replicates.mean(axis=0)),
    )


def _change(
    figure: Figure, baseline: Entry, other: Entry, reader: _Reader, tests: int
) -> FigureChange:
    relative = figure.form == "ratio"
    before, after = reader.runs(baseline, figure.key), reader.runs(other, figure.key)
    found = paired_difference(before, after, relative=relative)
    return FigureChange(
        kind="ratio" if relative else "difference",
        estimate=found.estimate,
        interval=(found.low, found.high),
        p=found.p,
        verdict=direction(found, figure.better, relative=relative),
        robust=found.p < (1 - LEVEL) / tests,
    )


def _group_changes(baseline: Entry, other: Entry, reader: _Reader) -> list[GroupChange]:
    changes = []
    for group in other.seeds[0].groups:
        for rate in RATES:
            key = ("groups", group, rate)
            before, after = reader.runs(baseline, key), reader.runs(other, key)
            verdict = direction(paired_difference(before, after), "lower")
            means = float(before.values.mean()), float(after.values.mean())
            changes.append(GroupChange(group, rate, *means, verdict))
    return changes


def _judge(
    baseline: Entry, others: list[Entry], reader: _Reader, tolerance: float, fmr_tolerance: float
) -> Tolerance:
    def check(
        other: Entry, rate: Literal["eer", "fmr", "fnmr"], group: str | None, size: Size
    ) -> RiseCheck:
        key = (rate,) if group is None else ("groups", group, rate)
        before, after = reader.runs(baseline, key), reader.runs(other, key)
        found = paired_difference(before, after)
        kind: Rate = "fmr" if rate == "fmr" else "fnmr"
        limit = fmr_tolerance if rate == "fmr" else tolerance
        # Two models that agree on a few people may still differ on the next.
        high = float(np.maximum(found.high, found.estimate + size.unseen(kind)))
        return RiseCheck(
            rate=rate,
            group=group,
            baseline=float(before.values.mean()),
            value=float(after.values.mean()),
            change=found.estimate,
            interval=(found.low, high),
            limit=limit,
            verdict=against_limit(found.low, high, limit),
            people=size.trials(kind),
        )

    checks = {}
    for other in others:
        everyone, groups = other.seeds[0].everyone, other.seeds[0].groups
        own = [check(other, "eer", None, everyone), check(other, "fnmr", None, everyone)]
        own += [check(other, rate, name, size) for name, size in groups.items() for rate in RATES]
        checks[other.name] = own
    verdicts = {name: overall(check.verdict for check in own) for name, own in checks.items()}
    return Tolerance(tolerance, fmr_tolerance, verdicts, checks)
