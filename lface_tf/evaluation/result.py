"""An evaluation's figures as typed objects. One that is null in metrics.json is NaN here."""

import dataclasses
import json
import math
from typing import Any, TypeVar

from lface_tf.errors import LfaceError
from lface_tf.evaluation.figures import Figures, get
from lface_tf.evaluation.verdict import Verdict
from lface_tf.storage import stamp

Part = TypeVar("Part")


@dataclasses.dataclass(frozen=True)
class Group:
    """A group's rates at the shared threshold. `marks` says what it has too little of."""

    eer: float
    fmr: float
    fnmr: float
    people: int | None
    genuine: int
    impostor: int
    marks: list[str]


@dataclasses.dataclass(frozen=True)
class Rates:
    fmr: float
    fnmr: float


@dataclasses.dataclass(frozen=True)
class Safe:
    """The lowest threshold that holds everyone and every group to the target FMR."""

    threshold: float
    fmr: float
    fnmr: float
    set_by: str | None
    left_out: list[str]
    worst_group: str | None
    worst_over_target: float
    groups: dict[str, Rates]


@dataclasses.dataclass(frozen=True)
class Individuals:
    """People's errors, over the `people` who have four images or more."""

    mean: float
    spread: float
    worst_tenth: float
    people: int


@dataclasses.dataclass(frozen=True)
class SearchRates:
    rank1: float
    fpir: float
    fnir: float


@dataclasses.dataclass(frozen=True)
class Identification(SearchRates):
    threshold: float
    enrolled: int
    groups: dict[str, SearchRates]


def _typed(kind: type[Part], values: Figures, each_group: type | None = None) -> Part:
    fields = {
        field.name: math.nan
        if field.type is float and values[field.name] is None
        else values[field.name]
        for field in dataclasses.fields(kind)  # type: ignore[arg-type]
    }
    if each_group:
        fields["groups"] = {name: _typed(each_group, own) for name, own in values["groups"].items()}
    return kind(**fields)


class Result:
    """The attributes have the names of the keys of metrics.json, and `to_dict` has the rest."""

    def __init__(self, figures: Figures) -> None:
        self._figures, own = figures, json.loads(json.dumps(figures))
        self.name: str = own["name"]
        self.verdict: Verdict | None = own.get("verdict")
        self.eer, self.auc, self.accuracy, self.threshold, self.fmr, self.fnmr = (
            _number(own[key]) for key in ("eer", "auc", "accuracy", "threshold", "fmr", "fnmr")
        )
        self.people: int | None = own["people"]
        self.genuine: int = own["genuine"]
        self.impostor: int = own["impostor"]
        self.groups = {name: _typed(Group, group) for name, group in own["groups"].items()}
        self.clusters = {name: _typed(Group, group) for name, group in own["clusters"].items()}
        self.fairness = {name: _number(value) for name, value in own["fairness"].items()}
        self.safe = _typed(Safe, own["safe"], Rates)
        self.individuals = _typed(Individuals, own["individuals"])
        search = own.get("identification")
        self.identification = _typed(Identification, search, SearchRates) if search else None

    def interval(self, *key: str) -> tuple[float, float]:
        """The 95% interval of a figure such as `("groups", "Asian", "fmr")`, or two NaNs."""
        part = get(self._figures, key[:-1])
        if not key or not isinstance(part, dict) or isinstance(part.get(key[-1], {}), dict | list):
            raise LfaceError(f"There is no figure {'.'.join(key)!r}.")
        low, high = get(self._figures["intervals"], key) or (math.nan, math.nan)
        return _number(low), math.inf if high is None else high

    def to_dict(self) -> dict[str, Any]:
        """What metrics.json holds."""
        return dict(json.loads(stamp("evaluation", self._figures)))


def _number(value: float | None) -> float:
    return math.nan if value is None else value
