"""What an evaluation found, in plain words, for the terminal and the page."""

from lface_tf.errors import some_of
from lface_tf.evaluation.figures import FEW_PEOPLE, Figures, get, judged, surely_worse, worst_judged
from lface_tf.metrics.bounds import unseen
from lface_tf.metrics.catalogue import percent, round_percent
from lface_tf.reporting.formatting import bounds, counted, number, one_in, people, with_bounds

_VERBS = {
    "fmr": "falsely matched",
    "fnmr": "refused",
    "eer": "misjudged, at its own equal-error threshold,",
}


def finding(figures: Figures) -> list[str]:
    """A sentence or two at a time."""
    if figures["eer"] is None:
        kind = "of two people" if figures["impostor"] else "of one person"
        return [f"Every pair is {kind}. The equal error rate, among others, needs both kinds."]
    eer = with_bounds(figures, "eer")
    if not figures["fmr_supported"]:
        said = [f"The model's equal error rate is {eer}.", gap(figures, "eer")]
    else:
        said = [
            f"At one threshold for everyone, {number(figures, 'threshold')}, the model falsely "
            f"matches {number(figures, 'fmr')} of pairs of different people, and "
            f"{_refusals(figures)} Its equal error rate is {eer}.",
            gap(figures, "fmr"),
            gap(figures, "fnmr"),
            safe(figures),
        ]
    if not figures["groups"]:
        said.append("There are no attributes, so this says nothing about any demographic group.")
    return list(filter(None, [*said, _individuals(figures)]))


def _refusals(figures: Figures) -> str:
    if figures["false_non_matches"]:
        return f"refuses {with_bounds(figures, 'fnmr')} of pairs of the same person."
    trials = figures["people_with_genuine"] or figures["genuine"]
    among = people(trials) if figures["people"] else counted(trials, "pair")
    return (
        f"refuses no pair of the same person, which among {among} still allows a rate of "
        f"{percent(unseen(figures['people_worth']))}."
    )


def gap(figures: Figures, rate: str) -> str:
    """The worst group that can be judged, against everyone. Groups may be of any attributes."""
    groups, worst = figures["groups"], worst_judged(figures, rate)
    if not groups or not figures[rate]:
        return ""
    enough = judged(figures, rate)
    thin = {n: g[rate] for n, g in groups.items() if g[rate] is not None and n not in enough}
    if worst is None:
        return f"No group has enough data to judge its {rate.upper()}."
    key = ("groups", worst, f"{rate}_ratio")
    if get(figures, key) <= 1:
        text = f"No group that can be judged is {_VERBS[rate]} more often than everyone."
    else:
        ends = bounds(figures, *key)
        text = (
            f"The group “{worst}” is {_VERBS[rate]} {number(figures, *key)} as often as everyone"
            + (f" ({ends})" if ends else "")
            + f": {number(figures, 'groups', worst, rate)} against {number(figures, rate)}."
            + ("" if surely_worse(figures, worst, rate) else " This may be chance.")
        )
    if worse := [name for name in thin if thin[name] > max(groups[worst][rate], figures[rate])]:
        text += f" There is too little data to judge {quoted(worse)}, which may fare worse."
    return text


def safe(figures: Figures) -> str:
    found, target = figures["safe"], round_percent(figures["target_fmr"])
    if found["worst_group"] is None:
        return ""
    if found["set_by"] is None:
        text = f"That threshold already holds each group to an FMR of {target}."
    else:
        text = (
            f"Holding every group to an FMR of {target} takes the safe threshold, "
            f"{number(figures, 'safe', 'threshold')}, which refuses "
            f"{with_bounds(figures, 'safe', 'fnmr')} of pairs of the same person. {set_by(figures)}"
        )
    return f"{text} {left_out(figures)}".strip()


def set_by(figures: Figures) -> str:
    name = figures["safe"]["set_by"]
    group = figures["groups"][name]
    few = FEW_PEOPLE in group["marks"] and group["people"]
    return f"“{name}” sets it" + (f", with only {people(group['people'])}." if few else ".")


def left_out(figures: Figures) -> str:
    names = figures["safe"]["left_out"]
    return f"Left out, for too few impostor pairs: {quoted(names)}." if names else ""


def _individuals(figures: Figures) -> str:
    said = []
    if figures["per_person"] and figures["fmr_supported"]:
        matched, refused = (figures["per_person"][rate] for rate in ("fmr", "fnmr"))
        said.append(
            f"At the shared threshold, {refused['affected']:,} of the {people(refused['people'])} "
            f"with a genuine pair met a refusal, and {matched['affected']:,} of "
            f"{matched['people']:,} a false match."
        )
    if figures["individuals"]["spread"] is not None:
        own = {
            name: with_bounds(figures, "individuals", name) for name in ("spread", "worst_tenth")
        }
        said.append(
            f"Over the {people(figures['individuals']['people'])} with four images or more, a "
            f"person's error is {number(figures, 'individuals', 'mean')} on average, with a spread "
            f"of {own['spread']}, and {own['worst_tenth']} in the worst tenth."
        )
    return " ".join(said)


def identification(figures: Figures) -> str:
    found = figures.get("identification")
    if not found:
        return ""
    said = [f"Identification, with {people(found['enrolled'])} enrolled:"]
    if found["rank1"] is None:
        said.append("none of them has another image to search with.")
    else:
        rank1 = with_bounds(figures, "identification", "rank1")
        said.append(f"the best candidate is right for {rank1} of their other images.")
    if found["fpir"] is None:
        return " ".join([*said, "There are no strangers to set a threshold on."])
    said.append(
        f"At a threshold of {number(figures, 'identification', 'threshold')}, "
        f"{number(figures, 'identification', 'fpir')} of strangers' images are taken for someone"
    )
    fnir = with_bounds(figures, "identification", "fnir")
    missed = f", and {fnir} of the enrolled people's are missed or misnamed."
    return " ".join(said) + ("." if found["fnir"] is None else missed)


def calibration_effect(figures: Figures) -> list[str]:
    """Who gains and who pays, among the changes that are beyond chance."""
    before = figures.get("uncalibrated")
    if not before or figures["eer"] is None or not figures["fmr_supported"]:
        return []
    said = [
        f"With the calibration, genuine users refused go from {one_in(before['fnmr'])} to "
        f"{one_in(figures['fnmr'])} at the same overall FMR"
    ]
    if figures["safe"]["worst_group"]:
        said[0] += (
            f", and from {one_in(before['safe']['fnmr'])} to {one_in(figures['safe']['fnmr'])} "
            "when every group is held to it"
        )
    said[0] += "."
    if not (figures["groups"] and figures["bootstrap"]["replicates"]):
        return said
    for word, change, how in (("gains", "better", "less"), ("pays", "worse", "more")):
        parts = [
            f"{_VERBS[rate].capitalize()} {how} often: {quoted(names)}."
            for rate in ("fmr", "fnmr")
            if (names := [g for g in figures["groups"] if _change(figures, g, rate) == change])
        ]
        said.append(f"Who {word}? {' '.join(parts) or 'No group, beyond chance.'}")
    return said


def _change(figures: Figures, group: str, rate: str) -> str:
    return str(figures["uncalibrated"]["change"]["groups"][group][rate])


def quoted(names: list[str]) -> str:
    return some_of([f"“{name}”" for name in names], 6)
