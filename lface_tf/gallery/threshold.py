"""The threshold at which a share `fpir` of strangers is taken for someone in a gallery."""

import dataclasses
import math

import numpy as np

from lface_tf.gallery.evidence import Evidence, Scale, deviations_for
from lface_tf.gallery.index import Index

_MAX_PROBES, _MAX_FITTED = 2000, 500
# Two photos are alike past the score of this share of impostors.
_ALIKE_FMR = 1e-2
# Two names that score this many deviations above the expected threshold are one person.
_SAME_PERSON = 2.0
# Real impostor scores have a longer tail than a normal curve, and few people understate it.
_TAIL, _FEW = 1.1, 1.5
# Among fewer people, one who is there twice would be taken for the typical impostor.
_FEWEST_PEOPLE = 4
# Against the enrolled people's own pairs, the bundled faces count as this many.
_BUNDLED_PAIRS = 15


@dataclasses.dataclass(frozen=True)
class Limits:
    """
    Attributes:
        threshold: a probe is its nearest person above it.
        alike: a lenient 1:1 threshold, which two photos of one person should pass.
        same_person: two names that score above it are taken to be one person.
        warning: why the threshold may not give its FPIR, or "".
    """

    threshold: float
    alike: float
    same_person: float = math.inf
    warning: str = ""


def find_limits(index: Index, fpir: float, evidence: Evidence) -> Limits:
    """The limits for everyone, with the calibration's headroom for look-alikes if it has any."""
    # Each template is one more chance of a false match.
    fmr = -math.expm1(math.log1p(-fpir) / max(len(index.owners), 1))
    everyone = _for_everyone(index, fpir, fmr, evidence)
    threshold, alike = everyone.threshold + evidence.headroom, everyone.alike + evidence.headroom
    same_person = evidence.scale.through(everyone.threshold, fmr).above(
        deviations_for(fmr) + _SAME_PERSON
    )
    # The headroom for look-alikes also covers the error of an estimated threshold.
    warning = "" if evidence.threshold_for == "lookalikes" else everyone.warning
    return Limits(threshold, alike, max(same_person, threshold), warning)


def _for_everyone(index: Index, fpir: float, fmr: float, evidence: Evidence) -> Limits:
    """From the first that has enough pairs: the cohort, the enrolled people, a fitted curve."""
    people = len(index.places)
    if evidence.supports(fmr):
        return Limits(evidence.threshold_at(fmr), evidence.threshold_at(_ALIKE_FMR))

    scale, trust = _impostor_scale(index, evidence.scale)
    deviations = deviations_for(fmr) * (_TAIL + trust * _FEW / max(people, 1))
    alike = scale.above(deviations_for(_ALIKE_FMR))
    tops = _top_impostors(index, same_person=scale.above(deviations + _SAME_PERSON))
    needed = math.ceil(3 / fpir)
    # One less than its share, since a pair of look-alikes gives the same top score twice.
    allowed = int(fpir * len(tops)) - 1
    if people >= needed and allowed > 0:
        return Limits(float(tops[-allowed]), alike)

    floors = [scale.above(deviations)]
    if trust:
        floors += tops[-1:].tolist()
    if evidence.fmrs:
        floors.append(evidence.threshold_at(fmr))
    elif not trust and evidence.one_to_one is not None:
        floors.append(evidence.one_to_one)
    source = "" if trust else " from the model's scores on the bundled faces"
    warning = (
        f"{people:,} enrolled {'person is' if people == 1 else 'people are'} too few to support "
        f"an FPIR of {fpir:g}, so the threshold is an estimate{source}. About {needed:,} would, "
        "or a `calibration` on a larger cohort."
    )
    return Limits(max(floors), alike, warning=warning)


def _sample(index: Index, count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(len(index.owners))[:count]


def _impostor_scale(index: Index, bundled: Scale) -> tuple[Scale, float]:
    """The enrolled people's scale, drawn towards the bundled faces', and its own share in that."""
    people = len(index.places)
    if people < _FEWEST_PEOPLE:
        return bundled, 0.0
    firsts = np.unique(index.owners, return_index=True)[1][:_FEWEST_PEOPLE]
    rows = np.union1d(_sample(index, _MAX_FITTED), firsts)
    own = Scale.of(index.templates.take(rows), index.owners[rows])
    pairs = math.comb(people, 2)
    trust = pairs / (pairs + _BUNDLED_PAIRS)
    # The centre is known from few pairs, and is what differs most between cameras.
    return own._replace(spread=trust * own.spread + (1 - trust) * bundled.spread), trust


def _top_impostors(index: Index, same_person: float) -> np.ndarray:
    """Each sampled template's best score against other people, as if it were a stranger's."""
    if len(index.places) < _FEWEST_PEOPLE:
        return np.zeros(0)
    tops = []
    for rows in index.blocks(_sample(index, _MAX_PROBES)):
        for row, scores in zip(rows, index.scores(index.templates.take(rows)), strict=True):
            scores[index.owners == index.owners[row]] = -np.inf
            if scores.max() > same_person:
                scores[np.isin(index.owners, index.owners[scores > same_person])] = -np.inf
            tops.append(scores.max())
    return np.sort(tops)
