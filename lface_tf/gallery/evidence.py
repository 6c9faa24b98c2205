"""What a model and its calibration know of strangers' scores, before anyone is enrolled.

The file stores it, so that a program with no model finds the same threshold.
"""

import dataclasses
from statistics import NormalDist
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lface_tf.faces.bundled import PEOPLE, bundled_faces, resized
from lface_tf.metrics.rates import MIN_ERRORS
from lface_tf.metrics.templates import Templates

if TYPE_CHECKING:
    from lface_tf.recognition.model import LoadedModel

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
