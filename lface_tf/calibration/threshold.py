"""The threshold, and the FMR at any other, from pairs that the formula was not fitted on."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lface_tf.calibration.formulas import (
    FOLDS,
    MAX_FEATURES,
    MOST_FACES,
    NUMPY,
    CohortSample,
    Formula,
    discriminants,
    looks_of,
)
from lface_tf.calibration.methods import FEWEST_PEOPLE, RELIABLE_EMBEDDINGS, weigh
from lface_tf.calibration.templates import Templates, unit
from lface_tf.errors import LfaceError
from lface_tf.metrics.lookalikes import Population, draw
from lface_tf.metrics.pairs import AllPairs

# MERGED: The threshold, and the FMR at any other, from pairs that the formula was not fitted on.


# The tail is counted exactly, this far down. Lower scores are placed by a sample of this size.
_EXACT, _SAMPLE = 20_000, 200_000
_POINTS = 200
# How many pairs of people, rather than of photos, the target allows to match: what all the pairs
# need for any threshold, and what those within the folds need for one without a safety margin.
_FEWEST_MATCHES, _ENOUGH_MATCHES = 0.15, 0.5
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Measured:
    """
    Attributes:
        curve: rising thresholds in its first row, and the FMR at each in its second.
    """

    threshold: float
    false_matches: int
    impostors: int
    curve: np.ndarray

    def threshold_at(self, fmr: float) -> float:
        return float(np.interp(fmr, *self.curve[::-1, ::-1]))

    def raised_to(self, threshold: float) -> "Measured":
        """With the whole curve moved up, so that the margin is kept at any other FMR."""
        rise = max(threshold - self.threshold, 0)
        curve = self.curve + np.array([[rise], [0]])
        return dataclasses.replace(self, threshold=self.threshold + rise, curve=curve)


def held_out_templates(formula: Formula, cohort: CohortSample) -> Templates:
    """Each fold's templates, from the formula fitted to the other folds."""
    vectors, offsets = np.empty(cohort.embeddings.shape), np.empty(len(cohort))
    folds = _folds(cohort.people)
    for fold in np.unique(folds):
        held = cohort.take(folds == fold)
        refitted = formula.refit(cohort.take(folds != fold))
        vectors[folds == fold], offsets[folds == fold] = refitted.templates(
            held.embeddings, held.features
        )
    return Templates(vectors, offsets)


def check_supports(people: np.ndarray, fmr: float) -> None:
    """Refuses a cohort that is too small to set a threshold for `fmr` on."""
    count, folds = len(np.unique(people)), _folds(people)
    impostors = sum(_impostors(people[folds == fold]) for fold in range(FOLDS))
    if _allowed(fmr, impostors) < 1:
        problem = f"gives {impostors:,} impostor pairs to set the threshold on,"
    elif fmr * math.comb(count, 2) < _FEWEST_MATCHES:
        problem = f"has {count} people. However many photos each has, they are"
    else:
        return
    raise LfaceError(
        f"The cohort {problem} too few for an FMR of {fmr:g}. Add people, or raise `fmr`: "
        f"about {_people_needed(fmr):,} people is the least that measures it."
    )


def measure(templates: Templates, people: np.ndarray, fmr: float) -> Measured:
    """Scores the pairs within each fold of `held_out_templates`.

    Two faces that are both in the cohort and resemble each other would lower each other's score.
    """
    folds, everyone = _folds(people), people.max() + 1
    parts = [folds == fold for fold in np.unique(folds)]
    found = _measure([AllPairs(templates.take(own), people[own], everyone) for own in parts], fmr)
    matches = fmr * sum(math.comb(len(np.unique(people[own])), 2) for own in parts)
    if matches >= _ENOUGH_MATCHES:
        return found
    # More photos of the same few people add pairs, but no more of the look-alikes who match.
    _log.warning(
        "%d people are too few to measure an FMR of %g, so the threshold is set with a wide "
        "margin. More people would let it refuse fewer genuine pairs.",
        len(np.unique(people)),
        fmr,
    )
    cautious = _measure([AllPairs(templates, people, everyone)], fmr * matches)
    return found.raised_to(cautious.threshold)


def _measure(parts: Sequence[AllPairs], fmr: float) -> Measured:
    impostors = sum(part.num_impostors for part in parts)
    allowed = _allowed(fmr, impostors)
    kept, highest, sample = min(max(allowed + 1, _EXACT), impostors), np.empty(0, "f4"), []
    for block in (block for part in parts for block in part.impostors()):
        scores = block.scores[~np.isnan(block.scores)]
        sample.append(scores[:: 1 + impostors // _SAMPLE].copy())
        highest = np.append(highest, scores)
        if len(highest) > kept:
            highest = np.partition(highest, -kept)[-kept:]
    highest = np.sort(highest)[::-1]

    above = np.unique(np.geomspace(1, impostors, _POINTS).round().astype(int)) - 1
    above = np.union1d(above, [allowed])
    lower = np.quantile(np.concatenate(sample), 1 - above[above >= kept] / impostors)
    thresholds = np.minimum.accumulate(np.append(highest[above[above < kept]], lower))
    curve = np.stack([thresholds, above / impostors])[:, ::-1]
    return Measured(float(highest[allowed]), allowed, impostors, curve)


def _folds(people: np.ndarray) -> np.ndarray:
    """By each person's own number, so that merging two names moves nobody else."""
    return np.random.default_rng(0).permutation(people.max() + 1)[people] % FOLDS


def _impostors(people: np.ndarray) -> int:
    return (len(people) ** 2 - int(np.sum(np.bincount(people) ** 2))) // 2


def _allowed(fmr: float, impostors: int) -> int:
    return min(math.floor(fmr * impostors * (1 + 1e-12)), impostors - 1)


def _people_needed(fmr: float) -> int:
    """So many that the target allows one of the pairs of people within the folds to match."""
    return 10 * math.ceil(math.sqrt(2 * FOLDS / fmr) / 10)


# MERGED: Where each face lies among the others by broad appearance, which finds its look-alikes.


class Looks(NamedTuple):
    """A unit vector for each face, or None with the reason why there are none."""

    vectors: np.ndarray | None
    reason: str = ""


def find_looks(faces: CohortSample) -> Looks:
    """From the features. Without them, from the embeddings, if those show broad appearance."""
    people = len(np.unique(faces.people))
    if people < 2:
        return Looks(None, "there are fewer than two people")
    if faces.features is not None and faces.features.shape[1] <= MAX_FEATURES:
        return Looks(looks_of(NUMPY, faces.features, *discriminants(faces)))
    missing = "there are no features"
    if faces.features is not None:
        missing = f"there are more than {MAX_FEATURES:,} features an image"
    if people < FEWEST_PEOPLE:
        return Looks(None, f"{missing}, and {people} people are too few to do without them")
    reliability = weigh(faces, by_features=False).reliability
    if reliability < RELIABLE_EMBEDDINGS:
        shown = f"a reliability of {reliability:.2f}, where {RELIABLE_EMBEDDINGS} is needed"
        return Looks(None, f"{missing}, and the embeddings do not show broad appearance ({shown})")
    return Looks(unit(faces.embeddings - faces.embeddings.mean(axis=0)))


# MERGED: A threshold that holds every sizeable group to the target, set without knowing the groups.


# Everyone's FMR is at least this many times under the target, and without looks, this many.
_UNDER, _UNDER_WITHOUT_LOOKS = 10, 30
# A neighbourhood's share of the faces, and the percentile of the neighbourhoods that is held.
# Without offsets a small group stands further out, and a neighbourhood that misses it costs more.
_WITH_OFFSETS, _WITHOUT_OFFSETS = (0.05, 96), (0.03, 98)
# More than an audit draws, so that the threshold hardly depends on the draw.
_NEIGHBOURHOODS = 800
# The margin of a cohort with a quarter of the people needed, in deviations of impostor scores.
# It was chosen on the cohort half of the LFW audit, to hold four models with 100 and 300 people.
_MARGIN = 0.45


def lookalike_threshold(
    templates: Templates, cohort: CohortSample, fmr: float, everyone: Measured
) -> float:
    """It holds nearly all neighbourhoods of look-alikes to `fmr`. `templates` are held out."""
    looks, rows = find_looks(cohort), cohort.sample_rows(2 * MOST_FACES)
    population = Population(templates.take(rows), cohort.people[rows])
    if looks.vectors is None:
        _log.warning(
            "Look-alikes cannot be found: %s. So the threshold holds everyone to 1/%d of the "
            "target instead. To aim at them, give `model` and `images`, or `lface embed`'s file.",
            looks.reason,
            _UNDER_WITHOUT_LOOKS,
        )
        # The pairs within the folds, which `everyone` rests on, can be too few for so low a rate.
        rate = fmr / _UNDER_WITHOUT_LOOKS
        all_pairs = population.tail(np.ones(len(rows), bool), np.inf, rate)
        return max(everyone.threshold_at(rate), all_pairs.threshold(rate))
    share, percentile = _WITH_OFFSETS if templates.offsets.any() else _WITHOUT_OFFSETS
    neighbourhoods = draw(looks.vectors[rows], np.random.default_rng(0), share, _NEIGHBOURHOODS)
    needed = [population.tail(own, np.inf, fmr).threshold(fmr) for own in neighbourhoods]
    floor = everyone.threshold_at(fmr / _UNDER)
    return (
        floor if np.isnan(needed).all() else max(float(np.nanpercentile(needed, percentile)), floor)
    )


def people_needed(fmr: float) -> int:
    """With so many, `fmr` lets about one pair of people match in a neighbourhood of 5%."""
    return round(math.sqrt(1000 / fmr))


def small_cohort_margin(templates: Templates, cohort: CohortSample, fmr: float) -> float:
    """What to add to `lookalike_threshold`, for the close strangers that few people do not show.

    It shrinks as a standard error does, and is 0 from `people_needed` on.
    """
    rows = cohort.sample_rows(2 * MOST_FACES)
    shortfall = people_needed(fmr) / len(np.unique(cohort.people[rows]))
    if shortfall <= 1:
        return 0.0
    rows = cohort.sample_rows(2000)
    faces, people = templates.take(rows), cohort.people[rows]
    deviation = faces.against(faces)[people[:, None] < people].std(dtype=np.float64)
    return float(_MARGIN * deviation * (math.sqrt(shortfall) - 1))
