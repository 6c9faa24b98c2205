"""The one result of an audit, and the steps that lead to it from scored pairs."""

import dataclasses
import functools
import itertools
import json
import math
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from lface_tf.audit import groups, report, verdict
from lface_tf.audit.benchmarks import (
    BenchmarkRow,
    benchmarks_csv,
)
from lface_tf.audit.dataset import AuditSet
from lface_tf.audit.groups import GroupRow, Lookalikes
from lface_tf.audit.identification import SearchAudit, measure_identification
from lface_tf.audit.performance import Performance, measure_performance
from lface_tf.audit.provenance import (
    Provenance,
    Roster,
    content_digest,
    digest_of,
    portable_path,
    provenance_of,
)
from lface_tf.audit.settings import DEFAULT_FMR, Criteria, RateLimits
from lface_tf.audit.stored import (
    BENCHMARKS,
    METRICS,
    REPLICATES,
    REPORT,
    Key,
    StoredAudit,
    as_json,
    estimates_in,
    put,
)
from lface_tf.audit.verdict import Requirement, Verdict
from lface_tf.calibration.calibration import Calibration
from lface_tf.errors import LfaceError
from lface_tf.formats.folders import last_name
from lface_tf.formats.tables import csv_text
from lface_tf.metrics.figures import SUMMARIES
from lface_tf.metrics.intervals import Bootstrap, Runs, direction, paired_difference
from lface_tf.metrics.rates import (
    CHANCE_EER,
    RATES,
    TAR_FMRS,
    Curve,
    Errors,
    Rate,
    measure_curve,
    supports,
    thresholds_at,
)
from lface_tf.models.record import RECIPE, ModelInfo
from lface_tf.storage import replacing_files, stamp, write_arrays, write_text
from lface_tf.training.run import RunFolder

# If the model or its threshold was fitted on more than this share of the test people, they
# cannot show that it meets a limit.
_MOST_SEEN = 0.1


class GroupAtThreshold(NamedTuple):
    group: str
    fmr: float
    fnmr: float


class OperatingPoint(NamedTuple):
    """What one threshold would do.

    Attributes:
        roles: any of "given", "stored", "target", "safe" and "lookalikes".
        for_fmr: the overall FMR that it is the threshold for, if that is a round one.
        worst_fmr, worst_fnmr: the group with the highest, among those with enough data.
    """

    threshold: float
    fmr: float
    fnmr: float
    roles: list[str]
    for_fmr: float | None
    worst_fmr: GroupAtThreshold | None
    worst_fnmr: GroupAtThreshold | None
    groups: dict[str, GroupAtThreshold]


class Duplicates(NamedTuple):
    """Photos that are there twice, and people who are there under two names.

    Attributes:
        copies: how many photos copy another, or nearly do. Of each set, one is not counted.
        copies_of_others: how many of those copy only a photo of another person.
        same_people: the sets of names that are one person, by their faces.
    """

    copies: int
    copies_of_others: int
    copy_paths: list[str]
    same_people: list[list[str]]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Evaluation(Performance):
    """What `lf.audit` and `lf.evaluate` return. A notebook shows it as its page.

    Its attributes have the names of the keys of metrics.json, and every FMR and FNMR among them
    is at `threshold`, apart from those of `thresholds`, `safe`, `uncalibrated` and
    `lookalikes.fnmr`. A figure is a float with `low` and `high`. It is NaN where the file has null.

    >>> faces = np.random.default_rng(0).normal(size=(120, 8))
    >>> result = lf.audit(faces, np.arange(120) // 4, np.arange(120) // 60, fmr=0.1, bootstrap=20)
    >>> result.eer.low < result.eer < result.eer.high, result.to_dict()["genuine"]
    (True, 180)
    >>> sorted(row["group"] for row in result.by_group)
    ['group', 'not group']
    >>> result.save("runs/audit").name
    'report.html'

    Attributes:
        method: `compare` takes evaluations of one method as its seeds.
        model: the model's fingerprint.
        doubts: why these photos cannot show that the model meets any limit.
        threshold_role: where the threshold came from: "given", "stored" or "target".
        fmr_supported: whether there are enough impostor pairs to set a threshold for the target.
        by_group: a row for each labelled group, each "not X", the look-alikes and each found
            group, with the highest FMR first. `pandas.DataFrame` takes it.
        worst_group: for "fmr" and "fnmr", the row with the highest, among those with enough data.
        thresholds: what other thresholds would do, from the most lenient to the strictest.
        calibration: its summary, and the test people who are in its cohort.
        uncalibrated: the plain cosines' figures at the same overall FMR. Its `change` says which
            way the calibration moved each.
        people_in_training: the test people who have the name of a training person.
        benchmarks: the rows of benchmarks.csv, if any benchmarks were asked for.
    """

    name: str
    method: str | None
    model: str | None = None
    verdict: Verdict | None = None
    doubts: list[str]
    threshold_role: str
    target_fmr: float
    fmr_supported: bool
    tar_unsupported: list[str]
    scores_all_equal: bool
    by_group: list[dict[str, Any]]
    worst_group: dict[str, str | None]
    requirement: Requirement | None = None
    thresholds: list[OperatingPoint]
    stored_threshold: OperatingPoint | None = None
    given_threshold: OperatingPoint | None = None
    lookalikes: Lookalikes
    identification: SearchAudit | None = None
    calibration: SimpleNamespace | None = None
    uncalibrated: SimpleNamespace | None = None
    duplicates: Duplicates | None = None
    people_in_training: list[str] | None = None
    benchmarks: list[BenchmarkRow] | None = None

    # Which photos and pairs were scored. The counts of photos are None for scores without paths.
    resampled: str
    pairs_digest: str
    images: int | None = None
    images_left_out: dict[str, str] | None = None
    statuses_left_out: dict[str, str] | None = None
    no_face: int | None = None
    low_quality: int | None = None
    too_large: int | None = None
    several_faces: int | None = None
    images_without_attributes: int | None = None
    missing_values: dict[str, int] | None = None
    pairs_left_out: int | None = None
    distances: bool | None = None
    unscored_lines: list[int] | None = None

    groups_digest: str
    bootstrap: Bootstrap
    provenance: Provenance

    # These are not in metrics.json. The page and the other files need them.
    has_enough_data: bool = dataclasses.field(repr=False)
    settings: Criteria = dataclasses.field(repr=False)
    arguments: list[str] | None = dataclasses.field(repr=False)
    favoritism_file: Path | None = dataclasses.field(repr=False)
    sheets: list[bytes] = dataclasses.field(repr=False, default_factory=list)
    people_csv: str = dataclasses.field(repr=False)
    roster: Roster = dataclasses.field(repr=False)
    group_replicates: dict[Key, np.ndarray] = dataclasses.field(repr=False)
    photo_errors: dict[str, np.ndarray] = dataclasses.field(repr=False)

    @property
    def cautions(self) -> list[str]:
        """What a reader must know before trusting the figures. Unlike the page, it names people."""
        return [*report.warnings(self, show_names=True), *report.notes(self, show_names=True)]

    def interval(self, *key: str) -> tuple[float, float]:
        """The 95% interval of a figure such as `("groups", "Asian", "fmr")`, or two NaNs."""
        if (estimate := dict(estimates_in(self)).get(key)) is not None:
            return estimate.low, estimate.high
        found: Any = self.to_dict()
        for part in key:
            found = found.get(part, {}) if isinstance(found, dict) else {}
        if isinstance(found, dict | list):
            raise LfaceError(f"There is no figure {'.'.join(key)!r}.")
        return math.nan, math.nan

    def to_dict(self) -> dict[str, Any]:
        """What metrics.json holds."""
        intervals: dict[str, Any] = {}
        reasons = {}
        for key, estimate in estimates_in(self):
            if estimate.interval:
                bounds = None if math.isnan(estimate.low) else as_json(estimate.interval)
                put(intervals, key, bounds)
            if not estimate.known:
                reasons[".".join(key)] = estimate.reason
        if self.people is None:
            reasons |= dict.fromkeys(("people", "per_person"), "the scores have no paths")
        elif not self.per_person:
            reasons["per_person"] = self.eer.reason
        first = {"name": self.name} | ({"verdict": self.verdict} if self.verdict else {})
        content = first | as_json(self) | {"intervals": intervals, "reasons": reasons}
        return dict(json.loads(stamp("evaluation", content)))

    @functools.cached_property
    def record(self) -> StoredAudit:
        """What `lf.compare` would read of it if it were saved."""
        return StoredAudit(self.to_dict(), self._replicates(), self.roster, self.photo_errors)

    def save(self, folder: str | Path) -> Path:
        """Writes what `lface evaluate` writes, and returns the report's path."""
        replicates = self._replicates()
        arrays: dict[str, Any] = {"keys": [*map(json.dumps, replicates)]}
        arrays |= {"values": [*replicates.values()], **vars(self.roster)}
        arrays |= {f"photos_{name}": values for name, values in self.photo_errors.items()}
        with replacing_files(Path(folder), "evaluation") as draft:
            write_text(draft / "people.csv", self.people_csv)
            if self.lookalikes.photos and (self.settings.show_names or self.sheets):
                groups = enumerate(self.lookalikes.groups, 1)
                rows = [(path, number) for number, group in groups for path in group.paths]
                write_text(draft / "found_groups.csv", csv_text([("path", "group"), *rows]))
            if self.benchmarks:
                write_text(draft / BENCHMARKS, benchmarks_csv(self.benchmarks))
            write_arrays(draft / REPLICATES, arrays)
            write_text(draft / REPORT, self._repr_html_())
            write_text(draft / METRICS, stamp("evaluation", self.to_dict()))
        return Path(folder, REPORT)

    def summary(self) -> str:
        """What `lface evaluate` prints, without the cautions."""
        return report.terminal_text(self)[0]

    def __repr__(self) -> str:
        return "\n".join(report.terminal_text(self)).rstrip()

    def _repr_html_(self) -> str:
        return report.render_report(self)

    def _replicates(self) -> dict[Key, np.ndarray]:
        return self.group_replicates | {
            key: estimate.replicates
            for key, estimate in estimates_in(self)
            if len(estimate.replicates) == self.bootstrap.replicates and key[0] != "uncalibrated"
        }


# The steps of an audit.


@dataclasses.dataclass(frozen=True)
class AuditedModel:
    """What is being audited.

    Attributes:
        method: `compare` takes evaluations of one method as its seeds.
        threshold, fmr: the model's or the calibration's own, and the FMR that it was set for.
        run: the run that trained it, if it is one.
    """

    name: str
    method: str | None = None
    threshold: float | None = None
    fmr: float | None = None
    fingerprint: str = ""
    run: RunFolder | None = None

    @classmethod
    def of_model(cls, folder: Path, info: ModelInfo) -> "AuditedModel":
        """A model is named after its folder, and `mine/export/3` is still named `mine`."""
        run, named = RunFolder(folder), folder.resolve()
        if named.name.isdecimal() and not run.exists():
            named = named.parent
        if named.name == run.exports.name and RunFolder(named.parent).exists():
            named = named.parent
        trained = run if run.exists() else None
        method = info.method if RECIPE.fullmatch(info.method) else None
        return cls(named.name, method, info.threshold, info.fmr, info.fingerprint, trained)

    @classmethod
    def of_embeddings(cls, name: str, calibration: Calibration | None) -> "AuditedModel":
        if calibration is None:
            return cls(name)
        return cls(name, threshold=calibration.threshold, fmr=calibration.fmr)


def run_audit(
    dataset: AuditSet,
    audited: AuditedModel,
    settings: Criteria,
    provenance: Provenance,
    arguments: list[str] | None = None,
) -> Evaluation:
    """Audits some scored pairs. `arguments` are those of the call of `lf.audit`, if any."""
    if not dataset.scored.any():
        raise LfaceError("No pair is left to evaluate.")
    curve = measure_curve(dataset.trials)
    if not (curve.genuine or curve.impostors):
        raise LfaceError("There is no pair to evaluate.")
    replicates = settings.bootstrap if curve.genuine and curve.impostors else 0
    bootstrap = Bootstrap(replicates, settings.seed, dataset.num_people)
    all_equal = bool(np.allclose(curve.edges, curve.edges[0], rtol=1e-5, atol=0))

    # The one threshold, and the rates of everyone and of the labelled groups at it.
    target = settings.fmr or audited.fmr or DEFAULT_FMR
    by_fmr = _thresholds_by_fmr(dataset, curve, target)
    role, roles = _choose_threshold(dataset, audited, settings, by_fmr[target])
    fixed = None if role == "target" else roles[role]
    performance = measure_performance(dataset, curve, target, fixed, bootstrap)
    threshold = float(performance.threshold)

    # The look-alikes, and the groups that stand out among them. A string says why there are none.
    if all_equal or not performance.fmr < 0.5:
        neighbourhoods: groups.Neighbourhoods | str = "this threshold does not tell people apart"
    else:
        loosest = min(*roles.values(), *by_fmr.values())
        highest = max(target, settings.max_group_fmr or 0)
        neighbourhoods = groups.draw_neighbourhoods(
            dataset, threshold, loosest, highest, settings.seed
        )
    if isinstance(neighbourhoods, str):
        alike, photo_errors = Lookalikes.unknown(neighbourhoods), {}
    else:
        alike = groups.measure_lookalikes(
            neighbourhoods, dataset, performance, target, by_fmr[target], bootstrap
        )
        photo_errors = groups.photo_errors(neighbourhoods, dataset)

    # Every group's rates: at that threshold, at those that the page reports, and at the many from
    # which one that meets the limits is chosen.
    if performance.safe.worst_group:
        roles["safe"] = float(performance.safe.threshold)
    if alike.threshold.known:
        roles["lookalikes"] = float(alike.threshold)
    reported = sorted(
        value for value in {*roles.values(), *by_fmr.values()} if not math.isnan(value)
    )
    tried = verdict.thresholds_to_try(dataset.trials) if any(settings.limits) else np.empty(0)
    thresholds = np.array([threshold, *reported, *tried])
    overall = groups.count_group_errors(dataset, None, thresholds)
    rows = groups.list_labelled(dataset, overall, thresholds, target)
    if not isinstance(neighbourhoods, str):
        rows += groups.list_unlabelled(neighbourhoods, rows, thresholds)
    points = _operating_points(rows, reported, roles, by_fmr)

    # The verdict.
    calibration, in_training = _calibration(dataset), _people_in_training(dataset, audited.run)
    useless = all_equal or performance.eer >= CHANCE_EER
    doubts = _doubts(dataset, useless, role, calibration, in_training or [])
    if settings.limits.of_groups() and len(rows) == 1:
        doubts.append(f"there are no labels, and no look-alikes to judge: {neighbourhoods}")
    requirement = decision = None
    if any(settings.limits):
        requirement = _judge(dataset, rows, settings.limits, threshold, role, tried, target)
        decision = verdict.overall(check.verdict for check in requirement.checks)
        decision = "undecided" if doubts and decision == "meets" else decision

    suffix = "+calibration" if calibration else ""
    sizes = [(name, group.genuine, group.impostor) for name, group in performance.groups.items()]
    resamples = np.array(list(bootstrap.draws()))[1:]
    logged = audited.run and audited.run.favoritism.is_file()
    return Evaluation(
        **vars(performance),
        **dataset.coverage(),
        name=settings.name or audited.name + suffix,
        # Two files may share a stem by chance, so only a given name or a recipe makes seeds.
        method=settings.name or (audited.method + suffix if audited.method else None),
        model=audited.fingerprint or None,
        verdict=decision,
        doubts=doubts,
        threshold_role=role,
        target_fmr=target,
        fmr_supported=supports(curve.impostors, target),
        tar_unsupported=[k for k, fmr in TAR_FMRS.items() if not supports(curve.impostors, fmr)],
        scores_all_equal=all_equal,
        by_group=_by_group(rows[1:], performance, requirement),
        worst_group={rate: _name_of(groups.worst_row(rows[1:], rate)) for rate in RATES},
        requirement=requirement,
        thresholds=points,
        stored_threshold=next((point for point in points if "stored" in point.roles), None),
        given_threshold=next((point for point in points if "given" in point.roles), None),
        lookalikes=alike,
        identification=measure_identification(
            dataset, settings.fpir, settings.bootstrap, settings.seed
        ),
        calibration=calibration,
        uncalibrated=_uncalibrated(dataset, performance, target, fixed, bootstrap),
        duplicates=_duplicates(dataset),
        people_in_training=in_training,
        groups_digest=digest_of(sorted(sizes)),
        bootstrap=bootstrap,
        provenance=provenance,
        has_enough_data=not useless and all(map(rows[0].has_enough_data, RATES)),
        settings=settings,
        arguments=arguments,
        favoritism_file=audited.run.favoritism.resolve() if audited.run and logged else None,
        people_csv=_people_table(overall, dataset.names, performance.threshold.known),
        roster=dataset.roster,
        group_replicates={
            ("by_group", row.name, rate): row.rates[rate].replicates(resamples)
            for row, rate in itertools.product(rows, RATES)
            if row.kind in ("complement", "lookalikes")
        },
        photo_errors=photo_errors,
    )


def _thresholds_by_fmr(dataset: AuditSet, curve: Curve, target: float) -> dict[float, float]:
    """The threshold for the target, and for ten times more and less where the pairs allow."""
    if not curve.impostors:
        return {target: math.nan}
    others = (float(f"{target * factor:.6g}") for factor in (10, 0.1))
    fmrs = [target, *(fmr for fmr in others if fmr <= 0.1 and supports(curve.impostors, fmr))]
    return dict(zip(fmrs, thresholds_at(dataset.trials, curve, fmrs), strict=True))


def _choose_threshold(
    dataset: AuditSet, audited: AuditedModel, settings: Criteria, for_target: float
) -> tuple[str, dict[str, float]]:
    """The role of the audit's one threshold, and the threshold of each role that has one."""
    roles = {"target": for_target}
    if audited.threshold is not None:
        roles["stored"] = audited.threshold
    if settings.threshold is not None:
        roles["given"] = -settings.threshold if dataset.distances else settings.threshold
        return "given", roles
    return "stored" if "stored" in roles and settings.fmr is None else "target", roles


def _operating_points(
    rows: list[GroupRow], reported: list[float], roles: dict[str, float], by_fmr: dict[float, float]
) -> list[OperatingPoint]:
    """What each of the `reported` thresholds would do. In a row, they follow the audit's own."""

    def point(place: int, threshold: float) -> OperatingPoint:
        at = {
            row: GroupAtThreshold(row.name, *(float(row.rates[r].values[place]) for r in RATES))
            for row in rows
        }

        def worst(rate: Rate) -> GroupAtThreshold | None:
            row = groups.worst_row(rows[1:], rate, place)
            return at[row] if row else None

        return OperatingPoint(
            threshold=threshold,
            fmr=at[rows[0]].fmr,
            fnmr=at[rows[0]].fnmr,
            roles=[role for role, value in roles.items() if value == threshold],
            for_fmr=next((fmr for fmr, value in by_fmr.items() if value == threshold), None),
            worst_fmr=worst("fmr"),
            worst_fnmr=worst("fnmr"),
            groups={row.name: at[row] for row in rows if row.kind == "label"},
        )

    return [point(place, threshold) for place, threshold in enumerate(reported, 1)]


def _judge(
    dataset: AuditSet,
    rows: list[GroupRow],
    limits: RateLimits,
    threshold: float,
    role: str,
    tried: np.ndarray,
    target: float,
) -> Requirement:
    checks = [] if math.isnan(threshold) else verdict.judge(rows, limits)
    if any(check.verdict == "meets" for check in checks) and (once := dataset.without_duplicates()):
        at = np.array([threshold])
        distinct = groups.list_labelled(once, groups.count_group_errors(once, None, at), at, target)
        checks = verdict.discount_duplicates(checks, verdict.judge(distinct, limits))
    return Requirement(
        **limits._asdict(),
        threshold=threshold,
        role=role,
        checks=checks,
        meeting_range=verdict.find_meeting_range(rows, limits, tried) if checks else None,
    )


def _doubts(
    dataset: AuditSet,
    useless: bool,
    role: str,
    calibration: SimpleNamespace | None,
    in_training: list[str],
) -> list[str]:
    most_seen = _MOST_SEEN * dataset.num_people
    in_cohort = calibration.people_in_cohort if calibration and role == "stored" else []
    doubts = {
        "the scores tell people apart no better than chance": useless,
        "the calibration seems to be for another model": calibration and calibration.looks_foreign,
        "the calibration's threshold was set on these same people": len(in_cohort) > most_seen,
        "the model was trained on people of the same names": len(in_training) > most_seen,
    }
    return [doubt for doubt, applies in doubts.items() if applies]


def _by_group(
    rows: list[GroupRow], performance: Performance, requirement: Requirement | None
) -> list[dict[str, Any]]:
    table = []
    for row in rows:
        eer = performance.groups[row.name].eer if row.kind == "label" else math.nan
        checks = requirement.checks if requirement else []
        verdicts = [check.verdict for check in checks if check.group == row.name]
        decision = verdict.overall(verdicts) if verdicts else None
        table.append(row.to_dict() | {"eer": float(eer), "verdict": decision})
    if not performance.threshold.known:
        table = [row | dict.fromkeys(("fnmr", "fnmr_low", "fnmr_high"), math.nan) for row in table]
    return sorted(table, key=lambda row: -np.nan_to_num(row["fmr"], nan=-1))


def _name_of(row: GroupRow | None) -> str | None:
    return row.name if row else None


def _calibration(dataset: AuditSet) -> SimpleNamespace | None:
    calibration, embedded = dataset.calibration, dataset.embedded
    if not (calibration and embedded):
        return None
    summary = calibration.summary()
    if calibration.features_path:
        summary["features_path"] = portable_path(calibration.features_path)
    by_face = [*itertools.compress(dataset.names, dataset.recurring.in_cohort)]
    vouched = bool(embedded.model and calibration.model)
    return SimpleNamespace(
        **summary,
        people_in_cohort=sorted({*calibration.overlap(dataset.names), *by_face}),
        faces_in_cohort=by_face,
        looks_foreign=not vouched and calibration.looks_foreign(embedded.vectors),
    )


def _uncalibrated(
    dataset: AuditSet, after: Performance, target: float, fixed: float | None, bootstrap: Bootstrap
) -> SimpleNamespace | None:
    if not (dataset.calibration and dataset.embedded):
        return None
    plain = dataset.with_embeddings(dataset.embedded)
    curve = measure_curve(plain.trials)
    if fixed is not None:
        fixed = thresholds_at(plain.trials, curve, [after.fmr])[0] if curve.impostors else None
    before = measure_performance(plain, curve, target, fixed, bootstrap)
    higher_is_better = [figure.key for figure in SUMMARIES.values() if figure.better == "higher"]
    change: dict[str, Any] = {}
    for (key, was), (_, now) in zip(estimates_in(before), estimates_in(after), strict=True):
        if key[-1] != "threshold" and not key[-1].endswith("_ratio"):
            better = "higher" if key in higher_is_better else "lower"
            put(change, key, direction(paired_difference(Runs.of(was), Runs.of(now)), better))
    return SimpleNamespace(**vars(before), change=change)


def _duplicates(dataset: AuditSet) -> Duplicates | None:
    if not dataset.embedded:
        return None
    # Where the paths do not say who is who, a person is expected to recur.
    sets = dataset.recurring.sets() if dataset.resampled == "people" else []
    copied = dataset.copies.of_anyone
    return Duplicates(
        copies=int(copied.sum()),
        copies_of_others=int(dataset.copies.of_others.sum()),
        copy_paths=[*itertools.compress(dataset.embedded.paths, copied)] if dataset.named else [],
        same_people=[[dataset.names[person] for person in same] for same in sets],
    )


def _people_in_training(dataset: AuditSet, run: RunFolder | None) -> list[str] | None:
    if run is None:
        return None
    trained = set(run.class_names())
    return [person for person in dataset.names if last_name(person) in trained]


def _people_table(errors: dict[Rate, Errors], names: list[str], has_threshold: bool) -> str:
    """The text of people.csv."""

    def rates(counted: Errors) -> list[float | None]:
        counts = zip(counted.own_errors.tolist(), counted.own_pairs.tolist(), strict=True)
        return [count / pairs if pairs and has_threshold else None for count, pairs in counts]

    matches, refusals = errors["fmr"], errors["fnmr"]
    columns = {
        "person": names,
        "fmr": rates(matches),
        "fnmr": rates(refusals),
        "genuine": refusals.own_pairs.tolist(),
        "impostor": matches.own_pairs.tolist(),
        "false_matches": matches.own_errors.tolist(),
        "false_non_matches": refusals.own_errors.tolist(),
    }
    return csv_text([tuple(columns), *zip(*columns.values(), strict=False)])


def audit_provenance(
    command: str, settings: Criteria, dataset: AuditSet, files: str | None = None
) -> Provenance:
    """What an audit was made from. `files` is a digest of the photos' bytes, if it read them."""
    embedded, roster = dataset.embedded, dataset.roster
    content = embedded.vectors if embedded else np.asarray(dataset.scores)
    return provenance_of(
        command,
        settings,
        model=embedded.model if embedded else "",
        calibration=dataset.calibration,
        photos=files or content_digest([content]),
        photos_from="files" if files else "embeddings" if embedded else "scores",
        labels=content_digest([roster.digest, *roster.people, roster.pairs, *roster.groups.flat]),
    )
