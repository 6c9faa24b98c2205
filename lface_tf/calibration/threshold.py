"""Sets a cohort's two thresholds: the one for everyone, and the stricter one for look-alikes.

Both are measured on held-out templates. Two similar faces that were both in the formula's cohort
would lower each other's score, and the threshold would come out too low for new faces.
"""

from __future__ import annotations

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
from lface_tf.calibration.methods import FEWEST_PEOPLE, RELIABLE_EMBEDDINGS, measure_stability
from lface_tf.calibration.templates import Templates, unit
from lface_tf.errors import LfaceError
from lface_tf.metrics.lookalikes import Population, draw, impostor_pairs
from lface_tf.metrics.pairs import AllPairs
from lface_tf.metrics.rates import allowed_errors

_log = logging.getLogger(__name__)


def held_out_templates(formula: Formula, cohort: CohortSample) -> Templates:
    """Makes each fold's templates with the formula as it is fitted to the other folds."""
    vectors, offsets = np.empty(cohort.embeddings.shape), np.empty(len(cohort))
    folds = _folds(cohort.people)
    for fold in np.unique(folds):
        rows = folds == fold
        held, refitted = cohort.take(rows), formula.refit(cohort.take(~rows))
        vectors[rows], offsets[rows] = refitted.templates(held.embeddings, held.features)
    return Templates(vectors, offsets)


def _folds(people: np.ndarray) -> np.ndarray:
    """A person's fold follows from their own number, so merging two names moves nobody else."""
    return np.random.default_rng(0).permutation(people.max() + 1)[people] % FOLDS


# The threshold for everyone

# This many of the highest scores are kept exactly. The lower ones are estimated from a sample.
_EXACT_SCORES, _SAMPLED_SCORES = 20_000, 200_000
_CURVE_POINTS = 200
# These count the pairs of people, rather than of photos, that the target FMR allows to match. All
# the pairs must reach the first for any threshold. Those within the folds must reach the second for
# a threshold that has no safety margin.
_FEWEST_MATCHES, _ENOUGH_MATCHES = 0.15, 0.5


@dataclasses.dataclass(frozen=True)
class EveryonesThreshold:
    """The threshold that gives the target FMR over all impostor pairs.

    Attributes:
        false_matches: how many of the `impostors` pairs score above it.
        curve: rising thresholds in its first row, and the FMR at each in its second.
    """

    threshold: float
    false_matches: int
    impostors: int
    curve: np.ndarray

    def threshold_at(self, fmr: float) -> float:
        return float(np.interp(fmr, *self.curve[::-1, ::-1]))

    def raised_to(self, threshold: float) -> EveryonesThreshold:
        """Moves the whole curve up, so that any other FMR keeps the same margin."""
        rise = max(threshold - self.threshold, 0)
        curve = self.curve + np.array([[rise], [0]])
        return dataclasses.replace(self, threshold=self.threshold + rise, curve=curve)


def check_supports(people: np.ndarray, fmr: float) -> None:
    """Refuses a cohort that is too small to set a threshold for `fmr`."""
    count, folds = len(np.unique(people)), _folds(people)
    impostors = sum(int(impostor_pairs(np.bincount(people[folds == f]))) for f in range(FOLDS))
    if _allowed(fmr, impostors) < 1:
        problem = f"gives {impostors:,} impostor pairs to set the threshold on,"
    elif fmr * math.comb(count, 2) < _FEWEST_MATCHES:
        problem = f"has {count} people. However many photos each has, they are"
    else:
        return
    # With this many, the target allows one pair of people within the folds to match.
    least = 10 * math.ceil(math.sqrt(2 * FOLDS / fmr) / 10)
    raise LfaceError(
        f"The cohort {problem} too few for an FMR of {fmr:g}. Add people, or raise `fmr`: "
        f"about {least:,} people is the least that measures it."
    )


def threshold_for_everyone(
    templates: Templates, people: np.ndarray, fmr: float
) -> EveryonesThreshold:
    """Sets it on the pairs within each fold of `held_out_templates`."""
    folds, count = _folds(people), people.max() + 1
    parts = [folds == fold for fold in np.unique(folds)]
    found = _measure([AllPairs(templates.take(rows), people[rows], count) for rows in parts], fmr)
    matches = fmr * sum(math.comb(len(np.unique(people[rows])), 2) for rows in parts)
    if matches >= _ENOUGH_MATCHES:
        return found
    # More photos of the same few people add pairs, but no more of the look-alikes who match.
    _log.warning(
        "%d people are too few to measure an FMR of %g, so the threshold is set with a wide "
        "margin. More people would let it refuse fewer genuine pairs.",
        len(np.unique(people)),
        fmr,
    )
    cautious = _measure([AllPairs(templates, people, count)], fmr * matches)
    return found.raised_to(cautious.threshold)


def _measure(parts: Sequence[AllPairs], fmr: float) -> EveryonesThreshold:
    impostors = sum(part.num_impostors for part in parts)
    allowed = _allowed(fmr, impostors)
    kept = min(max(allowed + 1, _EXACT_SCORES), impostors)
    highest, sample = np.empty(0, "f4"), []
    for block in (block for part in parts for block in part.impostors()):
        scores = block.scores[~np.isnan(block.scores)]
        sample.append(scores[:: 1 + impostors // _SAMPLED_SCORES].copy())
        highest = np.append(highest, scores)
        if len(highest) > kept:
            highest = np.partition(highest, -kept)[-kept:]
    highest = np.sort(highest)[::-1]

    # Each point of the curve is the score that this many impostor pairs are above.
    above = np.unique(np.geomspace(1, impostors, _CURVE_POINTS).round().astype(int)) - 1
    above = np.union1d(above, [allowed])
    lower = np.quantile(np.concatenate(sample), 1 - above[above >= kept] / impostors)
    thresholds = np.minimum.accumulate(np.append(highest[above[above < kept]], lower))
    curve = np.stack([thresholds, above / impostors])[:, ::-1]
    return EveryonesThreshold(float(highest[allowed]), allowed, impostors, curve)


def _allowed(fmr: float, impostors: int) -> int:
    return min(allowed_errors(fmr, impostors), impostors - 1)


# The threshold for look-alikes
#
# A neighbourhood is the few percent of the cohort that look most like one face. Any sizeable group
# fills some neighbourhoods, so a threshold that holds nearly all of them holds the group too. A
# group of under about 4% of the cohort fills too few, and can be missed.

# The threshold also holds everyone's FMR to the target divided by the first. Where look-alikes
# cannot be found, it holds everyone to the target divided by the second instead.
_STRICTER, STRICTER_WITHOUT_LOOKS = 10, 30
# A neighbourhood's share of the faces, and the percentile of the neighbourhoods that is held.
# Without offsets a small group stands further out, so a neighbourhood that misses it costs more.
_WITH_OFFSETS, _WITHOUT_OFFSETS = (0.05, 96), (0.03, 98)
# This is more than an audit draws, so that the threshold hardly depends on the draw.
_NEIGHBOURHOODS = 800
# The margin of a cohort that has a quarter of the people needed, in standard deviations of the
# impostors' scores. We chose it on the cohort half of the LFW audit, with four models.
_MARGIN = 0.45


def threshold_for_lookalikes(
    templates: Templates, cohort: CohortSample, fmr: float, everyone: EveryonesThreshold
) -> float:
    """The threshold that holds nearly all neighbourhoods to `fmr`. `templates` are held out."""
    looks, rows = find_looks(cohort), cohort.sample_rows(2 * MOST_FACES)
    population = Population(templates.take(rows), cohort.people[rows])
    if looks.vectors is None:
        _log.warning(
            "Look-alikes cannot be found: %s. So the threshold holds everyone to 1/%d of the "
            "target instead. To aim at them, give `model` and `images`, or `lface embed`'s file.",
            looks.reason,
            STRICTER_WITHOUT_LOOKS,
        )
        # The pairs within the folds, which `everyone` rests on, can be too few for so low a rate.
        rate = fmr / STRICTER_WITHOUT_LOOKS
        all_pairs = population.tail(np.ones(len(rows), bool), np.inf, rate)
        return max(everyone.threshold_at(rate), all_pairs.threshold(rate))

    share, percentile = _WITH_OFFSETS if templates.offsets.any() else _WITHOUT_OFFSETS
    neighbourhoods = draw(looks.vectors[rows], np.random.default_rng(0), share, _NEIGHBOURHOODS)
    needed = [population.tail(members, np.inf, fmr).threshold(fmr) for members in neighbourhoods]
    floor = everyone.threshold_at(fmr / _STRICTER)
    if np.isnan(needed).all():
        return floor
    return max(float(np.nanpercentile(needed, percentile)), floor)


def small_cohort_margin(templates: Templates, cohort: CohortSample, fmr: float) -> float:
    """What the threshold for look-alikes gains, for the close strangers that few people lack."""
    deviations = margin_in_deviations(cohort.sample(2 * MOST_FACES).num_people, fmr)
    if not deviations:
        return 0.0
    rows = cohort.sample_rows(2000)
    faces, people = templates.take(rows), cohort.people[rows]
    return float(deviations * faces.against(faces)[people[:, None] < people].std(dtype=np.float64))


def margin_in_deviations(people: int, fmr: float) -> float:
    """The margin shrinks as a standard error does, and is 0 from `people_needed` on."""
    return _MARGIN * max(math.sqrt(people_needed(fmr) / people) - 1, 0.0)


def people_needed(fmr: float) -> int:
    """With this many, `fmr` lets about one pair of people match in a neighbourhood of 5%."""
    return round(math.sqrt(1000 / fmr))


class Looks(NamedTuple):
    """A unit vector for each face's broad appearance, or None with the reason why there is none."""

    vectors: np.ndarray | None
    reason: str = ""


def find_looks(faces: CohortSample) -> Looks:
    """Takes the looks from the features, or else from embeddings that show broad appearance."""
    people = faces.num_people
    if people < 2:
        return Looks(None, "there are fewer than two people")
    if faces.features is not None and faces.features.shape[1] <= MAX_FEATURES:
        return Looks(looks_of(NUMPY, faces.features, *discriminants(faces)))
    missing = "there are no features"
    if faces.features is not None:
        missing = f"there are more than {MAX_FEATURES:,} features an image"
    if people < FEWEST_PEOPLE:
        return Looks(None, f"{missing}, and {people} people are too few to do without them")
    reliability = measure_stability(faces, by_features=False).reliability
    if reliability < RELIABLE_EMBEDDINGS:
        shown = f"a reliability of {reliability:.2f}, where {RELIABLE_EMBEDDINGS} is needed"
        return Looks(None, f"{missing}, and the embeddings do not show broad appearance ({shown})")
    return Looks(unit(faces.embeddings - faces.embeddings.mean(axis=0)))
