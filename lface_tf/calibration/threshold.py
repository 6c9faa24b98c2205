"""The threshold, and the FMR at any other, from pairs that the formula was not fitted on."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from lface_tf.calibration.formula import FOLDS, Faces, Formula
from lface_tf.errors import LfaceError
from lface_tf.metrics.trials import AllPairs

# The tail is counted exactly, this far down. Lower scores are placed by a sample of this size.
_EXACT, _SAMPLE = 20_000, 200_000
_POINTS = 200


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


def measure(formula: Formula, faces: Faces, fmr: float) -> Measured:
    """Scores the pairs within each fold, with the formula fitted to the other folds.

    Two faces that are both in the cohort and resemble each other would lower each other's score.
    """
    folds = faces.folds(FOLDS)
    impostors = sum(_impostors(faces.people[folds == fold]) for fold in range(FOLDS))
    allowed = min(math.floor(fmr * impostors * (1 + 1e-12)), impostors - 1)
    if allowed < 1:
        raise LfaceError(
            f"The cohort gives {impostors:,} impostor pairs to set the threshold on, "
            f"too few for an FMR of {fmr:g}. Add people, or raise `fmr`."
        )
    kept, highest, sample = min(max(allowed + 1, _EXACT), impostors), np.empty(0, "f4"), []
    for scores in _held_out_scores(formula, faces, folds):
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


def _impostors(people: np.ndarray) -> int:
    return (len(people) ** 2 - int(np.sum(np.bincount(people) ** 2))) // 2


def _held_out_scores(formula: Formula, faces: Faces, folds: np.ndarray) -> Iterator[np.ndarray]:
    for fold in range(FOLDS):
        held = faces.take(folds == fold)
        templates = formula.refit(faces.take(folds != fold)).templates(
            held.embeddings, held.features
        )
        for block in AllPairs(templates, held.people, faces.people.max() + 1).impostors():
            yield block.scores[~np.isnan(block.scores)]
