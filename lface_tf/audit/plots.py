"""The plots that Matplotlib draws, as SVG. One for a page is narrow enough for a phone."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from lface_tf.audit.figures import SUMMARIES
from lface_tf.audit.page import short_labels

BLUE, GREY = "#0b5cad", "#9aa3ad"
PANEL_WIDTH = 4.2
_LONGEST_LABEL = 32
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "lface",
    "text.parse_math": False,  # A name is never a formula.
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
def drawing(
    height: float, panels: int = 1, width: float = PANEL_WIDTH, **options: Any
) -> Iterator[tuple[list[Axes], io.StringIO]]:
    """A row of axes, and the buffer that holds their SVG once the block ends."""
    out, document = io.StringIO(), io.StringIO()
    # The browser draws the text, so glyphs that Matplotlib's own font lacks are no loss.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        figure = Figure((width, height), layout="constrained")
        yield list(figure.subplots(1, panels, squeeze=False, **options)[0]), out
        blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(document, format="svg", metadata=blank)
    out.write("<svg" + document.getvalue().partition("<svg")[2])


def described(svg: str, text: str) -> Markup:
    """For a page, with what the plot shows in words. Matplotlib has escaped its own text."""
    return Markup('<svg role="img" aria-label="{}"').format(text) + Markup(svg.removeprefix("<svg"))


def rate_axis(axes: Axes, which: str) -> None:
    axis = axes.xaxis if which == "x" else axes.yaxis
    axis.set_major_formatter(_PERCENT)
    axis.set_minor_formatter(NullFormatter())


def _from_zero(axes: Axes, which: str) -> None:
    """No rate is below 0 or above 1, however few values there are to scale the axis by."""
    high = (axes.dataLim.x1 if which == "x" else axes.dataLim.y1) * 1.05
    axes.set(**{f"{which}lim": (0, min(high, 1) if high > 0 else 0.01)})
    for line in axes.lines:
        line.set_clip_on(False)


def favoritism_plots(file: Path) -> list[str]:
    """f_c and d_c over the epochs, from a run's favoritism.csv."""
    epochs, f_c, d_c = np.loadtxt(
        file, delimiter=",", skiprows=1, usecols=(0, 4, 5), unpack=True, quotechar='"',
        comments=None, encoding="utf-8",
    )  # fmt: skip
    return [favoritism_bands("f_c", epochs, f_c), favoritism_bands("d_c", epochs, d_c)]


def favoritism_bands(name: str, epochs: np.ndarray, values: np.ndarray) -> Markup:
    """The median over classes by epoch, within their middle 50% and 90%."""
    steps, levels = np.unique(epochs), (0.05, 0.25, 0.5, 0.75, 0.95)
    bands = np.transpose([np.quantile(values[epochs == step], levels) for step in steps])
    with drawing(2.4) as ([axes], out):
        for low, high in ((0, 4), (1, 3)):
            axes.fill_between(steps, bands[low], bands[high], color=BLUE, alpha=0.18, lw=0)
        axes.plot(steps, bands[2], ".-", color=BLUE)
        axes.set(xlabel="Epoch", title=name)
        axes.locator_params(axis="x", integer=True)
    low, _, median, _, high = bands[:, -1]
    text = f"{name} by epoch. In the last it is {median:.2f}, and {low:.2f} to {high:.2f} for 90%."
    return described(out.getvalue(), text)


def entries(compared: Mapping[str, Mapping[str, Any]], shown: Sequence[str]) -> str:
    """comparison.svg: a panel for each figure, with a row for each entry."""
    with drawing(1 + 0.3 * len(compared), len(shown), 9.5, sharey=True) as (panels, out):
        for axes, metric in zip(panels, shown, strict=True):
            figure = SUMMARIES[metric]
            for row, entry in enumerate(compared.values()):
                summary = entry[metric]
                seeds = [value for value in summary["seeds"] if np.isfinite(value)]
                axes.plot(seeds, [row + 0.22] * len(seeds), ".", color=GREY)
                if np.isfinite(summary["interval"]).all():
                    axes.hlines(row, *summary["interval"], color=BLUE, linewidth=1.2)
                if np.isfinite(summary["mean"]):
                    axes.plot(summary["mean"], row, "o", color=BLUE, markersize=5)
            axes.set_title(figure.name)
            axes.locator_params(axis="x", nbins=4)
            if figure.form == "rate":
                rate_axis(axes, "x")
                _from_zero(axes, "x")
        panels[0].set_yticks(range(len(compared)), short_labels(list(compared), _LONGEST_LABEL))
        panels[0].set_ylim(len(compared) - 0.5, -0.5)
    return out.getvalue()
