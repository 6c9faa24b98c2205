"""Tables and paragraphs for a terminal."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from lface_tf.reporting.wording import figure, percent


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


def headline(result: dict[str, Any]) -> str:
    """The overall figures of an evaluation, with their 95% intervals."""
    names = {"eer": "EER", "auc": "AUC", "accuracy": "Accuracy"}
    names["fnmr"] = f"FNMR at FMR {percent(result['target_fmr'])}"
    rows = [[title, figure(result, key)] for key, title in names.items() if result[key] is not None]
    return table(
        [*rows, ["Pairs", f"{result['genuine']:,} genuine, {result['impostor']:,} impostor"]]
    )
