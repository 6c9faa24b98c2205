"""The one list of groups that the verdict, the page and `compare` all read.

Its rows are the labelled groups, their opposites (such as "not Male"), the look-alikes, and the
groups that were found without labels. Each row has its rates at the audit's threshold, and at any
others that were asked for. The second half of this file measures the last two kinds.
"""

import dataclasses
import functools
import math
import operator
from typing import Any, Literal, NamedTuple

import numpy as np

from lface_tf.audit.dataset import AuditSet
from lface_tf.audit.performance import Performance
from lface_tf.calibration.fitting import find_looks
from lface_tf.calibration.formulas import CohortSample
from lface_tf.metrics.intervals import (
    Bootstrap,
    Estimate,
    RateEvidence,
    RatioEvidence,
    ScaledEvidence,
    resample_rate,
)
from lface_tf.metrics.lookalikes import (
    FoundFaces,
    GenuineScores,
    LookalikeEvidence,
    Population,
    Tail,
    draw,
    find_groups,
    high_percentile,
)
from lface_tf.metrics.pairs import first_of_each, sort_keys
from lface_tf.metrics.rates import MIN_ERRORS, RATES, Errors, Rate, allowed_errors, count_errors
from lface_tf.metrics.templates import unit

Kind = Literal["everyone", "label", "complement", "lookalikes", "found"]
# With fewer than these, a rate has too little data. It is shown and judged, but never advised from.
MIN_PEOPLE, MIN_GENUINE = 20, 100
# With fewer, a neighbourhood is a handful of faces.
_FEWEST_PHOTOS, _FEWEST_PEOPLE = 200, 50
# One person must not fill a neighbourhood, and the time grows as the square of the photos.
_PHOTOS_EACH, _MOST_PHOTOS = 10, 20_000
# A label overlaps a found group if this share of the group's photos have it. It covers the group
# if its own FMR is this share of the group's too, so that the label would have shown the fault.
_OVERLAPS, _COVERS = 0.25, 0.25
_SHEET_FACES = 24
# A threshold that accepts more pairs than this is too loose for them to be kept for `compare`.
_MOST_MATCHES_KEPT = 5_000_000


class Measurement(NamedTuple):
    """One rate: its evidence at the first threshold, and its value at every threshold."""

    evidence: RateEvidence | RatioEvidence | ScaledEvidence | LookalikeEvidence
    values: np.ndarray

    @classmethod
    def of(cls, errors: Errors) -> "Measurement":
        return cls(RateEvidence.of_errors(errors), errors.rates)

    @property
    def counts(self) -> RateEvidence:
        """The errors, pairs and people behind it. For the look-alikes, one neighbourhood's."""
        return self.evidence if isinstance(self.evidence, RateEvidence) else self.evidence.group

    def replicates(self, copies: np.ndarray) -> np.ndarray:
        """The rate for each row of `copies`, which has the copies of each person."""
        if not self.counts.pairs:
            return np.full(len(copies), math.nan)
        copies = copies[:, : len(self.counts.own_pairs)]
        if not isinstance(self.evidence, LookalikeEvidence):
            return resample_rate(self.counts, copies)
        each = [
            resample_rate(evidence, copies) for evidence in self.evidence.each if evidence.pairs
        ]
        return high_percentile(np.array(each)) if len(copies) else np.empty(0)


@dataclasses.dataclass(frozen=True, eq=False)
class GroupRow:
    """One row of the list.

    Attributes:
        rates: "fmr" and "fnmr", and "fmr_ratio" and "fnmr_ratio" where a ratio has a meaning.
        expected_fmr: what its FMR would be if it were served as intended.
    """

    name: str
    kind: Kind
    people: int
    rates: dict[str, Measurement]
    expected_fmr: float

    def has_enough_data(self, rate: str) -> bool:
        """Whether there is enough data to rank this rate or its ratio, and to advise from it."""
        rate = rate.removesuffix("_ratio")
        counts = self.rates[rate].counts
        if rate == "fnmr":
            enough_pairs = counts.pairs >= MIN_GENUINE or counts.errors >= MIN_ERRORS
            return counts.people >= MIN_PEOPLE and enough_pairs
        # Seeing no false match is evidence too, if the expected rate would have given many.
        enough_pairs = max(counts.errors, round(self.expected_fmr * counts.pairs)) >= MIN_ERRORS
        # A found group has already passed a test against chance.
        return self.kind == "found" or (counts.people >= MIN_PEOPLE and enough_pairs)

    def to_dict(self) -> dict[str, Any]:
        """Its row of `by_group`."""
        row: dict[str, Any] = {"group": self.name, "kind": self.kind, "people": self.people}
        for rate in RATES:
            measured, value = self.rates[rate], float(self.rates[rate].values[0])
            low, high = (math.nan, math.nan) if math.isnan(value) else measured.evidence.interval()
            row |= {rate: value, f"{rate}_low": low, f"{rate}_high": high}
            row |= {
                f"{rate}_errors": measured.counts.errors,
                f"{rate}_pairs": measured.counts.pairs,
            }
            row[f"{rate}_enough_data"] = self.has_enough_data(rate)
        return row


def count_group_errors(
    dataset: AuditSet, selection: np.ndarray | None, thresholds: np.ndarray
) -> dict[Rate, Errors]:
    """Counts a selection's errors. A genuine pair in which a face was missed counts as refused."""
    errors = count_errors(dataset.within(selection), thresholds)
    return errors | {"fnmr": errors["fnmr"].with_lost(dataset.lost(selection))}


def list_labelled(
    dataset: AuditSet, overall: dict[Rate, Errors], thresholds: np.ndarray, target: float
) -> list[GroupRow]:
    """The row of everyone, whose errors are `overall`, and then the rows that labels give."""
    columns = [
        {name: count_group_errors(dataset, mask, thresholds) for name, mask in values.items()}
        for values in dataset.columns.values()
    ]
    kinds: dict[str, Kind] = dict.fromkeys(dataset.complements, "complement")
    return labelled_rows(overall, columns, kinds | dict.fromkeys(dataset.groups, "label"), target)


def labelled_rows(
    overall: dict[Rate, Errors],
    columns: list[dict[str, dict[Rate, Errors]]],
    kinds: dict[str, Kind],
    target: float,
) -> list[GroupRow]:
    """`columns` has the errors of each value of each attribute. Those in `kinds` get a row."""
    expected = float(np.fmax(target, overall["fmr"].rates[0]))

    def row(name: str, kind: Kind, errors: dict[Rate, Errors]) -> GroupRow:
        people = int(np.count_nonzero(errors["fmr"].own_pairs + errors["fnmr"].own_pairs))
        rates: dict[str, Measurement] = {rate: Measurement.of(errors[rate]) for rate in RATES}
        return GroupRow(name, kind, people, rates, expected)

    rows = [row("everyone", "everyone", overall)]
    for errors in columns:
        # A group's FMR is set against that of all pairs who share a value of its column. Against
        # everyone's FMR even a fair model would fail, since unlike faces seldom match.
        alike = functools.reduce(operator.add, (of_value["fmr"] for of_value in errors.values()))
        for name, of_value in errors.items():
            if name in kinds:
                rows.append(row(name, kinds[name], of_value))
                rows[-1].rates["fmr_ratio"] = _ratio(of_value["fmr"], alike)
                rows[-1].rates["fnmr_ratio"] = _ratio(of_value["fnmr"], overall["fnmr"])
    return rows


def list_unlabelled(
    neighbourhoods: "Neighbourhoods", labelled: list[GroupRow], thresholds: np.ndarray
) -> list[GroupRow]:
    """The rows of the look-alikes and of each found group."""
    everyone, taken = labelled[0], {row.name for row in labelled}

    def row(name: str, kind: Kind, people: int, rates: dict[str, Measurement]) -> GroupRow:
        name = f"{name} (unlabelled)" if name in taken else name
        return GroupRow(name, kind, people, rates, everyone.expected_fmr)

    fmrs = np.array([tail.fmrs(thresholds) for tail in neighbourhoods.tails])
    refusals = [neighbourhoods.genuine.refusals(mask, thresholds) for mask in neighbourhoods.masks]
    fnmrs = [errors.rates for errors in refusals if errors.pairs] or [
        np.full(len(thresholds), math.nan)
    ]
    rates = {
        "fmr": Measurement(neighbourhoods.fmr, high_percentile(fmrs)),
        "fnmr": Measurement(neighbourhoods.fnmr, high_percentile(np.array(fnmrs))),
    }
    rows = [row("lookalikes", "lookalikes", rates["fmr"].counts.people, rates)]
    for number, found in enumerate(neighbourhoods.found, 1):
        tail = neighbourhoods.population.tail(found.tested, thresholds.min(), 0)
        matches = Measurement(found.evidence, tail.fmrs(thresholds))
        refused = Measurement.of(neighbourhoods.genuine.refusals(found.members, thresholds))
        # A found group has no column, so its FMR is set against the median neighbourhood's.
        usual = np.fmax(np.nanmedian(fmrs, axis=0), everyone.rates["fmr"].values)
        rates = {"fmr": matches, "fnmr": refused, "fmr_ratio": _scaled(matches, usual)}
        rates["fnmr_ratio"] = _scaled(refused, everyone.rates["fnmr"].values)
        people = int(np.count_nonzero(neighbourhoods.population.photos(found.members)))
        rows.append(row(f"found group {number}", "found", people, rates))
    return rows


def worst_row(rows: list[GroupRow], rate: Rate, place: int = 0) -> GroupRow | None:
    """The group with the highest rate at one of the thresholds, among those with enough data."""
    ranked = [row for row in rows if row.has_enough_data(rate)]
    return max(ranked, key=lambda row: row.rates[rate].values[place], default=None)


def _ratio(group: Errors, whole: Errors) -> Measurement:
    rest = whole - group
    with np.errstate(invalid="ignore"):
        values = group.rates / whole.rates if rest.pairs else group.rates * math.nan
    return Measurement(RatioEvidence(*map(RateEvidence.of_errors, (group, rest))), values)


def _scaled(rate: Measurement, over: np.ndarray) -> Measurement:
    over = np.where(over > 0, over, math.nan)
    return Measurement(ScaledEvidence(rate.counts, float(over[0])), rate.values / over)


class NeighbourhoodRates(NamedTuple):
    """Its rates, and the number of the found group that holds most of it, if one does."""

    fmr: float
    fnmr: float
    group: int | None


class Overlap(NamedTuple):
    """The share of a found group's photos that have a label, and the share of everyone's."""

    label: str
    share: float
    overall_share: float
    covers: bool


@dataclasses.dataclass(frozen=True)
class FoundGroup:
    """The FMR is that of the `tested_people`, whom the group was not chosen on.

    Attributes:
        labels: those that it overlaps, the most telling first. None without attributes.
        paths: its photos. They are not in metrics.json.
        sample: one photo each of a random few of its people. They are not in metrics.json.
    """

    people: int
    photos: int
    tested_people: int
    fmr: Estimate
    over_target: Estimate
    fnmr: Estimate
    fmr_interval: tuple[float, float]
    fnmr_interval: tuple[float, float]
    labels: list[Overlap] | None
    paths: list[str] = dataclasses.field(repr=False)
    sample: list[str] = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Lookalikes:
    """The 95th percentiles of the neighbourhoods' rates, at the audit's threshold.

    Attributes:
        fmr, high_fnmr: those percentiles. `over_target` is the FMR over the target.
        threshold: the one that holds everyone and 95% of the neighbourhoods to the target.
        fnmr: everyone's FNMR at that threshold.
        median_over_target: the median neighbourhood's FMR, which is what look-alikes usually cost.
        photos: how many were measured. It is 0 where there are no neighbourhoods.
        impostor: the pairs in the median neighbourhood.
        groups: those that were found, the worst first.
    """

    fmr: Estimate
    over_target: Estimate
    high_fnmr: Estimate
    threshold: Estimate
    fnmr: Estimate
    median_over_target: float = math.nan
    photos: int = 0
    impostor: int = 0
    groups: list[FoundGroup] = dataclasses.field(default_factory=list)
    neighbourhoods: list[NeighbourhoodRates] = dataclasses.field(default_factory=list)

    @classmethod
    def unknown(cls, reason: str) -> "Lookalikes":
        missing = Estimate(math.nan, reason=reason)
        return cls(missing, missing, missing, missing, missing)


@dataclasses.dataclass(frozen=True, eq=False)
class Neighbourhoods:
    """An audit's faces, in an order that does not depend on how they were listed.

    Attributes:
        threshold: the audit's.
        rows: each face's place among the audit's present images.
        looks: a unit vector of each face's broad appearance, by which neighbours are found.
        measured: the faces whose pairs count: no copy, and not too many of one person.
        masks: each neighbourhood's measured faces.
        tails: each neighbourhood's highest impostor pairs.
        found: the groups that stand out, the worst first.
    """

    threshold: float
    rows: np.ndarray
    population: Population
    looks: np.ndarray
    measured: np.ndarray
    masks: np.ndarray
    tails: list[Tail]
    found: list[FoundFaces]

    @functools.cached_property
    def genuine(self) -> GenuineScores:
        return GenuineScores.of(self.population, self.measured)

    @functools.cached_property
    def fmr(self) -> LookalikeEvidence:
        return LookalikeEvidence([tail.evidence(self.threshold) for tail in self.tails])

    @functools.cached_property
    def fnmr(self) -> LookalikeEvidence:
        return LookalikeEvidence([*map(self.refusals, self.masks)])

    def refusals(self, members: np.ndarray) -> RateEvidence:
        return RateEvidence.of_errors(self.genuine.refusals(members, np.array([self.threshold])))


def draw_neighbourhoods(
    dataset: AuditSet, threshold: float, loosest: float, fmr: float, seed: int
) -> Neighbourhoods | str:
    """The neighbourhoods, or the reason why there are none. A calibration does not change them.

    Their rates can be read at any threshold from `loosest` up, and at any that gives a
    neighbourhood an FMR of `fmr` or less.
    """
    if not (dataset.embedded and dataset.templates):
        return "scores do not say what anyone looks like"
    if dataset.pairs:
        # Taking the pairs that are not listed would put this row on other pairs than the rest.
        return "a list has too few pairs of look-alikes, so audit all pairs of the photos"
    embeddings, generator = unit(dataset.embedded.vectors), np.random.default_rng(seed)
    is_copy, people = dataset.copies.of_anyone, dataset.ids[dataset.present]
    random_rank = generator.permutation(people.max() + 1)[people]
    rows = np.lexsort((sort_keys(embeddings), is_copy, random_rank))
    measured = np.zeros(len(rows), bool)
    measured[first_of_each(random_rank[rows], _PHOTOS_EACH)[:_MOST_PHOTOS]] = True
    measured &= ~is_copy[rows]
    people, features = people[rows], dataset.embedded.features
    if measured.sum() < _FEWEST_PHOTOS or len(np.unique(people[measured])) < _FEWEST_PEOPLE:
        return f"it takes {_FEWEST_PHOTOS} distinct photos of {_FEWEST_PEOPLE} people or more"
    faces = CohortSample(embeddings[rows], people, None if features is None else features[rows])
    looks, reason = find_looks(faces)
    if looks is None:
        return reason
    masks = draw(looks, generator, among=measured) & measured
    population = Population(dataset.templates.take(rows), people)
    tails = [population.tail(mask, loosest, fmr) for mask in masks]
    found = find_groups(population, looks, measured, threshold, seed)
    return Neighbourhoods(threshold, rows, population, looks, measured, masks, tails, found)


def measure_lookalikes(
    neighbourhoods: Neighbourhoods,
    dataset: AuditSet,
    performance: Performance,
    target: float,
    overall_threshold: float,
    bootstrap: Bootstrap,
) -> Lookalikes:
    """`overall_threshold` is the threshold at which everyone's FMR is `target`."""
    fmrs, fnmrs = neighbourhoods.fmr, neighbourhoods.fnmr
    threshold, cost = _threshold_and_cost(
        neighbourhoods.tails, dataset, target, overall_threshold, bootstrap
    )
    return Lookalikes(
        fmr=_estimate(fmrs),
        over_target=_estimate(fmrs, target),
        high_fnmr=_estimate(fnmrs),
        threshold=threshold,
        fnmr=cost,
        median_over_target=fmrs.median / target,
        photos=int(neighbourhoods.measured.sum()),
        impostor=int(np.median([tail.impostors for tail in neighbourhoods.tails])),
        groups=[
            _describe(group, neighbourhoods, dataset, performance, target)
            for group in neighbourhoods.found
        ],
        neighbourhoods=[
            NeighbourhoodRates(matches.rate, refusals.rate, _group_of(mask, neighbourhoods))
            for matches, refusals, mask in zip(
                fmrs.each, fnmrs.each, neighbourhoods.masks, strict=True
            )
        ],
    )


def photo_errors(neighbourhoods: Neighbourhoods, dataset: AuditSet) -> dict[str, np.ndarray]:
    """What `compare` needs to measure this model on a group that another audit found.

    Photos are numbered as in the roster. `matches` has the two photos of each false match, and
    `genuine` and `refused` count each photo's genuine pairs. Each found group has a row of
    `members` and one of `tested`.
    """
    places = np.flatnonzero(dataset.present[dataset.asked])[neighbourhoods.rows]
    size, genuine, at = int(dataset.asked.sum()), neighbourhoods.genuine, neighbourhoods.threshold
    if neighbourhoods.fmr.median * len(places) ** 2 / 2 > _MOST_MATCHES_KEPT:
        return {}

    def spread(masks: list[np.ndarray]) -> np.ndarray:
        whole = np.zeros((len(masks), size), bool)
        whole[:, places] = np.reshape(masks, (len(masks), len(places)))
        return whole

    _, first, second = neighbourhoods.population.highest_impostors(np.ones(len(places), bool), at)
    refused = genuine.faces[genuine.scores <= np.float32(at)]
    return {
        "scored": dataset.present[dataset.asked],
        "matches": places[np.stack([first, second])].astype(np.int32),
        "genuine": np.bincount(places[genuine.faces], minlength=size),
        "refused": np.bincount(places[refused], minlength=size),
        "members": spread([group.members for group in neighbourhoods.found]),
        "tested": spread([group.tested for group in neighbourhoods.found]),
    }


def _estimate(evidence: RateEvidence | LookalikeEvidence, over: float = 1) -> Estimate:
    low, high = evidence.interval()
    interval = low / over, high / over
    return Estimate(evidence.rate / over, interval=interval, reason="there is no such pair")


def _threshold_and_cost(
    tails: list[Tail],
    dataset: AuditSet,
    target: float,
    overall_threshold: float,
    bootstrap: Bootstrap,
) -> tuple[Estimate, Estimate]:
    """The threshold that holds the look-alikes to the target, and everyone's FNMR at it."""
    if not allowed_errors(target, np.median([tail.impostors for tail in tails])):
        reason = "a neighbourhood has too few impostor pairs for the target"
        return Estimate(math.nan, reason=reason), Estimate(math.nan, reason=reason)
    draw_counts = np.array(list(bootstrap.draws()), np.float32).T
    known = draw_counts[: len(tails[0].photos)]
    each = np.array([tail.resampled_thresholds(target, known) for tail in tails])
    # A replicate draws the neighbourhoods anew, as well as the people.
    picks = np.random.default_rng(bootstrap.seed).integers(len(tails), size=each.shape)
    picks[:, 0] = np.arange(len(tails))
    thresholds = high_percentile(np.take_along_axis(each, picks, axis=0))
    if len(thresholds) > 1:
        # Resampling adds noise to every neighbourhood, which would lift a high percentile.
        thresholds[1:] += thresholds[0] - np.median(thresholds[1:])
    thresholds = np.maximum(thresholds, overall_threshold)
    genuine, lost, fnmrs = dataset.trials.genuine, dataset.lost(None), []
    for threshold, resample in zip(thresholds, draw_counts.T.astype(np.float64), strict=True):
        weights = resample[genuine.a]
        refused = weights[genuine.scores <= np.float32(threshold)].sum()
        fnmrs.append((refused + resample @ lost) / (weights.sum() + resample @ lost or math.nan))
    return Estimate.of_thresholds(thresholds), Estimate.of_draws(fnmrs, "there is no genuine pair")


def _describe(
    found: FoundFaces,
    neighbourhoods: Neighbourhoods,
    dataset: AuditSet,
    performance: Performance,
    target: float,
) -> FoundGroup:
    images = np.flatnonzero(dataset.present)[neighbourhoods.rows[found.members]]
    overlaps = []
    for name, mask in dataset.image_groups.items():
        if (share := float(mask[images].mean())) >= _OVERLAPS:
            covers = bool(performance.groups[name].fmr >= _COVERS * found.evidence.rate)
            overlaps.append(Overlap(name, share, float(mask[dataset.present].mean()), covers))
    overlaps.sort(key=lambda overlap: overlap.overall_share - overlap.share)
    # The people are in a random order already.
    firsts = np.sort(np.unique(dataset.ids[images], return_index=True)[1])
    refusals = neighbourhoods.refusals(found.members)
    return FoundGroup(
        people=len(firsts),
        photos=len(images),
        tested_people=found.evidence.people,
        fmr=_estimate(found.evidence),
        over_target=_estimate(found.evidence, target),
        fnmr=_estimate(refusals),
        fmr_interval=found.evidence.interval(),
        fnmr_interval=refusals.interval(),
        labels=overlaps if dataset.image_groups else None,
        paths=sorted(dataset.paths[image] for image in images),
        sample=[dataset.paths[image] for image in images[firsts[:_SHEET_FACES]]],
    )


def _group_of(mask: np.ndarray, neighbourhoods: Neighbourhoods) -> int | None:
    """The number, from 1, of the found group that shares half of its faces or of the mask's."""
    for number, group in enumerate(neighbourhoods.found, 1):
        smaller = min(mask.sum(), np.count_nonzero(group.members & neighbourhoods.measured))
        if 2 * np.count_nonzero(mask & group.members) >= smaller:
            return number
    return None
