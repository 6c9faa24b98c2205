"""An audit as the content of metrics.json: strict JSON, with a reason beside every null."""

import math
from typing import Any

import numpy as np

from lface_tf.evaluation.protocol import Protocol, digest_of
from lface_tf.metrics.audit import FMR_GRID, RATES, Audit, Counts, Key
from lface_tf.metrics.fairness import gini
from lface_tf.metrics.resampling import LEVEL, interval

# Below these, a group or a rate is marked. It is still shown, and still counts in the summaries.
MIN_PEOPLE, MIN_GENUINE, MIN_ERRORS = 20, 100, 10
RATIOS = frozenset(
    {"ser", "ir", "fmr_max_min", "fnmr_max_min", "fmr_max_geomean", "fnmr_max_geomean"}
)
_WORST_SHOWN = 10
_COUNTS = ("people", "genuine", "impostor", "false_matches", "false_non_matches")


def finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def put(tree: dict[str, Any], key: Key, value: Any) -> None:
    for part in key[:-1]:
        tree = tree.setdefault(part, {})
    tree[key[-1]] = value


def get(tree: Any, key: Key) -> Any:
    """The value at `key`, or None."""
    for part in key:
        tree = tree.get(part) if isinstance(tree, dict) else None
    return tree


def person_rates(audit: Audit) -> dict[str, np.ndarray]:
    """Each person's FMR and FNMR, NaN where they have no such pair."""
    people, unset = audit.per_person, math.isnan(audit.values["threshold",])
    with np.errstate(invalid="ignore"):
        return {
            "fmr": people.false_matches / people.impostor,
            "fnmr": np.where(unset, np.nan, people.false_non_matches / people.genuine),
        }


def build_results(protocol: Protocol, audit: Audit, fmr: float, seed: int) -> dict[str, Any]:
    replicates = len(audit.replicates["eer",])
    result: dict[str, Any] = dict.fromkeys(("eer", "auc", "accuracy", "threshold", "fmr", "fnmr"))
    result |= {"target_fmr": fmr, "fairness": {}, "groups": {}, "clusters": {}}
    result |= {"intervals": {}, "reasons": {}, "resampled": "people", **protocol.details}
    for key, counts in audit.counts.items():
        for name in _COUNTS:
            put(result, (*key, name), getattr(counts, name))
        put(result, (*key, "marks"), _marks(counts))
    for key, value in audit.values.items():
        put(result, key, finite(value))
        if not math.isfinite(value):
            result["reasons"][".".join(key)] = _reason(key, audit)
        elif replicates and key != ("fmr",):  # That one is fixed by the choice of threshold.
            low, high = interval(audit.replicates[key])
            # With no error to resample, [0, 0] would claim a certainty that the data cannot give.
            unknown = math.isnan(low) or (low == high and key[-1] != "threshold")
            put(result["intervals"], key, None if unknown else [finite(low), finite(high)])
    if result["accuracy"] is None:
        result["reasons"]["accuracy"] = "it needs a list of pairs with at least two folds"
    impostors = audit.counts[()].impostor
    result["fmr_supported"] = impostors * fmr >= MIN_ERRORS
    result["tar_unsupported"] = [f"{f:.0e}" for f in FMR_GRID if impostors * f < MIN_ERRORS]
    result["extremes"] = {rate: _extremes(result["groups"], rate) for rate in RATES}
    both_kinds = result["eer"] is not None
    result["per_person"] = _per_person(protocol, audit) if protocol.people and both_kinds else None
    if not both_kinds:
        result["reasons"] |= dict.fromkeys(("accuracy", "per_person"), result["reasons"]["eer"])
    if not protocol.people:
        for key in audit.counts:
            put(result, (*key, "people"), None)
        result["reasons"] |= dict.fromkeys(("people", "per_person"), "the scores have no paths")
    result["bootstrap"] = {"replicates": replicates, "seed": seed, "level": LEVEL}
    result["pairs_digest"] = protocol.digest
    sizes = [(name, g["genuine"], g["impostor"]) for name, g in result["groups"].items()]
    result["groups_digest"] = digest_of(sorted(sizes))
    return result


def _marks(counts: Counts) -> list[str]:
    marks = {
        "few people": counts.people < MIN_PEOPLE,
        "few genuine pairs": counts.genuine < MIN_GENUINE,
        "few false matches": counts.false_matches < MIN_ERRORS,
    }
    return [mark for mark, applies in marks.items() if applies]


def _reason(key: Key, audit: Audit) -> str:
    if key[0] != "fairness":
        counts = audit.counts.get(key[:-1], audit.counts[()])
        return f"it has {counts.genuine:,} genuine and {counts.impostor:,} impostor pairs"
    needs = {"std": ["eer"], "gini": ["eer"], "ser": ["eer"]}.get(key[1], [key[1].split("_")[0]])
    for rate in needs if needs[0] in RATES else ["fmr", "fnmr"]:
        rates = {k[1]: v for k, v in audit.values.items() if k[::2] == ("groups", rate)}
        if sum(map(math.isfinite, rates.values())) < 2:
            return f"fewer than two groups have an {rate.upper()}"
        if zeros := [name for name, value in rates.items() if value == 0]:
            reason = f"the {rate.upper()} of {', '.join(zeros)} is zero, and cannot be divided by"
    return reason


def _extremes(groups: dict[str, Any], rate: str) -> dict[str, Any]:
    """The worst and the best group, and those that have no such rate."""
    rates = {name: group[rate] for name, group in groups.items() if group[rate] is not None}
    return {
        "worst": max(rates, key=rates.__getitem__, default=None),
        "best": min(rates, key=rates.__getitem__, default=None),
        "without_pairs": [name for name in groups if name not in rates],
    }


def _per_person(protocol: Protocol, audit: Audit) -> dict[str, Any]:
    people, summary = audit.per_person, {}
    tallies = {
        "fmr": (people.false_matches, people.impostor),
        "fnmr": (people.false_non_matches, people.genuine),
    }
    for name, rates in person_rates(audit).items():
        errors, pairs = tallies[name]
        rated = np.flatnonzero(pairs)
        worst = rated[np.lexsort((-errors[rated], -rates[rated]))][:_WORST_SHOWN]
        summary[name] = {
            "people": len(rated),
            "mean": float(rates[rated].mean()),
            "median": float(np.median(rates[rated])),
            "p90": float(np.quantile(rates[rated], 0.9)),
            "max": float(rates[rated].max()),
            "std": float(rates[rated].std(ddof=1)) if len(rated) > 1 else None,
            "gini": finite(gini(rates[rated])),
            "worst": [
                {
                    "person": protocol.people[row],
                    "rate": float(rates[row]),
                    "errors": int(errors[row]),
                    "pairs": int(pairs[row]),
                }
                for row in worst
                if errors[row]
            ],
        }
    return summary
