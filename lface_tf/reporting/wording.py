"""An evaluation in plain words and formatted numbers, for the terminal and the page."""

from typing import Any

from lface_tf.errors import some_of
from lface_tf.evaluation.results import MIN_ERRORS, RATIOS, get
from lface_tf.metrics.audit import Key

_PLAIN = frozenset({"auc", "threshold", "std", "gini", "fmr_gini", "fnmr_gini", "fdr", "garbe"})
_VERBS = {
    "fmr": "falsely matched",
    "fnmr": "rejected",
    "eer": "misjudged, at its own equal-error threshold,",
}


def percent(rate: float) -> str:
    value = 100 * rate
    return (
        f"{value:.2f}%" if value >= 1 else f"{value:.8f}%" if 0 < value < 1e-4 else f"{value:.3g}%"
    )


def number(name: str, value: float | None) -> str:
    """A figure as its kind is usually written."""
    if value is None:
        return "n/a"
    if name in RATIOS:
        return f"{value:,.0f}×" if value >= 100 else f"{value:.3g}×"
    return f"{value:.4f}" if name in _PLAIN else percent(value)


def bounds(result: dict[str, Any], key: Key) -> str:
    """A figure's interval, or nothing."""
    if not (ends := get(result["intervals"], key)):
        return ""
    high = "unbounded" if ends[1] is None else number(key[-1], ends[1])
    return f"{number(key[-1], ends[0])} to {high}"


def figure(result: dict[str, Any], *key: str) -> str:
    """A figure, with its interval in brackets."""
    text, ends = number(key[-1], get(result, key)), bounds(result, key)
    return f"{text} ({ends})" if ends else text


def finding(result: dict[str, Any]) -> list[str]:
    """What the evaluation found, a sentence or two at a time."""
    if result["eer"] is None:
        kind = "of two people" if result["impostor"] else "of one person"
        return [f"Every pair is {kind}. The equal error rate, among others, needs both kinds."]
    if not result["fmr_supported"]:
        said = [f"The model's equal error rate is {figure(result, 'eer')}.", _gap(result, "eer")]
        return list(filter(None, said))
    said = [
        f"At one threshold for everyone, the model falsely matches {percent(result['fmr'])} of "
        f"pairs of different people, and fails to match {figure(result, 'fnmr')} of pairs of the "
        f"same person. Its equal error rate is {figure(result, 'eer')}."
    ]
    said += filter(None, (_gap(result, "fmr"), _gap(result, "fnmr")))
    if not result["groups"]:
        said.append("There are no attributes, so this says nothing about any demographic group.")
    if people := result["per_person"]:
        spread = people["fmr"]
        said.append(
            f"The median person is falsely matched in {percent(spread['median'])} of their pairs, "
            f"the worst-served tenth in {percent(spread['p90'])} or more, and the worst-served "
            f"person in {percent(spread['max'])}."
        )
    return said


def _gap(result: dict[str, Any], rate: str) -> str:
    """The extremes among the groups that have enough data, or among all if fewer than two do."""
    groups = result["groups"]
    rates = {name: group[rate] for name, group in groups.items() if group[rate] is not None}
    if len(rates) < 2:
        return ""
    relevant = {"few people", "few false matches" if rate == "fmr" else "few genuine pairs"}
    sound = [name for name in rates if not relevant & {*groups[name]["marks"]}]
    best, *_, worst = sorted(sound if len(sound) > 1 else rates, key=rates.__getitem__)
    if rates[worst] == rates[best]:
        times = "as often as"
    elif rates[best]:
        times = f"{number('ser', rates[worst] / rates[best])[:-1]} times as often as"
    else:
        times = "more often than"
    high, low = (get(result["intervals"], ("groups", name, rate)) for name in (worst, best))
    if not (high and low):
        chance = "Without an interval for both, this may be chance."
    elif high[0] > low[1]:
        chance = "Their intervals do not overlap."
    else:
        chance = "Their intervals overlap, so this may be chance."
    text = (
        f"The group “{worst}” is {_VERBS[rate]} {times} “{best}”: "
        f"{figure(result, 'groups', worst, rate)} against {figure(result, 'groups', best, rate)}, "
        f"where the mean over groups is {percent(result['fairness'][f'{rate}_mean'])}. {chance}"
    )
    if thin := len(rates) - len(sound):
        text += f" There is too little data to judge {thin} of the {len(rates)} groups"
        overall = result["extremes"][rate]["worst"]
        if rates[overall] > rates[worst]:
            text += (
                f"; of those, “{overall}” is worse, at {figure(result, 'groups', overall, rate)}"
            )
        text += "."
    return text


def cautions(result: dict[str, Any]) -> list[str]:
    """What a reader must know before trusting the figures."""
    said = []
    if result["impostor"] and not result["fmr_supported"]:
        said.append(
            f"{result['impostor']:,} impostor pairs cannot support an FMR of "
            f"{result['target_fmr']:g}, which needs {MIN_ERRORS / result['target_fmr']:,.0f}. "
            "The rates at the threshold are unreliable; raise --fmr, or use all pairs."
        )
    if failed := result.get("images_left_out"):
        pairs = f", and with them {lost:,} pairs" if (lost := result.get("pairs_left_out")) else ""
        named = some_of([f"{path} ({reason})" for path, reason in failed.items()], 3)
        said.append(f"{len(failed):,} images were left out{pairs}: {named}.")
    missed = [
        f"{name} {group['no_face']} of {group['images']:,}"
        for name, group in sorted(result["groups"].items(), key=_by_miss_rate)
        if group.get("no_face")
    ]
    if missed:
        said.append(f"Finding no face is a bias of its own. By group: {some_of(missed, 8)}.")
    if count := result.get("images_without_attributes"):
        said.append(f"{count:,} images have no attributes, and so are in no group.")
    for rate in ("fmr", "fnmr"):
        if names := result["extremes"][rate]["without_pairs"]:
            said.append(
                f"With no pairs for an {rate.upper()}, and not in its gap: {some_of(names)}."
            )
    if result["resampled"] != "people" and result["bootstrap"]["replicates"]:
        said.append(
            f"The paths do not say who is who, so the intervals resample {result['resampled']}, "
            "not people. They are too narrow if people recur."
        )
    calibration = result.get("calibration") or {}
    if names := calibration.get("people_in_cohort"):
        said.append(
            f"{len(names):,} test people also appear in the calibration's cohort, which distorts "
            f"their scores: {some_of(names)}."
        )
    if calibration.get("looks_foreign"):
        said.append(
            "These embeddings are unlike the cohort's: is the calibration for another model?"
        )
    if names := result.get("people_in_training"):
        said.append(
            f"{len(names):,} test people have the name of a training person, and may flatter the "
            f"model: {some_of(names)}."
        )
    return said


def _by_miss_rate(item: tuple[str, dict[str, Any]]) -> float:
    return -item[1].get("no_face", 0) / (item[1].get("images") or 1)
