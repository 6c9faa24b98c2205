"""Every rate of a set of pairs and of its groups, at one shared threshold, with replicates."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from lface_tf.errors import LfaceError
from lface_tf.metrics import catalogue
from lface_tf.metrics.accuracy import cross_validate, fold_mean
from lface_tf.metrics.catalogue import FMR_GRID, RATES
from lface_tf.metrics.curve import measure_curve, thresholds_at
from lface_tf.metrics.estimate import Estimate
from lface_tf.metrics.estimator import Estimator
from lface_tf.metrics.operating import LADDER, Offer, operating_points
from lface_tf.metrics.readings import Part, resample
from lface_tf.metrics.resampling import pair_weights
from lface_tf.metrics.result import (
    Audit,
    Bootstrap,
    Extremes,
    Group,
    Role,
)
from lface_tf.metrics.safe import safe_threshold, supports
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

        def scored(mask: np.ndarray | None, lost: np.ndarray | None) -> Part:
            pairs = trials if mask is None else trials.within(mask)
            own = curve if mask is None else measure_curve(pairs)
            part = Part(pairs, own, offer, bootstrap, lost, overall=mask is None)
            bar.update()
            return part

        everyone = scored(None, lost.get(None))
        parts = {name: scored(mask, lost.get(name)) for name, mask in groups.items()}
        clustered = {name: scored(mask, None) for name, mask in clusters.items()}

    setters = [part for name, part in parts.items() if name not in safe.left_out]
    others = [part for part in (*parts.values(), *clustered.values()) if part not in setters]
    drawn = [(shared, safe.threshold), *resample(everyone, setters, others, fmr, bootstrap)]
    plain = Estimator(everyone, parts, safe, fmr, np.array(drawn), counting_missed=False)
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
