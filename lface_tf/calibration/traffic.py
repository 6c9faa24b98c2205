"""Looks for signs that a calibration's threshold no longer holds, in photos that have no names.

It links the photos into people, and takes every other pair for an impostor pair. It is an alarm:
it names the problems that the traffic shows, and proves nothing when it finds none.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from lface_tf.calibration.calibration import Calibration
from lface_tf.calibration.fitting import MIN_PEOPLE
from lface_tf.calibration.formulas import MOST_FACES, CohortSample, chunks
from lface_tf.calibration.linking import (
    MOST_PHOTOS,
    Links,
    disagreement,
    find_crowds,
    first_photos,
    kept_photos,
    link,
)
from lface_tf.calibration.templates import Templates, unit
from lface_tf.calibration.threshold import find_looks
from lface_tf.formats.embeddings import Embeddings
from lface_tf.metrics.intervals import RateEvidence, interval, person_weights
from lface_tf.metrics.lookalikes import SHARE, Population, draw, high_percentile, impostor_pairs
from lface_tf.metrics.pairs import AllPairs
from lface_tf.metrics.rates import count_errors

# The problems that traffic can show, with the verdict of each. A cause comes before its effects.
PROBLEMS = {
    "camera": "fails",
    "other_model": "fails",
    "few_faces": "undecided",
    "over_limit": "fails",
    "unlike_cohort": "undecided",
    "maybe_over_limit": "undecided",
    "crowd": "undecided",
    "few_people": "undecided",
}
# An FMR over this many times the target is a problem.
TOLERANCE = 2
MAX_PHOTOS = 10_000
# The largest shares that are no problem: of photos with no face, and of people unlike the cohort's.
_MOST_FAILED, _MOST_UNLIKE = 0.05, 0.05
# Traffic can show a problem only if an FMR at the limit would give this many false matches.
_FEWEST_MATCHES = 3
# Two embeddings with a higher cosine than this are of one frame, which a stuck camera repeats.
_SAME_FRAME, _FRAME_PROBES = 1 - 1e-7, 500


@dataclasses.dataclass(frozen=True)
class TrafficMetrics:
    """What some traffic shows. An FMR is at the calibration's threshold, or NaN if unknown.

    Attributes:
        problems: those of `PROBLEMS` that the traffic shows, in that order.
        threshold_for: whom the threshold was set for: "everyone" or "lookalikes".
        photos: how many were given. `sampled` of them were looked at.
        people: how many the faces were linked into. `most_photos` are of one of them.
        crowded_photos: how many were linked into one visitor, but seem to be of several people.
        failures: how many of the sampled photos gave no usable face, by their status. Many copies
            of one frame count too, as "frozen".
        unlike_cohort: None where there are too few people to say.
    """

    problems: list[str]
    threshold: float
    threshold_for: str
    target_fmr: float
    everyone: LinkedRate
    lookalikes: LinkedRate
    photos: int
    sampled: int
    people: int
    most_photos: int
    crowded_photos: int
    failures: dict[str, int]
    unlike_cohort: Novelty | None

    @property
    def verdict(self) -> Literal["meets", "fails", "undecided"]:
        if any(PROBLEMS[problem] == "fails" for problem in self.problems):
            return "fails"
        return "undecided" if self.problems else "meets"

    @property
    def limit(self) -> float:
        return TOLERANCE * self.target_fmr

    @property
    def other_model(self) -> bool:
        return "other_model" in self.problems

    @property
    def promised(self) -> LinkedRate:
        """The rate of those whom the threshold was set for."""
        return self.everyone if self.threshold_for == "everyone" else self.lookalikes

    @property
    def fmr(self) -> float:
        return self.promised.fmr

    @property
    def interval(self) -> tuple[float, float]:
        return self.promised.interval

    @property
    def cannot_tell(self) -> str:
        return self.promised.cannot_tell

    @property
    def over_target(self) -> float:
        return self.fmr / self.target_fmr

    @property
    def everyones_fmr(self) -> float:
        return self.everyone.fmr


def sample_paths(paths: list[str]) -> list[str]:
    """Returns all the paths, or `MAX_PHOTOS` of them that are drawn at random."""
    rows = np.random.default_rng(0).permutation(len(paths))[:MAX_PHOTOS]
    return [paths[row] for row in np.sort(rows)]


def assess_traffic(calibration: Calibration, traffic: Embeddings, photos: int) -> TrafficMetrics:
    """Finds the problems in `traffic`, which is a sample of this many `photos`."""
    sampled, problems = len(traffic.paths) + len(traffic.failures), set[str]()
    failures = collections.Counter(why.status for why in traffic.failures.values())
    if (frozen := _most_copies(traffic.vectors)) > MOST_PHOTOS:
        failures["frozen"] = frozen
    if _is_over(failures.total(), sampled, _MOST_FAILED) or not traffic.paths:
        problems.add("camera")
    everyone = lookalikes = LinkedRate(cannot_tell="no photo gave a face")
    photos_each, crowded, novelty = np.zeros(0, int), 0, None

    if traffic.paths:
        features = traffic.features
        calibration.check_model(traffic.model, traffic.vectors.shape[1])
        calibration.check_features(
            traffic.features_model, 0 if features is None else features.shape[1]
        )
        links, cohort_links = (
            link(own) for own in (traffic.vectors, calibration.cohort.embeddings[:MOST_FACES])
        )
        faces = CohortSample(unit(traffic.vectors), links.usual, features)
        photos_each = np.bincount(links.usual)
        people = len(photos_each)
        can_link = links.are_clear or cohort_links.are_clear
        everyone, lookalikes = _measure_rates(calibration, faces, links, can_link)

        # Each person counts by one photo, and by their looks where the calibration has them.
        visitors, known = faces.take(first_photos(links.usual)), first_photos(cohort_links.usual)
        theirs, cohorts = calibration.cohort.likenesses(visitors.embeddings, visitors.features)
        novelty = measure_novelty(theirs, cohorts[known])

        problems |= _rate_problems(calibration, everyone, lookalikes)
        has_fingerprints = traffic.model and calibration.model
        if not has_fingerprints and calibration.looks_foreign(visitors.embeddings):
            problems.add("other_model")
        if novelty and _is_over(novelty.share * people, people, _MOST_UNLIKE):
            problems.add("unlike_cohort")
        if crowded := int(find_crowds(faces.embeddings, faces.people).sum()):
            problems.add("crowd")
        if math.comb(people, 2) * TOLERANCE * calibration.fmr < _FEWEST_MATCHES:
            problems.add("few_people")

    return TrafficMetrics(
        problems=[problem for problem in PROBLEMS if problem in problems],
        threshold=calibration.threshold,
        threshold_for=calibration.threshold_for,
        target_fmr=calibration.fmr,
        everyone=everyone,
        lookalikes=lookalikes,
        photos=photos,
        sampled=sampled,
        people=len(photos_each),
        most_photos=int(photos_each.max(initial=0)),
        crowded_photos=crowded,
        failures=dict(failures),
        unlike_cohort=novelty,
    )


def _most_copies(embeddings: np.ndarray) -> int:
    """How many photos have the commonest embedding. A few probes find any that is common."""
    faces = unit(embeddings)
    probes = faces[:: 1 + len(faces) // _FRAME_PROBES]
    return int(np.count_nonzero(probes @ faces.T > _SAME_FRAME, axis=1).max(initial=0))


def _is_over(count: float, total: int, share: float) -> bool:
    """Whether `count` is over that share of `total` by more than two standard errors."""
    return count > share * total + 2 * math.sqrt(share * total)


# The FMRs

# If this share of all pairs match, the photos may be those of a handful of people.
_HANDFUL = 0.15
# Look-alikes match about this many times as often as everyone does.
_LOOKALIKES_OVER_EVERYONE = 10
# With fewer people in a neighbourhood, one false match would be several times the usual target.
_FEWEST_NEIGHBOURS = 50
# Where no false match is seen, up to this many could be expected (the rule of three).
_UNSEEN_MATCHES = 3
_REPLICATES = 200
# The 95th percentile of another draw of neighbourhoods lies between these percentiles of ours.
_OTHER_DRAWS = 92, 98


@dataclasses.dataclass(frozen=True)
class LinkedRate:
    """An FMR among photos that were linked into people.

    Attributes:
        interval: it allows for the sample of people, and for doubtful links.
        at_least: what the interval's lower end would be if the model could show who came twice.
        cannot_tell: why `fmr` may be far from what true names would give, or "".
    """

    fmr: float = math.nan
    interval: tuple[float, float] = (0.0, 1.0)
    at_least: float = 0.0
    cannot_tell: str = ""


class _FmrInterval(NamedTuple):
    """An FMR under one set of links, with its 95% interval over people."""

    value: float
    low: float
    high: float


def _measure_rates(
    calibration: Calibration, faces: CohortSample, links: Links, can_link: bool
) -> tuple[LinkedRate, LinkedRate]:
    """Returns everyone's FMR and the look-alikes'. Each interval spans strict and loose links."""
    if len(np.unique(faces.people)) < MIN_PEOPLE:
        unknown = LinkedRate(cannot_tell=f"there seem to be fewer than {MIN_PEOPLE} people")
        return unknown, unknown
    templates = calibration.templates(faces.embeddings, faces.features)

    def measure(rate_of: Callable[..., _FmrInterval], rows: np.ndarray) -> LinkedRate:
        strict, usual, loose = (
            rate_of(templates.take(rows), people[rows], calibration.threshold)
            for people in (links.strict, links.usual, links.loose)
        )
        low, high = min(loose.low, usual.low), max(strict.high, usual.high)
        if can_link:
            return LinkedRate(
                usual.value, (low, high), low, disagreement(strict.value, loose.value)
            )
        # Unlinked genuine pairs can only raise the rate, so its upper end still holds.
        doubt = "the model may be too weak to show who came twice"
        return LinkedRate(usual.value, (0.0, high), low, doubt)

    kept = kept_photos(links.usual)
    everyone = measure(_everyones_fmr, kept)
    if everyone.fmr > max(_HANDFUL, 2 * TOLERANCE * calibration.fmr):
        unknown = LinkedRate(cannot_tell=f"{everyone.fmr:.0%} of all pairs match")
        return unknown, unknown
    looks, reason = find_looks(faces.take(kept))
    if looks is None:
        return everyone, LinkedRate(cannot_tell=reason)
    # As in a calibration, two photos of a person count. A frequent visitor would fill a
    # neighbourhood, and each photo of theirs that was not linked would match all the others.
    two_each = kept_photos(links.usual[kept], 2)
    share = max(SHARE, _FEWEST_NEIGHBOURS / (links.usual.max() + 1))
    neighbourhoods = draw(looks[two_each], np.random.default_rng(0), share)
    rate_of = functools.partial(_lookalikes_fmr, neighbourhoods=neighbourhoods)
    lookalikes = measure(rate_of, kept[two_each])
    # Among a few people, the look-alikes' rate is no surer than everyone's.
    ends = lookalikes.interval[0], max(lookalikes.interval[1], everyone.interval[1])
    return everyone, dataclasses.replace(lookalikes, interval=ends)


def _rate_problems(
    calibration: Calibration, everyone: LinkedRate, lookalikes: LinkedRate
) -> set[str]:
    """The look-alikes are judged whomever the threshold is for, since they are served worst.

    Their rate is a high percentile of noisy rates, and is often over the limit by chance. So it
    is a problem only if its lower end is over half the target as well.
    """
    target, limit = calibration.fmr, TOLERANCE * calibration.fmr
    if math.isnan(everyone.fmr):
        return {"few_faces"}
    if any(rate.interval[0] > limit for rate in (everyone, lookalikes)):
        return {"over_limit"}
    judged = [(rate.fmr, rate.at_least) for rate in (everyone, lookalikes)]
    if calibration.threshold_for == "lookalikes" and math.isnan(lookalikes.fmr):
        times = _LOOKALIKES_OVER_EVERYONE
        judged.append((times * everyone.fmr, times * everyone.at_least))
    seems_over = any(fmr > limit and at_least > target / 2 for fmr, at_least in judged)
    return {"maybe_over_limit"} if seems_over else set()


def _everyones_fmr(templates: Templates, people: np.ndarray, threshold: float) -> _FmrInterval:
    errors = count_errors(AllPairs(templates, people, people.max() + 1), [threshold])
    evidence = RateEvidence.of_errors(errors["fmr"])
    return _FmrInterval(evidence.rate, *evidence.interval())


def _lookalikes_fmr(
    templates: Templates, people: np.ndarray, threshold: float, neighbourhoods: np.ndarray
) -> _FmrInterval:
    """The 95th percentile of the neighbourhoods' FMRs.

    Noise in those rates raises their percentile, so the interval's ends are found in two ways. The
    lower is a percentile of the neighbourhoods' lower ends. The upper comes from a bootstrap.
    """
    population = Population(templates, people)
    copies = np.stack(list(person_weights(population.num_people, _REPLICATES, seed=0)), axis=1)
    rates, lows, resampled, sizes = [], [], [], []
    for members in neighbourhoods:
        tail = population.tail(members, threshold, fmr=0)
        if not tail.impostors:
            continue
        evidence = tail.evidence(threshold)
        matched = tail.pairs.where(tail.pairs.scores > np.float32(threshold))
        present = tail.photos > 0
        pairs = impostor_pairs(tail.photos[present, None] * copies[present])
        resampled.append((copies[matched.a] * copies[matched.b]).sum(axis=0) / np.maximum(pairs, 1))
        rates.append(evidence.rate)
        lows.append(evidence.interval()[0])
        sizes.append(tail.impostors)
    if not rates:
        return _FmrInterval(math.nan, 0.0, 1.0)
    rate, replicates = float(high_percentile(np.array(rates))), high_percentile(np.array(resampled))
    high = max(
        rate + interval(replicates)[1] - np.median(replicates),
        rate + _UNSEEN_MATCHES / np.median(sizes),
        np.percentile(rates, _OTHER_DRAWS[1]),
    )
    return _FmrInterval(rate, float(np.percentile(lows, _OTHER_DRAWS[0])), min(1.0, float(high)))


# People who are unlike the cohort

# At most this share of people like the cohort's are called unlike it by chance.
_CHANCE = 0.01


@dataclasses.dataclass(frozen=True)
class Novelty:
    """The share of the traffic's people who are unlike the cohort, and what chance would give."""

    share: float
    by_chance: float


def measure_novelty(traffic: np.ndarray, cohort: np.ndarray) -> Novelty | None:
    """Takes one unit vector for each person, and returns None if the traffic has too few.

    A face is unlike the cohort if several other visitors are nearer to it than any of the cohort.
    How often that happens by chance follows from the two sets' sizes alone, whatever the model.
    """
    others = len(traffic) - 1
    if others < 1:
        return None
    visitors_share = others / (others + len(cohort))
    nearer = math.ceil(math.log(_CHANCE) / math.log(visitors_share))
    if nearer > others:
        return None
    novel = 0
    for rows in chunks(len(traffic)):
        nearest = (traffic[rows] @ cohort.T).max(axis=1, keepdims=True)
        alike = traffic[rows] @ traffic.T
        alike[np.arange(len(alike)), np.arange(len(traffic))[rows]] = -np.inf
        novel += int(np.count_nonzero(np.count_nonzero(alike > nearest, axis=1) >= nearer))
    return Novelty(novel / len(traffic), visitors_share**nearer)
