"""A map of the looks: one dot a neighbourhood, near those that it shares faces with."""

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

from lface_tf.evaluation.sections.lookalikes import Lookalikes
from lface_tf.reporting.plots import described, drawing

# The same colours on every page, so that 10 times the target never looks like 80.
_OVER_TARGET = (1, 100)
_COLOURS = "magma_r"


def lookalike_maps(section: Lookalikes, target: float) -> list[Markup]:
    """One coloured by FMR and, if there are genuine pairs, one by FNMR."""
    if section.overlaps is None:
        return []
    from sklearn.manifold import TSNE  # It is slow to load, and most pages have no map.

    layout = TSNE(metric="precomputed", init="random", method="exact", max_iter=400, random_state=0)
    places = layout.fit_transform(1 - section.overlaps)
    fmrs = np.array([own.fmr for own in section.neighbourhoods])
    fnmrs = np.array([own.fnmr for own in section.neighbourhoods])
    ratios = np.clip(fmrs / target, *_OVER_TARGET)
    panels: list[tuple[str, np.ndarray, Normalize, object]] = [
        ("FMR over the target", ratios, LogNorm(*_OVER_TARGET), StrMethodFormatter("{x:g}×"))
    ]
    if section.high_fnmr.known:
        scale = Normalize(0, max(np.nanmax(fnmrs), 0.05))
        panels.append(("FNMR", fnmrs, scale, PercentFormatter(1, 0)))

    maps = []
    for title, values, scale, labels in panels:
        with drawing(3.3) as ([axes], out):
            order = np.argsort(values)
            style = {"cmap": _COLOURS, "norm": scale, "edgecolors": "#666", "linewidths": 0.3}
            dots = axes.scatter(*places[order].T, s=42, c=values[order], **style)  # type: ignore[misc, arg-type]
            bar = axes.figure.colorbar(dots, format=labels)
            bar.solids.set_rasterized(False)  # type: ignore[union-attr]
            axes.set_title(title)
            axes.set_axis_off()
            _number_groups(axes, section, places)
        text = f"A map of {len(values)} neighbourhoods of look-alikes, coloured by their {title}."
        maps.append(described(out.getvalue(), text))
    return maps


def _number_groups(axes: Axes, section: Lookalikes, places: np.ndarray) -> None:
    groups = np.array([own.group or 0 for own in section.neighbourhoods])
    for number in np.unique(groups[groups > 0]):
        x, y = np.median(places[groups == number], axis=0)
        axes.annotate(
            str(number),
            (x, y),
            xytext=(16, 16),
            textcoords="offset points",
            weight="bold",
            bbox={"boxstyle": "circle", "facecolor": "white"},
            arrowprops={"arrowstyle": "-"},
        )
