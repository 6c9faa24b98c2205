"""What a comparison found, in plain words, for the terminal and the page."""

import math
from collections.abc import Iterator

from lface_tf.evaluation.changes import who_pays_and_gains
from lface_tf.evaluation.compare import Compared, RiseCheck
from lface_tf.evaluation.result import COMPARED
from lface_tf.evaluation.sections.requirement import deciding_checks
from lface_tf.evaluation.verdict import label_of, subject_of
from lface_tf.evaluation.words import capitalised, one_in, people
from lface_tf.metrics.catalogue import UNKNOWN, percent, round_percent
from lface_tf.metrics.difference import NO_DIFFERENCE
from lface_tf.metrics.result import MIN_PEOPLE


def against(compared: Compared, name: str) -> str:
    return f"{_shown(compared, name)} against {_shown(compared, compared.baseline)}"


def points(change: float) -> str:
    """A change of a rate, in percentage points."""
    if not math.isfinite(change):
        return UNKNOWN
    return ("-" if change < 0 else "+" if change else "") + percent(abs(change))[:-1]


def label(check: RiseCheck) -> str:
    return label_of(check.rate, check.group)


def size(compared: Compared) -> str:
    whose = f"{people(compared.people)}: " if compared.people else ""
    return f"{whose}{compared.genuine:,} genuine and {compared.impostor:,} impostor pairs."


def for_users(compared: Compared, name: str) -> list[str]:
    """What would change if the entry `name` took the baseline's place, and for whom."""
    old, new = compared.entries[compared.baseline], compared.entries[name]
    before, after = old.metrics["fnmr"].mean, new.metrics["fnmr"].mean
    verdict = compared.differences[name]["fnmr"].verdict
    chance = "" if verdict in ("better", "worse") or before == after else " That may be chance."
    said = [
        f"With “{new.shown_as}” in place of “{old.shown_as}”, genuine users refused go from "
        f"{one_in(before)} to {one_in(after)}.{chance} Each is at its own threshold for "
        f"{one_in(compared.target_fmr)} strangers accepted: {old.threshold:.4f} before, and "
        f"{new.threshold:.4f} after."
    ]
    if not (changes := compared.group_changes[name]):
        return [*said, "There are no attributes, so it is unknown whether any group pays."]
    if not compared.replicates or _has_few_people(compared):
        return [*said, "There is too little here to tell whether any group pays."]
    return [*said, *who_pays_and_gains(changes)]


def findings(compared: Compared) -> Iterator[str]:
    """The figures that moved beyond chance."""
    if not compared.replicates:
        return
    alike = False
    for name, changes in compared.differences.items():
        claims = []
        for verdict in ("better", "worse"):
            moved = [m for m, own in changes.items() if own.verdict == verdict and own.robust]
            if moved:
                claims.append(f"{verdict} on {', '.join(COMPARED[m].name for m in moved)}")
        yield f"{against(compared, name)}: {'; '.join(claims) or NO_DIFFERENCE}."
        alike |= not claims
    if alike and not compared.verdict:
        among = f" among {people(compared.people)}" if compared.people else ""
        yield f"Finding no difference{among} does not show that there is none."
    yield (
        f"The differences allow for making {compared.tests} tests at once. One that holds only "
        "when taken alone is marked as weak evidence."
    )


def cautions(compared: Compared) -> Iterator[str]:
    entries = compared.entries.values()
    if compared.counting_missed:
        missed = ", ".join(f"{entry.shown_as} {sum(entry.no_face):,}" for entry in entries)
        yield (
            f"The models found no face in different photos ({missed}). Each genuine pair with "
            "such a photo counts as refused by the model that missed it."
        )
    if not compared.replicates:
        yield "An evaluation has no replicates, so no difference can be judged. Use `bootstrap`."
    if _has_few_people(compared):
        yield f"With only {people(compared.people or 0)}, the figures are too rough to rely on."
    if not compared.paired:
        yield (
            "An evaluation from an earlier version was resampled over other people, so the "
            "intervals are wider than they need be. Evaluate it again."
        )
    if any(len(entry.folders) == 1 for entry in entries):
        yield "An entry with one seed speaks for that model, not for its training method."
    if not compared.verdict:
        yield "To ask whether one model may replace another, give `tolerance`."


def sources(compared: Compared) -> list[str]:
    return [
        f"“{entry.shown_as}” is {', '.join(entry.shown_folders)}."
        for entry in compared.entries.values()
        if entry.shown_folders not in ([], [entry.shown_as])
    ]


def reasons(compared: Compared) -> list[str]:
    """The tolerance, and why each entry got its verdict."""
    if (asked := compared.requirement) is None:
        return []
    limit, own = (round_percent(rise)[:-1] for rise in (asked.tolerance, asked.fmr_tolerance))
    allowed = f"{limit} percentage point{'' if limit == '1' else 's'}"
    if own != limit:
        allowed += f", or {own} for an FMR"
    said = [
        f"Required: no overall rate and no group's is worse than with "
        f"“{_shown(compared, compared.baseline)}” by more than {allowed}, with each model at its "
        f"threshold for an FMR of {round_percent(compared.target_fmr)}."
    ]
    for name, verdict in asked.verdicts.items():
        checks, rest = deciding_checks(asked.checks[name], verdict)
        why = [_reason(check, compared) for check in checks]
        said.append(" ".join([f"“{_shown(compared, name)}”: {verdict}.", *why, *rest]))
    return said


def _reason(check: RiseCheck, compared: Compared) -> str:
    subject, (low, high) = capitalised(subject_of(check.rate, check.group)), check.interval
    if math.isnan(high):
        return f"{subject} has too little data, or no replicates, for an interval."
    moves = f"{subject} goes from {percent(check.baseline)} to {percent(check.value)}"
    if check.verdict == "fails":
        return f"{moves}, a rise of at least {points(low).lstrip('+')} points."
    among = people(check.people) if compared.people else f"{check.people:,} pairs"
    if compared.people and check.rate != "fmr":
        among += " with a genuine pair"
    return (
        f"{moves}, but with {among} there is room for a rise of {points(high).lstrip('+')} points."
    )


def _shown(compared: Compared, name: str) -> str:
    return compared.entries[name].shown_as


def _has_few_people(compared: Compared) -> bool:
    return 0 < (compared.people or 0) < MIN_PEOPLE
