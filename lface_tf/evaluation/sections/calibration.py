"""The calibration that was applied, and what it changed."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from lface_tf.calibration import Calibration
from lface_tf.evaluation.as_json import estimates_in, put
from lface_tf.evaluation.changes import GroupChange, who_pays_and_gains
from lface_tf.evaluation.provenance import portable_path
from lface_tf.evaluation.section import Section
from lface_tf.evaluation.sections.people import Individuals, PerPerson
from lface_tf.evaluation.words import counted, naming, one_in
from lface_tf.formats.embeddings import Embeddings
from lface_tf.metrics.catalogue import RATES
from lface_tf.metrics.difference import Runs, direction, paired_difference
from lface_tf.metrics.estimate import Estimate
from lface_tf.metrics.result import INLINE, UNSTORED, Audit, Performance


@dataclasses.dataclass(frozen=True)
class CalibrationUsed(Section):
    """
    Attributes:
        summary: the calibration's own.
        people_in_cohort: the test people who are in its cohort, by their name or by their face.
        faces_in_cohort: those of them whose face is.
        looks_foreign: whether the embeddings seem to be another model's.
    """

    summary: dict[str, Any] = dataclasses.field(metadata=INLINE)
    people_in_cohort: list[str]
    faces_in_cohort: list[str]
    looks_foreign: bool

    @classmethod
    def measure(
        cls, calibration: Calibration, embedded: Embeddings, people: list[str], by_face: list[str]
    ) -> "CalibrationUsed":
        summary = calibration.summary()
        if calibration.features_path:
            summary["features_path"] = portable_path(calibration.features_path)
        vouched = bool(embedded.model and calibration.model)
        return cls(
            summary=summary,
            people_in_cohort=sorted({*calibration.overlap(people), *by_face}),
            faces_in_cohort=by_face,
            looks_foreign=not vouched and calibration.looks_foreign(embedded.vectors),
        )

    def cautions(self, audit: Audit, show_names: bool) -> Iterator[str]:
        if self.looks_foreign:
            yield "These embeddings are unlike the cohort's: is the calibration for another model?"
        if names := self.people_in_cohort:
            count = counted(len(names), "test person also appears", "test people also appear")
            faces = (
                f" ({len(self.faces_in_cohort):,} by their face)" if self.faces_in_cohort else ""
            )
            yield (
                f"{count} in the calibration's cohort{faces}, which distorts their scores"
                + naming(names, show_names)
            )


class Scored(NamedTuple):
    """What one way of scoring the pairs gave."""

    audit: Performance
    individuals: Individuals
    per_person: PerPerson | None

    def headline(self) -> list[Estimate]:
        audit, own = self.audit, self.individuals
        safe = [audit.safe.fnmr, audit.safe.worst_over_target] if audit.safe.worst_group else []
        return [audit.fnmr, *safe, audit.eer, own.spread, own.worst_tenth]


class Change(NamedTuple):
    before: Estimate
    after: Estimate
    verdict: str

    @classmethod
    def of(cls, before: Estimate, after: Estimate) -> "Change":
        difference = paired_difference(Runs.of(before), Runs.of(after))
        return cls(before, after, direction(difference, after.figure.better))


@dataclasses.dataclass(frozen=True)
class Uncalibrated(Section):
    """The plain cosines' figures. `change` says which way the calibration moved each."""

    template = "calibration.html"

    performance: Performance = dataclasses.field(metadata=INLINE)
    individuals: Individuals
    per_person: PerPerson | None
    change: dict[str, Any]
    headline_changes: list[Change] = dataclasses.field(metadata=UNSTORED)
    group_changes: list[GroupChange] = dataclasses.field(metadata=UNSTORED)

    @classmethod
    def measure(cls, before: Scored, after: Scored) -> "Uncalibrated":
        shared = {field.name for field in dataclasses.fields(Performance)}
        performance = Performance(**{name: getattr(before.audit, name) for name in shared})
        # Unlike `intervals.fmr`, `intervals.uncalibrated.fmr` is a key of metrics.json.
        if fmr := performance.fmr:
            resampled = Estimate(fmr.figure, fmr, fmr.replicates, reason=fmr.reason)
            performance = dataclasses.replace(performance, fmr=resampled)
        change: dict[str, Any] = {}
        now = estimates_in(after)
        for key, was in estimates_in(before._replace(audit=performance)).items():
            if was.figure.better and not key[-1].endswith("_ratio"):
                place = key[1:] if key[0] == "audit" else key
                put(change, place, Change.of(was, now[key]).verdict)
        groups = [
            GroupChange(name, rate, *Change.of(own.rate(rate), after.audit.groups[name].rate(rate)))
            for name, own in performance.groups.items()
            for rate in RATES
        ]
        headline = [*map(Change.of, before.headline(), after.headline())]
        known = [change for change in headline if change.before.known]
        return cls(performance, before.individuals, before.per_person, change, known, groups)

    def findings(self, audit: Audit) -> Iterator[str]:
        if not (audit.eer.known and audit.fmr_supported):
            return
        before = self.performance
        text = (
            f"With the calibration, genuine users refused go from {one_in(before.fnmr)} to "
            f"{one_in(audit.fnmr)} at the same overall FMR"
        )
        if audit.safe.worst_group:
            text += (
                f", and from {one_in(before.safe.fnmr)} to {one_in(audit.safe.fnmr)} when every "
                "group is held to it"
            )
        yield f"{text}."
        if self.group_changes and audit.bootstrap.replicates:
            yield from who_pays_and_gains(self.group_changes)
