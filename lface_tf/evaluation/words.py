"""Rates, counts and names as they are written in a sentence."""

import math
from collections.abc import Collection

from lface_tf.errors import some_of
from lface_tf.metrics.catalogue import UNKNOWN, Rate

ERRORS: dict[Rate, str] = {"fmr": "strangers accepted", "fnmr": "genuine users refused"}
VERBS = {
    "fmr": "falsely matched",
    "fnmr": "refused",
    "eer": "misjudged, at its own equal-error threshold,",
}


def one_in(rate: float) -> str:
    """A rate as "1 in 250", to three digits."""
    if math.isnan(rate):
        return UNKNOWN
    if rate > 0.5:
        return "all" if rate == 1 else f"{min(round(100 * rate), 99)} in 100"
    if not rate:
        return "none seen"
    return f"1 in {float(f'{1 / rate:.3g}'):,.10g}"


def counted(value: int, one: str, many: str = "") -> str:
    return f"{value:,} {one if value == 1 else many or one + 's'}"


def people(value: int) -> str:
    return counted(value, "person", "people")


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def quoted(names: Collection[str], limit: int = 6) -> str:
    """A page sets what is in these quotes apart, so that a name keeps its own direction."""
    return some_of([f"“{name}”" for name in names], limit)


def naming(names: Collection[str], show_names: bool) -> str:
    """The end of a sentence about some people or their photos."""
    return f": {quoted(names, 5)}." if show_names else ". metrics.json lists them."
