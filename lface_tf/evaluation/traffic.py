"""Whether a calibration's threshold holds on photos that have no names."""

import collections
import dataclasses
import math
from collections.abc import Callable

import numpy as np

from lface_tf.calibration import Calibration
from lface_tf.calibration.formula import MOST_FACES, CohortSample
from lface_tf.calibration.inputs import MIN_PEOPLE
from lface_tf.calibration.linked_rates import (
    Rate,
    disagreement,
    everyones_fmr,
    kept_photos,
    lookalikes_fmr,
)
from lface_tf.calibration.linking import Links, link
from lface_tf.calibration.looks import find_looks
from lface_tf.calibration.novelty import Novelty, measure_novelty
from lface_tf.evaluation.verdict import Verdict, against_limit
from lface_tf.formats.embeddings import Embeddings
from lface_tf.metrics.templates import unit

# The verdict is on this many times the target.
TOLERANCE = 2
MAX_PHOTOS = 10_000
# Where this share of all pairs match, the photos may be those of a handful of people.
_HANDFUL = 0.15


@dataclasses.dataclass(frozen=True)
class TrafficMetrics:
    """
    Attributes:
        threshold_for: whose FMR `fmr` is: "everyone" or "lookalikes".
        fmr: at the calibration's threshold. NaN where there is none.
        interval: it allows for the sample of people, and for doubtful links.
        everyones_fmr: the same as `fmr`, unless that is the look-alikes'.
        cannot_tell: why `fmr` may be far from what true names would give, or "".
        photos: how many were given. `sampled` of them were looked at.
        people: how many the faces were linked into. `most_photos` are of one of them.
        failures: how many of the sampled photos gave no face, by their status.
        unlike_cohort: None where there are too few people to say.
        other_model: whether the embeddings seem to be another model's than the cohort's.
    """

    verdict: Verdict
    threshold: float
    threshold_for: str
    target_fmr: float
    fmr: float
    interval: tuple[float, float]
    everyones_fmr: float
    cannot_tell: str
    photos: int
    sampled: int
    people: int
    most_photos: int
    failures: dict[str, int]
    unlike_cohort: Novelty | None
    other_model: bool

    @property
    def limit(self) -> float:
        return TOLERANCE * self.target_fmr

    @property
    def over_target(self) -> float:
        return self.fmr / self.target_fmr


def sample_paths(paths: list[str]) -> list[str]:
    """All of them, or `MAX_PHOTOS` drawn at random."""
    rows = np.random.default_rng(0).permutation(len(paths))[:MAX_PHOTOS]
    return [paths[row] for row in np.sort(rows)]


def assess_traffic(calibration: Calibration, traffic: Embeddings, photos: int) -> TrafficMetrics:
    """`traffic` is a sample of so many `photos`, and has at least one face."""
    calibration.check_model(traffic.model, traffic.vectors.shape[1])
    features = traffic.features
    calibration.check_features(traffic.features_model, 0 if features is None else features.shape[1])
    links = link(traffic.vectors)
    faces = CohortSample(unit(traffic.vectors), links.usual, features)
    cohort_links = link(calibration.cohort.embeddings[:MOST_FACES])

    rows = kept_photos(links.usual)
    everyone, rate_of, obstacle = _rates(calibration, faces.take(rows))
    strict, usual, loose = (rate_of(own[rows]) for own in (links.strict, links.usual, links.loose))
    interval = min(loose.low, usual.low), max(strict.high, usual.high)
    if not obstacle and not (links.are_clear or cohort_links.are_clear):
        # Unlinked genuine pairs can only raise the rate, so its upper end still holds.
        interval = 0.0, interval[1]
        obstacle = (
            "hardly any photos are clearly of one person, here or in the cohort, so the model may "
            "be too weak to show repeat visitors"
        )
    if not obstacle and usual.unsteady:
        obstacle = "a few neighbourhoods are far above the rest, so it depends on which are drawn"
    return TrafficMetrics(
        verdict=against_limit(*interval, TOLERANCE * calibration.fmr),
        threshold=calibration.threshold,
        threshold_for=calibration.threshold_for,
        target_fmr=calibration.fmr,
        fmr=usual.value,
        interval=interval,
        everyones_fmr=everyone,
        cannot_tell=obstacle or disagreement(strict.value, loose.value),
        photos=photos,
        sampled=len(traffic.paths) + len(traffic.failures),
        people=len(np.unique(links.usual)),
        most_photos=int(np.bincount(links.usual).max()),
        failures=dict(collections.Counter(why.status for why in traffic.failures.values())),
        unlike_cohort=_novelty(calibration, faces, links, cohort_links),
        other_model=calibration.looks_foreign(traffic.vectors),
    )


def _rates(
    calibration: Calibration, faces: CohortSample
) -> tuple[float, Callable[[np.ndarray], Rate], str]:
    """Everyone's FMR; the promised one, for any way to link `faces`; and why there is none."""

    def unknown(people: np.ndarray) -> Rate:
        return Rate(math.nan, 0.0, 1.0)

    if len(np.unique(faces.people)) < MIN_PEOPLE:
        return math.nan, unknown, f"there seem to be fewer than {MIN_PEOPLE} people"
    templates = calibration.templates(faces.embeddings, faces.features)
    threshold = calibration.threshold
    everyone = everyones_fmr(templates, faces.people, threshold).value
    if everyone > max(_HANDFUL, 2 * TOLERANCE * calibration.fmr):
        return everyone, unknown, f"{everyone:.0%} of all pairs match, as if a few people made them"
    if calibration.threshold_for == "everyone":
        return everyone, lambda people: everyones_fmr(templates, people, threshold), ""
    looks, reason = find_looks(faces)
    if looks is None:
        return everyone, unknown, f"look-alikes cannot be found: {reason}"
    return everyone, lambda people: lookalikes_fmr(templates, people, looks, threshold), ""


def _novelty(
    calibration: Calibration, faces: CohortSample, links: Links, cohort_links: Links
) -> Novelty | None:
    """By their looks, where the calibration has them. Each person counts by one photo."""
    visitors, known = (np.unique(own.usual, return_index=True)[1] for own in (links, cohort_links))
    firsts = faces.take(visitors)
    theirs, cohorts = calibration.cohort.likenesses(firsts.embeddings, firsts.features)
    return measure_novelty(theirs, cohorts[known])
