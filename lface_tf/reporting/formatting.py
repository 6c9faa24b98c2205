"""Figures as text."""

from lface_tf.evaluation.figures import Figures, get
from lface_tf.metrics.bounds import unseen
from lface_tf.metrics.catalogue import Key, figure_at, percent


def number(figures: Figures, *key: str) -> str:
    """A figure as its kind is usually written."""
    return figure_at(key).format(get(figures, key))


def between(key: Key, ends: list[float | None] | None) -> str:
    if not ends:
        return ""
    low, high = map(figure_at(key).format, ends)
    return f"{low} to {'unbounded' if ends[1] is None else high}"


def bounds(figures: Figures, *key: str) -> str:
    """A figure's interval, or nothing. An FNMR of zero gets a bound that counts people."""
    worth = get(figures, (*key[:-1], "people_worth"))
    if key[-1] == "fnmr" and worth and get(figures, key) == 0:
        return f"up to {percent(unseen(worth))}"
    return between(key, get(figures["intervals"], key))


def with_bounds(figures: Figures, *key: str) -> str:
    text, ends = number(figures, *key), bounds(figures, *key)
    return f"{text} ({ends})" if ends else text


def one_in(rate: float | None) -> str:
    """A rate as "1 in 250"."""
    if rate is None:
        return "n/a"
    if rate > 0.5:
        return "all" if rate == 1 else f"{min(round(100 * rate), 99)} in 100"
    if not rate:
        return "none seen"
    if rate > 0.1:
        return f"1 in {1 / rate:.2g}"
    return f"1 in {float(f'{1 / rate:.3g}'):,.0f}"


def count(value: int | None) -> str:
    return "n/a" if value is None else f"{value:,}"


def counted(value: int, one: str, many: str = "") -> str:
    return f"{value:,} {one if value == 1 else many or one + 's'}"


def people(value: int) -> str:
    return counted(value, "person", "people")
