"""A comparison as a program gets it, and as tables, words and a page."""

import functools
import json
from pathlib import Path
from typing import Any

from markupsafe import Markup

from lface_tf.evaluation.figures import MIN_PEOPLE, Figures
from lface_tf.evaluation.verdict import Verdict
from lface_tf.formats.table import csv_text
from lface_tf.metrics.catalogue import COMPARED, MISSED, figure_at, percent, round_percent
from lface_tf.metrics.difference import NO_DIFFERENCE
from lface_tf.reporting import decision
from lface_tf.reporting.formatting import counted, people
from lface_tf.reporting.pages import render_page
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
    """

    def __init__(self, figures: Figures) -> None:
        self._figures = figures
        self.baseline: str = figures["baseline"]
        self.verdict: Verdict | None = figures.get("verdict")
        self.entries: dict[str, dict[str, float | None]] = {
            name: {metric: found["mean"] for metric, found in entry["metrics"].items()}
            for name, entry in figures["entries"].items()
        }

    def to_dict(self) -> dict[str, Any]:
        """What comparison.json holds."""
        return dict(json.loads(stamp("comparison", self._figures)))

    def save(self, folder: str | Path) -> Path:
        """Writes what `lface compare` writes, and returns the page's path."""
        with replacing_files(Path(folder), "comparison") as draft:
            write_text(draft / "comparison.svg", self._plot)
            write_text(draft / "comparison.csv", csv_text(_main_table(self._figures)))
            write_text(draft / PAGE, self._repr_html_())
            write_text(draft / "comparison.json", stamp("comparison", self._figures))
        return Path(folder, PAGE)

    def __repr__(self) -> str:
        figures = self._figures
        parts = [table(_turned(_main_table(figures))), paragraphs(_sources(figures))]
        for name, differences in figures["differences"].items():
            heading = printable(f"{name} against {self.baseline}:")
            firm = [metric for metric, found in differences.items() if found["robust"]]
            rows = _difference_table(figures, name, [*dict.fromkeys(_shown(figures) + firm)])
            parts.append(f"{heading}\n{table(rows)}")
        parts.append(paragraphs(_finding(figures)))
        if self.verdict:
            parts.append(paragraphs([f"Verdict: {self.verdict}.", *_verdict(figures)]))
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        figures = self._figures
        metrics = figures["entries"][self.baseline]["metrics"]
        tables = []
        for name in figures["differences"]:
            if self.verdict:
                tables.append((f"{name}: each rate against the tolerance", _checks(figures, name)))
            rows = _difference_table(figures, name, list(metrics))
            tables.append((f"{name} against {self.baseline}", rows))
        return render_page(
            "comparison.html",
            title="Comparison of face models",
            verdict=self.verdict,
            heading=decision.HEADINGS.get(self.verdict or ""),
            reasons=_verdict(figures) if self.verdict else [],
            finding=_finding(figures),
            main=_turned(_main_table(figures)),
            sources=_sources(figures),
            tables=tables,
            plot=Markup(self._plot),
            figures=[COMPARED[metric] for metric in metrics],
        )

    @functools.cached_property
    def _plot(self) -> str:
        from lface_tf.reporting import plots  # Matplotlib is slow to load.

        metrics = [metric for metric in _PLOTTED if metric in _shown(self._figures)]
        return plots.entries(self._figures["entries"], [COMPARED[m] for m in metrics[:4]])


def _shown(figures: Figures) -> list[str]:
    return [m for m in _MAIN if m in figures["entries"][figures["baseline"]]["metrics"]]


def _turned(rows: Rows) -> Rows:
    return [list(column) for column in zip(*rows, strict=True)]


def _main_table(figures: Figures) -> Rows:
    """Each entry's mean over seeds, ± their standard deviation."""
    rows = [["Method", "Seeds", *(COMPARED[metric].name for metric in _shown(figures))]]
    for name, entry in figures["entries"].items():
        rows.append([name, str(len(entry["folders"]))])
        for metric in _shown(figures):
            mean, spread = (entry["metrics"][metric][key] for key in ("mean", "seed_std"))
            show = COMPARED[metric].format
            rows[-1].append(show(mean) if spread is None else f"{show(mean)} ± {show(spread)}")
    return rows


def _sources(figures: Figures) -> list[str]:
    folders = {name: entry["folders"] for name, entry in figures["entries"].items()}
    return [f"{name} is {', '.join(own)}." for name, own in folders.items() if own != [name]]


def _points(change: float | None) -> str:
    """A change of a rate, in percentage points."""
    return "n/a" if change is None else "+-"[change < 0] + percent(abs(change))[:-1]


def _difference_table(figures: Figures, name: str, metrics: list[str]) -> Rows:
    rows = [["Figure", "Change", "95% interval", "Verdict"]]
    for metric in metrics:
        found, form = figures["differences"][name][metric], COMPARED[metric].form
        pattern = "×{:.3g}" if form == "ratio" else "{:+.5f}"
        change, low, high = (
            _points(value) if value is None or form == "rate" else pattern.format(value)
            for value in (found["estimate"], *found["interval"])
        )
        change += " points" * (form == "rate" and found["estimate"] is not None)
        weak = found["verdict"] in ("better", "worse") and not found["robust"]
        verdict = found["verdict"] + " (weak evidence)" * weak
        ends = "" if found["p"] is None else f"{low} to {high}"
        rows.append([COMPARED[metric].name, change, ends, verdict])
    return rows


def _finding(figures: Figures) -> list[str]:
    said = []
    if figures[MISSED]:
        missed = (f"{name} {sum(own['no_face']):,}" for name, own in figures["entries"].items())
        said.append(
            f"The models found no face in different photos ({', '.join(missed)}). Each genuine "
            "pair with such a photo counts as refused by the model that missed it."
        )
    if not figures["replicates"]:
        return [
            *said,
            "An evaluation has no replicates, so no difference can be judged. Use --bootstrap.",
        ]
    alike = False
    for name, differences in figures["differences"].items():
        claims = []
        for verdict in ("better", "worse"):
            found = [m for m, d in differences.items() if d["verdict"] == verdict and d["robust"]]
            claims += [f"{verdict} on {', '.join(COMPARED[m].name for m in found)}"] * bool(found)
        said.append(f"{name} against {figures['baseline']}: {'; '.join(claims) or NO_DIFFERENCE}.")
        alike |= not claims
    if "verdict" not in figures:
        among = f" among {people(figures['people'])}" if figures["people"] else ""
        said.append(
            f"Finding no difference{among} does not show that there is none. " * alike
            + "To ask whether one model may replace another, give --tolerance."
        )
    if 0 < (figures["people"] or 0) < MIN_PEOPLE:
        said.append(f"With only {people(figures['people'])}, the intervals themselves are rough.")
    said.append(
        f"The differences allow for making {figures['tests']} tests at once. One that holds only "
        "when taken alone is marked as weak evidence."
    )
    if not figures["paired"]:
        said.append(
            "An evaluation from an earlier version was resampled over other people, so the "
            "intervals are wider than they need be. Evaluate it again."
        )
    if any(len(entry["folders"]) == 1 for entry in figures["entries"].values()):
        said.append("An entry with one seed speaks for that model, not for its training method.")
    return said


def _verdict(figures: Figures) -> list[str]:
    asked = figures["requirement"]
    limit, own = (round_percent(asked[key])[:-1] for key in ("tolerance", "fmr_tolerance"))
    said = [
        f"Required: no overall rate and no group's is worse than {figures['baseline']}'s by more "
        f"than {limit} percentage point{'s' * (limit != '1')}"
        f"{f', or {own} for an FMR' * (own != limit)}, with each model at its threshold for an FMR "
        f"of {round_percent(figures['target_fmr'])}."
    ]
    for name, verdict in asked["verdicts"].items():
        checks, more = decision.deciding(asked["checks"][name], verdict)
        said.append(" ".join([f"{name}: {verdict}.", *map(_reason, checks), more]).strip())
    return said


def _reason(check: Figures) -> str:
    subject, (low, high) = decision.subject_of(check), check["interval"]
    if high is None:
        return f"{subject} has too little data, or no replicates, for an interval."
    rates = f"goes from {percent(check['baseline'])} to {percent(check['value'])}"
    if check["verdict"] == "fails":
        return f"{subject} {rates}, a rise of at least {_points(low)[1:]} points."
    return (
        f"{subject} {rates}, but {counted(check['people'], 'person leaves', 'people leave')} room "
        f"for a rise of {_points(high)[1:]} points."
    )


def _checks(figures: Figures, name: str) -> Rows:
    rows = [["Rate", "Verdict", figures["baseline"], name, "Change, in points", "95% interval"]]
    for check in figures["requirement"]["checks"][name]:
        rates = map(figure_at((check["rate"],)).format, (check["baseline"], check["value"]))
        ends = " to ".join(map(_points, check["interval"]))
        rows.append(
            [decision.label(check), check["verdict"], *rates, _points(check["change"]), ends]
        )
    return rows
