"""The threshold at which a share `fpir` of strangers is taken for someone in a gallery."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
from scipy import stats

from lface_tf.calibration import Calibration
from lface_tf.gallery.index import Index
from lface_tf.metrics.safe import MIN_ERRORS

# One person gives nothing to estimate from. These cosines then stand in, for a match and for two
# photos that are alike. They suit modern models, and no weak one.
_CAUTIOUS, _ALIKE = 0.5, 0.25
_MAX_PROBES, _SCORES_AT_ONCE = 2000, 2**22
# Two names that score this many deviations above the expected threshold are one person.
_SAME_PERSON = 2.0
# Real impostor scores have a longer tail than a normal curve, and few people understate it.
_TAIL, _FEW = 1.1, 1.5
# Fewer people than this may well understate the deviation, so it is taken as at least typical.
_FEWEST_PEOPLE, _TYPICAL_SPREAD = 16, 0.10


@dataclasses.dataclass(frozen=True)
class Limits:
    """
    Attributes:
        threshold: a probe is its nearest person above it.
        alike: a lenient 1:1 threshold, which two photos of one person should pass.
        warning: why the threshold may not give its FPIR, or "".
    """

    threshold: float
    alike: float
    warning: str = ""


def find_limits(
    index: Index, fpir: float, calibration: Calibration | None, one_to_one: float | None = None
) -> Limits:
    """From the calibration's cohort where that has enough pairs, else from the enrolled people.

    `one_to_one` is the model's threshold for a pair, if it has one.
    """
    people, needed = len(index.names), math.ceil(3 / fpir)
    fmr = 1 - (1 - fpir) ** (1 / max(len(index.owners), 1))  # Each template is one more chance.
    floor, alike = max(_CAUTIOUS, one_to_one or 0), _ALIKE
    if calibration:
        lowest = MIN_ERRORS / calibration.impostors
        known = calibration.threshold_at(max(fmr, lowest))
        floor = calibration.threshold if known is None else known
        alike = calibration.threshold_at(1e-2) or calibration.threshold
        if known is not None and fmr >= lowest:
            return Limits(known, alike)
    warning = (
        f"{people:,} enrolled people are too few to support an FPIR of {fpir:g}, so the threshold "
        f"is an estimate. About {needed:,} would, or a `calibration` on a larger cohort."
    )
    if people < 2:
        return Limits(floor, alike, warning)
    above, deviations = _impostor_scale(index), stats.norm.isf(fmr) * (_TAIL + _FEW / people)
    tops, alike = (
        _top_impostors(index, above(deviations + _SAME_PERSON)),
        above(stats.norm.isf(1e-2)),
    )
    # One less than its share, since a pair of look-alikes gives the same top score twice.
    allowed = int(fpir * len(tops)) - 1
    if people >= needed and allowed > 0:
        return Limits(float(tops[-allowed]), alike)
    estimate = max(above(deviations), float(tops[-1]))
    return Limits(max(estimate, floor) if calibration else estimate, alike, warning)


def _sample(index: Index, count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(len(index.owners))[:count]


def _impostor_scale(index: Index) -> Callable[[float], float]:
    """The score that is so many deviations above the impostors' median.

    Both are robust to a person who is there twice, and taken after Fisher's transform, so that
    no number of deviations passes what a photo scores against itself.
    """
    rows = np.union1d(_sample(index, 500), np.unique(index.owners, return_index=True)[1][:2])
    some = index.templates.take(rows)
    scores = some.against(some)[index.owners[rows, None] != index.owners[rows]]
    shift = float(np.median(some.offsets))
    normal = np.arctanh(np.clip(scores + shift, -0.9999, 0.9999))
    centre, spread = np.median(normal), stats.median_abs_deviation(normal, scale="normal")
    if len(index.names) < _FEWEST_PEOPLE:
        spread = max(spread, _TYPICAL_SPREAD) if len(index.names) > 3 else _TYPICAL_SPREAD
    return lambda deviations: float(np.tanh(centre + deviations * spread)) - shift


def _top_impostors(index: Index, same_person: float) -> np.ndarray:
    """Each sampled template's best score against other people, as if it were a stranger's."""
    rows, tops = _sample(index, _MAX_PROBES), []
    for part in np.array_split(rows, math.ceil(len(rows) * len(index.owners) / _SCORES_AT_ONCE)):
        for row, scores in zip(part, index.scores(index.templates.take(part)), strict=True):
            scores[index.owners == index.owners[row]] = -np.inf
            if scores.max() > same_person:
                scores[index.owners == index.owners[scores.argmax()]] = -np.inf
            tops.append(scores.max())
    return np.sort(tops)
