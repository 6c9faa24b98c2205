"""What every page shares. A page is one file, with no script and nothing to fetch.

A page extends `page.html`. It opens with the macro `answer` of `parts.html`, and puts whatever a
reviewer would skip into the macro `fold`.
"""

import base64
import functools
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup, escape

from lface_tf import text
from lface_tf.errors import SETTING

_MARKED = re.compile(r"“(?P<name>[^”]*)”|`(?P<code>[^`]+)`")
_LONGEST_LABEL = 22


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
    def covering(cls, rates: Iterable[float]) -> "LogScale":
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


def short_labels(names: list[str], longest: int = _LONGEST_LABEL) -> list[str]:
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
