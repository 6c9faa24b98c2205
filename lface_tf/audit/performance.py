"""The rates of everyone and of each labelled group at one threshold, with their bootstrap."""

import dataclasses
import itertools
import math
from collections import defaultdict
from typing import Any

import numpy as np

from lface_tf.audit.dataset import AuditSet
from lface_tf.metrics.fairness import (
    Individuals,
    PerPerson,
    explain_undefined,
    fairness,
    measure_individuals,
    measure_per_person,
)
from lface_tf.metrics.intervals import (
    Bootstrap,
    Estimate,
    RateEvidence,
    Replicate,
    Thinner,
    bound_unseen_rate,
    count_effective_people,
    pair_weights,
)
from lface_tf.metrics.pairs import ListedPairs, Trials
from lface_tf.metrics.rates import (
    RATES,
    TAR_FMRS,
    Curve,
    Rate,
    count_errors,
    cross_validate,
    fold_mean,
    measure_curve,
    supports,
    threshold_at,
    thresholds_at,
)
from lface_tf.progress import progress_bar


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupRates:
    """The rates of some pairs at the audit's threshold, and the counts behind them.

    Attributes:
        fnmr: a genuine pair that got no score, because a face was missed, counts as refused.
        people: None where the pairs do not say who is in them.
        people_worth: how many people with equally many genuine pairs these are worth.
        genuine, false_non_matches: these count the scored pairs, and `unscored_genuine` the rest.
    """

    eer: Estimate
    fmr: Estimate
    fnmr: Estimate
    people: int | None
    people_with_genuine: int | None
    people_worth: float
    genuine: int
    unscored_genuine: int
    impostor: int
    false_matches: int
    false_non_matches: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelledGroup(GroupRates):
    """A ratio is the group's rate over everyone's. Only attributes give counts of photos."""

    eer_ratio: Estimate = dataclasses.field(compare=False)
    fmr_ratio: Estimate = dataclasses.field(compare=False)
    fnmr_ratio: Estimate = dataclasses.field(compare=False)
    images: int | None = None
    no_face: int | None = None
    low_quality: int | None = None
    too_large: int | None = None


@dataclasses.dataclass(frozen=True)
class SafeRates:
    fmr: Estimate
    fnmr: Estimate


@dataclasses.dataclass(frozen=True)
class Safe(SafeRates):
    """The lowest threshold that holds everyone and each labelled group to the target FMR.

    Attributes:
        set_by: the group that needs it, or None where everyone's own threshold is enough.
        left_out: the groups with too few impostor pairs to set a threshold on.
        worst_group, worst_over_target: of the other labelled groups, the one with the highest FMR
            at the audit's threshold, and that FMR over the target. A study's table has the ratio.
    """

    threshold: Estimate
    set_by: str | None
    left_out: list[str]
    worst_group: str | None
    worst_over_target: Estimate
    groups: dict[str, SafeRates]


@dataclasses.dataclass(frozen=True)
class GroupAccuracy:
    """The accuracy of each of a list's own groups, such as RFW's races, at thresholds of its own.

    `std` is their standard deviation (n − 1), as RFW's papers report it.
    """

    groups: dict[str, Estimate]
    mean: Estimate
    std: Estimate


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Performance(GroupRates):
    """The figures that depend on how the pairs are scored. `fairness` summarises the groups."""

    threshold: Estimate
    auc: Estimate
    accuracy: Estimate
    group_accuracy: GroupAccuracy | None = None
    tar_at_fmr: dict[str, Estimate]
    threshold_at_fmr: dict[str, float]
    safe: Safe
    fairness: dict[str, Estimate]
    groups: dict[str, LabelledGroup]
    individuals: Individuals
    per_person: PerPerson | None


class GroupBootstrap:
    """Error rates of one group, on the data and on each bootstrap resample.

    Attributes:
        drawn: each figure's values, on the data first. The group of everyone has the most figures.
    """

    def __init__(
        self,
        trials: Trials,
        curve: Curve,
        lost: np.ndarray,
        thresholds: tuple[float, float],
        bootstrap: Bootstrap,
        is_everyone: bool = False,
    ) -> None:
        """`thresholds` are the audit's and the safe one."""
        thinner = Thinner(curve, bootstrap.seed) if bootstrap.replicates else None
        self._scored = count_errors(trials, thresholds, thinner.add if thinner else None)
        self._thinned = thinner.finish(trials.genuine) if thinner else None
        self._lost, self._is_everyone = lost, is_everyone
        self.errors = dict(self._scored)
        self.errors["fnmr"] = self._scored["fnmr"].with_lost(lost)
        self.size = f"it has {curve.genuine:,.0f} genuine and {curve.impostors:,.0f} impostor pairs"
        self.drawn: dict[str, list[float]] = defaultdict(list)
        rates = np.array([self.errors[rate].rates for rate in RATES])
        self._record(curve, np.where(np.isnan(thresholds), math.nan, rates))

    def resample(self, copies: np.ndarray) -> Replicate:
        assert self._thinned
        return Replicate(self._thinned, copies)

    def add(self, drawn: Replicate, copies: np.ndarray, thresholds: tuple[float, float]) -> None:
        rates = np.array([*map(drawn.rates_at, thresholds)]).T
        if lost := self._lost @ copies:
            genuine = drawn.curve.genuine
            rates[1] = (np.nan_to_num(rates[1]) * genuine + lost) / (genuine + lost)
        self._record(drawn.curve, rates)

    def _record(self, curve: Curve, rates: np.ndarray) -> None:
        figures = dict(zip(("fmr", "safe_fmr", "fnmr", "safe_fnmr"), rates.flat, strict=True))
        figures["eer"] = curve.eer
        if self._is_everyone:
            figures["auc"] = curve.auc
            figures |= {key: curve.tar_at(fmr) for key, fmr in TAR_FMRS.items()}
        for name, value in figures.items():
            self.drawn[name].append(value)

    def estimate(self, figure: str) -> Estimate:
        return Estimate.of_draws(self.drawn[figure], self.size)

    def rate(self, rate: Rate) -> Estimate:
        """The rate has the verdict's interval, and keeps its replicates for paired comparisons."""
        value, *replicates = self.drawn[rate]
        interval = RateEvidence.of_errors(self.errors[rate]).interval()
        return Estimate(value, replicates, interval=interval, reason=self.size)

    def safe_rates(self) -> SafeRates:
        rates = {rate: self.estimate(f"safe_{rate}") for rate in RATES}
        for rate, estimate in rates.items():
            if estimate == 0:  # Resampling cannot bound a rate that has no errors.
                people = count_effective_people(self.errors[rate].own_pairs)
                estimate.interval = 0.0, bound_unseen_rate(people)
        return SafeRates(*rates.values())

    def fields(self, named: bool) -> dict[str, Any]:
        """The fields of the group's `GroupRates`. `named` says whether the people are known."""
        matches, refusals = self._scored["fmr"], self._scored["fnmr"]
        rates = GroupRates(
            eer=self.estimate("eer"),
            fmr=self.rate("fmr"),
            fnmr=self.rate("fnmr"),
            people=_count_people(matches.own_pairs + refusals.own_pairs) if named else None,
            people_with_genuine=_count_people(refusals.own_pairs) if named else None,
            people_worth=count_effective_people(refusals.own_pairs),
            genuine=refusals.pairs,
            unscored_genuine=int(self._lost.sum()),
            impostor=matches.pairs,
            false_matches=int(matches.counts[0]),
            false_non_matches=int(refusals.counts[0]),
        )
        return vars(rates)


def measure_performance(
    dataset: AuditSet, curve: Curve, fmr: float, fixed: float | None, bootstrap: Bootstrap
) -> Performance:
    """Measures at the threshold `fixed`, or else at the one for an overall FMR of `fmr`."""
    trials, named = dataset.trials, bool(dataset.names)
    targets = [fmr, fmr if math.isnan(curve.eer) else curve.eer, *TAR_FMRS.values()]
    found = thresholds_at(trials, curve, targets) if curve.impostors else [math.nan] * len(targets)
    for_target, for_eer, *for_tars = found

    # The safe threshold is the highest that everyone or any group needs for the target FMR.
    curves, needed = {}, {}
    for name, selection in sorted(dataset.groups.items()):
        group_trials = dataset.within(selection)
        curves[name] = measure_curve(group_trials)
        if supports(group_trials.num_impostors, fmr):
            needed[name] = threshold_at(group_trials, curves[name], fmr)
    safe = max([for_target, *needed.values()])
    set_by = max(needed, key=needed.__getitem__) if safe > for_target else None
    first = (for_target if fixed is None else fixed), safe

    groups = {}
    with progress_bar("Scoring", 1 + len(curves), "groups") as bar:
        everyone = GroupBootstrap(trials, curve, dataset.lost(None), first, bootstrap, True)
        bar.update()
        for name, selection in dataset.groups.items():
            group_trials, lost = dataset.within(selection), dataset.lost(selection)
            groups[name] = GroupBootstrap(group_trials, curves.pop(name), lost, first, bootstrap)
            bar.update()
    thresholds = np.array([first, *_resample(everyone, groups, [*needed], fmr, fixed, bootstrap)])

    return Performance(
        **everyone.fields(named),
        threshold=Estimate.of_thresholds(thresholds[:, 0], everyone.size),
        auc=everyone.estimate("auc"),
        accuracy=_accuracy(dataset, everyone.estimate("eer"), bootstrap),
        group_accuracy=_group_accuracy(dataset, bootstrap),
        tar_at_fmr={key: everyone.estimate(key) for key in TAR_FMRS},
        threshold_at_fmr=dict(zip(TAR_FMRS, for_tars, strict=True)),
        safe=_safe(everyone, groups, [*needed], set_by, thresholds[:, 1], fmr),
        fairness=_fairness(groups, len(thresholds)),
        groups={name: _labelled(dataset, name, group, everyone) for name, group in groups.items()},
        individuals=measure_individuals(trials, everyone.estimate("eer"), for_eer, bootstrap),
        per_person=measure_per_person(everyone.errors, dataset.names, bootstrap),
    )


def _resample(
    everyone: GroupBootstrap,
    groups: dict[str, GroupBootstrap],
    large: list[str],
    fmr: float,
    fixed: float | None,
    bootstrap: Bootstrap,
) -> list[tuple[float, float]]:
    """Adds each replicate to each group, and returns its two thresholds.

    A threshold that was set on these people is set anew on each replicate. Only the `large` groups
    have enough pairs to set the safe one.
    """
    setters = [everyone, *(groups[name] for name in large)]
    thresholds = []
    with progress_bar("Resampling", bootstrap.replicates, "replicates") as bar:
        for copies in itertools.islice(bootstrap.draws(), 1, None):
            drawn = {group: group.resample(copies) for group in (everyone, *groups.values())}
            needed = [drawn[group].threshold_at(fmr) for group in setters]
            thresholds.append((needed[0] if fixed is None else fixed, max(needed)))
            for group, replicate in drawn.items():
                group.add(replicate, copies, thresholds[-1])
            bar.update()
    return thresholds


def _labelled(
    dataset: AuditSet, name: str, group: GroupBootstrap, everyone: GroupBootstrap
) -> LabelledGroup:
    fields = group.fields(bool(dataset.names))
    for rate in ("eer", *RATES):
        overall = np.array(everyone.drawn[rate])
        reason = "everyone's is zero, and cannot be divided by" if overall[0] == 0 else group.size
        with np.errstate(divide="ignore", invalid="ignore"):
            ratio = Estimate.of_draws(group.drawn[rate] / overall, reason)
        if ratio == 0 and rate != "eer":  # Resampling cannot bound a rate that has no errors.
            ratio.interval = 0.0, fields[rate].high / float(overall[0])
        fields[f"{rate}_ratio"] = ratio
    if name in dataset.image_groups:
        fields |= dataset.count_photos(dataset.image_groups[name])
    return LabelledGroup(**fields)


def _safe(
    everyone: GroupBootstrap,
    groups: dict[str, GroupBootstrap],
    large: list[str],
    set_by: str | None,
    thresholds: np.ndarray,
    fmr: float,
) -> Safe:
    fmrs = {name: groups[name].drawn["fmr"] for name in large}
    worst = np.fmax.reduce(np.array([[math.nan] * len(thresholds), *fmrs.values()]))
    none_can = "no group has enough impostor pairs for the target FMR"
    return Safe(
        **vars(everyone.safe_rates()),
        threshold=Estimate.of_thresholds(thresholds, everyone.size),
        set_by=set_by,
        left_out=[name for name in groups if name not in large],
        worst_group=max(fmrs, key=lambda name: fmrs[name][0], default=None),
        worst_over_target=Estimate.of_draws(worst / fmr, none_can),
        groups={name: group.safe_rates() for name, group in groups.items()},
    )


def _fairness(groups: dict[str, GroupBootstrap], draws: int) -> dict[str, Estimate]:
    rates = [[group.drawn[rate] for rate in ("eer", *RATES)] for group in groups.values()]
    by_draw = np.reshape(rates, (len(groups), 3, draws)).T
    summaries = [fairness(*draw) for draw in by_draw]
    return {
        name: Estimate.of_draws(
            [summary[name] for summary in summaries],
            explain_undefined(name, list(groups), *by_draw[0]),
        )
        for name in summaries[0]
    }


def _accuracy(dataset: AuditSet, eer: Estimate, bootstrap: Bootstrap) -> Estimate:
    trials = dataset.trials
    folds = dataset.pairs.folds[dataset.scored] if dataset.pairs else np.empty(0)
    if not (isinstance(trials, ListedPairs) and len(np.unique(folds)) > 1 and eer.known):
        reason = eer.reason or "it needs a list of pairs with at least two folds"
        return Estimate(math.nan, reason=reason)
    return Estimate.of_draws(_drawn_accuracies(trials, folds, bootstrap))


def _group_accuracy(dataset: AuditSet, bootstrap: Bootstrap) -> GroupAccuracy | None:
    """None unless the list has two groups or more, each with folds and both kinds of pair."""
    trials, drawn = dataset.trials, {}
    if not (dataset.pairs and isinstance(trials, ListedPairs)):
        return None
    for name, mask in dataset.pairs.groups.items():
        group_trials, folds = (
            trials.within(mask[dataset.scored]),
            dataset.pairs.folds[mask & dataset.scored],
        )
        if len(np.unique(folds)) < 2 or group_trials.same.all() or not group_trials.same.any():
            return None
        drawn[name] = _drawn_accuracies(group_trials, folds, bootstrap)
    if len(drawn) < 2:
        return None
    table = np.array(list(drawn.values()))
    return GroupAccuracy(
        {name: Estimate.of_draws(draws) for name, draws in drawn.items()},
        mean=Estimate.of_draws(table.mean(axis=0)),
        std=Estimate.of_draws(table.std(axis=0, ddof=1)),
    )


def _drawn_accuracies(trials: ListedPairs, folds: np.ndarray, bootstrap: Bootstrap) -> list[float]:
    """The cross-validated accuracy on the data, and then on each bootstrap resample."""
    right = cross_validate(trials.pairs.scores, trials.same, folds)
    weights = (pair_weights(trials.pairs, copies) for copies in bootstrap.draws())
    return [fold_mean(right, folds, drawn) for drawn in weights]


def _count_people(own_pairs: np.ndarray) -> int:
    return int(np.count_nonzero(own_pairs))
