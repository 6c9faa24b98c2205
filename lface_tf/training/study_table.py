"""A study's table, as a program gets it and as text, CSV, Markdown and LaTeX."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from matplotlib.ticker import MaxNLocator

from lface_tf import text
from lface_tf.audit.plots import BLUE, GREY, drawing
from lface_tf.errors import some_of
from lface_tf.formats.tables import csv_text
from lface_tf.text import Rows, printable, round_percent

# MERGED: The rows of a study's table, from the comparison of its audits.


class Column(NamedTuple):
    """`name` is its name in `table.csv` and in `comparison.json`."""

    name: str
    title: str
    form: Literal["rate", "ratio", "plain"]


# The paper's five, then what an operator pays.
COLUMNS = (
    Column("eer", "EER", "rate"),
    Column("auc", "AUC", "plain"),
    Column("std", "STD", "plain"),
    Column("gini", "Gini", "plain"),
    Column("ser", "SER", "ratio"),
    Column("worst_over_target", "Worst group over target", "ratio"),
    Column("safe_fnmr", "Safe FNMR", "rate"),
)


class Estimate(NamedTuple):
    """A value and its 95% interval. Each is None where the data cannot give it."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


@dataclasses.dataclass(frozen=True)
class Row:
    """A method's means over its seeds. Rates are fractions, and what needs groups may be None.

    Attributes:
        figures: each column's mean with its interval, by name.
        changes: each column's paired change from the first row, which itself has none. It is a
            ratio for `ser` and `worst_over_target`, and otherwise a difference.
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
    figures: Mapping[str, Estimate] = dataclasses.field(repr=False)
    changes: Mapping[str, Estimate] = dataclasses.field(repr=False)


def read_row(comparison: Mapping[str, Any], method: str) -> Row:
    """`comparison` is what `comparison.json` holds."""
    entry = comparison["entries"][method]
    figures = _estimates(entry["metrics"], "mean")
    changes = _estimates(comparison["differences"].get(method, {}), "estimate")
    means = {name: figure.value for name, figure in figures.items()}
    return Row(method, len(entry["folders"]), figures=figures, changes=changes, **means)


def _estimates(found: Mapping[str, Any], key: str) -> dict[str, Estimate]:
    return {
        name: Estimate(found[name][key], *found[name]["interval"]) if name in found else Estimate()
        for name, _, _ in COLUMNS
    }


# MERGED: A study's table, as a program gets it and as text, CSV, Markdown and LaTeX.


_CSV_SUFFIXES = ("low", "high", "change", "change_low", "change_high")
_LATEX = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "×": r"$\times$",
    "−": "$-$",
}


class Table:
    """What `lf.study` returns. `table["arcface"]` is a method's `Row`, and iterating gives all.

    Attributes:
        rows: in the order of `methods`, then the same with "+calibration".
        audits: for each row, the folder of each seed's evaluation, as `lf.compare` takes them.
        diverged: the methods that have no row, because one of their runs diverged.
    """

    def __init__(
        self,
        comparison: Mapping[str, Any],
        audits: Mapping[str, Sequence[Path]],
        diverged: Sequence[str] = (),
    ) -> None:
        self.rows = tuple(read_row(comparison, method) for method in audits)
        self.audits, self.diverged = audits, tuple(diverged)
        first = audits[self.rows[0].method][0]
        self._audit = json.loads((first / "metrics.json").read_bytes())
        self._columns = [
            column
            for column in COLUMNS
            if any(row.figures[column.name].value is not None for row in self.rows)
        ]

    def __getitem__(self, method: str) -> Row:
        return {row.method: row for row in self.rows}[method]

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        parts = [text.table(self._means())]
        for row in self.rows[1:]:
            changes = [[c.title, _change(c, row.changes[c.name])] for c in self._columns]
            heading = text.printable(f"{row.method} against {self.rows[0].method}:")
            parts.append(f"{heading}\n{text.table(changes)}")
        return "\n\n".join([*parts, text.paragraphs(self._notes())])

    def _repr_markdown_(self) -> str:
        return self.to_markdown()

    def files(self) -> dict[str, str]:
        """What `lface study` writes, by name."""
        # Matplotlib is slow to load.

        return {
            "table.csv": self.to_csv(),
            "table.md": self.to_markdown(),
            "table.tex": self.to_latex(),
            "table.svg": plot_rows(self.rows, self._columns),
        }

    def to_csv(self) -> str:
        """Unrounded fractions: the means, then each column's interval and its change."""
        names = [column.name for column in COLUMNS]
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
        notes = _markdown_text(" ".join(self._notes()))
        return "\n\n".join([*map(_markdown_table, self._tables()), notes]) + "\n"

    def to_latex(self) -> str:
        """A `tabular` of the means and one of the changes, for the booktabs package."""
        notes = "\n".join(f"% {text.printable(note)}" for note in self._notes())
        heading = f"% lface study. It needs \\usepackage{{booktabs}}.\n{notes}"
        return "\n\n".join([heading, *map(_latex_table, self._tables())]) + "\n"

    def _tables(self) -> list[Rows]:
        return [self._means(), self._changes()] if len(self.rows) > 1 else [self._means()]

    def _means(self) -> Rows:
        lines = [["Method", "Seeds", *(column.title for column in self._columns)]]
        for row in self.rows:
            means = [_mean(column, row.figures[column.name].value) for column in self._columns]
            lines.append([row.method, str(row.seeds), *means])
        return lines

    def _changes(self) -> Rows:
        lines = [[f"Against {self.rows[0].method}", *(column.title for column in self._columns)]]
        for row in self.rows[1:]:
            changes = [_change(column, row.changes[column.name]) for column in self._columns]
            lines.append([row.method, *changes])
        return lines

    def _notes(self) -> list[str]:
        audit, groups = self._audit, list(self._audit["groups"])
        notes = [
            f"Means over seeds, on {audit['genuine']:,} genuine and {audit['impostor']:,} impostor "
            f"pairs, at an FMR of {round_percent(audit['target_fmr'])}."
        ]
        if groups:
            notes.append(f"STD, Gini and SER are over the EERs of: {some_of(groups, 30)}.")
        else:
            notes.append("No groups were given, so there is no figure of fairness.")
        if len(self.rows) > 1:
            notes.append(
                "Changes are paired, and a rate's are in points. Their 95% intervals allow for "
                "people and seeds, but not for making many comparisons."
            )
        if any(row.seeds == 1 for row in self.rows):
            notes.append("A row with one seed speaks for that model, not for its method.")
        if self.diverged:
            notes.append(f"These methods diverged, and have no row: {', '.join(self.diverged)}.")
        return notes


def _mean(column: Column, value: float | None) -> str:
    patterns = {"rate": "{:.2%}", "ratio": "{:.2f}", "plain": "{:.4f}"}
    return "n/a" if value is None else patterns[column.form].format(value)


def _change(column: Column, change: Estimate) -> str:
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
    return re.sub(r"[\\`*_\[\]<>|$&~]", r"\\\g<0>", text.printable(words))


def _markdown_table(rows: Rows) -> str:
    header, *body = ([_markdown_text(cell) for cell in row] for row in rows)
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *body))


def _latex_table(rows: Rows) -> str:
    escapes = str.maketrans(_LATEX)
    header, *body = (
        " & ".join(text.printable(cell).translate(escapes) for cell in row) + r" \\" for row in rows
    )
    begin = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    lines = [begin, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines)


# MERGED: A study's plot: a panel for each column, and a line for each method.


_WIDTH = 11  # Inches.


def plot_rows(rows: Sequence[Row], columns: Sequence[Column]) -> str:
    """SVG of each paired change from the first row, or of a lone row's own figures."""
    changes = len(rows) > 1
    shown = rows[1:] if changes else rows
    with drawing(1.3 + 0.3 * len(shown), len(columns), _WIDTH, sharey=True) as (panels, svg):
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
