"""What to do about an evaluation: its verdict, the threshold to use, and the others on offer."""

from typing import NamedTuple

from lface_tf.evaluation.figures import Figures, get, surely_worse, worst_judged
from lface_tf.metrics.catalogue import FMR_GRID, MISSED, percent, round_percent
from lface_tf.reporting import wording
from lface_tf.reporting.cautions import is_useless
from lface_tf.reporting.formatting import between, counted, number, one_in, people
from lface_tf.reporting.text import Rows

HEADINGS = {
    "meets": "Meets the requirement",
    "fails": "Fails the requirement",
    "undecided": "Undecided: the data cannot show that it meets the requirement",
}
_REASONS_SHOWN = 3
_ERRORS = {"fmr": "strangers accepted", "fnmr": "genuine users refused"}


class Card(NamedTuple):
    title: str
    value: str
    text: str


def subject_of(check: Figures) -> str:
    rate = check["rate"].upper()
    return f"The overall {rate}" if check["group"] is None else f"The {rate} of “{check['group']}”"


def label(check: Figures) -> str:
    return f"{check['rate'].upper()}, {'everyone' if check['group'] is None else check['group']}"


def deciding(checks: list[Figures], verdict: str) -> tuple[list[Figures], str]:
    """The first few checks that gave the verdict, furthest out first, and a word on the rest."""
    found = [check for check in checks if check["verdict"] == verdict != "meets"]
    end = int(verdict == "undecided")
    found.sort(key=lambda check: -(check["interval"][end] or 0) / (check["limit"] or 1))
    rest, verb = len(found) - _REASONS_SHOWN, "undecided" if end else "outside"
    more = f"{counted(rest, 'more rate is', 'more rates are')} {verb}." if rest > 0 else ""
    return found[:_REASONS_SHOWN], more


def verdict(figures: Figures) -> list[str]:
    """The requirement, and why it got its verdict."""
    asked = figures["requirement"]
    if asked["threshold"] is None:
        return ["There is no impostor pair to set a threshold on."]
    limits = [
        f"at most {one_in(limit)} {_ERRORS[rate]} {where} ({rate.upper()} {round_percent(limit)})"
        for rate, where, limit in (
            ("fmr", "in every group", asked["max_group_fmr"]),
            ("fnmr", "overall", asked["max_fnmr"]),
        )
        if limit is not None
    ]
    said = [
        f"Required: {' and '.join(limits)}. It is judged at {asked['threshold']:.4f}, "
        f"{_role(figures, asked['role'])}."
    ]
    if figures["verdict"] == "meets":
        said[0] += " Every rate's 95% interval is within its limit."
    if MISSED in figures and asked["max_fnmr"] is not None:
        said[0] += " A genuine pair in which a face was missed counts as refused."
    checks, more = deciding(asked["checks"], figures["verdict"])
    said += [_reason(check, figures["resampled"] == "people") for check in checks]
    return [*said, more] if more else said


def _reason(check: Figures, of_people: bool) -> str:
    subject = subject_of(check)
    if not check["pairs"]:
        kind = "two images of one person" if check["rate"] == "fnmr" else "two people in it"
        return f"{subject} cannot be measured without {kind}."
    unit = ("person", "people") if of_people else ("independent pair", "independent pairs")
    among, ends = counted(check["people"], *unit), between((check["rate"],), check["interval"])
    text = (
        f"{subject} is {percent(check['value'])} ({ends}): {one_in(check['value'])} "
        f"{_ERRORS[check['rate']]}, among {among}."
    )
    if not check["errors"]:
        text = (
            f"{subject} shows no error, but {among} leave room for {percent(check['interval'][1])}."
        )
    if check["verdict"] == "fails":
        return text
    if check["people_needed"] is None:
        return f"{text} Not even a hundred times as many would be likely to decide it."
    where = "" if check["group"] is None else " of that group"
    return f"{text} About {check['people_needed']:,} more {unit[1]}{where} would decide it."


def check_rows(figures: Figures) -> Rows:
    rows = [["Rate", "Verdict", "Found", "95% interval", "Limit", "People", "More needed"]]
    for check in figures["requirement"]["checks"]:
        too_many = "too many" if check["verdict"] == "undecided" and check["pairs"] else ""
        rows.append(
            [
                label(check),
                check["verdict"],
                "n/a" if check["value"] is None else percent(check["value"]),
                between((check["rate"],), check["interval"]),
                round_percent(check["limit"]),
                f"{check['people']:,}",
                f"{check['people_needed']:,}" if check["people_needed"] else too_many,
            ]
        )
    return rows


def _role(figures: Figures, role: str) -> str:
    if role == "stored":
        return f"the {'calibration' if 'calibration' in figures else 'model'}'s own threshold"
    return f"the threshold for an FMR of {round_percent(figures['target_fmr'])}"


def chosen(figures: Figures) -> Figures | None:
    """The row of `thresholds` that was judged; with no requirement, the safe one."""
    usable = figures["fmr_supported"] and not is_useless(figures)
    role = get(figures, ("requirement", "role")) or ("safe" if usable else "")
    return next((row for row in figures["thresholds"] if role in row["roles"]), None)


def cards(figures: Figures) -> list[Card]:
    row, target = chosen(figures), one_in(figures["target_fmr"])
    if row is None:
        text = f"There are too few pairs of different people to set one for {target}."
        text = "These scores do not tell people apart." if is_useless(figures) else text
        return [Card("Threshold to use", "None yet", text), _worst_card(figures)]
    title, text = "Threshold to use", f"It holds strangers accepted to {target}."
    if "verdict" in figures:
        title = title if figures["verdict"] == "meets" else "Threshold judged"
        text = f"This is {_role(figures, figures['requirement']['role'])}."
        if figures["verdict"] != "meets" and figures["safe"]["set_by"]:
            text += (
                f" The safe one, {number(figures, 'safe', 'threshold')}, holds strangers accepted "
                f"to {target} in each group{' large enough' * bool(figures['safe']['left_out'])}."
            )
    elif figures["safe"]["worst_group"]:
        setter = wording.set_by(figures) if figures["safe"]["set_by"] else ""
        text = f"It holds strangers accepted to {target} in each group. {setter} "
        text += wording.left_out(figures)
    refused = f"At that threshold. Strangers accepted: {one_in(row['fmr'])}."
    if figures.get("no_face"):
        refused += " Photos that gave no face come on top of this."
    return [
        Card(title, f"{row['threshold']:.4f}", text),
        Card("Genuine users refused", one_in(row["fnmr"]), refused),
        _worst_card(figures),
    ]


def _worst_card(figures: Figures) -> Card:
    """By the rate that is most surely the furthest above everyone's."""
    title, found = "Worst-served group", []
    if not figures["groups"]:
        return Card(title, "Unknown", "There are no attributes, so no group was measured.")
    for rate in ("fmr", "fnmr") if figures["fmr_supported"] else ():
        name = worst_judged(figures, rate)
        key = ("groups", name or "", f"{rate}_ratio")
        if (times := get(figures, key) or 0) > 1:
            found.append((surely_worse(figures, key[1], rate), times, key))
    if not found:
        return Card(title, "None found", "No group with enough data fares worse than everyone.")
    sure, _, key = max(found)
    group, rate = figures["groups"][key[1]], key[2].removesuffix("_ratio")
    text = (
        f"{'Strangers are accepted' if rate == 'fmr' else 'Genuine users are refused'} "
        f"{number(figures, *key)} as often as overall: {one_in(group[rate])} against "
        f"{one_in(figures[rate])}, at {number(figures, 'threshold')}"
        + (f", among {people(group['people'])}." if group["people"] else ".")
    )
    return Card(title, key[1], text + ("" if sure else " This may be chance."))


def purpose(figures: Figures, row: Figures) -> str:
    """What a row of `thresholds` is for."""
    names = {"target": "your target", "stored": _role(figures, "stored").removesuffix(" threshold")}
    names |= {"safe": "safe"} if figures["safe"]["worst_group"] else {}
    return ", ".join(names[role] for role in row["roles"] if role in names)


def main_thresholds(figures: Figures) -> list[Figures]:
    return [row for row in figures["thresholds"] if row["roles"] or row["for_fmr"] in FMR_GRID]
