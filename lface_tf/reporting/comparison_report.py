"""A comparison as tables, a plot and a page."""

from pathlib import Path
from typing import Any

from markupsafe import Markup

from lface_tf.evaluation.compare import NO_DIFFERENCE
from lface_tf.formats.table import csv_text
from lface_tf.reporting import plots
from lface_tf.reporting.report import render_page
from lface_tf.reporting.wording import number
from lface_tf.storage import stamp, write_text

# The paper's five columns, then the rates at the shared threshold.
MAIN = {
    "eer": "EER", "auc": "AUC", "std": "STD", "gini": "Gini", "ser": "SER",
    "fnmr": "FNMR", "fmr_max_min": "FMR max/min", "fmr_gini": "FMR Gini",
    "fmr_mean": "Mean FMR", "fmr_worst": "Worst FMR",
}  # fmt: skip
Rows = list[list[str]]


def _shown(comparison: dict[str, Any]) -> list[str]:
    return [m for m in MAIN if m in comparison["entries"][comparison["baseline"]]["metrics"]]


def main_table(comparison: dict[str, Any]) -> Rows:
    """Each entry's mean over seeds, ± their standard deviation."""
    rows = [["Method", "Seeds", *(MAIN[metric] for metric in _shown(comparison))]]
    for name, entry in comparison["entries"].items():
        rows.append([name, str(len(entry["folders"]))])
        for metric in _shown(comparison):
            mean, spread = (entry["metrics"][metric][key] for key in ("mean", "seed_std"))
            text = number(metric, mean)
            rows[-1].append(text if spread is None else f"{text} ± {number(metric, spread)}")
    return rows


def difference_table(comparison: dict[str, Any], name: str, *, every: bool = False) -> Rows:
    rows = [["Metric", "Change", "95% interval", "Verdict"]]
    differences = comparison["differences"][name]
    for metric in differences if every else _shown(comparison):
        found = differences[metric]
        form = "×{:.3g}" if found["kind"] == "ratio" else "{:+.5f}"
        change, low, high = (
            "n/a" if value is None else form.format(value)
            for value in (found["estimate"], *found["interval"])
        )
        weak = found["verdict"] in ("better", "worse") and not found["robust"]
        verdict = found["verdict"] + " (weak evidence)" * weak
        rows.append([MAIN.get(metric, metric), change, f"{low} to {high}", verdict])
    return rows


def finding(comparison: dict[str, Any]) -> list[str]:
    if not comparison["replicates"]:
        return ["An evaluation has no replicates, so no difference can be judged. Use --bootstrap."]
    said = []
    for name, differences in comparison["differences"].items():
        claims = []
        for verdict in ("better", "worse"):
            found = [m for m, d in differences.items() if d["verdict"] == verdict and d["robust"]]
            claims += [f"{verdict} on {', '.join(MAIN.get(m, m) for m in found)}"] * bool(found)
        said.append(
            f"{name} against {comparison['baseline']}: {'; '.join(claims) or NO_DIFFERENCE}."
        )
    said.append(
        f"That allows for making {comparison['tests']} tests at once. A difference that holds "
        "only when taken alone is marked as weak evidence."
    )
    if any(len(entry["folders"]) == 1 for entry in comparison["entries"].values()):
        said.append("An entry with one seed speaks for that model, not for its training method.")
    return said


def _plot(comparison: dict[str, Any]) -> str:
    metrics = [m for m in _shown(comparison) if m in ("eer", "gini", "fnmr", "fmr_max_min")]
    entries = comparison["entries"]
    with plots.drawing(1 + 0.3 * len(entries), len(metrics), sharey=True) as (panels, out):
        for axes, metric in zip(panels, metrics, strict=True):
            for row, entry in enumerate(entries.values()):
                summary = entry["metrics"][metric]
                seeds = [value for value in summary["seeds"] if value is not None]
                axes.plot(seeds, [row + 0.22] * len(seeds), ".", color=plots.GREY)
                if None not in summary["interval"]:
                    axes.hlines(row, *summary["interval"], color=plots.BLUE, linewidth=1.2)
                if summary["mean"] is not None:
                    axes.plot(summary["mean"], row, "o", color=plots.BLUE, markersize=5)
            axes.set_title(MAIN[metric])
            axes.locator_params(axis="x", nbins=4)
        panels[0].set_yticks(range(len(entries)), map(plots.label, entries))
        panels[0].set_ylim(len(entries) - 0.5, -0.5)
    return out.getvalue()


def write_comparison(folder: Path, comparison: dict[str, Any]) -> None:
    plot, table = _plot(comparison), main_table(comparison)
    tables = [("Mean ± standard deviation over seeds", table)] + [
        (f"{name} against {comparison['baseline']}", difference_table(comparison, name, every=True))
        for name in comparison["differences"]
    ]
    page = render_page(
        "comparison.html",
        title="Comparison of face models",
        finding=finding(comparison),
        tables=tables,
        plot=Markup(plot),
    )
    write_text(folder / "comparison.svg", plot)
    write_text(folder / "comparison.csv", csv_text(table))
    write_text(folder / "comparison.html", page)
    write_text(folder / "comparison.json", stamp("comparison", comparison))
