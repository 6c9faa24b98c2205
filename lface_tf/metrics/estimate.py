"""A measured figure: a float that also knows its name, its interval, and why it may be missing."""

import math

import numpy as np
from numpy.typing import ArrayLike

from lface_tf.metrics import resampling
from lface_tf.metrics.catalogue import Figure


class Estimate(float):
    """NaN where the figure is undefined.

    Attributes:
        interval: the 95% one. It is None where none was sought, and NaNs where none was found.
        replicates: its values on the bootstrap's draws of people.
        reason: why it is undefined, if it is.
    """

    figure: Figure
    interval: tuple[float, float] | None
    replicates: np.ndarray
    reason: str

    def __new__(
        cls,
        figure: Figure,
        value: float,
        replicates: ArrayLike = (),
        *,
        interval: tuple[float, float] | None = None,
        reason: str = "",
    ) -> "Estimate":
        """Without an `interval`, it takes the replicates' percentiles."""
        known = math.isfinite(value)
        self = super().__new__(cls, value if known else math.nan)
        self.figure = figure
        self.replicates = np.asarray(replicates, np.float64)
        self.interval = (interval or _percentiles(figure, self.replicates)) if known else None
        self.reason = "" if known else reason
        return self

    @classmethod
    def of_draws(cls, figure: Figure, values: ArrayLike, reason: str = "") -> "Estimate":
        """From its value on each of `Bootstrap.draws`, of which the first is the sample itself."""
        values = np.asarray(values, np.float64)
        return cls(figure, values[0], values[1:], reason=reason)

    def __getnewargs__(self) -> tuple[Figure, float]:  # type: ignore[override]
        return self.figure, float(self)

    def with_interval(self, interval: tuple[float, float] | None) -> "Estimate":
        """The same with another interval, or with none."""
        changed = Estimate(self.figure, self, self.replicates, reason=self.reason)
        changed.interval = interval if self.known else None
        return changed

    @property
    def known(self) -> bool:
        return not math.isnan(self)

    @property
    def low(self) -> float:
        return self.interval[0] if self.interval else math.nan

    @property
    def high(self) -> float:
        return self.interval[1] if self.interval else math.nan

    @property
    def text(self) -> str:
        """As its kind is usually written, such as "0.795%"."""
        return self.figure.format(self)

    @property
    def interval_text(self) -> str:
        return self.figure.format_interval(self.low, self.high)

    @property
    def full_text(self) -> str:
        return f"{self.text} ({self.interval_text})" if self.interval_text else self.text


def _percentiles(figure: Figure, replicates: np.ndarray) -> tuple[float, float] | None:
    if not len(replicates):
        return None
    low, high = resampling.interval(replicates)
    # With no error to resample, [0, 0] would claim a certainty that the data cannot give.
    if low == high and figure.key[-1] != "threshold":
        return math.nan, math.nan
    return low, high
