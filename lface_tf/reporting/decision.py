"""The first screen: the one threshold that it is about, and who fares how at it."""

import math
from typing import NamedTuple

from lface_tf.errors import some_of
from lface_tf.evaluation.result import Metrics
from lface_tf.evaluation.words import ERRORS, one_in, people, quoted
from lface_tf.metrics.catalogue import FMR, FMR_GRID, RATES, Rate, percent, round_percent
from lface_tf.metrics.result import FEW_PEOPLE, OperatingPoint, Role, Standing
from lface_tf.reporting.tables import Cell


class Card(NamedTuple):
    title: str
    value: str
    text: str


def chosen_point(metrics: Metrics) -> OperatingPoint | None:
    """The threshold that was judged or given; else the safe one, if the data can set it."""
    if metrics.requirement:
        return metrics.at(metrics.requirement.role)
    usable = metrics.fmr_supported and not metrics.is_useless
    return metrics.given_threshold or (metrics.at("safe") if usable else None)


def describe_role(metrics: Metrics, role: Role) -> str:
    names: dict[Role, str] = {
        "given": "the threshold that was given",
        "stored": f"the {'calibration' if metrics.calibration else 'model'}'s own threshold",
        "target": f"the threshold for an FMR of {round_percent(metrics.target_fmr)}",
        "safe": "the safe threshold",
    }
    return names[role]


def verdict_reasons(metrics: Metrics) -> list[str]:
    asked = metrics.requirement
    return asked.reasons(metrics, describe_role(metrics, asked.role)) if asked else []


def cards(metrics: Metrics) -> list[Card]:
    """They are all of one threshold."""
    point = chosen_point(metrics)
    if point is None:
        text = f"There are too few impostor pairs to set one for {one_in(metrics.target_fmr)}."
        text = "These scores do not tell people apart." if metrics.is_useless else text
        unknown = Card("Worst-served group", "Unknown", "There is no threshold to judge one at.")
        return [Card("Threshold to use", "None yet", text), unknown]
    text = f"At that threshold. Strangers accepted: {one_in(point.fmr)}."
    if point.fnmr == 0 and not metrics.requirement:
        text += f" These people leave room for an FNMR of {percent(metrics.unseen['fnmr'])}."
    if metrics.counting_missed:
        text += f" {_missed_faces(metrics)}"
    found = [
        _threshold_card(metrics, point),
        Card("Genuine users refused", one_in(point.fnmr), text),
    ]
    if not metrics.groups:
        return [*found, _lookalikes_card(metrics)]
    found += [worst_card(metrics, point, rate) for rate in RATES]
    return [*found, _lookalikes_card(metrics)] if metrics.lookalikes.groups else found


def _lookalikes_card(metrics: Metrics) -> Card:
    """Groups are sought at the target's threshold, which it names, as the others' may differ."""
    own, title = metrics.lookalikes, "Worst group found without labels"
    if not own.fmr.known:
        text = f"There are no attributes, and no look-alikes were measured: {own.fmr.reason}."
        return Card("Worst-served group", "Unknown", text)
    where = f"At {describe_role(metrics, 'target')}"
    if not own.groups:
        text = f"{where}, look-alikes are at {own.over_target.text} the target; about 10× is usual."
        return Card(title, "None found", f"{text} A milder or smaller group can be missed.")
    worst = own.groups[0]
    text = f"{where}, {one_in(worst.fmr)} strangers are accepted among {people(worst.people)} who "
    return Card(title, f"{worst.over_target.text} the target", f"{text}look alike.")


def _missed_faces(metrics: Metrics) -> str:
    for check in metrics.requirement.checks if metrics.requirement else ():
        if (check.rate, check.group) == ("fnmr", None):
            return f"With the photos that gave no face, as in the verdict: {one_in(check.value)}."
    return "Photos that gave no face come on top of this."


def _threshold_card(metrics: Metrics, point: OperatingPoint) -> Card:
    title, target = "Threshold to use", one_in(metrics.target_fmr)
    if asked := metrics.requirement:
        title = title if asked.verdict == "meets" else "Threshold judged"
        text = f"This is {describe_role(metrics, asked.role)}."
    elif metrics.given_threshold:
        title, text = "Threshold judged", f"This is {describe_role(metrics, 'given')}."
    elif metrics.safe.worst_group:
        text = f"It holds strangers accepted to {target} in each group. {safe_setters(metrics)}"
    else:
        text = f"It holds strangers accepted to {target} overall, and may not in every group."
        if metrics.lookalikes.threshold.known:
            text += f" To hold look-alikes to that takes {metrics.lookalikes.threshold.text}."
    return Card(title, f"{point.threshold:.4f}", text.strip())


def safe_setters(metrics: Metrics) -> str:
    """The group that sets the safe threshold, and those that could not."""
    safe, said = metrics.safe, []
    if safe.set_by:
        group = metrics.groups[safe.set_by]
        few = f", with only {people(group.people)}" if group.people else ""
        said.append(f"“{safe.set_by}” sets it{few if FEW_PEOPLE in group.marks else ''}.")
    if safe.left_out:
        said.append(f"Left out, for too few impostor pairs: {quoted(safe.left_out)}.")
    return " ".join(said)


def worst_card(metrics: Metrics, point: OperatingPoint, rate: Rate) -> Card:
    """It names only a group that is worse beyond chance, and mentions any that seems worse yet."""
    title = f"Worst-served group, by {ERRORS[rate]} ({rate.upper()})"
    worst, overall = point.surely_worst(rate), point.rate(rate)
    if worst:
        value = worst.group
        text = f"{one_in(worst.rate)} against {one_in(overall)} overall"
        text += f": {worst.rate / overall:.3g}× as often."
    elif point.worst(rate):
        value, text = "None detected", "No group is detectably worse than everyone."
    else:
        value, text = "Unknown", unjudged(metrics, rate)
    said = [text, may_be_worse(point, rate, worst), _failing_elsewhere(metrics, point, rate)]
    return Card(title, value, " ".join(filter(None, said)))


def _failing_elsewhere(metrics: Metrics, point: OperatingPoint, rate: Rate) -> str:
    """A verdict also counts missed faces, and judges the noes of a column. A card does not."""
    checks = metrics.requirement.checks if metrics.requirement else []
    failing = [own.group for own in checks if own.verdict == "fails" and own.rate.startswith(rate)]
    if point.surely_worst(rate) or not (names := [*dict.fromkeys(filter(None, failing))]):
        return ""
    return f"The verdict still fails {quoted(names, 3)}."


def unjudged(metrics: Metrics, rate: Rate) -> str:
    """A loose limit can be met on less data than it takes to tell groups apart."""
    text = f"No group has enough data to compare its {rate.upper()} with everyone's"
    checks = metrics.requirement.checks if metrics.requirement else []
    if {check.verdict for check in checks if check.rate == rate and check.group} == {"meets"}:
        return f"{text}, though each is shown to be within the limit."
    return f"{text}."


def may_be_worse(point: OperatingPoint, rate: Rate, named: Standing | None) -> str:
    higher = _listed(point.above(rate, named))
    return higher and f"Higher, but it may be chance: {higher}."


def main_points(metrics: Metrics) -> list[OperatingPoint]:
    return [point for point in metrics.thresholds if point.roles or point.for_fmr in FMR_GRID]


def purpose(metrics: Metrics, point: OperatingPoint) -> str:
    names: dict[Role, str] = {"target": "your target", "given": "given"}
    names["stored"] = describe_role(metrics, "stored").removesuffix(" threshold")
    if metrics.safe.worst_group:
        names["safe"] = "safe for the target, not for the limits" if metrics.requirement else "safe"
    return ", ".join(names[role] for role in point.roles if role in names)


def overall_cell(metrics: Metrics, point: OperatingPoint, rate: Rate) -> Cell:
    overall = point.rate(rate)
    return Cell(one_in(overall), rate_cell(overall, metrics.unseen[rate]).note)


def rate_cell(rate: float, unseen: float) -> Cell:
    return Cell(FMR.format(rate), f"up to {percent(unseen)}" if rate == 0 else "")


def worst_cell(point: OperatingPoint, rate: Rate) -> Cell:
    """The worst group that has enough data at this threshold, and any thinner one above it."""
    worst = point.worst(rate)
    notes = [f"“{worst.group}”"] if worst and worst.rate else []
    if thin := _listed(point.above(rate, worst)):
        notes.append(f"on little data, {thin}")
    return Cell(one_in(worst.rate if worst else math.nan), "; ".join(notes))


def _listed(groups: list[Standing]) -> str:
    return some_of([f"“{group.group}” {one_in(group.rate)}" for group in groups], 3)
