"""The report's figures, as SVG to place in the page."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from lface_tf.evaluation.results import get
from lface_tf.metrics.audit import Audit

BLUE, GREY = "#0b5cad", "#9aa3ad"
_HIGHLIGHTS = ("#d55e00", "#e69f00", "#cc79a7", "#56b4e9", "#009e73")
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


def by_fmr(result: dict[str, Any], family: str) -> list[str]:
    """The names, from the most falsely matched down."""
    return sorted(result[family], key=lambda name: -(result[family][name]["fmr"] or 0))


def det_curves(result: dict[str, Any], audit: Audit, family: str) -> str:
    """The four most and the one least falsely matched are named; any others are grey."""
    names = [n for n in by_fmr(result, family) if result[family][n]["eer"] is not None]
    colours = dict(zip(dict.fromkeys(names[:4] + names[-1:]), _HIGHLIGHTS, strict=False))
    curves = [((family, name), name, colours.get(name)) for name in names[::-1]]
    with drawing(4.6, 1) as ([axes], out):
        lines = {}
        # A logarithmic axis has no zero, so a rate below its floor is drawn on the floor.
        floors = min(result["target_fmr"] / 10, 1e-3), min(0.5 / result["genuine"] ** 0.75, 0.01)
        for key, name, colour in [*curves, ((), "everyone", "black")]:
            fmr, fnmr = np.maximum(audit.counts[key].det, 1e-9)
            style: Any = {"color": colour or "#d5d9de", "zorder": 3 if colour else 2}
            (line,) = axes.plot(fmr, fnmr, linewidth=1.8 if colour else 0.8, **style)
            point = np.maximum([get(result, (*key, rate)) for rate in ("fmr", "fnmr")], floors)
            axes.plot(*point, "o", markersize=6 if colour else 3, clip_on=False, **style)
            if colour:
                lines[line] = label(name)
        _rate_axis(axes, "x", log=True)
        _rate_axis(axes, "y", log=True)
        axes.set(xlabel="False match rate", ylabel="False non-match rate")
        axes.set(xlim=(floors[0], 1), ylim=(floors[1], 1))
        axes.legend(
            [*lines][::-1], [*lines.values()][::-1], loc="upper left", bbox_to_anchor=(1, 1)
        )
    return out.getvalue()


def group_rates(result: dict[str, Any], family: str) -> str:
    names = by_fmr(result, family)
    titles = {"fmr": "False match rate", "fnmr": "False non-match rate", "eer": "Equal error rate"}
    with drawing(0.9 + 0.22 * max(len(names), 3), 3, sharey=True) as (panels, out):
        for axes, (rate, title) in zip(panels, titles.items(), strict=True):
            values = [result[family][name][rate] for name in names]
            known = [value for value in values if value] or [1]
            log = rate == "fmr" and 20 * min(known) < max(known)
            floor = min(known) / 3 if log else 0
            for row, (name, value) in enumerate(zip(names, values, strict=True)):
                ends = get(result["intervals"], (family, name, rate))
                if ends:
                    axes.hlines(row, max(ends[0], floor), ends[1], color=BLUE, linewidth=1.2)
                if value is not None:
                    fill = "white" if result[family][name]["marks"] else BLUE
                    axes.plot(
                        max(value, floor), row, "o", color=BLUE, markerfacecolor=fill, markersize=5
                    )
            axes.axvline(result[rate], color=GREY, linestyle="--", linewidth=1)
            _rate_axis(axes, "x", log=log)
            if not log:
                axes.locator_params(axis="x", nbins=4)
            axes.set_title(title)
            axes.tick_params(axis="x", labeltop=len(names) > 30)
        panels[0].set_yticks(range(len(names)), map(label, names))
        panels[0].set_ylim(len(names) - 0.5, -0.5)
    return out.getvalue()


def person_spread(rates: dict[str, np.ndarray], result: dict[str, Any]) -> str:
    shares = np.linspace(0, 1, 401)
    with drawing(3, 2) as (panels, out):
        for axes, (rate, values) in zip(panels, rates.items(), strict=True):
            axes.plot(shares, np.nanquantile(values, shares, method="nearest"), color=BLUE)
            axes.axhline(result[rate], color=GREY, linestyle="--", linewidth=1)
            _rate_axis(axes, "x", log=False)
            _rate_axis(axes, "y", log=False)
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
