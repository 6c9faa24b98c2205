"""A comparison as a program gets it, and as tables and a page."""

import json
import math
from pathlib import Path
from typing import Any

from lface_tf.evaluation.as_json import as_json
from lface_tf.evaluation.compare import Compared, FigureChange, OverSeeds
from lface_tf.evaluation.result import COMPARED
from lface_tf.evaluation.sections.requirement import HEADINGS
from lface_tf.evaluation.verdict import Verdict
from lface_tf.formats.table import csv_text
from lface_tf.metrics.catalogue import FMR, UNKNOWN, Figure
from lface_tf.metrics.result import MIN_PEOPLE
from lface_tf.reporting import comparison_words as words
from lface_tf.reporting.pages import render_page
from lface_tf.reporting.tables import Cell
from lface_tf.reporting.text import Rows, paragraphs, printable, table
from lface_tf.storage import replacing_files, stamp, write_text

PAGE = "comparison.html"
# What an operator pays, then the paper's five columns, then the rates at the shared threshold.
_MAIN = (
    "safe_fnmr", "worst_over_target", "eer", "auc", "std", "gini", "ser", "fnmr", "fmr_max_min",
    "fmr_gini", "fmr_mean", "fmr_worst", "spread", "worst_tenth", "rank1", "fnir",
)  # fmt: skip
_PLOTTED = ("safe_fnmr", "worst_over_target", "eer", "fnmr", "gini", "fmr_max_min")


class Comparison:
    """What `lf.compare` returns. A notebook shows it as its page.

    Attributes:
        entries: for each entry's name, the mean over its seeds of each figure.
        verdict: whether every entry is within the tolerance of the baseline, if one was given.
        compared: everything, with the names of the keys of comparison.json.
    """

    def __init__(self, compared: Compared) -> None:
        self.compared = compared
        self.baseline: str = compared.baseline
        self.verdict: Verdict | None = compared.verdict
        self.entries: dict[str, dict[str, float | None]] = {
            name: {metric: as_json(found.mean) for metric, found in entry.metrics.items()}
            for name, entry in compared.entries.items()
        }
        self._metrics = list(compared.entries[self.baseline].metrics)
        self._main = [metric for metric in _MAIN if metric in self._metrics]

    def to_dict(self) -> dict[str, Any]:
        """What comparison.json holds."""
        return dict(json.loads(stamp("comparison", as_json(self.compared))))

    def save(self, folder: str | Path) -> Path:
        """Writes what `lface compare` writes, and returns the page's path."""
        from lface_tf.reporting import plots  # Matplotlib is slow to load.

        plotted = [COMPARED[metric] for metric in _PLOTTED if metric in self._main][:4]
        headings, *rows = self._main_table(list(self.entries))
        headings = [name.removesuffix(" (FMR)") for name in headings]  # As programs read them.
        with replacing_files(Path(folder), "comparison") as draft:
            write_text(draft / "comparison.svg", plots.entries(self.compared.entries, plotted))
            write_text(draft / "comparison.csv", csv_text([headings, *rows]))
            write_text(draft / PAGE, self._repr_html_())
            write_text(draft / "comparison.json", stamp("comparison", self.to_dict()))
        return Path(folder, PAGE)

    def __repr__(self) -> str:
        compared = self.compared
        parts = [table(self._turned_table()), paragraphs(words.sources(compared))]
        for name, changes in compared.differences.items():
            firm = [metric for metric, change in changes.items() if change.robust]
            rows = self._changes(name, [*dict.fromkeys(self._main + firm)])
            parts.append(f"{printable(words.against(compared, name))}:\n{table(rows)}")
            parts.append(paragraphs(words.for_users(compared, name)))
        parts.append(paragraphs([*words.findings(compared), *words.cautions(compared)]))
        if self.verdict:
            parts.append(paragraphs([f"Verdict: {self.verdict}.", *words.reasons(compared)]))
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        compared = self.compared
        # A rate that the tolerance judges has its interval there, and one is enough.
        judged = ("eer", "fnmr") if self.verdict else ()
        listed = [metric for metric in self._metrics if metric not in judged]
        return render_page(
            "comparison.html",
            title="Comparison of face models",
            provenance=compared.provenance,
            compared=compared,
            heading=HEADINGS[self.verdict] if self.verdict else "",
            say=words,
            main=self._turned_table(),
            checks={name: self._checks(name) for name in compared.differences if self.verdict},
            changes={name: self._changes(name, listed) for name in compared.differences},
            figures=[COMPARED[metric] for metric in self._metrics],
        )

    def _main_table(self, names: list[str]) -> Rows:
        """Each entry's mean over seeds, ± their standard deviation."""
        rows = [["Method", "Seeds", *(COMPARED[metric].name for metric in self._main)]]
        for name, entry in zip(names, self.compared.entries.values(), strict=True):
            cells = [_mean(COMPARED[metric], entry.metrics[metric]) for metric in self._main]
            rows.append([name, str(len(entry.folders)), *cells])
        return rows

    def _turned_table(self) -> Rows:
        rows = self._main_table([entry.shown_as for entry in self.compared.entries.values()])
        return [list(column) for column in zip(*rows, strict=True)]

    def _changes(self, name: str, metrics: list[str]) -> Rows:
        few = 0 < (self.compared.people or 0) < MIN_PEOPLE
        rows = [["Figure", "Change", "95% interval", "Verdict"]]
        for metric in metrics:
            figure, change = COMPARED[metric], self.compared.differences[name][metric]
            rows.append([figure.name, *_change_cells(figure, change, few)])
        return rows

    def _checks(self, name: str) -> list[list[str | Cell]]:
        assert self.compared.requirement
        rows: list[list[str | Cell]] = [
            ["Rate", "Verdict", "Before", "After", "Change, in points", "95% interval"]
        ]
        for check in self.compared.requirement.checks[name]:
            rows.append(
                [
                    words.label(check),
                    Cell(check.verdict, style=check.verdict),
                    FMR.format(check.baseline),
                    FMR.format(check.value),
                    words.points(check.change),
                    " to ".join(dict.fromkeys(map(words.points, check.interval))),
                ]
            )
        return rows


def _mean(figure: Figure, found: OverSeeds) -> str:
    mean = figure.format(found.mean)
    return mean if math.isnan(found.seed_std) else f"{mean} ± {figure.format(found.seed_std)}"


def _change_cells(figure: Figure, change: FigureChange, few_people: bool) -> list[str]:
    def written(value: float) -> str:
        if figure.form == "rate" or not math.isfinite(value):
            return words.points(value)
        return f"×{value:.3g}" if figure.form == "ratio" else f"{value:+.5f}"

    amount, (low, high) = written(change.estimate), change.interval
    if figure.form == "rate" and math.isfinite(change.estimate):
        amount += " points"
    verdict, interval = change.verdict, f"{written(low)} to {written(high)}"
    # Where no draw of the people differs, [0, 0] would claim a certainty that they cannot give.
    if not low < high:
        interval, verdict = UNKNOWN, "cannot tell" if few_people else verdict
    if verdict in ("better", "worse") and not change.robust:
        verdict += " (weak evidence)"
    return [amount, interval, verdict]
