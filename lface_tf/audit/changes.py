"""Sorts evaluations into the entries of a comparison, and measures their paired differences."""

import dataclasses
import itertools
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from lface_tf.audit.groups import MIN_GENUINE, MIN_PEOPLE
from lface_tf.audit.provenance import portable_path
from lface_tf.audit.stored import StoredAudit
from lface_tf.audit.verdict import Verdict, against_limit
from lface_tf.errors import LfaceError
from lface_tf.formats.folders import last_name
from lface_tf.metrics.figures import SUMMARIES, Summary
from lface_tf.metrics.intervals import (
    LEVEL,
    Difference,
    Estimate,
    RateEvidence,
    Runs,
    bound_unseen_rate,
    direction,
    interval_around,
    paired_difference,
    resample_rate,
)
from lface_tf.metrics.lookalikes import impostor_pairs
from lface_tf.metrics.rates import RATES
from lface_tf.models.record import RECIPE

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Entry:
    """The evaluations of one method. `shown_as` is its name without any absolute path."""

    name: str
    shown_as: str
    seeds: list[StoredAudit]

    def mean(self, *key: str) -> float:
        """The mean over the seeds of one figure of metrics.json."""
        return float(np.mean([seed.value(key) for seed in self.seeds]))

    def threshold_text(self, *key: str) -> str:
        """The audit's threshold, or the one under `key`, in the units of the user's scores."""
        threshold = self.mean(*key, "threshold")
        is_distance = self.seeds[0].content.get("distances")
        return f"a distance of {-threshold:.4f}" if is_distance else f"{threshold:.4f}"


@dataclasses.dataclass(frozen=True)
class RateChange:
    """One rate before and after. A `group` of None is everyone.

    Attributes:
        interval: that of the change, paired by person.
        verdict: "better", "worse", "no detectable difference" or "cannot tell".
        robust: whether it is beyond chance once all of the entry's rates are allowed for.
        people: how many the rate is of, or its pairs where the people are unknown.
        unseen: the highest error rate that so few people could have shown no error of.
    """

    group: str | None
    kind: str
    rate: str
    before: Estimate
    after: Estimate
    interval: tuple[float, float]
    p: float
    verdict: str
    enough_data: bool
    people: int
    robust: bool = False
    unseen: float = dataclasses.field(default=0.0, repr=False)

    def check(self, limit: float) -> dict[str, Any]:
        """Its rise against a tolerance, as comparison.json has it."""
        change, low = self.after - self.before, self.interval[0]
        # Two models that agree on a few people may still differ on the next.
        high = float(np.maximum(self.interval[1], change + self.unseen))
        verdict: Verdict = against_limit(low, high, limit)
        return {
            "rate": self.rate,
            "group": self.group,
            "baseline": self.before,
            "value": self.after,
            "change": change,
            "interval": (low, high),
            "limit": limit,
            "verdict": verdict,
            "people": self.people,
        }


def compared_summaries(audits: list[StoredAudit]) -> dict[str, Summary]:
    """The summary figures that every audit has, and that mean the same in each."""
    first = audits[0].content
    targets = {audit.content["target_fmr"] for audit in audits}

    def is_compared(figure: Summary) -> bool:
        key = figure.key
        if not all(key in audit.replicates for audit in audits):
            return False
        if key[0] in ("safe", "lookalikes") and len(targets) > 1:
            return False
        if key[0] in ("fairness", "safe"):
            return bool(first["groups"])
        if key[0] == "tar_at_fmr":
            return key[1] not in first["tar_unsupported"] and float(key[1]) not in targets
        if key[0] == "identification":
            searches = [audit.content["identification"] for audit in audits]
            return (
                len({(search["enrolled_digest"], search["target_fpir"]) for search in searches})
                == 1
            )
        return key[0] in ("eer", "auc", "fmr", "fnmr") or audits[0].estimate(key).known

    return {name: figure for name, figure in SUMMARIES.items() if is_compared(figure)}


def over_seeds(estimates: list[Estimate]) -> dict[str, Any]:
    """One figure of an entry. The interval is that of its mean, from resampling people."""
    runs, mean = Runs.of(*estimates), _mean(estimates)
    return {
        "mean": float(mean),
        "seed_std": float(runs.values.std(ddof=1)) if len(estimates) > 1 else math.nan,
        "seeds": runs.values.tolist(),
        "interval": (mean.low, mean.high),
    }


def summary_change(figure: Summary, baseline: Entry, other: Entry, tests: int) -> dict[str, Any]:
    """One figure's change. It is `robust` if it survives Bonferroni's allowance for `tests`."""
    relative = figure.form == "ratio"
    before, after = (
        [seed.estimate(figure.key) for seed in entry.seeds] for entry in (baseline, other)
    )
    found = _paired(before, after, relative)
    return {
        "kind": "ratio" if relative else "difference",
        "estimate": found.estimate,
        "interval": (found.low, found.high),
        "p": found.p,
        "verdict": direction(found, figure.better, relative=relative),
        "robust": found.p < (1 - LEVEL) / tests,
    }


def rate_changes(baseline: Entry, other: Entry) -> list[RateChange]:
    """Everyone's rates, the worst tenth's, and those of every group of either entry."""
    changes = [
        *_everyones_changes(baseline, other),
        *_listed_changes(baseline, other),
        *_found_changes(baseline, other),
    ]
    level = (1 - LEVEL) / len(changes)
    return [dataclasses.replace(change, robust=bool(change.p < level)) for change in changes]


def _everyones_changes(baseline: Entry, other: Entry) -> Iterator[RateChange]:
    counts = other.seeds[0].content
    keys: dict[str, tuple[str, ...]] = {rate: (rate,) for rate in ("eer", *RATES)}
    if any(
        entry.seeds[0].estimate(SUMMARIES["worst_tenth"].key).known for entry in (baseline, other)
    ):
        keys["worst_tenth"] = SUMMARIES["worst_tenth"].key
    for rate, key in keys.items():
        sides = [[seed.estimate(key) for seed in entry.seeds] for entry in (baseline, other)]
        if rate != "worst_tenth" or all(seed.known for side in sides for seed in side):
            yield _change(None, "everyone", rate, sides, *_sample_size(counts, rate))


def _listed_changes(baseline: Entry, other: Entry) -> Iterator[RateChange]:
    old, new = baseline.seeds[0], other.seeds[0]
    for name, row in (old.rows | new.rows).items():
        # An evaluation of format 1 has no rows for opposites such as "not Male".
        is_shared = name in old.rows and name in new.rows
        if row["kind"] == "found" or (row["kind"] == "complement" and not is_shared):
            continue
        for rate in RATES:
            sides = [
                [seed.group_rate(name, rate) for seed in entry.seeds] for entry in (baseline, other)
            ]
            counts = new.content["groups"].get(name) or _counts_of(row)
            people, unseen, enough = _sample_size(counts, rate)
            if row["kind"] == "lookalikes":  # Their neighbourhoods are drawn from everyone.
                unseen = _sample_size(new.content, rate)[1]
            flags = [audit.rows.get(name, {}).get(f"{rate}_enough_data") for audit in (old, new)]
            enough = enough if flags == [None, None] else any(flags)
            yield _change(name, row["kind"], rate, sides, people, unseen, enough)


def _found_changes(baseline: Entry, other: Entry) -> Iterator[RateChange]:
    """Each group that an entry's first seed found, measured on the same photos with both models."""
    audits = [*baseline.seeds, *other.seeds]
    for entry in (baseline, other):
        finder = entry.seeds[0]
        for number, group in enumerate(finder.content.get("lookalikes", {}).get("groups", [])):
            name = f"found group {number + 1} of {entry.shown_as}"
            for rate, measure in zip(RATES, (_found_fmr, _found_fnmr), strict=True):
                seeds = [_on_found_group(measure, finder, number, audit) for audit in audits]
                if not finder.photos:
                    stored = Estimate(group[rate] or 0.0, interval=group[f"{rate}_interval"])
                    seeds[audits.index(finder)] = stored
                sides = [seeds[: len(baseline.seeds)], seeds[len(baseline.seeds) :]]
                people = group["tested_people" if rate == "fmr" else "people"]
                row = finder.rows.get(f"found group {number + 1}", {})  # Format 1 has no such row.
                enough = row.get(f"{rate}_enough_data", rate == "fmr" or people >= MIN_PEOPLE)
                matches = (group["fmr"] or 0) * people**2 / 2 if rate == "fmr" else None
                unseen = bound_unseen_rate(people, matches)
                yield _change(name, "found", rate, sides, people, unseen, enough)


def _on_found_group(
    measure: Callable[[StoredAudit, int, StoredAudit, np.ndarray], RateEvidence],
    finder: StoredAudit,
    number: int,
    audit: StoredAudit,
) -> Estimate:
    """Measures one audit's rate on a group that `finder` found.

    It is NaN where an audit did not keep its photos' errors, or has its photos in another order.
    """
    if not (finder.photos and audit.photos and finder.roster and audit.roster):
        return Estimate(math.nan)
    people, others = (
        np.unique(r.people, return_inverse=True)[1] for r in (finder.roster, audit.roster)
    )
    if not np.array_equal(people, others):
        return Estimate(math.nan)
    evidence = measure(finder, number, audit, people)
    copies = np.array(list(audit.bootstrap.draws()))[1:, : people.max() + 1]
    return Estimate(evidence.rate, resample_rate(evidence, copies), interval=evidence.interval())


def _found_fmr(
    finder: StoredAudit, number: int, audit: StoredAudit, people: np.ndarray
) -> RateEvidence:
    tested, size = finder.photos["tested"][number] & audit.photos["scored"], people.max() + 1
    matches = audit.photos["matches"][:, tested[audit.photos["matches"]].all(axis=0)]
    photos = np.bincount(people[tested], minlength=size)
    own_matches = np.bincount(people[matches.ravel()], minlength=size)
    own_pairs = photos * (photos.sum() - photos)
    return RateEvidence.of(matches.shape[1], int(impostor_pairs(photos)), own_matches, own_pairs)


def _found_fnmr(
    finder: StoredAudit, number: int, audit: StoredAudit, people: np.ndarray
) -> RateEvidence:
    members = finder.photos["members"][number]
    refused, pairs = (
        np.bincount(people, audit.photos[name] * members).astype(np.int64)
        for name in ("refused", "genuine")
    )
    return RateEvidence.of(int(refused.sum()), int(pairs.sum()), refused, pairs)


def _change(
    group: str | None,
    kind: str,
    rate: str,
    sides: list[list[Estimate]],
    people: int,
    unseen: float,
    enough_data: bool,
) -> RateChange:
    before, after = map(_mean_of_rates, sides)
    found = _paired(sides[0], sides[1])
    interval = found.low, found.high
    if math.isnan(found.p) and kind == "lookalikes":
        # Format 1 has no replicates of the look-alikes, so the two intervals bound the change.
        interval = after.low - before.high, after.high - before.low
    verdict = direction(found, "lower") if enough_data else "cannot tell"
    return RateChange(
        group, kind, rate, before, after, interval, found.p, verdict, enough_data, people,
        unseen=unseen,
    )  # fmt: skip


def _paired(before: list[Estimate], after: list[Estimate], relative: bool = False) -> Difference:
    both, count = Runs.of(*before, *after), len(before)
    first = Runs(both.values[:count], both.replicates[:count])
    second = Runs(both.values[count:], both.replicates[count:])
    return paired_difference(first, second, relative=relative)


def _mean(estimates: list[Estimate]) -> Estimate:
    runs = Runs.of(*estimates)
    mean = float(runs.values.mean())
    return Estimate(mean, interval=interval_around(mean, runs.replicates.mean(axis=0)))


def _mean_of_rates(seeds: list[Estimate]) -> Estimate:
    """The mean rate and the mean of the audits' intervals, so one seed reads as its audit does."""
    value, low, high = np.mean([(seed, seed.low, seed.high) for seed in seeds], axis=0).tolist()
    return Estimate(value, interval=(low, high))


def _counts_of(row: dict[str, Any]) -> dict[str, Any]:
    """A row of `by_group`, with the keys that a labelled group has."""
    return {
        "people": row.get("people"),
        "genuine": row.get("fnmr_pairs", 0),
        "impostor": row.get("fmr_pairs", 0),
        "false_matches": row.get("fmr_errors"),
    }


def _sample_size(counts: dict[str, Any], rate: str) -> tuple[int, float, bool]:
    """The people behind a rate, the highest rate that could show no error, and if they suffice."""
    people, genuine = counts["people"], counts["genuine"]
    if rate == "fmr":
        trials = people or counts["impostor"]
        unseen = bound_unseen_rate(trials, counts.get("false_matches") if people else None)
        return trials, unseen, trials >= MIN_PEOPLE
    trials = min(counts.get("people_with_genuine") or people or genuine, genuine)
    unseen = bound_unseen_rate(counts.get("people_worth", trials))
    return trials, unseen, trials >= MIN_PEOPLE and genuine >= MIN_GENUINE


# Which evaluations are the seeds of one entry, and whether they can be compared at all.


def gather_entries(given: Sequence[tuple[str, StoredAudit]]) -> list[Entry]:
    """Each evaluation comes with its entry's name, or "" to join the others of its method."""
    pools: dict[tuple[str, object], list[StoredAudit]] = {}
    for name, record in given:
        pool = pools.setdefault((name, None if name else _method(record)), [])
        if any(_place(record) == _place(other) for other in pool):
            _log.warning("%s is given twice, and counts once.", record.label)
        else:
            pool.append(record)
    everything = [record for pool in pools.values() for record in pool]
    if len(given) < 2:
        raise LfaceError("Give two or more evaluation folders to compare.")
    for first, second in itertools.combinations(everything, 2):
        if problem := first.difference_from(second):
            raise LfaceError(f"{first.label} and {second.label} {problem}.")
    entries: list[tuple[str, list[StoredAudit]]] = []
    for (name, _), pool in pools.items():
        seeds = _without_copies(pool) if len(pools) > 1 else pool
        repeats = len({_model(seed) for seed in seeds}) < len(seeds)
        if name and repeats and len(pools) > 1:
            raise LfaceError(f"{name} has the same model twice, which would count as two seeds.")
        # With nothing but one method, it is the runs themselves that are compared.
        if repeats or len(pools) == 1:
            entries += [("", [seed]) for seed in seeds]
        else:
            entries.append((name, seeds))
    names = _names(entries, lambda seed: seed.label)
    shown = _names(entries, _shown_label)
    return [*map(Entry, names, shown, (seeds for _, seeds in entries))]


def _shown_label(record: StoredAudit) -> str:
    """A folder outside the working one goes by its name alone."""
    path = portable_path(record.folder) if record.folder else record.name
    return last_name(path) if path.startswith(("../", "~/")) else path


def _place(record: StoredAudit) -> object:
    return record.folder.resolve() if record.folder else id(record)


def _method(record: StoredAudit) -> tuple[object, ...]:
    return record.content["method"] or _place(record), record.calibration


def _model(record: StoredAudit) -> object:
    return record.content.get("model") or (record.roster.source if record.roster else id(record))


def _without_copies(pool: list[StoredAudit]) -> list[StoredAudit]:
    kept: dict[str, StoredAudit] = {}
    for record in pool:
        figures = repr([record.value((key,)) for key in ("threshold", "eer", "auc", "fnmr")])
        if (first := kept.setdefault(figures, record)) is not record:
            _log.warning("%s repeats %s, and counts once.", record.label, first.label)
    return list(kept.values())


def _names(
    entries: list[tuple[str, list[StoredAudit]]], label: Callable[[StoredAudit], str]
) -> list[str]:
    """Each entry gets the name that was given, else its model's, else its evaluation's `label`."""

    def joined(names: list[str]) -> str:
        return f"{names[0]} and {len(names) - 1} more" if len(set(names)) > 1 else names[0]

    choices = []
    for name, seeds in entries:
        by_folder, by_model = joined([*map(label, seeds)]), joined([seed.name for seed in seeds])
        first = seeds[0].content
        telling = (first["method"] or first.get("model")) and not RECIPE.fullmatch(by_model)
        choices.append((name, name or (by_model if telling else by_folder), by_folder))
    times = Counter(best for _, best, _ in choices)
    names = [best if given or times[best] == 1 else last for given, best, last in choices]
    return [
        name if names.count(name) == 1 else f"{number}: {name}"
        for number, name in enumerate(names, 1)
    ]
