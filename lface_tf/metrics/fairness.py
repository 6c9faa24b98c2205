"""How unequally groups and single people are served. What is undefined is NaN or infinite.

A person's error is the mean of their FMR and their FNMR, at the threshold of the overall EER. Two
disjoint halves of their photos give two measurements of it whose noise is independent. So the
halves' covariance over people is the true variance, and people who are chosen as the worst on one
half are measured without bias on the other.
"""

import dataclasses
import math
from typing import Literal, NamedTuple

import numpy as np

from lface_tf.metrics.intervals import Bootstrap, Estimate
from lface_tf.metrics.pairs import AllPairs, Trials
from lface_tf.metrics.rates import RATES, Errors, Rate, measure_curve, threshold_at

# The FMR's weight against the FNMR's, in FDR, IR and GARBE.
_ALPHA = 0.5
# Each half needs a genuine pair, and the worst tenth needs a person.
MIN_PHOTOS, MIN_RATED = 4, 10
_SPLITS = 32
_WORST_LISTED = 10


# Gaps between groups.


def gini(values: np.ndarray) -> float:
    """n/(n − 1) · ΣΣ|x_i − x_j| / (2 n² mean x), which runs from 0 to 1."""
    count = len(values)
    if count < 2:
        return math.nan
    if np.ptp(values) == 0:
        return 0.0
    ranks = 2 * np.arange(1, count + 1) - count - 1
    return float(ranks @ np.sort(values) / ((count - 1) * values.sum()))


def _ratio(top: float, bottom: float) -> float:
    return float(top / bottom) if bottom else (math.inf if top > 0 else math.nan)


def _summary(rates: np.ndarray) -> dict[str, float]:
    rates = rates[~np.isnan(rates)]
    summary = dict.fromkeys(("mean", "worst", "std", "range", "max_min", "max_geomean"), math.nan)
    if len(rates):
        summary |= {"mean": float(rates.mean()), "worst": float(rates.max())}
    if len(rates) > 1:
        geomean = math.exp(np.log(rates).mean()) if rates.all() else 0.0
        summary |= {
            "std": float(rates.std(ddof=1)),
            "range": float(np.ptp(rates)),
            "max_min": _ratio(rates.max(), rates.min()),
            "max_geomean": _ratio(rates.max(), geomean),
        }
    return summary | {"gini": gini(rates)}


def fairness(eer: np.ndarray, fmr: np.ndarray, fnmr: np.ndarray) -> dict[str, float]:
    """Every summary of the groups' rates. A group whose rate is NaN stays out of that rate's."""
    equal, false_match, rejection = map(_summary, (eer, fmr, fnmr))
    result = {
        "std": equal["std"],
        "gini": equal["gini"],
        "ser": equal["max_min"],
        "eer_mean": equal["mean"],
        "eer_worst": equal["worst"],
    }
    for name, summary in (("fmr", false_match), ("fnmr", rejection)):
        for key in ("gini", "max_min", "max_geomean", "mean", "worst"):
            result[f"{name}_{key}"] = summary[key]
    return result | {
        "fdr": 1 - _ALPHA * false_match["range"] - (1 - _ALPHA) * rejection["range"],
        "ir": false_match["max_min"] ** _ALPHA * rejection["max_min"] ** (1 - _ALPHA),
        "garbe": _ALPHA * false_match["gini"] + (1 - _ALPHA) * rejection["gini"],
    }


def _rates_behind(summary: str) -> list[Literal["eer", "fmr", "fnmr"]]:
    """The groups' rates that one of `fairness`'s summaries is made of."""
    if summary in ("fdr", "ir", "garbe"):
        return ["fmr", "fnmr"]
    if summary.startswith("fmr_"):
        return ["fmr"]
    return ["fnmr"] if summary.startswith("fnmr_") else ["eer"]


def explain_undefined(
    summary: str, groups: list[str], eer: np.ndarray, fmr: np.ndarray, fnmr: np.ndarray
) -> str:
    """Why one of `fairness`'s summaries of these rates is undefined, supposing that it is."""
    reason = "a group's rate is zero, and cannot be divided by"
    for rate in _rates_behind(summary):
        values = {"eer": eer, "fmr": fmr, "fnmr": fnmr}[rate]
        if np.isfinite(values).sum() < 2:
            return f"fewer than two groups have an {rate.upper()}"
        if zeros := [name for name, value in zip(groups, values, strict=True) if value == 0]:
            reason = f"the {rate.upper()} of {', '.join(zeros)} is zero, and cannot be divided by"
    return reason


# The errors of single people.


@dataclasses.dataclass(frozen=True)
class PersonErrors:
    """The people who have at least `MIN_PHOTOS` photos. With under `MIN_RATED`, figures are NaN.

    Attributes:
        people: their indices.
        errors: each one's error, over all their photos.
        products: the product of their two halves' errors, as a mean over every way to halve.
        ranked: for each of some random halvings, the people from worst to best on one half.
        measured: their errors on the other half, in that order.
    """

    threshold: float
    people: np.ndarray
    errors: np.ndarray
    products: np.ndarray
    ranked: np.ndarray
    measured: np.ndarray

    def figures(self, copies: np.ndarray | None = None) -> dict[str, float]:
        """The mean and the standard deviation of people's true errors, and the worst tenth's mean.

        The worst tenth are those who seem worst on half their photos. For a bootstrap replicate,
        give the copies of every person.
        """
        weights = np.ones(len(self.people)) if copies is None else copies[self.people]
        count = weights.sum()
        if len(self.people) < MIN_RATED or count < 2:
            return {"mean": math.nan, "spread": math.nan, "worst_tenth": math.nan}
        total = weights @ self.errors
        squared_mean = (total**2 - weights @ self.errors**2) / (count * (count - 1))
        variance = weights @ self.products / count - squared_mean
        reached = np.minimum(np.cumsum(weights[self.ranked], axis=1), count / 10)
        worst = (np.diff(reached, prepend=0) * self.measured).sum(axis=1) / (count / 10)
        return {
            "mean": float(total / count),
            "spread": math.sqrt(variance) if variance > 1e-15 else 0.0,
            "worst_tenth": float(worst.mean()),
        }


def individuals(trials: AllPairs, threshold: float | None = None, seed: int = 0) -> PersonErrors:
    """Measures each person's error at `threshold`, which by default is that of the overall EER."""
    if threshold is None:
        curve = measure_curve(trials)
        threshold = threshold_at(trials, curve, curve.eer)
    people = np.flatnonzero(trials.images >= MIN_PHOTOS)
    people = people if len(people) >= MIN_RATED else people[:0]
    # In the order of their vectors, so that the halves do not depend on anyone's name.
    keys = [trials.keys[rows].tolist() for rows in trials.rows_of(people)]
    people = people[sorted(range(len(keys)), key=keys.__getitem__)]
    fmrs = _photo_fmrs(trials, threshold) if len(people) else np.empty(0)
    generator = np.random.default_rng(seed)
    errors, products = np.empty((2, len(people)))
    halves = np.empty((2 * _SPLITS, len(people)))
    for place, rows in enumerate(trials.rows_of(people)):
        count = rows.stop - rows.start
        first = generator.random((count, _SPLITS)).argsort(axis=0) < count // 2
        members = np.hstack([first, ~first]).astype(np.float64)
        rejections, inside = np.zeros(count), np.zeros(2 * _SPLITS)
        for some, scores in trials.own_scores(rows):
            rejected = scores <= threshold
            rejections += rejected.sum(axis=0)
            rejections[some] += rejected.sum(axis=1)
            inside += (rejected @ members * members[some]).sum(axis=0)
        sizes = members.sum(axis=0)
        halves[:, place] = (fmrs[rows] @ members / sizes + inside / _pairs(sizes)) / 2
        errors[place] = (fmrs[rows].mean() + rejections.sum() / 2 / _pairs(count)) / 2
        products[place] = _mean_product(fmrs[rows], rejections)
    ranked = np.argsort(-halves.round(12), axis=1, kind="stable")
    measured = np.take_along_axis(np.roll(halves, _SPLITS, axis=0), ranked, axis=1)
    return PersonErrors(threshold, people, errors, products, ranked, measured)


def _pairs(count: np.ndarray | int) -> np.ndarray | float:
    return count * (count - 1) / 2


def _photo_fmrs(trials: AllPairs, threshold: float) -> np.ndarray:
    matches, start = np.zeros(len(trials.people)), 0
    for block in trials.impostors():
        matched = block.scores > threshold
        matches[start:] += matched.sum(axis=0)
        matches[start : start + len(matched)] += matched.sum(axis=1)
        start += len(matched)
    return matches / (len(trials.people) - trials.images[trials.people])


def _mean_product(fmrs: np.ndarray, rejections: np.ndarray) -> float:
    """From each photo's FMR and rejected pairs: the mean over all terms that share no photo."""
    count, rejected = len(fmrs), rejections.sum() / 2
    both_fmr = (fmrs.sum() ** 2 - fmrs @ fmrs) / (count * (count - 1))
    mixed = fmrs @ (rejected - rejections) / (count * _pairs(count - 1))
    disjoint = rejected**2 + rejected - rejections @ rejections
    return float(both_fmr + 2 * mixed + disjoint / (_pairs(count) * _pairs(count - 2))) / 4


# What an audit stores about single people.


class Individuals(NamedTuple):
    """People's errors without sampling noise, over the `people` who have four images or more."""

    mean: Estimate
    spread: Estimate
    worst_tenth: Estimate
    people: int


class PersonRate(NamedTuple):
    person: str
    rate: float
    errors: int
    pairs: int


@dataclasses.dataclass(frozen=True)
class RateSpread:
    """One rate over the `people` who have it, of whom the `affected` met an error."""

    people: int
    affected: int
    mean: float
    median: float
    p90: float
    max: float
    std: float
    gini: Estimate
    worst: list[PersonRate]


class PerPerson(NamedTuple):
    """Each person's own rates at the audit's threshold."""

    fmr: RateSpread
    fnmr: RateSpread


def measure_individuals(
    trials: Trials, eer: Estimate, eer_threshold: float, bootstrap: Bootstrap
) -> Individuals:
    if not (isinstance(trials, AllPairs) and eer.known):
        reason = eer.reason or "it needs all pairs of some images, not a list"
        unknown = Estimate(math.nan, reason=reason)
        return Individuals(unknown, unknown, unknown, 0)
    rated = individuals(trials, eer_threshold, bootstrap.seed)
    drawn = [rated.figures(copies) for copies in bootstrap.draws()]
    reason = f"it needs {MIN_RATED} people with at least {MIN_PHOTOS} images each"
    figures = {
        name: Estimate.of_draws([figures[name] for figures in drawn], reason) for name in drawn[0]
    }
    return Individuals(**figures, people=len(rated.people))


def measure_per_person(
    errors: dict[Rate, Errors], names: list[str], bootstrap: Bootstrap
) -> PerPerson | None:
    """How people's own rates are spread. It is None without names, or without a kind of pair."""
    if not (names and all(counted.pairs for counted in errors.values())):
        return None
    return PerPerson(*(_spread(errors[rate], names, bootstrap) for rate in RATES))


def _spread(of_all: Errors, names: list[str], bootstrap: Bootstrap) -> RateSpread:
    rated = np.flatnonzero(of_all.own_pairs)
    errors, pairs = of_all.own_errors[rated], of_all.own_pairs[rated]
    rates = errors / pairs
    ginis = [gini(rates.repeat(copies[rated].astype(int))) for copies in bootstrap.draws()]
    return RateSpread(
        people=len(rated),
        affected=int(np.count_nonzero(errors)),
        mean=float(rates.mean()),
        median=float(np.median(rates)),
        p90=float(np.quantile(rates, 0.9)),
        max=float(rates.max()),
        std=float(rates.std(ddof=1)) if len(rated) > 1 else math.nan,
        gini=Estimate.of_draws(ginis, "fewer than two people have that rate"),
        worst=[
            PersonRate(names[rated[row]], float(rates[row]), int(errors[row]), int(pairs[row]))
            for row in np.lexsort((-errors, -rates))[:_WORST_LISTED]
            if errors[row]
        ],
    )
