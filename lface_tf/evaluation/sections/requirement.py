"""The limits that were asked for, the verdict on them, and what would change it."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Protocol, TypeVar

from lface_tf.evaluation.section import Section
from lface_tf.evaluation.threshold_range import Need, ThresholdRange, find_threshold_range
from lface_tf.evaluation.verdict import (
    LOOKALIKES,
    Check,
    Limits,
    Sample,
    Verdict,
    judge_strictly,
    overall,
    subject_of,
)
from lface_tf.evaluation.words import ERRORS, capitalised, counted, one_in
from lface_tf.metrics.catalogue import FMR, FNMR, round_percent
from lface_tf.metrics.result import INLINE, UNSTORED, Audit, Role

HEADINGS: dict[Verdict, str] = {
    "meets": "Meets the requirement",
    "fails": "Fails the requirement",
    "undecided": "Undecided: the data cannot show that it meets the requirement",
}
_REASONS_SHOWN = 3


@dataclasses.dataclass(frozen=True)
class Requirement(Section):
    """
    Attributes:
        threshold, role: the one that was judged, and what it is.
        meeting_range: advice on other thresholds, where a rate is outside its limit at this one.
        of_people: whether the intervals are over people, and not over pairs or linked images.
        no_lookalikes: why the look-alikes could not stand in for groups, if they could not.
    """

    limits: Limits = dataclasses.field(metadata=INLINE)
    verdict: Verdict = dataclasses.field(metadata=UNSTORED)
    threshold: float
    role: Role
    checks: list[Check]
    meeting_range: ThresholdRange | None
    of_people: bool = dataclasses.field(metadata=UNSTORED)
    no_lookalikes: str = dataclasses.field(default="", metadata=UNSTORED)

    @classmethod
    def measure(
        cls,
        samples: Sequence[Sample],
        limits: Limits,
        threshold: float,
        role: Role,
        audit: Audit,
        of_people: bool,
    ) -> "Requirement":
        if math.isnan(threshold):
            return cls(limits, "undecided", threshold, role, [], None, of_people)
        sample, checks = judge_strictly(samples, limits, threshold)
        verdict = overall(check.verdict for check in checks)
        # Equal scores accept nobody, which must not pass for a low FMR.
        if audit.scores_all_equal and verdict == "meets":
            verdict = "undecided"
        outside = any(check.value > check.limit for check in checks)
        advice = find_threshold_range(sample, limits) if outside else None
        no_lookalikes = sample.lookalikes if isinstance(sample.lookalikes, str) else ""
        return cls(limits, verdict, threshold, role, checks, advice, of_people, no_lookalikes)

    @property
    def heading(self) -> str:
        return HEADINGS[self.verdict]

    def reasons(self, audit: Audit, threshold_name: str) -> list[str]:
        """The requirement, why it got its verdict, and the advice."""
        if math.isnan(self.threshold):
            return ["There is no impostor pair to set a threshold on."]
        asked = f"Required: {'; '.join(self._limits())}. "
        asked += f"It is judged at {self.threshold:.4f}, {threshold_name}."
        if any(check.group == LOOKALIKES for check in self.checks):
            asked += (
                " There are no attributes, so the look-alikes stand in for the groups. That is a "
                "strict test, which `lface calibrate --threshold_for=lookalikes` sets a threshold "
                "for."
            )
        if self.verdict == "meets":
            asked += " Every rate's 95% interval is within its limit."
        if audit.counting_missed and any("fnmr" in check.rate for check in self.checks):
            asked += " A genuine pair in which a face was missed counts as refused."
        deciding, rest = deciding_checks(self.checks, self.verdict)
        return [asked, *map(self._reason, deciding), *rest, *self._advice()]

    def _limits(self) -> Iterator[str]:
        limits = self.limits
        for limit, errors, where, name in (
            (limits.max_fmr, ERRORS["fmr"], "overall", "FMR"),
            (limits.max_group_fmr, ERRORS["fmr"], "in every group", "FMR"),
            (limits.max_fnmr, ERRORS["fnmr"], "overall", "FNMR"),
            (limits.max_group_fnmr, ERRORS["fnmr"], "in every group", "FNMR"),
        ):
            if limit:
                yield f"at most {one_in(limit)} {errors} {where} ({name} {round_percent(limit)})"
        if ratio := limits.max_group_ratio:
            yield (
                f"no group's FNMR above {ratio:g}× everyone's, nor its FMR above {ratio:g}× that "
                "of all pairs who share a value of its column"
            )

    def _reason(self, check: Check) -> str:
        subject = capitalised(subject_of(check.rate, check.group))
        if self.no_lookalikes and check.group == LOOKALIKES:
            return f"{subject} cannot be measured: {self.no_lookalikes}."
        if not check.pairs:
            kind = "two distinct photos of one person" if "fnmr" in check.rate else "two people"
            return f"{subject} cannot be measured without {kind}."
        if math.isnan(check.value):
            lacking = "pairs outside the group" if math.isinf(check.interval[1]) else "errors"
            return f"{subject} cannot be measured: there are no {lacking} to compare with."
        one, many = ("person", "people")
        if not self.of_people:
            one, many = "independent pair", "independent pairs"
        among, figure = counted(check.people, one, many), check.figure
        if "fnmr" in check.rate and self.of_people:
            among += " with a genuine pair"
        measured = f"{figure.format(check.value)} ({figure.format_interval(*check.interval)})"
        if not check.errors:
            highest = figure.format(check.interval[1])
            text = f"{subject} shows no error, but {among} leave room for {highest}."
        elif figure.form == "rate":
            plain = f"{one_in(check.value)} {ERRORS['fmr' if check.rate == 'fmr' else 'fnmr']}"
            text = f"{subject} is {measured}: {plain}, among {among}."
        else:
            text = f"{subject} is {measured}, among {among}."
        if check.verdict == "fails":
            return text
        if check.people_needed is None:
            return f"{text} Not even a hundred times as many would be likely to decide it."
        where = "" if check.group is None else " of that group"
        return f"{text} About {check.people_needed:,} more {many}{where} would decide it."

    def _advice(self) -> Iterator[str]:
        if (found := self.meeting_range) is None:
            return
        if (example := found.example) is None:
            yield f"No threshold meets all the limits. {_collision(found.colliding)}".strip()
            return
        lowest = "" if found.low is None else f" from {found.low:.4f}"
        highest = " up" if found.high is None else f" up to {found.high:.4f}"
        there = f"At {example.threshold:.4f} the FMR is {FMR.format(example.fmr)} and the FNMR "
        there += FNMR.format(example.fnmr)
        if example.verdict != "meets":
            there += f", and the verdict on these people would be {example.verdict}"
        yield (
            f"At thresholds{lowest}{highest}, every measured rate is within its limit. {there}. "
            "That range was chosen on these same people, so it is advice and no verdict: judge it "
            f"on others, with `threshold={example.threshold:.4f}`."
        )


class _Judged(Protocol):
    @property
    def verdict(self) -> Verdict: ...
    @property
    def interval(self) -> tuple[float, float]: ...
    @property
    def limit(self) -> float: ...


Judged = TypeVar("Judged", bound=_Judged)


def deciding_checks(checks: Sequence[Judged], verdict: Verdict) -> tuple[list[Judged], list[str]]:
    """The first few checks that gave the verdict, furthest out first, and a word on the others."""

    def distance(check: Judged) -> float:
        end = check.interval[0] if verdict == "fails" else check.interval[1]
        return 0 if math.isnan(end) else end / (check.limit or 1)

    deciding = [check for check in checks if check.verdict == verdict != "meets"]
    shown = sorted(deciding, key=distance, reverse=True)[:_REASONS_SHOWN]
    others = [check.verdict for check in checks if check not in shown]
    if verdict == "meets" or set(others) <= {"meets"}:
        return shown, []
    states = (("fails", "failed"), ("undecided", "undecided"), ("meets", "met"))
    tally = [f"{others.count(state):,} {word}" for state, word in states if state in others]
    return shown, [f"The other checks: {', '.join(tally)}."]


def _collision(needs: list[Need]) -> str:
    subjects = [subject_of(need.rate, need.group) for need in needs]
    if len(needs) < 2:
        return "".join(f"At none is {subject} within its limit." for subject in subjects)
    strict, lenient = needs
    if strict.low is None or lenient.high is None or strict.low < lenient.high:
        return f"At none are both {subjects[0]} and {subjects[1]} within their limits."
    return (
        f"{capitalised(subjects[0])} needs at least {strict.low:.4f}, and {subjects[1]} at most "
        f"{lenient.high:.4f}."
    )
