"""The threshold, and the FMR at any other, from pairs that the formula was not fitted on."""

import dataclasses
import logging
import math
from collections.abc import Sequence

import numpy as np

from lface_tf.calibration.formula import FOLDS, CohortSample, Formula
from lface_tf.errors import LfaceError
from lface_tf.metrics.pairs import AllPairs
from lface_tf.metrics.templates import Templates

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
