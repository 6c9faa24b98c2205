"""The threshold at which a share `fpir` of strangers is taken for someone in a gallery."""

import dataclasses
import math
from statistics import NormalDist
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lface_tf.calibration.templates import Templates
from lface_tf.faces.ruins import PEOPLE, bundled_faces, resized
from lface_tf.gallery.index import Index
from lface_tf.metrics.rates import MIN_ERRORS

if TYPE_CHECKING:
    from lface_tf.models.model import LoadedModel


# MERGED: What a model and its calibration know of strangers' scores, before anyone is enrolled.
#
# The file stores it, so that a program with no model finds the same threshold.


_DEVIATION_OVER_MAD = 1.4826


class Scale(NamedTuple):
    """Impostors' scores as a normal curve, which is robust to a person who is there twice.

    It is fitted after Fisher's transform, so that no number of deviations passes what a photo
    scores against itself. `shift` is the usual offset, which the transform must not see.
    """

    centre: float
    spread: float
    shift: float

    @classmethod
    def of(cls, templates: Templates, people: np.ndarray) -> "Scale":
        scores = templates.against(templates)[people[:, None] < people]
        shift = float(np.median(templates.offsets))
        normal = _fisher(scores + shift)
        centre = float(np.median(normal))
        return cls(centre, _DEVIATION_OVER_MAD * float(np.median(np.abs(normal - centre))), shift)

    def above(self, deviations: float) -> float:
        """The score that is so many deviations above the median."""
        return float(np.tanh(self.centre + deviations * self.spread)) - self.shift

    def through(self, threshold: float, fmr: float) -> "Scale":
        """With its centre moved so that `threshold` gives `fmr`."""
        centre = float(_fisher(threshold + self.shift)) - deviations_for(fmr) * self.spread
        return self._replace(centre=centre)


def deviations_for(fmr: float) -> float:
    return -NormalDist().inv_cdf(fmr)


def _fisher(cosines: np.ndarray | float) -> np.ndarray:
    return np.arctanh(np.clip(cosines, -0.9999, 0.9999))


@dataclasses.dataclass(frozen=True)
class Evidence:
    """
    Attributes:
        bundled: the impostors among the bundled faces.
        one_to_one: the model's threshold for a pair, if it has one but no curve.
        one_to_one_fmr: the FMR that this was set for, if it was set for one.
        fmrs, thresholds: the calibration's cohort, from the least FMR that it supports upwards.
        threshold_for: whom the calibration holds to its FMR: "everyone" or "lookalikes".
        headroom: how far that puts a threshold above everyone's. `thresholds` are without it.
    """

    bundled: Scale
    one_to_one: float | None = None
    one_to_one_fmr: float | None = None
    fmrs: tuple[float, ...] = ()
    thresholds: tuple[float, ...] = ()
    threshold_for: str = "everyone"
    headroom: float = 0.0

    @classmethod
    def of(cls, model: "LoadedModel", bundled: Scale | None = None) -> "Evidence":
        """`bundled` spares the model those faces, if it has seen them before."""
        bundled, calibration = bundled or _bundled_scale(model), model.calibration
        if calibration is None or calibration.curve is None:
            return cls(bundled, model.info.threshold, model.info.fmr)
        all_thresholds, all_fmrs = calibration.curve[:, ::-1]
        least = min(MIN_ERRORS / calibration.impostors, 0.5)
        fmrs = np.append(least, all_fmrs[all_fmrs > least])
        thresholds = np.interp(fmrs, all_fmrs, all_thresholds)
        curve = tuple(fmrs.tolist()), tuple(thresholds.tolist())
        choice = calibration.threshold_for, calibration.headroom
        return cls(bundled, None, None, *curve, *choice)

    @classmethod
    def from_dict(cls, stored: dict) -> "Evidence":
        curve = {name: tuple(stored[name]) for name in ("fmrs", "thresholds")}
        return cls(**{**stored, **curve, "bundled": Scale(*stored["bundled"])})

    @property
    def scale(self) -> Scale:
        """The bundled faces', moved to agree with any threshold that was set on other faces."""
        if self.fmrs:
            return self.bundled.through(self.thresholds[0], self.fmrs[0])
        if self.one_to_one is not None and self.one_to_one_fmr:
            return self.bundled.through(self.one_to_one, self.one_to_one_fmr)
        return self.bundled

    def supports(self, fmr: float) -> bool:
        """Whether the cohort had enough pairs to set a threshold for `fmr`."""
        return bool(self.fmrs) and fmr >= self.fmrs[0]

    def threshold_at(self, fmr: float) -> float:
        """The cohort's threshold for `fmr`, or for the least FMR that it supports."""
        return float(np.interp(fmr, self.fmrs, self.thresholds))


def _bundled_scale(model: "LoadedModel") -> Scale:
    crops = resized(bundled_faces(), model.info.spec.image_size)
    templates = model.templates(*model.embed_with_features(crops))
    return Scale.of(templates, np.arange(len(crops)) % PEOPLE)


# MERGED: The threshold at which a share `fpir` of strangers is taken for someone in a gallery.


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
