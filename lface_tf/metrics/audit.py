"""Every rate of a set of pairs and of its groups, at one shared threshold, with replicates."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from lface_tf.errors import LfaceError
from lface_tf.metrics import catalogue
from lface_tf.metrics.accuracy import cross_validate, fold_mean
from lface_tf.metrics.bounds import bound_unseen_rate, count_effective_people
from lface_tf.metrics.catalogue import FMR_GRID, RATES, Figure, Rate
from lface_tf.metrics.curve import Curve, measure_curve, thresholds_at
from lface_tf.metrics.estimate import Estimate
from lface_tf.metrics.fairness import explain_undefined, fairness
from lface_tf.metrics.operating import LADDER, Offer, operating_points
from lface_tf.metrics.resampling import Replicate, Thinner, pair_weights
from lface_tf.metrics.result import (
    FEW_GENUINE,
    FEW_MATCHES,
    FEW_PEOPLE,
    MIN_GENUINE,
    MIN_PEOPLE,
    Audit,
    Bootstrap,
    Counts,
    Extremes,
    Fairness,
    Group,
    GroupRates,
    Performance,
    Rates,
    Role,
    Safe,
)
from lface_tf.metrics.safe import MIN_ERRORS, SafeThreshold, safe_threshold, supports
from lface_tf.metrics.tallies import tally_errors
from lface_tf.metrics.trials import ListedPairs, Trials
from lface_tf.progress import progress_bar

Masks = Mapping[str, np.ndarray]
# Each person's genuine pairs that got no score, by group. None is everyone.
Lost = Mapping[str | None, np.ndarray]


def audit(
    trials: Trials,
    groups: Masks,
    *,
    fmr: float,
    clusters: Masks | None = None,
    folds: np.ndarray | None = None,
    replicates: int = 0,
    seed: int = 0,
    deployed: Mapping[Role, float] | None = None,
    lost: Lost | None = None,
    named: bool = True,
) -> Audit:
    """`groups` and `clusters` hold masks for `trials.within`. Only the groups are summarised.

    `deployed` has other thresholds to give the rates at. `named` is whether the people are real.
    """
    curve, clusters, lost = measure_curve(trials), clusters or {}, lost or {}
    if not (curve.genuine or curve.impostors):
        raise LfaceError("There is no pair to evaluate.")
    both_kinds = bool(curve.genuine and curve.impostors)
    bootstrap = Bootstrap(replicates if both_kinds else 0, seed, trials.num_people)
    targets = [fmr, curve.eer if both_kinds else fmr, *LADDER]
    found = thresholds_at(trials, curve, targets) if curve.impostors else [math.nan] * len(targets)
    shared, equal, *steps = found
    safe = safe_threshold(trials, groups, fmr, shared)
    roles: dict[Role, float] = {"target": shared, "safe": safe.threshold, **(deployed or {})}
    offer = Offer(roles, dict(zip(LADDER, steps, strict=True)))

    with progress_bar("Scoring", 1 + len(groups) + len(clusters), "groups") as bar:

        def scored(mask: np.ndarray | None, lost: np.ndarray | None) -> _Part:
            pairs = trials if mask is None else trials.within(mask)
            own = curve if mask is None else measure_curve(pairs)
            part = _Part(pairs, own, offer, bootstrap, lost, overall=mask is None)
            bar.update()
            return part

        everyone = scored(None, lost.get(None))
        parts = {name: scored(mask, lost.get(name)) for name, mask in groups.items()}
        clustered = {name: scored(mask, None) for name, mask in clusters.items()}

    setters = [part for name, part in parts.items() if name not in safe.left_out]
    others = [part for part in (*parts.values(), *clustered.values()) if part not in setters]
    drawn = [(shared, safe.threshold), *_resample(everyone, setters, others, fmr, bootstrap)]
    plain = _Estimator(everyone, parts, safe, fmr, np.array(drawn), counting_missed=False)
    missed = dataclasses.replace(plain, counting_missed=True)
    performance = plain.performance()
    measured = {n: Group(**vars(performance.groups[n]), **parts[n].counts(named)) for n in parts}
    tallies = {name: part.tally for name, part in parts.items()}
    points = operating_points(offer, everyone.tally, tallies, measured) if curve.impostors else []
    by_role = {role: point for point in points for role in point.roles}
    return Audit(
        **vars(dataclasses.replace(performance, groups=measured)),
        **everyone.counts(named),
        clusters={
            name: Group(**vars(plain.group(part)), **part.counts(named))
            for name, part in clustered.items()
        },
        accuracy=_accuracy(trials, folds, bootstrap, performance.eer),
        target_fmr=fmr,
        fmr_supported=supports(curve.impostors, fmr),
        tar_unsupported=[f"{f:.0e}" for f in FMR_GRID if not supports(curve.impostors, f)],
        threshold_at_fmr={f"{f:.0e}": offer.ladder[f] for f in FMR_GRID},
        extremes={
            "eer": _extremes({name: group.eer for name, group in measured.items()}),
            **{r: _extremes({n: group.rate(r) for n, group in measured.items()}) for r in RATES},
        },
        thresholds=points,
        scores_all_equal=bool(np.allclose(curve.edges, curve.edges[0], rtol=1e-5, atol=0)),
        bootstrap=bootstrap,
        person_errors=everyone.tally.per_person,
        eer_threshold=equal,
        stored_threshold=by_role.get("stored"),
        given_threshold=by_role.get("given"),
        counting_missed=missed.performance() if lost else None,
    )


class _Reading(NamedTuple):
    """Some pairs' figures on one draw of the people; or, stacked, an array over the draws."""

    eer: Any
    fmr: Any
    fnmr: Any
    safe_fmr: Any
    safe_fnmr: Any
    auc: Any
    tars: Any


class _Part:
    """Everyone's pairs or a group's: tallied once, and then read on each draw of the people."""

    def __init__(
        self,
        trials: Trials,
        curve: Curve,
        offer: Offer,
        bootstrap: Bootstrap,
        lost: np.ndarray | None,
        overall: bool,
    ) -> None:
        thinner = Thinner(curve, bootstrap.seed) if bootstrap.replicates else None
        watch = thinner.add if thinner else None
        self.tally = tally_errors(trials, offer.thresholds, watch, len(offer.roles))
        self._resampler = thinner.finish(trials.genuine) if thinner else None
        self._lost, self._overall = lost, overall
        self._plain: list[_Reading] = []
        self._counting_missed: list[_Reading] = []
        points = np.unique(np.searchsorted(curve.fmr, np.geomspace(1e-7, 1, 141), "right") - 1)
        self._det = np.stack([curve.fmr[points], curve.fnmr[points]])
        own = self.tally.per_person
        self.unseen: dict[Rate, float] = {
            "fmr": bound_unseen_rate(count_effective_people(own.impostor)),
            "fnmr": bound_unseen_rate(count_effective_people(own.genuine)),
        }
        self.size = (
            f"it has {self.tally.genuine:,} genuine and {self.tally.impostor:,} impostor pairs"
        )
        rates = np.array([self.tally.rates_at(place) for place in (0, 1)])
        if math.isnan(offer.roles["target"]):
            rates[:] = math.nan
        self._record(curve, rates, np.ones(trials.num_people))

    def replicate(self, copies: np.ndarray) -> Replicate:
        assert self._resampler
        return Replicate(self._resampler, copies)

    def read(self, drawn: Replicate, copies: np.ndarray, thresholds: tuple[float, float]) -> None:
        self._record(drawn.curve, np.array([*map(drawn.rates_at, thresholds)]), copies)

    def readings(self, counting_missed: bool) -> _Reading:
        rows = self._counting_missed if counting_missed and self._lost is not None else self._plain
        return _Reading(*map(np.array, zip(*rows, strict=True)))

    def counts(self, named: bool) -> dict[str, Any]:
        """The fields of its `Counts`."""
        tally = self.tally
        marks = {
            FEW_PEOPLE: tally.people < MIN_PEOPLE,
            FEW_GENUINE: tally.genuine < MIN_GENUINE,
            FEW_MATCHES: tally.false_matches[0] < MIN_ERRORS,
        }
        counts = Counts(
            people=tally.people if named else None,
            people_with_genuine=tally.people_with_genuine if named else None,
            people_worth=count_effective_people(tally.per_person.genuine),
            genuine=tally.genuine,
            impostor=tally.impostor,
            false_matches=int(tally.false_matches[0]),
            false_non_matches=int(tally.false_non_matches[0]),
            marks=[mark for mark, applies in marks.items() if applies],
            unseen=self.unseen,
            det=self._det,
        )
        return vars(counts)

    def _record(self, curve: Curve, rates: np.ndarray, copies: np.ndarray) -> None:
        """`rates` has the FMR and the FNMR at the shared threshold, then at the safe one."""
        self._plain.append(self._reading(curve, rates))
        if self._lost is not None:
            lost = self._lost @ copies
            refused = np.nan_to_num(rates[:, 1]) * curve.genuine + lost
            rates = np.stack([rates[:, 0], refused / (curve.genuine + lost or math.nan)], axis=1)
            self._counting_missed.append(self._reading(curve.with_lost(lost), rates))

    def _reading(self, curve: Curve, rates: np.ndarray) -> _Reading:
        auc = curve.auc if self._overall else math.nan
        tars = [curve.tar_at(fmr) for fmr in FMR_GRID] if self._overall else []
        (fmr, fnmr), (safe_fmr, safe_fnmr) = rates
        return _Reading(curve.eer, fmr, fnmr, safe_fmr, safe_fnmr, auc, tars)


def _resample(
    everyone: _Part, setters: list[_Part], others: list[_Part], fmr: float, bootstrap: Bootstrap
) -> list[tuple[float, float]]:
    """Both thresholds are set anew on each draw, so that their uncertainty is in every interval."""
    thresholds = []
    with progress_bar("Resampling", bootstrap.replicates, "replicates") as bar:
        for copies in itertools.islice(bootstrap.draws(), 1, None):
            drawn = {part: part.replicate(copies) for part in (everyone, *setters, *others)}
            shared = drawn[everyone].threshold_at(fmr)
            safe = max([shared, *(drawn[part].threshold_at(fmr) for part in setters)])
            for part, replicate in drawn.items():
                part.read(replicate, copies, (shared, safe))
            thresholds.append((shared, safe))
            bar.update()
    return thresholds


@dataclasses.dataclass(frozen=True)
class _Estimator:
    """Makes estimates of the parts' readings. `thresholds` has each draw's shared and safe one."""

    everyone: _Part
    groups: dict[str, _Part]
    safe: SafeThreshold
    target_fmr: float
    thresholds: np.ndarray
    counting_missed: bool

    def performance(self) -> Performance:
        read, size = self.everyone.readings(self.counting_missed), self.everyone.size
        fmr = _rate(catalogue.FMR, read.fmr, self.everyone, "fmr")
        return Performance(
            eer=Estimate.of_draws(catalogue.EER, read.eer, size),
            auc=Estimate.of_draws(catalogue.AUC, read.auc, size),
            threshold=Estimate.of_draws(catalogue.THRESHOLD, self.thresholds[:, 0], size),
            fmr=fmr.with_interval(None) if fmr else fmr,  # The choice of the threshold fixes it.
            fnmr=_rate(catalogue.FNMR, read.fnmr, self.everyone, "fnmr"),
            tar_at_fmr={
                figure.key[-1]: Estimate.of_draws(figure, values, size)
                for figure, values in zip(catalogue.TARS, read.tars.T, strict=True)
            },
            safe=self._safe(),
            fairness=self._fairness(),
            groups={name: self.group(part) for name, part in self.groups.items()},
        )

    def group(self, part: _Part) -> GroupRates:
        own, overall = (p.readings(self.counting_missed) for p in (part, self.everyone))
        eer = Estimate.of_draws(catalogue.EER, own.eer, part.size)
        fmr = _rate(catalogue.FMR, own.fmr, part, "fmr")
        fnmr = _rate(catalogue.FNMR, own.fnmr, part, "fnmr")
        return GroupRates(
            eer=eer,
            fmr=fmr,
            fnmr=fnmr,
            eer_ratio=_ratio(catalogue.EER_RATIO, eer, overall.eer, part),
            fmr_ratio=_ratio(catalogue.FMR_RATIO, fmr, overall.fmr, part),
            fnmr_ratio=_ratio(catalogue.FNMR_RATIO, fnmr, overall.fnmr, part),
        )

    def _safe(self) -> Safe:
        def rates(part: _Part) -> Rates:
            read = part.readings(self.counting_missed)
            fmr = _rate(catalogue.SAFE_FMR, read.safe_fmr, part, "fmr")
            return Rates(fmr, _rate(catalogue.SAFE_FNMR, read.safe_fnmr, part, "fnmr"))

        safe, overall = self.safe, rates(self.everyone)
        worst = np.full(len(self.thresholds), math.nan)
        for name in self.groups.keys() - set(safe.left_out):
            worst = np.fmax(worst, self.groups[name].readings(False).fmr)
        none_can = "no group has enough impostor pairs for the target FMR"
        return Safe(
            threshold=Estimate.of_draws(
                catalogue.SAFE_THRESHOLD, self.thresholds[:, 1], self.everyone.size
            ),
            fmr=overall.fmr,
            fnmr=overall.fnmr,
            set_by=safe.set_by,
            left_out=safe.left_out,
            worst_group=safe.worst_group,
            worst_over_target=Estimate.of_draws(
                catalogue.WORST_OVER_TARGET, worst / self.target_fmr, none_can
            ),
            groups={name: rates(part) for name, part in self.groups.items()},
        )

    def _fairness(self) -> Fairness:
        read = [part.readings(self.counting_missed) for part in self.groups.values()]
        shape = len(read), 3, len(self.thresholds)
        by_draw = np.reshape([(own.eer, own.fmr, own.fnmr) for own in read], shape).T
        summaries = [fairness(*rates) for rates in by_draw]
        estimates = {}
        for figure in catalogue.GAPS:
            name = figure.key[-1]
            reason = explain_undefined(name, list(self.groups), *by_draw[0])
            estimates[name] = Estimate.of_draws(figure, [own[name] for own in summaries], reason)
        return cast(Fairness, estimates)


def _rate(figure: Figure, values: np.ndarray, part: _Part, rate: Rate) -> Estimate:
    """Resampling cannot bound a rate with no errors, so it gets the bound that a verdict gives."""
    estimate = Estimate.of_draws(figure, values, part.size)
    return estimate.with_interval((0.0, part.unseen[rate])) if estimate == 0 else estimate


def _ratio(figure: Figure, own: Estimate, overall: np.ndarray, part: _Part) -> Estimate:
    with np.errstate(divide="ignore", invalid="ignore"):
        values = np.append(own, own.replicates) / overall
    reason = "everyone's is zero, and cannot be divided by" if overall[0] == 0 else part.size
    ratio = Estimate.of_draws(figure, values, reason)
    if ratio == 0 and own.high > 0 and own.figure is not catalogue.EER:
        return ratio.with_interval((0.0, own.high / float(overall[0])))
    return ratio


def _accuracy(
    trials: Trials, folds: np.ndarray | None, bootstrap: Bootstrap, eer: Estimate
) -> Estimate:
    has_folds = folds is not None and len(np.unique(folds)) > 1
    if not (isinstance(trials, ListedPairs) and has_folds and eer.known):
        reason = eer.reason or "it needs a list of pairs with at least two folds"
        return Estimate(catalogue.ACCURACY, math.nan, reason=reason)
    folds = np.asarray(folds)
    right = cross_validate(trials.pairs.scores, trials.same, folds)
    weights = (pair_weights(trials.pairs, copies) for copies in bootstrap.draws())
    return Estimate.of_draws(catalogue.ACCURACY, [fold_mean(right, folds, w) for w in weights])


def _extremes(rates: Mapping[str, Estimate]) -> Extremes:
    known = {name: rate for name, rate in rates.items() if rate.known}
    return Extremes(
        worst=max(known, key=known.__getitem__, default=None),
        best=min(known, key=known.__getitem__, default=None),
        without_pairs=[name for name in rates if name not in known],
    )
