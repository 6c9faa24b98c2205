"""The report's figures, as SVG to place in the page."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullFormatter

from lface_tf.evaluation.figures import Figures, can_judge, get
from lface_tf.metrics import catalogue
from lface_tf.reporting.summary import by_fmr

BLUE, GREY = "#0b5cad", "#9aa3ad"
_LINES = [
    {"color": colour, "linestyle": dashes}
    for dashes in ("-", "--", ":", "-.")
    for colour in ("#d55e00", "#e69f00", "#cc79a7", "#56b4e9", "#009e73", "#0072b2", "#8c6d31")
]
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "lface",
    "text.parse_math": False,  # A group's name is never a formula.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e6e9ec",
    "axes.axisbelow": True,
}
_PERCENT = FuncFormatter(
    lambda value, _: f"{np.format_float_positional(100 * value, 6, trim='-')}%"
)


@contextlib.contextmanager
def drawing(height: float, panels: int, **options: Any) -> Iterator[tuple[list[Axes], io.StringIO]]:
    """A row of axes, and the buffer that holds their SVG once the block ends."""
    out, document = io.StringIO(), io.StringIO()
    # The browser draws the text, so glyphs that Matplotlib's own font lacks are no loss.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        figure = Figure((9.5, height), layout="constrained")
        yield list(figure.subplots(1, panels, squeeze=False, **options)[0]), out
        blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(document, format="svg", metadata=blank)
    out.write("<svg" + document.getvalue().partition("<svg")[2])


def label(name: str) -> str:
    name = "".join(character if character.isprintable() else " " for character in name)
    return name if len(name) <= 32 else f"{name[:31]}…"


def _rate_axis(axes: Axes, which: str, *, log: bool) -> None:
    if log:
        axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    axis.set_major_formatter(_PERCENT)
    axis.set_minor_formatter(NullFormatter())


def _from_zero(axes: Axes, which: str) -> None:
    """No rate is below 0 or above 1, however few values there are to scale the axis by."""
    high = (axes.dataLim.x1 if which == "x" else axes.dataLim.y1) * 1.05
    axes.set(**{f"{which}lim": (0, min(high, 1) if high > 0 else 0.01)})
    for line in axes.lines:
        line.set_clip_on(False)


def det_curves(figures: Figures, det: Mapping[catalogue.Key, np.ndarray], family: str) -> str:
    """The legend accounts for every group. Past the line styles, the best served are grey."""
    names = by_fmr(figures, family)
    curves: list[tuple[catalogue.Key, str, dict[str, Any]]] = [((), "everyone", {"color": "black"})]
    curves += [((family, name), name, style) for name, style in zip(names, _LINES, strict=False)]
    rest, faint = names[len(_LINES) :], {"color": "#d5d9de", "linewidth": 0.8, "zorder": 1}
    with drawing(4.6, 1) as ([axes], out):
        # A logarithmic axis has no zero, so a rate below its floor is drawn on the floor.
        floors = (
            min(figures["target_fmr"] / 10, 1e-3),
            min(0.5 / figures["genuine"] ** 0.75, 0.01),
        )
        legend = {}
        for key, name, style in [*curves, *(((family, name), "", faint) for name in rest)]:
            part = get(figures, key)
            if part["eer"] is not None:
                axes.plot(*np.maximum(det[key], 1e-9), **style)
                point = np.maximum([part["fmr"], part["fnmr"]], floors)
                axes.plot(*point, marker="o", markersize=6 if name else 3, clip_on=False, **style)
            # The space keeps a name that starts with an underscore, which Matplotlib would hide.
            text = " " * name.startswith("_") + label(name) + " (no curve)" * (part["eer"] is None)
            if name:
                legend[Line2D([], [], **style)] = text
        if rest:
            legend[Line2D([], [], **faint)] = f"{len(rest)} more"  # type: ignore[arg-type]
        _rate_axis(axes, "x", log=True)
        _rate_axis(axes, "y", log=True)
        axes.set(xlabel="False match rate", ylabel="False non-match rate")
        axes.set(xlim=(floors[0], 1), ylim=(floors[1], 1))
        place: Any = {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": 1 + len(legend) // 20}
        axes.legend([*legend], [*legend.values()], **place)
    return out.getvalue()


def group_rates(figures: Figures, family: str) -> str:
    names = by_fmr(figures, family)
    titles = {"fmr": "False match rate", "fnmr": "False non-match rate", "eer": "Equal error rate"}
    with drawing(0.9 + 0.22 * max(len(names), 3), 3, sharey=True) as (panels, out):
        for axes, (rate, title) in zip(panels, titles.items(), strict=True):
            values = [figures[family][name][rate] for name in names]
            known = [value for value in values if value] or [1]
            log = rate == "fmr" and 20 * min(known) < max(known)
            floor = min(known) / 3 if log else 0
            for row, (name, value) in enumerate(zip(names, values, strict=True)):
                ends = get(figures["intervals"], (family, name, rate))
                if ends:
                    axes.hlines(row, max(ends[0], floor), ends[1], color=BLUE, linewidth=1.2)
                if value is not None:
                    fill = BLUE if can_judge(figures[family][name], rate) else "white"
                    axes.plot(
                        max(value, floor), row, "o", color=BLUE, markerfacecolor=fill, markersize=5
                    )
            axes.axvline(figures[rate], color=GREY, linestyle="--", linewidth=1)
            _rate_axis(axes, "x", log=log)
            if not log:
                axes.locator_params(axis="x", nbins=4)
                _from_zero(axes, "x")
            axes.set_title(title)
            axes.tick_params(axis="x", labeltop=len(names) > 30)
        panels[0].set_yticks(range(len(names)), map(label, names))
        panels[0].set_ylim(len(names) - 0.5, -0.5)
    return out.getvalue()


def person_spread(rates: dict[str, np.ndarray], figures: Figures) -> str:
    shares = np.linspace(0, 1, 401)
    with drawing(3, 2) as (panels, out):
        for axes, (rate, values) in zip(panels, rates.items(), strict=True):
            axes.plot(shares, np.nanquantile(values, shares, method="nearest"), color=BLUE)
            axes.axhline(figures[rate], color=GREY, linestyle="--", linewidth=1)
            _rate_axis(axes, "x", log=False)
            _rate_axis(axes, "y", log=False)
            _from_zero(axes, "y")
            axes.set_xlim(0, 1)
            axes.set(
                xlabel="People, from best served to worst", title=f"Each person's {rate.upper()}"
            )
    return out.getvalue()


def favoritism_bands(epochs: np.ndarray, columns: dict[str, np.ndarray]) -> str:
    """Each column's median over classes by epoch, within its middle 50% and 90%."""
    steps = np.unique(epochs)
    with drawing(3, len(columns)) as (panels, out):
        for axes, (name, values) in zip(panels, columns.items(), strict=True):
            levels = (0.05, 0.25, 0.5, 0.75, 0.95)
            bands = np.transpose([np.quantile(values[epochs == step], levels) for step in steps])
            for low, high in ((0, 4), (1, 3)):
                axes.fill_between(steps, bands[low], bands[high], color=BLUE, alpha=0.18, lw=0)
            axes.plot(steps, bands[2], ".-", color=BLUE)
            axes.set(xlabel="Epoch", title=name)
            axes.locator_params(axis="x", integer=True)
    return out.getvalue()


def entries(compared: Figures, shown: Sequence[catalogue.Figure]) -> str:
    """A panel for each figure of a comparison, with a row for each entry."""
    with drawing(1 + 0.3 * len(compared), len(shown), sharey=True) as (panels, out):
        for axes, figure in zip(panels, shown, strict=True):
            for row, entry in enumerate(compared.values()):
                summary = entry["metrics"][figure.compared_as]
                seeds = [value for value in summary["seeds"] if value is not None]
                axes.plot(seeds, [row + 0.22] * len(seeds), ".", color=GREY)
                if None not in summary["interval"]:
                    axes.hlines(row, *summary["interval"], color=BLUE, linewidth=1.2)
                if summary["mean"] is not None:
                    axes.plot(summary["mean"], row, "o", color=BLUE, markersize=5)
            axes.set_title(figure.name)
            axes.locator_params(axis="x", nbins=4)
            if figure.form == "rate":
                _rate_axis(axes, "x", log=False)
                _from_zero(axes, "x")
        panels[0].set_yticks(range(len(compared)), map(label, compared))
        panels[0].set_ylim(len(compared) - 0.5, -0.5)
    return out.getvalue()
