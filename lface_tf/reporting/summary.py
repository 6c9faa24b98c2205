"""An evaluation in plain text."""

from lface_tf.evaluation.figures import Figures, get
from lface_tf.metrics.catalogue import RATES, Key, figure_at, round_percent
from lface_tf.reporting import decision, wording
from lface_tf.reporting.formatting import number, with_bounds
from lface_tf.reporting.text import paragraphs, table

_GROUPS_SHOWN = 12
# Each rate's summaries over the groups, in the order of `GAP_COLUMNS`.
GAP_COLUMNS = ("Mean", "Worst", "Gini", "Max/min")
GAPS = {
    rate: [f"{rate}_{name}" for name in ("mean", "worst", "gini", "max_min")]
    for rate in ("fmr", "fnmr")
} | {"eer": ["eer_mean", "eer_worst", "gini", "ser"]}


def by_fmr(figures: Figures, family: str) -> list[str]:
    """The names, from the most falsely matched down."""
    return sorted(figures[family], key=lambda name: -(figures[family][name]["fmr"] or 0))


def summary(figures: Figures) -> str:
    """The verdict is last, where a terminal leaves it in view."""
    said = [*wording.finding(figures), *wording.calibration_effect(figures)]
    parts = [paragraphs(filter(None, [*said, wording.identification(figures)])), headline(figures)]
    if figures["groups"]:
        parts += [_groups(figures), _gaps(figures)]
    if stored := figures.get("stored_threshold"):
        rates = (f"{rate.upper()} {number(stored, rate)}" for rate in ("fmr", "fnmr"))
        parts.append(
            f"The stored threshold, {stored['threshold']:.4f}, gives {' and '.join(rates)}."
        )
    if "verdict" in figures:
        parts.append(paragraphs([f"Verdict: {figures['verdict']}.", *decision.verdict(figures)]))
    return "\n\n".join(parts)


def headline(figures: Figures) -> str:
    """The overall figures, with their 95% intervals."""
    keys: list[Key] = [("eer",), ("auc",), ("accuracy",), ("fnmr",)]
    if figures["safe"]["worst_group"]:
        keys += [("safe", "fnmr"), ("safe", "worst_over_target")]
    at: dict[Key, str] = {("fnmr",): f" at FMR {round_percent(figures['target_fmr'])}"}
    rows = [
        [figure_at(key).name + at.get(key, ""), with_bounds(figures, *key)]
        for key in keys
        if get(figures, key) is not None
    ]
    pairs = f"{figures['genuine']:,} genuine, {figures['impostor']:,} impostor"
    return table([*rows, ["Pairs", pairs]])


def _groups(figures: Figures) -> str:
    columns: list[Key] = [("fmr",), ("fmr_ratio",), ("fnmr",), ("safe", "fnmr"), ("eer",)]
    if "identification" in figures:
        columns += [("identification", "fpir"), ("identification", "fnir")]
    rows = [["Group", *(figure_at((*c[:-1], "groups", "", c[-1])).name for c in columns), ""]]
    for name in by_fmr(figures, "groups"):
        cells = (number(figures, *column[:-1], "groups", name, column[-1]) for column in columns)
        rows.append([name, *cells, ", ".join(figures["groups"][name]["marks"])])
    if len(rows) > _GROUPS_SHOWN + 1:
        hidden = f"({len(rows) - _GROUPS_SHOWN} more)"
        rows[_GROUPS_SHOWN - 2 : -2] = [[hidden, *[""] * (len(columns) + 1)]]
    return table(rows)


def _gaps(figures: Figures) -> str:
    rows = [["Over all groups", *GAP_COLUMNS, figure_at(("fairness", "std")).name]]
    for rate in RATES:
        levels = (number(figures, "fairness", name) for name in GAPS[rate][:2])
        gaps = (with_bounds(figures, "fairness", name) for name in GAPS[rate][2:])
        spread = number(figures, "fairness", "std") if rate == "eer" else ""
        rows.append([rate.upper(), *levels, *gaps, spread])
    return table(rows)
