"""Turns the readings of everyone and of the groups into estimates, with their intervals."""

import dataclasses
import math
from typing import cast

import numpy as np

from lface_tf.metrics import catalogue
from lface_tf.metrics.catalogue import Figure, Rate
from lface_tf.metrics.estimate import Estimate
from lface_tf.metrics.fairness import explain_undefined, fairness
from lface_tf.metrics.readings import Part
from lface_tf.metrics.result import (
    Fairness,
    GroupRates,
    Performance,
    Rates,
    Safe,
)
from lface_tf.metrics.safe import SafeThreshold


@dataclasses.dataclass(frozen=True)
class Estimator:
    """Makes estimates of the parts' readings. `thresholds` has each draw's shared and safe one."""

    everyone: Part
    groups: dict[str, Part]
    safe: SafeThreshold
    target_fmr: float
    thresholds: np.ndarray
    counting_missed: bool

    def performance(self) -> Performance:
        read, size = self.everyone.readings(self.counting_missed), self.everyone.size
        fmr = _rate(catalogue.FMR, read.fmr, self.everyone, "fmr")
        return Performance(
            eer=Estimate.of_draws(catalogue.EER, read.eer, size),
            auc=Estimate.of_draws(catalogue.AUC, read.auc, size),
            threshold=Estimate.of_draws(catalogue.THRESHOLD, self.thresholds[:, 0], size),
            fmr=fmr.with_interval(None) if fmr else fmr,  # The choice of the threshold fixes it.
            fnmr=_rate(catalogue.FNMR, read.fnmr, self.everyone, "fnmr"),
            tar_at_fmr={
                figure.key[-1]: Estimate.of_draws(figure, values, size)
                for figure, values in zip(catalogue.TARS, read.tars.T, strict=True)
            },
            safe=self._safe(),
            fairness=self._fairness(),
            groups={name: self.group(part) for name, part in self.groups.items()},
        )

    def group(self, part: Part) -> GroupRates:
        own, overall = (p.readings(self.counting_missed) for p in (part, self.everyone))
        eer = Estimate.of_draws(catalogue.EER, own.eer, part.size)
        fmr = _rate(catalogue.FMR, own.fmr, part, "fmr")
        fnmr = _rate(catalogue.FNMR, own.fnmr, part, "fnmr")
        return GroupRates(
            eer=eer,
            fmr=fmr,
            fnmr=fnmr,
            eer_ratio=_ratio(catalogue.EER_RATIO, eer, overall.eer, part),
            fmr_ratio=_ratio(catalogue.FMR_RATIO, fmr, overall.fmr, part),
            fnmr_ratio=_ratio(catalogue.FNMR_RATIO, fnmr, overall.fnmr, part),
        )

    def _safe(self) -> Safe:
        def rates(part: Part) -> Rates:
            read = part.readings(self.counting_missed)
            fmr = _rate(catalogue.SAFE_FMR, read.safe_fmr, part, "fmr")
            return Rates(fmr, _rate(catalogue.SAFE_FNMR, read.safe_fnmr, part, "fnmr"))

        safe, overall = self.safe, rates(self.everyone)
        worst = np.full(len(self.thresholds), math.nan)
        for name in self.groups.keys() - set(safe.left_out):
            worst = np.fmax(worst, self.groups[name].readings(False).fmr)
        none_can = "no group has enough impostor pairs for the target FMR"
        return Safe(
            threshold=Estimate.of_draws(
                catalogue.SAFE_THRESHOLD, self.thresholds[:, 1], self.everyone.size
            ),
            fmr=overall.fmr,
            fnmr=overall.fnmr,
            set_by=safe.set_by,
            left_out=safe.left_out,
            worst_group=safe.worst_group,
            worst_over_target=Estimate.of_draws(
                catalogue.WORST_OVER_TARGET, worst / self.target_fmr, none_can
            ),
            groups={name: rates(part) for name, part in self.groups.items()},
        )

    def _fairness(self) -> Fairness:
        read = [part.readings(self.counting_missed) for part in self.groups.values()]
        shape = len(read), 3, len(self.thresholds)
        by_draw = np.reshape([(own.eer, own.fmr, own.fnmr) for own in read], shape).T
        summaries = [fairness(*rates) for rates in by_draw]
        estimates = {}
        for figure in catalogue.GAPS:
            name = figure.key[-1]
            reason = explain_undefined(name, list(self.groups), *by_draw[0])
            estimates[name] = Estimate.of_draws(figure, [own[name] for own in summaries], reason)
        return cast(Fairness, estimates)


def _rate(figure: Figure, values: np.ndarray, part: Part, rate: Rate) -> Estimate:
    """Resampling cannot bound a rate with no errors, so it gets the bound that a verdict gives."""
    estimate = Estimate.of_draws(figure, values, part.size)
    return estimate.with_interval((0.0, part.unseen[rate])) if estimate == 0 else estimate


def _ratio(figure: Figure, own: Estimate, overall: np.ndarray, part: Part) -> Estimate:
    with np.errstate(divide="ignore", invalid="ignore"):
        values = np.append(own, own.replicates) / overall
    reason = "everyone's is zero, and cannot be divided by" if overall[0] == 0 else part.size
    ratio = Estimate.of_draws(figure, values, reason)
    if ratio == 0 and own.high > 0 and own.figure is not catalogue.EER:
        return ratio.with_interval((0.0, own.high / float(overall[0])))
    return ratio
