"""From scored pairs to every figure of an evaluation."""

import dataclasses
import functools
import math

import numpy as np

from lface_tf.config.evaluate import Criteria
from lface_tf.errors import LfaceError
from lface_tf.evaluation.figures import (
    Figures,
    add_identification,
    build_figures,
    finite,
    put,
    put_values,
)
from lface_tf.evaluation.protocol import Protocol
from lface_tf.evaluation.roster import digest_of
from lface_tf.evaluation.stored import Record
from lface_tf.evaluation.subject import Subject
from lface_tf.evaluation.verdict import judge, overall
from lface_tf.metrics.audit import Audit, audit
from lface_tf.metrics.catalogue import RATES, figure_at
from lface_tf.metrics.difference import Runs, direction, paired_difference
from lface_tf.metrics.identification import identify


@dataclasses.dataclass(frozen=True)
class Assessment:
    """The figures, and the arrays behind them that the files and the page need."""

    record: Record
    audit: Audit
    people: list[str]
    subject: Subject


def assess(protocol: Protocol, subject: Subject, criteria: Criteria) -> Assessment:
    if criteria.max_group_fmr is not None and not protocol.families["groups"]:
        raise LfaceError("--max_group_fmr needs groups to judge, and there are none.")
    audited = functools.partial(
        audit, fmr=criteria.fmr, replicates=criteria.bootstrap, seed=criteria.seed
    )
    measured = audited(
        protocol.trials,
        protocol.families,
        folds=protocol.folds,
        stored_threshold=subject.threshold,
        lost=protocol.lost,
    )
    suffix = "+calibration" * ("calibration" in protocol.details)
    # Two files may share a stem by chance, so only a given name or a recipe makes seeds of them.
    figures: Figures = {
        "name": criteria.name or subject.name + suffix,
        "method": criteria.name or (subject.method + suffix if subject.method else None),
    }
    figures |= _verdict(protocol, subject, criteria, measured)
    figures |= build_figures(protocol, measured, criteria.fmr, criteria.seed)
    if subject.fingerprint:
        figures["model"] = subject.fingerprint
    if subject.run:
        figures["people_in_training"] = subject.trained_on(protocol.people)
    if protocol.uncalibrated:
        groups = {"groups": protocol.families["groups"]}
        before = audited(protocol.uncalibrated, groups)
        _add_uncalibrated(figures, before, measured)
    replicates = measured.replicates
    if search := protocol.search:
        found = identify(search, criteria.fpir, criteria.bootstrap, criteria.seed)
        gallery = digest_of(np.sort(search.people[search.enrolled]).tolist())
        replicates = replicates | add_identification(figures, found, criteria.fpir, gallery)
    record = Record(figures, replicates, protocol.roster)
    return Assessment(record, measured, protocol.people, subject)


def _verdict(protocol: Protocol, subject: Subject, criteria: Criteria, measured: Audit) -> Figures:
    """At the threshold that would be deployed: the subject's own, else the one for the target."""
    limits = {"max_group_fmr": criteria.max_group_fmr, "max_fnmr": criteria.max_fnmr}
    if all(limit is None for limit in limits.values()):
        return {}
    role = "target" if subject.threshold is None else "stored"
    threshold = measured.thresholds[role]
    groups, lost, checks = protocol.families["groups"], protocol.lost.get((), 0), []
    if not math.isnan(threshold):
        checks = judge(protocol.trials, groups, threshold, **limits, lost=lost)
    # Equal scores accept nobody, which must not pass for a low FMR.
    verdicts = [check["verdict"] for check in checks] + ["undecided"] * measured.all_equal
    return {
        "verdict": overall(verdicts),
        "requirement": {**limits, "threshold": finite(threshold), "role": role, "checks": checks},
    }


def _add_uncalibrated(figures: Figures, before: Audit, after: Audit) -> None:
    """The plain cosines' figures, and under `change` which way the calibration moved each."""
    kept = [
        key
        for key in before.values
        if key[0] in ("threshold", "safe", "individuals", "per_person", *RATES)
        or (key[0] == "groups" and key[-1] in RATES)
    ]
    values = {("uncalibrated", *key): before.values[key] for key in kept}
    drawn = {("uncalibrated", *key): before.replicates[key] for key in kept}
    for key in put_values(figures, values, drawn):
        figures["reasons"][".".join(key)] = figures["reasons"].get(".".join(key[1:]), "no pairs")
    for key in kept:
        if better := figure_at(key).better:
            runs = (
                Runs(np.array([a.values[key]]), a.replicates[key][None]) for a in (before, after)
            )
            change = direction(paired_difference(*runs), better)
            put(figures, ("uncalibrated", "change", *key), change)
