"""A study's plot: a panel for each column, and a line for each method."""

from collections.abc import Sequence

from matplotlib.ticker import MaxNLocator

from lface_tf.audit.plots import BLUE, GREY, drawing
from lface_tf.studies.rows import Column, Row
from lface_tf.text import printable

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
