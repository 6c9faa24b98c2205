"""The cells of a page's tables, and the scales of the small plots that stand in them."""

import dataclasses
import math
from collections.abc import Iterable

from lface_tf.metrics.catalogue import UNKNOWN, Figure, round_percent
from lface_tf.metrics.estimate import Estimate


@dataclasses.dataclass(frozen=True)
class Bar:
    """An interval, its point and a mark to compare with, in percent of the width; or NaN."""

    low: float
    high: float
    point: float
    mark: float


@dataclasses.dataclass(frozen=True)
class Cell:
    """`style` is a class of page.html, such as "thin" for a figure with little data behind it."""

    text: str
    note: str = ""
    style: str = ""
    bar: Bar | None = None


def cell(
    value: Cell | Estimate | str | int | None,
    note: str = "",
    style: str = "",
    bar: Bar | None = None,
) -> Cell:
    """An estimate stands over its interval."""
    if isinstance(value, Cell):
        return value
    if isinstance(value, Estimate):
        return Cell(value.text, note or value.interval_text, style, bar)
    text = UNKNOWN if value is None else value if isinstance(value, str) else f"{value:,}"
    return Cell(text, note, style, bar)


def meaning(figure: Figure) -> Cell:
    higher = " Higher is better." if figure.better == "higher" else ""
    return Cell(f"{figure.meaning}.{higher}", style="text note")


def changed(text: str, verdict: str) -> Cell:
    """A figure after a change, marked if it is "better" or "worse"."""
    word = {"better": "gains", "worse": "pays"}.get(verdict, "")
    return Cell(text, word, verdict if word else "")


@dataclasses.dataclass(frozen=True)
class LogScale:
    """From one power of ten to another. What is below it, such as zero, is at its start."""

    first: int
    last: int

    @classmethod
    def covering(cls, rates: Iterable[float]) -> "LogScale":
        powers = [math.log10(rate) for rate in rates if 0 < rate < math.inf] or [-1]
        return cls(math.ceil(min(powers)) - 1, math.ceil(max(powers)))

    @classmethod
    def of_estimates(cls, estimates: Iterable[Estimate]) -> "LogScale":
        return cls.covering(rate for own in estimates for rate in (own, own.high))

    def place(self, rate: float) -> float:
        """In percent of its length."""
        if math.isnan(rate):
            return math.nan
        share = (math.log10(rate) - self.first) / (self.last - self.first) if rate > 0 else 0
        return round(100 * min(max(share, 0), 1), 1)

    def bar(self, estimate: Estimate, mark: float) -> Bar | None:
        if not estimate.known:
            return None
        return Bar(*map(self.place, (estimate.low, estimate.high, estimate, mark)))

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """Each power of ten's place and name."""
        rates = [10.0**power for power in range(self.first, self.last + 1)]
        return [(self.place(rate), round_percent(rate)) for rate in rates]

    def __str__(self) -> str:
        return f"{self.ticks[0][1]} to {self.ticks[-1][1]}"
