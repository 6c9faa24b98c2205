"""Several evaluations of the same pairs, side by side, with paired differences."""

import dataclasses
import math

import numpy as np

from lface_tf.errors import LfaceError
from lface_tf.evaluation.entries import Entries, missed_faces
from lface_tf.evaluation.figures import Figures, finite, get
from lface_tf.evaluation.stored import Record
from lface_tf.evaluation.verdict import against_limit, overall
from lface_tf.metrics.bounds import unseen
from lface_tf.metrics.catalogue import COMPARED, MISSED, Figure, Key
from lface_tf.metrics.difference import Runs, direction, paired_difference
from lface_tf.metrics.resampling import LEVEL, interval

# These are of the scored pairs alone, so a model that missed the hard faces would gain by it.
_SCORED_ONLY = ("accuracy", "individuals", "per_person", "identification")


@dataclasses.dataclass(frozen=True)
class _Reader:
    """Reads one figure from each seed, with its missed faces counted if `charged`."""

    replicates: int
    charged: bool

    def runs(self, seeds: list[Record], key: Key) -> Runs:
        values, drawn = [], []
        for seed in seeds:
            own = (MISSED, *key) if self.charged and missed_faces(seed) else key
            values.append(get(seed.figures, own))
            drawn.append(seed.replicates[own][: self.replicates])
        return Runs(np.array(values, float), np.array(drawn))


def compare(
    entries: Entries, tolerance: float | None = None, fmr_tolerance: float | None = None
) -> Figures:
    """The content of comparison.json. The first entry is the baseline."""
    everything = [record for seeds in entries.values() for record in seeds]
    count = min(record.figures["bootstrap"]["replicates"] for record in everything)
    reader = _Reader(count, len({frozenset(missed_faces(record)) for record in everything}) > 1)
    for record in everything if reader.charged else ():
        if missed_faces(record) and MISSED not in record.figures:
            raise LfaceError(f"Evaluate {record.label} again, so that its missed faces can count.")
    figures = [f for f in COMPARED.values() if _compared(f, everything, reader.charged)]
    runs = {
        name: {figure.compared_as: reader.runs(seeds, figure.key) for figure in figures}
        for name, seeds in entries.items()
    }
    baseline, *others = entries
    tests = len(figures) * len(others)
    drawn = {r.figures["bootstrap"].get("drawn", r.figures["people"]) for r in everything} - {None}
    comparison: Figures = {
        "baseline": baseline,
        "target_fmr": everything[0].figures["target_fmr"],
        "people": everything[0].figures["people"],
        "replicates": count,
        "paired": len(drawn) <= 1,
        "tests": tests,
        MISSED: reader.charged,
        "entries": {
            name: {
                "folders": [seed.label for seed in seeds],
                "no_face": [seed.figures.get("no_face", 0) for seed in seeds],
                "metrics": {metric: _summary(values) for metric, values in runs[name].items()},
            }
            for name, seeds in entries.items()
        },
        "differences": {
            name: {
                metric: _difference(COMPARED[metric], runs[baseline][metric], values, tests)
                for metric, values in runs[name].items()
            }
            for name in others
        },
    }
    if tolerance is None:
        return comparison
    limits = {"eer": tolerance, "fnmr": tolerance}
    limits["fmr"] = tolerance if fmr_tolerance is None else fmr_tolerance
    checks = {name: _checks(entries[baseline], entries[name], limits, reader) for name in others}
    verdicts = {name: overall(check["verdict"] for check in own) for name, own in checks.items()}
    requirement: Figures = {"tolerance": tolerance, "fmr_tolerance": limits["fmr"]}
    requirement |= {"verdicts": verdicts, "checks": checks}
    return {"verdict": overall(verdicts.values()), **comparison, "requirement": requirement}


def _compared(figure: Figure, records: list[Record], charged: bool) -> bool:
    key, first = figure.key, records[0].figures
    if not all(key in record.replicates for record in records):
        return False
    if charged and key[0] in _SCORED_ONLY:
        return False
    if key[0] in ("fairness", "safe"):
        return bool(first["groups"])
    if key[0] == "tar_at_fmr":
        return key[1] not in first["tar_unsupported"] and float(key[1]) != first["target_fmr"]
    if key[0] == "identification":
        searches = [record.figures[key[0]] for record in records]
        return len({(own["enrolled_digest"], own["target_fpir"]) for own in searches}) == 1
    return key[0] != "individuals" or get(first, key) is not None


def _summary(runs: Runs) -> Figures:
    return {
        "mean": finite(runs.values.mean()),
        "seed_std": finite(runs.values.std(ddof=1)) if len(runs.values) > 1 else None,
        "seeds": [finite(value) for value in runs.values],
        "interval": [finite(end) for end in interval(runs.replicates.mean(axis=0))],
    }


def _difference(figure: Figure, baseline: Runs, other: Runs, tests: int) -> Figures:
    """`robust` is whether it holds with Bonferroni's allowance for every test in the table."""
    relative = figure.form == "ratio"
    found = paired_difference(baseline, other, relative=relative)
    return {
        "kind": "ratio" if relative else "difference",
        "estimate": finite(found.estimate),
        "interval": [finite(found.low), finite(found.high)],
        "p": finite(found.p),
        "verdict": direction(found, figure.better, relative=relative),
        "robust": found.p < (1 - LEVEL) / tests,
    }


def _checks(
    baseline: list[Record], other: list[Record], limits: dict[str, float], reader: _Reader
) -> list[Figures]:
    """Each rate's rise. Two models that agree on a few people may still differ on the next."""
    figures, checks = other[0].figures, []
    keys: list[Key] = [("eer",), ("fnmr",)]
    keys += [("groups", name, rate) for name in figures["groups"] for rate in ("fmr", "fnmr")]
    for key in keys:
        part, rate = get(figures, key[:-1]), key[-1]
        before, after = (reader.runs(seeds, key) for seeds in (baseline, other))
        found = paired_difference(before, after)
        if rate == "fmr":
            people = part["people"] or part["impostor"]
            allowance = unseen(people, part["false_matches"] if part["people"] else None)
        else:
            people = min(
                part.get("people_with_genuine") or part["people"] or math.inf, part["genuine"]
            )
            allowance = unseen(part.get("people_worth", people))
        high = np.maximum(found.high, found.estimate + allowance)
        checks.append(
            {
                "rate": rate,
                "group": key[1] if len(key) > 1 else None,
                "baseline": finite(before.values.mean()),
                "value": finite(after.values.mean()),
                "change": finite(found.estimate),
                "interval": [finite(found.low), finite(high)],
                "limit": limits[rate],
                "verdict": against_limit(found.low, high, limits[rate]),
                "people": people,
            }
        )
    return checks
