"""Every rate of a set of pairs and of its groups, at one shared threshold, with replicates."""

import dataclasses
import math
from collections.abc import Collection, Mapping

import numpy as np

from lface_tf.errors import LfaceError
from lface_tf.metrics.accuracy import cross_validate, fold_mean
from lface_tf.metrics.catalogue import FMR_GRID, MISSED, RATES, Key
from lface_tf.metrics.curve import Curve, measure_curve, thresholds_at
from lface_tf.metrics.fairness import fairness, gini, ratio
from lface_tf.metrics.individuals import individuals
from lface_tf.metrics.resampling import (
    Replicate,
    Resampler,
    Thinner,
    pair_weights,
    person_weights,
)
from lface_tf.metrics.safe import SafeThreshold, safe_threshold
from lface_tf.metrics.tallies import PerPerson, Tally, tally_errors
from lface_tf.metrics.trials import AllPairs, ListedPairs, Trials
from lface_tf.progress import progress_bar

# The FMRs whose thresholds a reader can step through: 1, 2 and 5 in each decade.
LADDER = (0.1, *(float(f"{step}e-{power}") for power in range(2, 7) for step in (5, 2, 1)))
Values = dict[Key, float]


@dataclasses.dataclass(frozen=True)
class Audit:
    """`counts` and `det` are keyed by () for everyone, and by (family, name) for a group.

    Attributes:
        thresholds: those that `counts` has errors at, in its order: "target", which is the shared
            one, "safe", each FMR of `LADDER`, and "stored" if there is one.
        det: FMR and FNMR along each curve, thinned for drawing.
        rated: how many people the figures of individuals are over.
        all_equal: whether every score is the same, but for rounding.
    """

    values: Values
    replicates: dict[Key, np.ndarray]
    thresholds: dict[str | float, float]
    counts: dict[Key, Tally]
    det: dict[Key, np.ndarray]
    safe: SafeThreshold
    rated: int
    all_equal: bool

    @property
    def per_person(self) -> PerPerson:
        return self.counts[()].per_person


def audit(
    trials: Trials,
    families: Mapping[str, Mapping[str, np.ndarray]],
    *,
    fmr: float,
    folds: np.ndarray | None = None,
    replicates: int = 0,
    seed: int = 0,
    stored_threshold: float | None = None,
    lost: Mapping[Key, np.ndarray] | None = None,
) -> Audit:
    """`families` holds masks for `trials.within`. The family "groups" is also summarised.

    `lost` has each person's genuine pairs that got no score, for everyone and for each group. With
    it, the figures are given again under `MISSED`, with those pairs as rejections.
    """
    curve, groups = measure_curve(trials), families.get("groups", {})
    if not (curve.genuine or curve.impostors):
        raise LfaceError("There is no pair to evaluate.")
    both_kinds, lost = bool(curve.genuine and curve.impostors), lost or {}
    replicates *= both_kinds
    targets = [fmr, curve.eer if both_kinds else fmr, *LADDER]
    found = thresholds_at(trials, curve, targets) if curve.impostors else [math.nan] * len(targets)
    shared, equal, *steps = found
    safe = safe_threshold(trials, groups, fmr, shared)
    thresholds: dict[str | float, float] = {"target": shared, "safe": safe.threshold}
    thresholds |= dict(zip(LADDER, steps, strict=True))
    if stored_threshold is not None:
        thresholds["stored"] = stored_threshold

    masks: dict[Key, np.ndarray] = {
        (kind, name): mask for kind, named in families.items() for name, mask in named.items()
    }
    values: Values = {("threshold",): shared, ("safe", "threshold"): safe.threshold}
    counts, det, resamplers = dict[Key, Tally](), dict[Key, np.ndarray](), dict[Key, Resampler]()
    with progress_bar("Scoring", len(masks) + 1, "groups") as bar:
        for key in ((), *masks):
            part = trials.within(masks[key]) if key else trials
            own = measure_curve(part) if key else curve
            thinner = Thinner(own, seed) if replicates else None
            counts[key] = tally_errors(
                part, [*thresholds.values()], thinner.add if thinner else None
            )
            if thinner:
                resamplers[key] = thinner.finish(part.genuine)
            points = np.searchsorted(own.fmr, np.geomspace(1e-7, 1, 141), side="right") - 1
            det[key] = np.stack([rates[np.unique(points)] for rates in (own.fmr, own.fnmr)])
            rates = np.array([counts[key].rates_at(place) for place in (0, 1)])
            rates = rates if curve.impostors else rates * math.nan
            values |= _rates(key, own, rates, lost[key].sum() if key in lost else None)
            bar.update()

    setters = [name for name in groups if name not in safe.left_out]
    others = _Others(trials, counts[()].per_person, folds, equal, seed) if both_kinds else None
    values |= _gaps(values, groups, setters, fmr) | (others.figures() if others else {})
    rows = []
    with progress_bar("Resampling", replicates, "replicates") as bar:
        for copies in person_weights(trials.num_people, replicates, seed):
            row = _replicate(resamplers, copies, fmr, setters, lost)
            row |= _gaps(row, groups, setters, fmr) | (others.figures(copies) if others else {})
            rows.append(row)
            bar.update()
    drawn = {key: np.array([row[key] for row in rows]) for key in values}
    rated = len(others.people.people) if others and others.people else 0
    all_equal = bool(np.allclose(curve.edges, curve.edges[0], rtol=1e-5, atol=0))
    return Audit(values, drawn, thresholds, counts, det, safe, rated, all_equal)


def _replicate(
    resamplers: Mapping[Key, Resampler],
    copies: np.ndarray,
    fmr: float,
    setters: Collection[str],
    lost: Mapping[Key, np.ndarray],
) -> Values:
    """Both thresholds are set anew, so that their own uncertainty is in every interval."""
    drawn = {key: Replicate(source, copies) for key, source in resamplers.items()}
    shared = drawn[()].threshold_at(fmr)
    safe = max([shared, *(drawn["groups", name].threshold_at(fmr) for name in setters)])
    row: Values = {("threshold",): shared, ("safe", "threshold"): safe}
    for key, part in drawn.items():
        rates = np.array([part.rates_at(threshold) for threshold in (shared, safe)])
        row |= _rates(key, part.curve, rates, lost[key] @ copies if key in lost else None)
    return row


def _rates(key: Key, curve: Curve, rates: np.ndarray, lost: float | None) -> Values:
    """`rates` has the FMR and the FNMR at the shared threshold, then at the safe one."""
    values: Values = {(*key, "eer"): curve.eer}
    values |= {(*key, "fmr"): rates[0, 0], (*key, "fnmr"): rates[0, 1]}
    if key[:1] != ("clusters",):
        values |= {("safe", *key, "fmr"): rates[1, 0], ("safe", *key, "fnmr"): rates[1, 1]}
    if not key:
        values["auc",] = curve.auc
        values |= {("tar_at_fmr", f"{fmr:.0e}"): curve.tar_at(fmr) for fmr in FMR_GRID}
    if lost is not None:
        rejected = np.nan_to_num(rates[:, 1]) * curve.genuine + lost
        rates = np.stack([rates[:, 0], rejected / (curve.genuine + lost or math.nan)], axis=1)
        again = _rates(key, curve.with_lost(lost), rates, None)
        values |= {(MISSED, *name): value for name, value in again.items()}
    return values


def _gaps(values: Values, groups: Collection[str], setters: Collection[str], fmr: float) -> Values:
    gaps: Values = {}
    for start in ((), (MISSED,)) if (MISSED, "eer") in values else ((),):
        by_rate = [np.array([values[*start, "groups", g, rate] for g in groups]) for rate in RATES]
        gaps |= {(*start, "fairness", name): value for name, value in fairness(*by_rate).items()}
        worst = np.fmax.reduce([math.nan, *(values["groups", name, "fmr"] for name in setters)])
        gaps[*start, "safe", "worst_over_target"] = worst / fmr
    for name in groups:
        for rate in RATES:
            gaps["groups", name, f"{rate}_ratio"] = ratio(
                values["groups", name, rate], values[rate,]
            )
    return gaps


class _Others:
    """The figures that are not read off a curve: accuracy over folds, and those of individuals."""

    def __init__(
        self, trials: Trials, own: PerPerson, folds: np.ndarray | None, equal: float, seed: int
    ) -> None:
        self._trials, self._own, self._folds = trials, own, folds
        self._right, self.people = None, None
        if isinstance(trials, AllPairs):
            self.people = individuals(trials, equal, seed)
        elif folds is not None and len(np.unique(folds)) > 1:
            self._right = cross_validate(trials.pairs.scores, trials.same, folds)

    def figures(self, copies: np.ndarray | None = None) -> Values:
        copies = np.ones(self._trials.num_people) if copies is None else copies
        values: Values = {}
        if self.people:
            values |= {("individuals", k): v for k, v in self.people.figures(copies).items()}
            rated = np.repeat(np.arange(len(copies)), copies.astype(int) * (self._own.impostor > 0))
            fmrs = self._own.false_matches[rated] / self._own.impostor[rated]
            values["per_person", "fmr", "gini"] = gini(fmrs)
        if isinstance(self._trials, ListedPairs) and self._right is not None:
            weights = pair_weights(self._trials.pairs, copies)
            values["accuracy",] = fold_mean(self._right, np.asarray(self._folds), weights)
        return values
