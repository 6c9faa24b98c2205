"""A study's table, as a program gets it and as text, CSV, Markdown, LaTeX and a plot."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from lface_tf import text
from lface_tf.audit.benchmarks import TITLES, BenchmarkRow, headline_figures
from lface_tf.audit.stored import METRICS
from lface_tf.errors import some_of
from lface_tf.formats.tables import csv_text
from lface_tf.metrics.intervals import Runs, paired_difference
from lface_tf.text import Rows, printable, round_percent


class StudyColumn(NamedTuple):
    """`name` is the column's name in `table.csv`. `form` says how its figures are written."""

    name: str
    title: str
    form: Literal["rate", "ratio", "plain"] = "rate"


# The first five are the paper's. The last two say what an operator pays for the worst group.
AUDIT_COLUMNS = (
    StudyColumn("eer", "EER"),
    StudyColumn("auc", "AUC", "plain"),
    StudyColumn("std", "STD", "plain"),
    StudyColumn("gini", "Gini", "plain"),
    StudyColumn("ser", "SER", "ratio"),
    StudyColumn("worst_over_target", "Worst group over target", "ratio"),
    StudyColumn("safe_fnmr", "Safe FNMR"),
)
_PLOT_INCHES = 11
_CSV_SUFFIXES = ("low", "high", "change", "change_low", "change_high")
_LATEX = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "×": r"$\times$",
    "−": "$-$",
}


class Bounded(NamedTuple):
    """A value and its 95% interval. Each is None where the data cannot give it."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


@dataclasses.dataclass(frozen=True)
class StudyRow:
    """A method's means over its seeds. Rates are fractions, and what was not measured is None.

    Attributes:
        figures: each column's mean with its interval, by names such as "eer" and "lfw_accuracy".
        changes: each column's change from the first row, which itself has none. It is a ratio for
            `ser` and `worst_over_target`, and otherwise a difference.
    """

    method: str
    seeds: int
    eer: float | None
    auc: float | None
    std: float | None
    gini: float | None
    ser: float | None
    worst_over_target: float | None
    safe_fnmr: float | None
    figures: Mapping[str, Bounded] = dataclasses.field(repr=False)
    changes: Mapping[str, Bounded] = dataclasses.field(repr=False)


class StudyTable:
    """What `lf.study` returns. `table["arcface"]` is a method's row, and iterating gives all.

    Attributes:
        rows: in the order of `methods`, and then the same with "+calibration".
        audits: for each row, the folder of each seed's evaluation, as `lf.compare` takes them.
        benchmarks: for each method, each seed's rows of the benchmarks.
        diverged: the methods that have no row, because one of their runs diverged.
    """

    def __init__(
        self,
        comparison: Mapping[str, Any],
        audits: Mapping[str, Sequence[Path]],
        benchmarks: Mapping[str, Sequence[Sequence[BenchmarkRow]]],
        diverged: Sequence[str] = (),
    ) -> None:
        """`comparison` is what comparison.json holds. It is empty if there are no audits."""
        self.audits, self.benchmarks, self.diverged = audits, benchmarks, tuple(diverged)
        self._benchmark_columns = _benchmark_columns(next(iter(benchmarks.values()), [[]])[0])
        self.rows = tuple(self._row(comparison, method) for method in audits or benchmarks)
        self._notes = self._write_notes()

    def __getitem__(self, method: str) -> StudyRow:
        return {row.method: row for row in self.rows}[method]

    def __iter__(self) -> Iterator[StudyRow]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        parts = []
        for rows, columns in self._sections():
            parts.append(text.table(_means(rows, columns)))
            for row in rows[1:]:
                changes = [
                    [column.title, _change(column, row.changes[column.name])] for column in columns
                ]
                heading = printable(f"{row.method} against {rows[0].method}:")
                parts.append(f"{heading}\n{text.table(changes)}")
        return "\n\n".join([*parts, text.paragraphs(self._notes)])

    def _repr_markdown_(self) -> str:
        return self.to_markdown()

    def files(self) -> dict[str, str]:
        """What `lface study` writes, by name. The plot is of the first table."""
        return {
            "table.csv": self.to_csv(),
            "table.md": self.to_markdown(),
            "table.tex": self.to_latex(),
            "table.svg": _plot(*self._sections()[0]),
        }

    def to_csv(self) -> str:
        """Unrounded fractions: the means, then each column's interval and its change."""
        names = [column.name for column in AUDIT_COLUMNS if self.audits]
        names += [column.name for columns in self._benchmark_columns for column in columns]
        bounds = [f"{name}_{suffix}" for name in names for suffix in _CSV_SUFFIXES]
        lines: list[list[object]] = [["method", "seeds", *names, *bounds]]
        for row in self.rows:
            line: list[object] = [row.method, row.seeds]
            line += [row.figures[name].value for name in names]
            for name in names:
                line += [row.figures[name].low, row.figures[name].high, *row.changes[name]]
            lines.append(line)
        return csv_text(lines)

    def to_markdown(self) -> str:
        notes = _markdown_text(" ".join(self._notes))
        return "\n\n".join([*map(_markdown_table, self._tables()), notes]) + "\n"

    def to_latex(self) -> str:
        """A `tabular` for each table of means and of changes, for the booktabs package."""
        notes = "\n".join(f"% {printable(note)}" for note in self._notes)
        heading = f"% lface study. It needs \\usepackage{{booktabs}}.\n{notes}"
        return "\n\n".join([heading, *map(_latex_table, self._tables())]) + "\n"

    def _row(self, comparison: Mapping[str, Any], method: str) -> StudyRow:
        columns = [*AUDIT_COLUMNS, *(column for part in self._benchmark_columns for column in part)]
        figures = {column.name: Bounded() for column in columns}
        changes = dict(figures)
        if self.audits:
            figures |= _from_comparison(comparison["entries"][method]["metrics"], "mean")
            changes |= _from_comparison(comparison["differences"].get(method, {}), "estimate")
        if method in self.benchmarks:  # A calibrated row has no benchmarks.
            first = next(iter(self.benchmarks))
            baseline, by_figure = (
                _by_figure(self.benchmarks[first]),
                _by_figure(self.benchmarks[method]),
            )
            figures |= {name: Bounded(float(values.mean())) for name, values in by_figure.items()}
            if method != first:
                changes |= {
                    name: _change_over_seeds(baseline[name], by_figure[name]) for name in by_figure
                }
        means = {column.name: figures[column.name].value for column in AUDIT_COLUMNS}
        seeds = comparison["entries"][method]["folders"] if self.audits else self.benchmarks[method]
        return StudyRow(method, len(seeds), figures=figures, changes=changes, **means)

    def _sections(self) -> list[tuple[Sequence[StudyRow], list[StudyColumn]]]:
        """The rows and the columns of the audit's table, and then of each table of benchmarks."""
        measured = [
            column
            for column in AUDIT_COLUMNS
            if any(row.figures[column.name].value is not None for row in self.rows)
        ]
        uncalibrated = [row for row in self.rows if row.method in self.benchmarks]
        sections = [(list(self.rows), measured)] if self.audits else []
        return [*sections, *((uncalibrated, columns) for columns in self._benchmark_columns)]

    def _tables(self) -> Iterator[Rows]:
        for rows, columns in self._sections():
            yield _means(rows, columns)
            if len(rows) > 1:
                yield _changes(rows, columns)

    def _write_notes(self) -> list[str]:
        notes = self._audit_notes() if self.audits else []
        if self._benchmark_columns:
            notes.append("A benchmark's figures are means over seeds, with no calibration.")
        if self._benchmark_columns and len(self.benchmarks) > 1:
            notes.append(
                "Their changes are in points. A change has a 95% interval if both methods have "
                "several seeds, and it allows for the seeds alone, not for the choice of pairs."
            )
        if any(row.seeds == 1 for row in self.rows):
            notes.append("A row with one seed speaks for that model, not for its method.")
        if self.diverged:
            notes.append(f"These methods diverged, and have no row: {', '.join(self.diverged)}.")
        return notes

    def _audit_notes(self) -> list[str]:
        audit = json.loads((self.audits[self.rows[0].method][0] / METRICS).read_bytes())
        notes = [
            f"Means over seeds, on {audit['genuine']:,} genuine and {audit['impostor']:,} impostor "
            f"pairs, at an FMR of {round_percent(audit['target_fmr'])}."
        ]
        if groups := list(audit["groups"]):
            notes.append(f"STD, Gini and SER are over the EERs of: {some_of(groups, 30)}.")
            if left_out := audit["safe"]["left_out"]:
                notes.append(
                    "The worst group and the safe FNMR leave out these groups, which have too few "
                    f"impostor pairs: {some_of(left_out, 30)}."
                )
        elif not self._benchmark_columns:
            notes.append("No groups were given, so there is no figure of fairness.")
        if len(self.rows) > 1:
            notes.append(
                "Changes are paired, and a rate's are in points. Their 95% intervals allow for "
                "people and seeds, but not for making many comparisons."
            )
        return notes


def _from_comparison(found: Mapping[str, Any], key: str) -> dict[str, Bounded]:
    names = (column.name for column in AUDIT_COLUMNS if column.name in found)
    return {name: Bounded(found[name][key], *found[name]["interval"]) for name in names}


def _benchmark_columns(rows: Sequence[BenchmarkRow]) -> list[list[StudyColumn]]:
    """The `.bin` files share one table, as in papers. RFW and IJB have one each."""
    with_races = {row.benchmark for row in rows if row.group}
    tables: dict[str, list[StudyColumn]] = {}
    for row in rows:
        alone = row.tars or row.benchmark in with_races
        for figure in row.headlines():
            title = f"{row.benchmark} {row.group or TITLES[figure]}"
            column = StudyColumn(row.key(figure), title)
            tables.setdefault(row.benchmark if alone else "", []).append(column)
    return list(tables.values())


def _by_figure(seeds: Sequence[Sequence[BenchmarkRow]]) -> dict[str, np.ndarray]:
    """Each figure's value for each seed."""
    figures = [headline_figures(rows) for rows in seeds]
    return {name: np.array([seed[name] for seed in figures]) for name in figures[0]}


def _change_over_seeds(baseline: np.ndarray, other: np.ndarray) -> Bounded:
    """Welch's interval. The pairs are not resampled, so it needs seeds that differ."""
    if min(len(baseline), len(other)) < 2 or not (np.ptp(baseline) or np.ptp(other)):
        return Bounded(float(other.mean() - baseline.mean()))
    runs = (Runs(values, np.zeros((len(values), 2))) for values in (baseline, other))
    return Bounded(*paired_difference(*runs)[:3])


# Formats


def _means(rows: Sequence[StudyRow], columns: Sequence[StudyColumn]) -> Rows:
    lines = [["Method", "Seeds", *(column.title for column in columns)]]
    for row in rows:
        means = [_mean(column, row.figures[column.name].value) for column in columns]
        lines.append([row.method, str(row.seeds), *means])
    return lines


def _changes(rows: Sequence[StudyRow], columns: Sequence[StudyColumn]) -> Rows:
    lines = [[f"Against {rows[0].method}", *(column.title for column in columns)]]
    for row in rows[1:]:
        lines.append(
            [row.method, *(_change(column, row.changes[column.name]) for column in columns)]
        )
    return lines


def _mean(column: StudyColumn, value: float | None) -> str:
    patterns = {"rate": "{:.2%}", "ratio": "{:.2f}", "plain": "{:.4f}"}
    return "n/a" if value is None else patterns[column.form].format(value)


def _change(column: StudyColumn, change: Bounded) -> str:
    def shown(value: float) -> str:
        if column.form == "ratio":
            return f"{value:.2f}"
        signed = f"{100 * value:+.2f}" if column.form == "rate" else f"{value:+.4f}"
        return signed.replace("-", "−")

    if change.value is None:
        return "n/a"
    value = "×" * (column.form == "ratio") + shown(change.value)
    if change.low is None or change.high is None:
        return value
    return f"{value} ({shown(change.low)} to {shown(change.high)})"


def _markdown_text(words: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|$&~]", r"\\\g<0>", printable(words))


def _markdown_table(rows: Rows) -> str:
    header, *body = ([_markdown_text(cell) for cell in row] for row in rows)
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *body))


def _latex_table(rows: Rows) -> str:
    escapes = str.maketrans(_LATEX)
    header, *body = (
        " & ".join(printable(cell).translate(escapes) for cell in row) + r" \\" for row in rows
    )
    begin = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    lines = [begin, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines)


def _plot(rows: Sequence[StudyRow], columns: Sequence[StudyColumn]) -> str:
    """SVG of each paired change from the first row, or of a lone row's own figures."""
    # Matplotlib is slow to load, and `lface study --help` does not need it.
    from matplotlib.ticker import MaxNLocator

    from lface_tf.audit.page import BLUE, GREY, drawing

    changes = len(rows) > 1
    shown = rows[1:] if changes else rows
    with drawing(1.3 + 0.3 * len(shown), len(columns), _PLOT_INCHES, sharey=True) as (panels, svg):
        for axes, column in zip(panels, columns, strict=True):
            scale = 100 if column.form == "rate" else 1
            for place, row in enumerate(shown):
                value, low, high = (row.changes if changes else row.figures)[column.name]
                if low is not None and high is not None:
                    axes.hlines(place, scale * low, scale * high, color=BLUE)
                if value is not None:
                    axes.plot(scale * value, place, "o", color=BLUE, markersize=4)
            if changes:
                axes.axvline(1 if column.form == "ratio" else 0, color=GREY)
                axes.set_xlabel({"rate": "points", "ratio": "times", "plain": ""}[column.form])
            elif column.form == "rate":
                axes.set_xlabel("%")
            axes.set_title(column.title.replace(" over ", "\nover "), fontsize=9)
            axes.xaxis.set_major_locator(MaxNLocator(2))
        first = panels[0]
        first.set_yticks(range(len(shown)), [printable(row.method) for row in shown])
        first.set_ylim(len(shown) - 0.5, -0.5)
        if changes:
            first.figure.suptitle(printable(f"Against {rows[0].method}, with 95% intervals"))
    return svg.getvalue()
