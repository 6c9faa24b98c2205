"""What every page shares, and the plots. A page is one file, with no script and nothing to fetch.

A page extends `page.html`. It opens with the macro `answer` of `parts.html`, and puts whatever a
reviewer would skip into the macro `fold`.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import io
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2
import numpy as np
from markupsafe import Markup, escape
from PIL import Image, ImageOps

from lface_tf import text
from lface_tf.errors import SETTING, LfaceError
from lface_tf.formats.images import BadImage, decode, read_file
from lface_tf.metrics.figures import SUMMARIES
from lface_tf.models.model import LoadedModel

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MARKED = re.compile(r"“(?P<name>[^”]*)”|`(?P<code>[^`]+)`")
BLUE, GREY = "#0b5cad", "#9aa3ad"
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


class Cell(NamedTuple):
    """A cell of a table: its text, smaller lines under it, and a class of page.css."""

    text: str
    note: str = ""
    mark: str = ""
    style: str = ""


class Dot(NamedTuple):
    """A rate in the plot of groups. `style` is "", "thin" or "before"."""

    value: float
    low: float = math.nan
    high: float = math.nan
    style: str = ""


class LogScale(NamedTuple):
    """From one power of ten to another. What is below it, such as zero, is at its start."""

    first: int
    last: int

    @classmethod
    def covering(cls, rates: Iterable[float]) -> LogScale:
        powers = [math.log10(rate) for rate in rates if 0 < rate < math.inf] or [-1]
        return cls(math.ceil(min(powers)) - 1, math.ceil(max(powers)))

    def place(self, rate: float) -> float:
        """As a share of its length."""
        share = (math.log10(rate) - self.first) / (self.last - self.first) if rate > 0 else 0
        return min(max(share, 0), 1)

    def ticks(self) -> list[float]:
        return [10.0**power for power in range(self.first, self.last + 1)]


def render_page(template: str, **content: Any) -> str:
    """`content` has the `title`, and may have a `provenance` for the foot."""
    return _pages().get_template(template).render({"provenance": None, **content})


def prose(sentence: str) -> Markup:
    """A sentence as HTML. A quoted name keeps its own direction, and a setting becomes its flag."""
    parts, end = list[str](), 0
    for found in _MARKED.finditer(sentence):
        parts.append(sentence[end : found.start()])
        end = found.end()
        if found["code"]:
            dashes = "--" if SETTING.fullmatch(found[0]) else ""
            parts.append(Markup("<code>{}{}</code>").format(dashes, found["code"]))
        else:
            parts.append(Markup("“<bdi>{}</bdi>”").format(found["name"]))
    return Markup().join(map(escape, [*parts, sentence[end:]]))


def short_labels(names: list[str], longest: int = 22) -> list[str]:
    """A long name loses its middle. If two are then alike, all are numbered."""
    labels = []
    for name in names:
        name = "".join(character if character.isprintable() else " " for character in name)
        labels.append(name if len(name) <= longest else f"{name[: longest - 7]}…{name[-6:]}")
    if len(set(labels)) < len(labels):
        return [f"{number}: {label}" for number, label in enumerate(labels, 1)]
    return labels


def _scale_of(rows: list[list[Dot]], mark: float | None) -> LogScale:
    rates = [rate for dots in rows for dot in dots for rate in (dot.value, dot.high)]
    return LogScale.covering([*rates, mark or 0])


@functools.cache
def _pages() -> jinja2.Environment:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("lface_tf.audit"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,  # So that a misspelt figure is an error here too.
        trim_blocks=True,
    )
    pages.filters.update(prose=prose, percent=text.percent, round_percent=text.round_percent)
    pages.filters.update(base64=lambda data: base64.b64encode(data).decode())
    pages.globals.update(Cell=Cell, scale_of=_scale_of, short_labels=short_labels)
    return pages


# The plots that Matplotlib draws, as SVG. One for a page is narrow enough for a phone.


@contextlib.contextmanager
def drawing(
    height: float, panels: int = 1, width: float = 4.2, **options: Any
) -> Iterator[tuple[list[Axes], io.StringIO]]:
    """A row of axes, and the buffer that holds their SVG once the block ends."""
    import matplotlib.figure  # It is slow to load, and most pages do without it.

    out, document = io.StringIO(), io.StringIO()
    # The browser draws the text, so glyphs that Matplotlib's own font lacks are no loss.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        figure = matplotlib.figure.Figure((width, height), layout="constrained")
        yield list(figure.subplots(1, panels, squeeze=False, **options)[0]), out
        blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(document, format="svg", metadata=blank)
    out.write("<svg" + document.getvalue().partition("<svg")[2])


def _percent_axis(axes: Axes) -> None:
    """No rate is below 0 or above 1, however few values there are to scale the axis by."""
    axes.xaxis.set_major_formatter(lambda value, _: text.round_percent(value))
    high = axes.dataLim.x1 * 1.05
    axes.set_xlim(0, min(high, 1) if high > 0 else 0.01)
    for line in axes.lines:
        line.set_clip_on(False)


def favoritism_plots(file: Path | None) -> list[str]:
    """f_c and d_c over the epochs, from a run's favoritism.csv if it has one."""
    if not (file and file.stat().st_size):
        return []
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
    said = f"{name} by epoch. In the last it is {median:.2f}, and {low:.2f} to {high:.2f} for 90%."
    # Matplotlib has escaped its own text.
    opening = Markup('<svg role="img" aria-label="{}"').format(said)
    return opening + Markup(out.getvalue().removeprefix("<svg"))


def comparison_plot(compared: Mapping[str, Mapping[str, Any]], shown: Sequence[str]) -> str:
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
                _percent_axis(axes)
        panels[0].set_yticks(range(len(compared)), short_labels(list(compared), 32))
        panels[0].set_ylim(len(compared) - 0.5, -0.5)
    return out.getvalue()


# The contact sheet that `show_faces` puts on a page.

# The side of a face on a sheet, the faces in a row, and the margin around a face's box.
_SIDE, _COLUMNS, _MARGIN = 96, 8, 0.15


def draw_sheet(folder: Path, model: LoadedModel | None, align: str, paths: Sequence[str]) -> bytes:
    """A JPEG sheet of faces. Without a model to find the faces, it shows the whole photos."""
    files = [folder / path for path in paths]
    boxes = model.embed_photos(files, align).boxes if model else None
    rows = math.ceil(len(files) / _COLUMNS)
    sheet = Image.new("RGB", (_COLUMNS * _SIDE, rows * _SIDE), "white")
    for place, file in enumerate(files):
        try:
            photo = decode(read_file(file)).image
        except BadImage as error:
            raise LfaceError(f"`show_faces` needs {file}: {error}.") from None
        if boxes is not None and boxes[place].any():
            photo = _around(photo, *boxes[place])
        row, column = divmod(place, _COLUMNS)
        sheet.paste(
            ImageOps.pad(photo, (_SIDE, _SIDE), color="white"), (column * _SIDE, row * _SIDE)
        )
    encoded = io.BytesIO()
    sheet.save(encoded, "JPEG", quality=85)
    return encoded.getvalue()


def _around(photo: Image.Image, x: float, y: float, width: float, height: float) -> Image.Image:
    margin = _MARGIN * max(width, height)
    left, top = max(0, x - margin), max(0, y - margin)
    right, bottom = min(photo.width, x + width + margin), min(photo.height, y + height + margin)
    return photo.crop((left, top, right, bottom))
