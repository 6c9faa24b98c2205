"""An evaluation in plain text."""

from lface_tf.evaluation.result import Metrics
from lface_tf.metrics import catalogue
from lface_tf.metrics.catalogue import UNKNOWN, round_percent
from lface_tf.metrics.estimate import Estimate
from lface_tf.reporting.decision import describe_role, verdict_reasons
from lface_tf.reporting.findings import findings, fnmr_text
from lface_tf.reporting.text import paragraphs, table

_GROUPS_SHOWN = 12


def summary(metrics: Metrics) -> str:
    """The verdict is last, where a terminal leaves it in view."""
    said = findings(metrics)
    for section in metrics.sections:
        said += section.findings(metrics)
    parts = [paragraphs(said), headline(metrics)]
    if metrics.groups:
        parts += [_groups(metrics), _gaps(metrics)]
    for role in ("stored", "given"):
        if point := metrics.at(role):
            fmr, fnmr = catalogue.FMR.format(point.fmr), catalogue.FNMR.format(point.fnmr)
            name = describe_role(metrics, role).capitalize()
            parts.append(f"{name}, {point.threshold:.4f}, gives FMR {fmr} and FNMR {fnmr}.")
    if metrics.verdict:
        parts.append(paragraphs([f"Verdict: {metrics.verdict}.", *verdict_reasons(metrics)]))
    return "\n\n".join(parts)


def headline(metrics: Metrics) -> str:
    """The overall figures, with their 95% intervals."""

    def rows_of(*estimates: Estimate) -> list[list[str]]:
        return [[own.figure.name, own.full_text] for own in estimates if own.known]

    rows = rows_of(metrics.eer, metrics.auc, metrics.accuracy)
    if metrics.fnmr.known:
        rows.append([f"FNMR at FMR {round_percent(metrics.target_fmr)}", fnmr_text(metrics)])
    if metrics.safe.worst_group:
        rows += rows_of(metrics.safe.fnmr, metrics.safe.worst_over_target)
    return table([*rows, ["Pairs", f"{metrics.genuine:,} genuine, {metrics.impostor:,} impostor"]])


def _groups(metrics: Metrics) -> str:
    rows = []
    for name in metrics.groups_by_fmr():
        group = metrics.groups[name]
        shown = [group.fmr, group.fmr_ratio, group.fnmr, metrics.safe.groups[name].fnmr, group.eer]
        if search := metrics.identification:
            shown += [search.groups[name].fpir, search.groups[name].fnir]
        rows.append([name, *(estimate.text for estimate in shown), ", ".join(group.marks)])
    if len(rows) > _GROUPS_SHOWN:
        hidden = f"({len(rows) - _GROUPS_SHOWN + 1} more)"
        rows[_GROUPS_SHOWN - 3 : -2] = [[hidden, *[""] * (len(shown) + 1)]]
    return table([["Group", *(estimate.figure.name for estimate in shown), ""], *rows])


def _gaps(metrics: Metrics) -> str:
    gaps = metrics.fairness
    by_rate = {
        "EER": [gaps["eer_mean"], gaps["eer_worst"], gaps["gini"], gaps["ser"], gaps["std"]],
        "FMR": [gaps["fmr_mean"], gaps["fmr_worst"], gaps["fmr_gini"], gaps["fmr_max_min"]],
        "FNMR": [gaps["fnmr_mean"], gaps["fnmr_worst"], gaps["fnmr_gini"], gaps["fnmr_max_min"]],
    }
    rows = [["Over all groups", "Mean", "Worst", "Gini", "Max/min", "STD"]]
    for rate, (mean, worst, gini, ratio, *std) in by_rate.items():
        spreads = [gini.full_text, ratio.full_text, *(own.text for own in std)]
        if not metrics.supports_gap(gini.figure):
            spreads = [UNKNOWN] * len(spreads)
        rows.append([rate, mean.text, worst.text, *spreads, *([] if std else [""])])
    return table(rows)
