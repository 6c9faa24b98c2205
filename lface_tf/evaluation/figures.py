"""An audit as the content of metrics.json: strict JSON, with a reason beside every null."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lface_tf.evaluation.protocol import Protocol
from lface_tf.evaluation.roster import digest_of
from lface_tf.metrics.audit import LADDER, Audit
from lface_tf.metrics.bounds import worth
from lface_tf.metrics.catalogue import FMR_GRID, MISSED, RATES, Key
from lface_tf.metrics.fairness import gini
from lface_tf.metrics.identification import Identification
from lface_tf.metrics.individuals import MIN_PHOTOS, MIN_RATED
from lface_tf.metrics.resampling import LEVEL, interval
from lface_tf.metrics.safe import MIN_ERRORS, supports
from lface_tf.metrics.tallies import Tally

Figures = dict[str, Any]
# Below these, a group or a rate is marked. It is still shown, and still counts in the summaries.
MIN_PEOPLE, MIN_GENUINE = 20, 100
FEW_PEOPLE, FEW_GENUINE, FEW_MATCHES = "few people", "few genuine pairs", "few false matches"
_WORST_SHOWN = 10
# The choice of a threshold fixes these, so they get no interval.
_FIXED = (("fmr",), (MISSED, "fmr"), ("identification", "fpir"))


def finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def put(tree: Figures, key: Key, value: Any) -> None:
    for part in key[:-1]:
        tree = tree.setdefault(part, {})
    tree[key[-1]] = value


def get(tree: Any, key: Key) -> Any:
    """The value at `key`, or None."""
    for part in key:
        tree = tree.get(part) if isinstance(tree, dict) else None
    return tree


def can_judge(part: Figures, rate: str) -> bool:
    """Whether everyone, or a group, has this rate and enough data behind it."""
    doubts = {FEW_PEOPLE, FEW_MATCHES if rate == "fmr" else FEW_GENUINE}
    return part[rate] is not None and not doubts.intersection(part["marks"])


def judged(figures: Figures, rate: str) -> dict[str, float]:
    """The rates of the groups that may be named as the worst.

    For the FMR, a group that is too small to set the safe threshold must surely exceed everyone.
    """
    small = figures["safe"]["left_out"] if rate == "fmr" else []
    return {
        name: group[rate]
        for name, group in figures["groups"].items()
        if can_judge(group, rate) and (name not in small or surely_worse(figures, name, rate))
    }


def surely_worse(figures: Figures, group: str, rate: str) -> bool:
    """Whether the group's rate is above everyone's, beyond chance."""
    return (get(figures["intervals"], ("groups", group, f"{rate}_ratio")) or [0])[0] > 1


def worst_judged(figures: Figures, rate: str) -> str | None:
    rates = judged(figures, rate)
    return max(rates, key=rates.__getitem__, default=None)


def person_rates(audit: Audit) -> dict[str, np.ndarray]:
    """Each person's FMR and FNMR, NaN where they have no such pair."""
    people, unset = audit.per_person, math.isnan(audit.values["threshold",])
    with np.errstate(invalid="ignore"):
        return {
            "fmr": people.false_matches / people.impostor,
            "fnmr": np.where(unset, np.nan, people.false_non_matches / people.genuine),
        }


def build_figures(protocol: Protocol, audit: Audit, fmr: float, seed: int) -> Figures:
    figures: Figures = dict.fromkeys(("eer", "auc", "accuracy", "threshold", "fmr", "fnmr"))
    figures |= {"target_fmr": fmr, "safe": {"groups": {}}, "individuals": {}, "fairness": {}}
    figures |= {"groups": {}, "clusters": {}, "intervals": {}, "reasons": {}}
    figures |= {"resampled": "people", **copy.deepcopy(protocol.details)}
    for key, counts in audit.counts.items():
        for name, count in _counts(counts, bool(protocol.people)).items():
            put(figures, (*key, name), count)
    for key in put_values(figures, audit.values, audit.replicates):
        figures["reasons"][".".join(key)] = _reason(key, audit)
    for name in ("set_by", "left_out", "worst_group"):
        figures["safe"][name] = getattr(audit.safe, name)
    impostors, reasons = audit.counts[()].impostor, figures["reasons"]
    figures["fmr_supported"] = supports(impostors, fmr)
    figures["tar_unsupported"] = [f"{f:.0e}" for f in FMR_GRID if not supports(impostors, f)]
    figures["threshold_at_fmr"] = {f"{f:.0e}": finite(audit.thresholds[f]) for f in FMR_GRID}
    figures["extremes"] = {rate: _extremes(figures["groups"], rate) for rate in RATES}
    figures["thresholds"] = _thresholds(figures, audit)
    figures["scores_all_equal"] = audit.all_equal
    if "stored" in audit.thresholds:
        figures["stored_threshold"] = _at(audit, "stored")
    both_kinds = figures["eer"] is not None
    figures["per_person"] = _per_person(protocol, audit) if protocol.people and both_kinds else None
    if figures["accuracy"] is None:
        reasons["accuracy"] = "it needs a list of pairs with at least two folds"
    if not figures["individuals"]:
        figures["individuals"] = dict.fromkeys(("mean", "spread", "worst_tenth"))
        for name in figures["individuals"]:
            reasons[f"individuals.{name}"] = "it needs all pairs of some images, not a list"
    figures["individuals"]["people"] = audit.rated
    if not both_kinds:
        needy = ("accuracy", "per_person", *(key for key in reasons if "individuals." in key))
        reasons |= dict.fromkeys(needy, reasons["eer"])
    if not protocol.people:
        reasons |= dict.fromkeys(("people", "per_person"), "the scores have no paths")
    replicates, drawn = len(audit.replicates["eer",]), protocol.trials.num_people
    figures["bootstrap"] = {"replicates": replicates, "seed": seed, "level": LEVEL, "drawn": drawn}
    sizes = [(name, g["genuine"], g["impostor"]) for name, g in figures["groups"].items()]
    figures["groups_digest"] = digest_of(sorted(sizes))
    return figures


def put_values(
    figures: Figures, values: Mapping[Key, float], replicates: Mapping[Key, np.ndarray]
) -> list[Key]:
    """Puts in each value and its interval, and returns the keys of those that are undefined."""
    for key, value in values.items():
        put(figures, key, finite(value))
        if math.isfinite(value) and len(replicates[key]) and key not in _FIXED:
            low, high = interval(replicates[key])
            # With no error to resample, [0, 0] would claim a certainty that the data cannot give.
            unknown = math.isnan(low) or (low == high and key[-1] != "threshold")
            put(figures["intervals"], key, None if unknown else [finite(low), finite(high)])
    return [key for key, value in values.items() if not math.isfinite(value)]


def add_identification(
    figures: Figures, found: Identification, fpir: float, enrolled_digest: str
) -> dict[Key, np.ndarray]:
    """Returns its replicates, under their keys in `figures`."""
    values = {("identification", *key): value for key, value in found.values.items()}
    replicates = {("identification", *key): drawn for key, drawn in found.replicates.items()}
    own = figures["identification"]
    own |= {"target_fpir": fpir, "enrolled_digest": enrolled_digest, "groups": {}}
    for key, count in found.counts.items():
        put(own, key, count)
    for key in put_values(figures, values, replicates):
        part = get(figures, key[:-1])
        figures["reasons"][".".join(key)] = (
            f"it has {part['probes']:,} probes of enrolled people and {part['strangers']:,} of "
            "strangers"
        )
    own["fpir_supported"] = supports(own["strangers"], fpir)
    own["growth"] = [{"enrolled": size, "fpir": rate} for size, rate in found.growth.items()]
    return replicates


def _counts(counts: Tally, named: bool) -> Figures:
    marks = {
        FEW_PEOPLE: counts.people < MIN_PEOPLE,
        FEW_GENUINE: counts.genuine < MIN_GENUINE,
        FEW_MATCHES: counts.false_matches[0] < MIN_ERRORS,
    }
    return {
        "people": counts.people if named else None,
        "people_with_genuine": counts.people_with_genuine if named else None,
        "people_worth": worth(counts.per_person.genuine),
        "genuine": counts.genuine,
        "impostor": counts.impostor,
        "false_matches": int(counts.false_matches[0]),
        "false_non_matches": int(counts.false_non_matches[0]),
        "marks": [mark for mark, applies in marks.items() if applies],
    }


def _at(audit: Audit, name: str | float, key: Key = ()) -> Figures:
    fmr, fnmr = map(finite, audit.counts[key].rates_at(list(audit.thresholds).index(name)))
    return {"threshold": audit.thresholds[name], "fmr": fmr, "fnmr": fnmr}


def _thresholds(figures: Figures, audit: Audit) -> list[Figures]:
    """From the most lenient to the strictest, each with everyone's rates and the worst groups'."""
    if not figures["impostor"]:
        return []
    rows: dict[float, Figures] = {}
    for name, threshold in audit.thresholds.items():
        if name in LADDER and not supports(figures["impostor"], float(name)):
            continue
        row = rows.setdefault(threshold, _at(audit, name) | {"roles": [], "for_fmr": None})
        if isinstance(name, str):
            row["roles"].append(name)
        else:
            row["for_fmr"] = name
        for rate in ("fmr", "fnmr"):
            rates = {g: _at(audit, name, ("groups", g))[rate] for g in judged(figures, rate)}
            worst = max(rates, key=rates.__getitem__, default=None)
            row[f"worst_{rate}"] = None if worst is None else {"group": worst, rate: rates[worst]}
    return [rows[threshold] for threshold in sorted(rows)]


def _reason(key: Key, audit: Audit) -> str:
    key = key[key[0] == MISSED :]
    if key[0] == "individuals":
        return f"it needs {MIN_RATED} people with at least {MIN_PHOTOS} images each"
    if key == ("safe", "worst_over_target"):
        return "no group has enough impostor pairs for the target FMR"
    if key[0] != "fairness":
        if key[-1].endswith("_ratio") and audit.values[key[-1].removesuffix("_ratio"),] == 0:
            return "everyone's is zero, and cannot be divided by"
        counts = audit.counts.get(key[-3:-1], audit.counts[()])
        return f"it has {counts.genuine:,} genuine and {counts.impostor:,} impostor pairs"
    needs = {"std": ["eer"], "gini": ["eer"], "ser": ["eer"]}.get(key[1], [key[1].split("_")[0]])
    reason = "a group's rate is zero, and cannot be divided by"
    for rate in needs if needs[0] in RATES else ["fmr", "fnmr"]:
        rates = {k[1]: v for k, v in audit.values.items() if k[::2] == ("groups", rate)}
        if sum(map(math.isfinite, rates.values())) < 2:
            return f"fewer than two groups have an {rate.upper()}"
        if zeros := [name for name, value in rates.items() if value == 0]:
            reason = f"the {rate.upper()} of {', '.join(zeros)} is zero, and cannot be divided by"
    return reason


def _extremes(groups: Figures, rate: str) -> Figures:
    """The worst and the best group, and those that have no such rate."""
    rates = {name: group[rate] for name, group in groups.items() if group[rate] is not None}
    return {
        "worst": max(rates, key=rates.__getitem__, default=None),
        "best": min(rates, key=rates.__getitem__, default=None),
        "without_pairs": [name for name in groups if name not in rates],
    }


def _per_person(protocol: Protocol, audit: Audit) -> Figures:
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
            "affected": int(np.count_nonzero(errors)),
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
