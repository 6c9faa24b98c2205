"""A study's table, as a program gets it and as text, CSV, Markdown and LaTeX."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lface_tf import text
from lface_tf.errors import some_of
from lface_tf.formats.table import csv_text
from lface_tf.studies.rows import COLUMNS, Column, Estimate, Row, read_row
from lface_tf.text import Rows, round_percent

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
        from lface_tf.studies.plot import plot_rows  # Matplotlib is slow to load.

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
