"""What an audit of some pairs finds. The fields have the names of the keys of metrics.json.

A field whose default is None is left out of that file while it is None.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Literal, TypedDict

import numpy as np

from lface_tf.metrics.catalogue import Figure, Rate
from lface_tf.metrics.estimate import Estimate
from lface_tf.metrics.fairness import rates_behind
from lface_tf.metrics.resampling import LEVEL, person_weights
from lface_tf.metrics.tallies import PerPerson

# A field's metadata: it is kept out of the file, or its own fields stand in its place.
UNSTORED, INLINE = {"json": "unstored"}, {"json": "inline"}
# Below these, a group or a rate is marked. It is still shown, and still counts in the summaries.
MIN_PEOPLE, MIN_GENUINE = 20, 100
FEW_PEOPLE, FEW_GENUINE, FEW_MATCHES = "few people", "few genuine pairs", "few false matches"
# What a threshold is: for the target FMR, safe, the model's or calibration's own, or the user's.
Role = Literal["target", "safe", "stored", "given"]
_CHANCE = 0.45


@dataclasses.dataclass(frozen=True)
class Bootstrap:
    """`drawn` is the number of people."""

    replicates: int
    seed: int
    drawn: int
    level: float = LEVEL

    def draws(self) -> Iterator[np.ndarray]:
        """The copies of each person: one each for the sample itself, then each replicate's."""
        yield np.ones(self.drawn)
        yield from person_weights(self.drawn, self.replicates, self.seed)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Counts:
    """Some pairs, and their errors at the shared threshold.

    Attributes:
        people: None where the pairs do not say who is in them.
        people_worth: how many people with equally many genuine pairs these are worth.
        marks: what there is too little of.
        unseen: for each rate, the highest that could have shown no error.
        det: the FMR and the FNMR along the curve, thinned for drawing.
    """

    people: int | None
    people_with_genuine: int | None
    people_worth: float
    genuine: int
    impostor: int
    false_matches: int
    false_non_matches: int
    marks: list[str]
    unseen: dict[Rate, float] = dataclasses.field(metadata=UNSTORED, repr=False, compare=False)
    det: np.ndarray = dataclasses.field(metadata=UNSTORED, repr=False, compare=False)

    @property
    def has_enough_genuine(self) -> bool:
        return FEW_PEOPLE not in self.marks and FEW_GENUINE not in self.marks


@dataclasses.dataclass(frozen=True)
class Rates:
    fmr: Estimate
    fnmr: Estimate


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupRates:
    """A group's rates at the shared threshold, and each over everyone's."""

    eer: Estimate
    fmr: Estimate
    fnmr: Estimate
    eer_ratio: Estimate = dataclasses.field(compare=False)
    fmr_ratio: Estimate = dataclasses.field(compare=False)
    fnmr_ratio: Estimate = dataclasses.field(compare=False)

    def rate(self, rate: Rate) -> Estimate:
        return self.fmr if rate == "fmr" else self.fnmr

    def ratio(self, rate: Rate) -> Estimate:
        return self.fmr_ratio if rate == "fmr" else self.fnmr_ratio


@dataclasses.dataclass(frozen=True, kw_only=True)
class Group(Counts, GroupRates):
    """A group's rates, with the counts behind them."""


@dataclasses.dataclass(frozen=True)
class Safe:
    """The lowest threshold that holds everyone and every group to the target FMR.

    `SafeThreshold` explains the fields.
    """

    threshold: Estimate
    fmr: Estimate
    fnmr: Estimate
    set_by: str | None
    left_out: list[str]
    worst_group: str | None
    worst_over_target: Estimate
    groups: dict[str, Rates]


class Fairness(TypedDict):
    """Summaries of the groups' rates, which `catalogue.GAPS` explains."""

    eer_mean: Estimate
    eer_worst: Estimate
    std: Estimate
    gini: Estimate
    ser: Estimate
    fmr_mean: Estimate
    fmr_worst: Estimate
    fmr_gini: Estimate
    fmr_max_min: Estimate
    fmr_max_geomean: Estimate
    fnmr_mean: Estimate
    fnmr_worst: Estimate
    fnmr_gini: Estimate
    fnmr_max_min: Estimate
    fnmr_max_geomean: Estimate
    fdr: Estimate
    ir: Estimate
    garbe: Estimate


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Performance:
    """Every rate of everyone and of the groups, at the one threshold for the target FMR."""

    eer: Estimate
    auc: Estimate
    threshold: Estimate
    fmr: Estimate
    fnmr: Estimate
    tar_at_fmr: dict[str, Estimate]
    safe: Safe
    fairness: Fairness
    groups: Mapping[str, GroupRates]

    def rate(self, rate: Rate) -> Estimate:
        return self.fmr if rate == "fmr" else self.fnmr


@dataclasses.dataclass(frozen=True)
class Standing:
    """One group's rate at one threshold.

    Attributes:
        enough_data: whether there is enough, at this threshold, to compare it with everyone.
        surely_worse: whether it is above everyone's beyond chance. Only a threshold with a role
            is tested.
    """

    group: str
    rate: float
    enough_data: bool
    surely_worse: bool


@dataclasses.dataclass(frozen=True)
class GroupAtThreshold:
    group: str
    fmr: float
    fnmr: float


@dataclasses.dataclass(frozen=True)
class OperatingPoint:
    """The rates at one threshold.

    Attributes:
        for_fmr: the FMR that it is the threshold for, if that is a round one.
        worst_fmr, worst_fnmr: the group with the highest, among those with enough data here.
        standings: for each rate, the groups that have it, from the highest down.
    """

    threshold: float
    fmr: float
    fnmr: float
    roles: list[Role]
    for_fmr: float | None
    worst_fmr: GroupAtThreshold | None
    worst_fnmr: GroupAtThreshold | None
    standings: dict[Rate, list[Standing]] = dataclasses.field(metadata=UNSTORED, repr=False)
    groups: dict[str, GroupAtThreshold] | None = None

    def rate(self, rate: Rate) -> float:
        return self.fmr if rate == "fmr" else self.fnmr

    def worst(self, rate: Rate) -> Standing | None:
        """The group with the highest rate, among those with enough data."""
        return next((group for group in self.standings[rate] if group.enough_data), None)

    def surely_worst(self, rate: Rate) -> Standing | None:
        """The group with the highest rate, among those above everyone beyond chance."""
        return next((group for group in self.standings[rate] if group.surely_worse), None)

    def above(self, rate: Rate, named: Standing | None) -> list[Standing]:
        """The groups whose rate is higher than everyone's, and than that of the `named` one."""
        floor = max(self.rate(rate), named.rate if named else 0)
        return [group for group in self.standings[rate] if group.rate > floor]


@dataclasses.dataclass(frozen=True)
class Extremes:
    """Of one rate: the worst and the best group, and those that have no such rate."""

    worst: str | None
    best: str | None
    without_pairs: list[str]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Audit(Counts, Performance):
    """
    Attributes:
        fmr_supported: whether there are enough impostor pairs to set a threshold for the target.
        thresholds: those on offer, from the most lenient to the strictest.
        counting_missed: the rates with each genuine pair that got no score as a refusal.
        person_errors: each person's pairs, and their errors at the shared threshold.
        eer_threshold: where the overall FMR is the EER.
    """

    groups: dict[str, Group]
    clusters: dict[str, Group]
    accuracy: Estimate
    target_fmr: float
    fmr_supported: bool
    tar_unsupported: list[str]
    threshold_at_fmr: dict[str, float]
    extremes: dict[str, Extremes]
    thresholds: list[OperatingPoint]
    scores_all_equal: bool
    bootstrap: Bootstrap
    person_errors: PerPerson = dataclasses.field(metadata=UNSTORED)
    eer_threshold: float = dataclasses.field(metadata=UNSTORED)
    stored_threshold: OperatingPoint | None = None
    given_threshold: OperatingPoint | None = None
    counting_missed: Performance | None = None

    def at(self, role: Role) -> OperatingPoint | None:
        return next((point for point in self.thresholds if role in point.roles), None)

    @property
    def is_useless(self) -> bool:
        """Whether the scores tell people apart no better than chance."""
        return self.scores_all_equal or self.eer >= _CHANCE

    def groups_by_fmr(self) -> list[str]:
        """Their names, from the most falsely matched down."""
        return sorted(self.groups, key=lambda name: -np.nan_to_num(self.groups[name].fmr))

    def judged_groups(self, rate: Rate | Literal["eer"]) -> list[str]:
        """Those with enough data for this rate, at the shared threshold."""
        if rate == "eer":
            return [n for n, g in self.groups.items() if g.has_enough_genuine and g.eer.known]
        shared = self.at("target")
        return [own.group for own in shared.standings[rate] if own.enough_data] if shared else []

    def supports_gap(self, gap: Figure) -> bool:
        """Whether two groups have enough data for a summary, which else may flatter."""
        return all(len(self.judged_groups(rate)) > 1 for rate in rates_behind(gap.key[-1]))
