"""Tables and paragraphs in plain text, for a terminal or a `repr`."""

import textwrap
from collections.abc import Iterable, Sequence

Rows = list[list[str]]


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
