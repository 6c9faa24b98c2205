"""Rates, counts, tables and paragraphs in plain text, for a terminal, a `repr` or a page."""

import math
import textwrap
from collections.abc import Collection, Iterable, Sequence

from lface_tf.errors import some_of

Rows = list[list[str]]
UNKNOWN = "unknown"


def percent(rate: float) -> str:
    """A measured rate, to three or four digits, and never with an exponent."""
    if math.isnan(rate):
        return UNKNOWN
    value = 100 * rate
    return f"{value:.2f}%" if 1 <= value < 100 else f"{_three_digits(value)}%"


def round_percent(rate: float) -> str:
    """A rate that somebody chose, with no added zeros."""
    return f"{100 * rate:.8f}".rstrip("0").rstrip(".") + "%"


def times(ratio: float) -> str:
    """A ratio, such as "2.66×" or "113×"."""
    if not math.isfinite(ratio):
        return UNKNOWN if math.isnan(ratio) else "unbounded"
    return f"{_three_digits(ratio)}×"


def one_in(rate: float) -> str:
    """A rate as "1 in 250", to three digits."""
    if math.isnan(rate):
        return UNKNOWN
    if rate > 0.5:
        return "all" if rate == 1 else f"{min(round(100 * rate), 99)} in 100"
    if not rate:
        return "none seen"
    return f"1 in {_three_digits(float(f'{1 / rate:.3g}'))}"


def _three_digits(value: float) -> str:
    if not 0 < value < 100:
        return f"{value:,.0f}"
    places = 2 - math.floor(math.log10(value))
    return f"{value:.{places}f}".rstrip("0").rstrip(".")


def counted(value: int, one: str, many: str = "") -> str:
    return f"{value:,} {one if value == 1 else many or one + 's'}"


def people(value: int) -> str:
    return counted(value, "person", "people")


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def quoted(names: Collection[str], limit: int = 6) -> str:
    """The first few names, in the quotes that mark users' own text in a message or on a page."""
    return some_of([f"“{name}”" for name in names], limit)


def printable(text: str) -> str:
    """Users' text without the control characters that would steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return "\n".join(f"  {line}" for line in lines)


def paragraphs(texts: Iterable[str], prefix: str = "") -> str:
    wrap = textwrap.TextWrapper(100, break_long_words=False, break_on_hyphens=False)
    return "\n".join(wrap.fill(prefix + printable(text)) for text in texts)
