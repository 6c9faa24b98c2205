"""The rows of a study's table, from the comparison of its audits."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple


class Column(NamedTuple):
    """`name` is its name in `table.csv` and in `comparison.json`."""

    name: str
    title: str
    form: Literal["rate", "ratio", "plain"]


# The paper's five, then what an operator pays.
COLUMNS = (
    Column("eer", "EER", "rate"),
    Column("auc", "AUC", "plain"),
    Column("std", "STD", "plain"),
    Column("gini", "Gini", "plain"),
    Column("ser", "SER", "ratio"),
    Column("worst_over_target", "Worst group over target", "ratio"),
    Column("safe_fnmr", "Safe FNMR", "rate"),
)


class Estimate(NamedTuple):
    """A value and its 95% interval. Each is None where the data cannot give it."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


@dataclasses.dataclass(frozen=True)
class Row:
    """A method's means over its seeds. Rates are fractions, and what needs groups may be None.

    Attributes:
        figures: each column's mean with its interval, by name.
        changes: each column's paired change from the first row, which itself has none. It is a
            ratio for `ser` and `worst_over_target`, and otherwise a difference.
    """

    method: str
    seeds: int
    eer: float | None
    auc: float | None
    std: float | None
    gini: float | None
    ser: float | None
    worst_over_target: float | None
    safe_fnmr: float | None
    figures: Mapping[str, Estimate] = dataclasses.field(repr=False)
    changes: Mapping[str, Estimate] = dataclasses.field(repr=False)


def read_row(comparison: Mapping[str, Any], method: str) -> Row:
    """`comparison` is what `comparison.json` holds."""
    entry = comparison["entries"][method]
    figures = _estimates(entry["metrics"], "mean")
    changes = _estimates(comparison["differences"].get(method, {}), "estimate")
    means = {name: figure.value for name, figure in figures.items()}
    return Row(method, len(entry["folders"]), figures=figures, changes=changes, **means)


def _estimates(found: Mapping[str, Any], key: str) -> dict[str, Estimate]:
    return {
        name: Estimate(found[name][key], *found[name]["interval"]) if name in found else Estimate()
        for name, _, _ in COLUMNS
    }
