"""Finds the threshold at which a share `fpir` of strangers is taken for someone in a gallery.

It finds the threshold for everyone first. A calibrated gallery then adds headroom, so that the
threshold also holds strangers whom the model crowds together, such as small children.
"""

from __future__ import annotations

import dataclasses
import math
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from lface_tf.calibration.calibration import Calibration
from lface_tf.calibration.fitting import STRICTER_WITHOUT_LOOKS, margin_in_deviations
from lface_tf.calibration.formulas import median_and_mad
from lface_tf.faces.orl import PEOPLE, bundled_faces, resized
from lface_tf.gallery.index import Index
from lface_tf.metrics.rates import MIN_ERRORS
from lface_tf.metrics.templates import Templates
from lface_tf.models.model import LoadedModel

# At most this many templates stand in for strangers, and a curve is fitted to this many.
_MAX_PROBES, _MAX_FITTED = 2000, 500
# Two photos are alike if they score higher than all but this share of impostor pairs.
_ALIKE_FMR = 1e-2
# Two names are one person if they score this many standard deviations above the threshold.
_SAME_PERSON = 2.0
# Real impostor scores have a longer tail than a normal curve, and few people understate it. So a
# fitted threshold is stretched by the first factor, plus the second over the number of people.
_LONGER_TAIL, _FEW_PEOPLE = 1.1, 1.5
# Among fewer people, someone who is there twice would be taken for the typical impostor.
_FEWEST_PEOPLE = 4
# When the enrolled people's scores are averaged with the bundled faces', those count as this many.
_BUNDLED_PAIRS = 15


@dataclasses.dataclass(frozen=True)
class GalleryThresholds:
    """The scores by which a gallery decides, at its present size.

    Attributes:
        threshold: a probe is named as its nearest person if it scores above this.
        alike: a lenient threshold for a pair, which two photos of one person should pass.
        same_person: two names that score above this are taken to be one person.
        warning: why the threshold may not give its FPIR, or "".
    """

    threshold: float
    alike: float
    same_person: float = math.inf
    warning: str = ""


def find_thresholds(index: Index, fpir: float, impostors: ImpostorScores) -> GalleryThresholds:
    # Each template is one more chance of a false match.
    fmr = -math.expm1(math.log1p(-fpir) / max(len(index.owners), 1))
    everyone = _for_everyone(index, fpir, fmr, impostors)
    threshold = everyone.threshold + impostors.headroom
    curve = impostors.normal_fit.recentred(everyone.threshold, fmr)
    # The headroom for look-alikes also covers any error in the estimate of everyone's threshold.
    warning = "" if impostors.headroom else everyone.warning
    if impostors.headroom and impostors.threshold_for == "everyone":
        warning = (
            "The calibration's threshold is for everyone, so the gallery raised its own from "
            f"{everyone.threshold:.3f} to {threshold:.3f} to keep out look-alikes. That is an "
            "estimate. Run `lface calibrate` again to measure it, or say `uncalibrated` to accept "
            "the risk of the lower one."
        )
    return GalleryThresholds(
        threshold=threshold,
        alike=everyone.alike + impostors.headroom,
        same_person=max(curve.score_at(_deviations_for(fmr) + _SAME_PERSON), threshold),
        warning=warning,
    )


def _for_everyone(
    index: Index, fpir: float, fmr: float, impostors: ImpostorScores
) -> GalleryThresholds:
    """Uses the first that has enough pairs: the cohort, the enrolled people, or a fitted curve."""
    if impostors.supports(fmr):
        return GalleryThresholds(impostors.threshold_at(fmr), impostors.threshold_at(_ALIKE_FMR))

    people = len(index.places)
    fit, trust = _fit_enrolled(index, impostors.normal_fit)
    deviations = _deviations_for(fmr) * (_LONGER_TAIL + trust * _FEW_PEOPLE / max(people, 1))
    alike = fit.score_at(_deviations_for(_ALIKE_FMR))
    tops = _top_impostors(index, same_person=fit.score_at(deviations + _SAME_PERSON))
    needed = math.ceil(3 / fpir)  # By the rule of three, fewer people could show no error at all.
    # We allow one false match fewer than `fpir` would, since two look-alikes count each other.
    allowed = int(fpir * len(tops)) - 1
    if people >= needed and allowed > 0:
        return GalleryThresholds(float(tops[-allowed]), alike)

    floors = [fit.score_at(deviations)]
    if trust:
        floors += tops[-1:].tolist()
    if impostors.fmrs:
        floors.append(impostors.threshold_at(fmr))
    elif not trust and impostors.one_to_one is not None:
        floors.append(impostors.one_to_one)
    source = "" if trust else " from the model's scores on the bundled faces"
    warning = (
        f"{people:,} enrolled {'person is' if people == 1 else 'people are'} too few to support "
        f"an FPIR of {fpir:g}, so the threshold is an estimate{source}. About {needed:,} would, "
        "or a `calibration` on a larger cohort."
    )
    return GalleryThresholds(max(floors), alike, warning=warning)


def _fit_enrolled(index: Index, bundled: NormalFit) -> tuple[NormalFit, float]:
    """Returns the enrolled people's curve, blended with the bundled faces', and their weight."""
    people = len(index.places)
    if people < _FEWEST_PEOPLE:
        return bundled, 0.0
    firsts = np.unique(index.owners, return_index=True)[1][:_FEWEST_PEOPLE]
    rows = np.union1d(_sample(index, _MAX_FITTED), firsts)
    enrolled = NormalFit.of(index.templates.take(rows), index.owners[rows])
    pairs = math.comb(people, 2)
    trust = pairs / (pairs + _BUNDLED_PAIRS)
    # We keep their own centre. Few pairs suffice for it, and it differs most between cameras.
    return enrolled._replace(spread=trust * enrolled.spread + (1 - trust) * bundled.spread), trust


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


def _sample(index: Index, count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(len(index.owners))[:count]


@dataclasses.dataclass(frozen=True)
class ImpostorScores:
    """What a model and its calibration know of strangers' scores, before anyone is enrolled.

    The gallery's file stores it, so that a program with no model finds the same threshold.

    Attributes:
        bundled: the impostor scores among the faces that come with this package.
        one_to_one: the model's threshold for a pair, if it has one and there is no cohort's curve.
        one_to_one_fmr: the FMR that this threshold was set for, if it was set for one.
        fmrs, thresholds: the cohort's curve for everyone, from the least FMR that it supports.
        threshold_for: whom the calibration is for. It is "everyone" if there is none.
        headroom: how far the threshold for look-alikes is above everyone's. It is estimated if
            the calibration is for everyone, and is 0 if there is no calibration.
    """

    bundled: NormalFit
    one_to_one: float | None = None
    one_to_one_fmr: float | None = None
    fmrs: tuple[float, ...] = ()
    thresholds: tuple[float, ...] = ()
    threshold_for: str = "everyone"
    headroom: float = 0.0

    @classmethod
    def of(cls, model: LoadedModel, bundled: NormalFit | None = None) -> ImpostorScores:
        """Give `bundled` if it is known, so that the model need not embed those faces again."""
        bundled, calibration = bundled or _fit_bundled(model), model.calibration
        if calibration is None:
            return cls(bundled, model.info.threshold, model.info.fmr)
        headroom = _headroom(calibration, bundled)
        scores = cls(bundled, threshold_for=calibration.threshold_for, headroom=headroom)
        if calibration.curve is None:
            return dataclasses.replace(
                scores, one_to_one=model.info.threshold, one_to_one_fmr=model.info.fmr
            )
        all_thresholds, all_fmrs = calibration.curve[:, ::-1]
        least = min(MIN_ERRORS / calibration.impostors, 0.5)
        fmrs = np.append(least, all_fmrs[all_fmrs > least])
        thresholds = np.interp(fmrs, all_fmrs, all_thresholds)
        return dataclasses.replace(
            scores, fmrs=tuple(fmrs.tolist()), thresholds=tuple(thresholds.tolist())
        )

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> ImpostorScores:
        curve = {name: tuple(stored[name]) for name in ("fmrs", "thresholds")}
        return cls(**{**stored, **curve, "bundled": NormalFit(*stored["bundled"])})

    @property
    def normal_fit(self) -> NormalFit:
        """The bundled faces' curve, moved to agree with any threshold that other faces gave."""
        if self.fmrs:
            return self.bundled.recentred(self.thresholds[0], self.fmrs[0])
        if self.one_to_one is not None and self.one_to_one_fmr:
            return self.bundled.recentred(self.one_to_one, self.one_to_one_fmr)
        return self.bundled

    def supports(self, fmr: float) -> bool:
        """Whether the cohort had enough pairs to set a threshold for `fmr`."""
        return bool(self.fmrs) and fmr >= self.fmrs[0]

    def threshold_at(self, fmr: float) -> float:
        """The cohort's threshold for `fmr`, or for the least FMR that it supports."""
        return float(np.interp(fmr, self.fmrs, self.thresholds))


def _headroom(calibration: Calibration, bundled: NormalFit) -> float:
    """The calibration's headroom for look-alikes, or an estimate if it was made for everyone.

    Without headroom, a small cohort's calibration names a fifth or more of the small children who
    are strangers. The estimate is what `calibrate` does where it cannot find look-alikes: it holds
    everyone far under the target, here on a normal curve, and adds a small cohort's margin.
    """
    if calibration.threshold_for == "lookalikes":
        return calibration.headroom
    fmr = calibration.fmr
    deviations = _deviations_for(fmr / STRICTER_WITHOUT_LOOKS) - _deviations_for(fmr)
    deviations += margin_in_deviations(len(calibration.people), fmr)
    median, higher = (calibration.threshold_at(NormalDist().cdf(-z)) for z in (0, 1))
    if median is None or higher is None:  # A calibration before format 3 has no curve.
        median, higher = bundled.score_at(0), bundled.score_at(1)
    return deviations * (higher - median)


def _fit_bundled(model: LoadedModel) -> NormalFit:
    crops = resized(bundled_faces(), model.info.image_size)
    templates = model.templates(*model.embed_with_features(crops))
    return NormalFit.of(templates, np.arange(len(crops)) % PEOPLE)


class NormalFit(NamedTuple):
    """Impostor scores as a normal curve. A person who is there twice hardly moves it.

    It is fitted after Fisher's transform, so that no number of deviations passes what a photo
    scores against itself. `shift` is the usual offset, which is removed before the transform.
    """

    centre: float
    spread: float
    shift: float

    @classmethod
    def of(cls, templates: Templates, people: np.ndarray) -> NormalFit:
        scores = templates.against(templates)[people[:, None] < people]
        shift = float(np.median(templates.offsets))
        return cls(*median_and_mad(_fisher(scores + shift)), shift)

    def score_at(self, deviations: float) -> float:
        """The score that is this many standard deviations above the median."""
        return float(np.tanh(self.centre + deviations * self.spread)) - self.shift

    def recentred(self, threshold: float, fmr: float) -> NormalFit:
        """Moves the centre so that `threshold` gives `fmr`."""
        centre = float(_fisher(threshold + self.shift)) - _deviations_for(fmr) * self.spread
        return self._replace(centre=centre)


def _deviations_for(fmr: float) -> float:
    return -NormalDist().inv_cdf(fmr)


def _fisher(cosines: np.ndarray | float) -> np.ndarray:
    return np.arctanh(np.clip(cosines, -0.9999, 0.9999))
