"""The rates of everyone or of one group, on the sample and on each draw of the people."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from lface_tf.metrics.bounds import bound_unseen_rate, count_effective_people
from lface_tf.metrics.catalogue import FMR_GRID, Rate
from lface_tf.metrics.curve import Curve
from lface_tf.metrics.operating import Offer
from lface_tf.metrics.resampling import Replicate, Thinner
from lface_tf.metrics.result import (
    FEW_GENUINE,
    FEW_MATCHES,
    FEW_PEOPLE,
    MIN_GENUINE,
    MIN_PEOPLE,
    Bootstrap,
    Counts,
)
from lface_tf.metrics.safe import MIN_ERRORS
from lface_tf.metrics.tallies import tally_errors
from lface_tf.metrics.trials import Trials
from lface_tf.progress import progress_bar


class Reading(NamedTuple):
    """Some pairs' figures on one draw of the people; or, stacked, an array over the draws."""

    eer: Any
    fmr: Any
    fnmr: Any
    safe_fmr: Any
    safe_fnmr: Any
    auc: Any
    tars: Any


class Part:
    """Everyone's pairs or a group's: tallied once, and then read on each draw of the people."""

    def __init__(
        self,
        trials: Trials,
        curve: Curve,
        offer: Offer,
        bootstrap: Bootstrap,
        lost: np.ndarray | None,
        overall: bool,
    ) -> None:
        thinner = Thinner(curve, bootstrap.seed) if bootstrap.replicates else None
        watch = thinner.add if thinner else None
        self.tally = tally_errors(trials, offer.thresholds, watch, len(offer.roles))
        self._resampler = thinner.finish(trials.genuine) if thinner else None
        self._lost, self._overall = lost, overall
        self._plain: list[Reading] = []
        self._counting_missed: list[Reading] = []
        points = np.unique(np.searchsorted(curve.fmr, np.geomspace(1e-7, 1, 141), "right") - 1)
        self._det = np.stack([curve.fmr[points], curve.fnmr[points]])
        own = self.tally.per_person
        self.unseen: dict[Rate, float] = {
            "fmr": bound_unseen_rate(count_effective_people(own.impostor)),
            "fnmr": bound_unseen_rate(count_effective_people(own.genuine)),
        }
        self.size = (
            f"it has {self.tally.genuine:,} genuine and {self.tally.impostor:,} impostor pairs"
        )
        rates = np.array([self.tally.rates_at(place) for place in (0, 1)])
        if math.isnan(offer.roles["target"]):
            rates[:] = math.nan
        self._record(curve, rates, np.ones(trials.num_people))

    def replicate(self, copies: np.ndarray) -> Replicate:
        assert self._resampler
        return Replicate(self._resampler, copies)

    def read(self, drawn: Replicate, copies: np.ndarray, thresholds: tuple[float, float]) -> None:
        self._record(drawn.curve, np.array([*map(drawn.rates_at, thresholds)]), copies)

    def readings(self, counting_missed: bool) -> Reading:
        rows = self._counting_missed if counting_missed and self._lost is not None else self._plain
        return Reading(*map(np.array, zip(*rows, strict=True)))

    def counts(self, named: bool) -> dict[str, Any]:
        """The fields of its `Counts`."""
        tally = self.tally
        marks = {
            FEW_PEOPLE: tally.people < MIN_PEOPLE,
            FEW_GENUINE: tally.genuine < MIN_GENUINE,
            FEW_MATCHES: tally.false_matches[0] < MIN_ERRORS,
        }
        counts = Counts(
            people=tally.people if named else None,
            people_with_genuine=tally.people_with_genuine if named else None,
            people_worth=count_effective_people(tally.per_person.genuine),
            genuine=tally.genuine,
            impostor=tally.impostor,
            false_matches=int(tally.false_matches[0]),
            false_non_matches=int(tally.false_non_matches[0]),
            marks=[mark for mark, applies in marks.items() if applies],
            unseen=self.unseen,
            det=self._det,
        )
        return vars(counts)

    def _record(self, curve: Curve, rates: np.ndarray, copies: np.ndarray) -> None:
        """`rates` has the FMR and the FNMR at the shared threshold, then at the safe one."""
        self._plain.append(self._reading(curve, rates))
        if self._lost is not None:
            lost = self._lost @ copies
            refused = np.nan_to_num(rates[:, 1]) * curve.genuine + lost
            rates = np.stack([rates[:, 0], refused / (curve.genuine + lost or math.nan)], axis=1)
            self._counting_missed.append(self._reading(curve.with_lost(lost), rates))

    def _reading(self, curve: Curve, rates: np.ndarray) -> Reading:
        auc = curve.auc if self._overall else math.nan
        tars = [curve.tar_at(fmr) for fmr in FMR_GRID] if self._overall else []
        (fmr, fnmr), (safe_fmr, safe_fnmr) = rates
        return Reading(curve.eer, fmr, fnmr, safe_fmr, safe_fnmr, auc, tars)


def resample(
    everyone: Part, setters: list[Part], others: list[Part], fmr: float, bootstrap: Bootstrap
) -> list[tuple[float, float]]:
    """Both thresholds are set anew on each draw, so that their uncertainty is in every interval."""
    thresholds = []
    with progress_bar("Resampling", bootstrap.replicates, "replicates") as bar:
        for copies in itertools.islice(bootstrap.draws(), 1, None):
            drawn = {part: part.replicate(copies) for part in (everyone, *setters, *others)}
            shared = drawn[everyone].threshold_at(fmr)
            safe = max([shared, *(drawn[part].threshold_at(fmr) for part in setters)])
            for part, replicate in drawn.items():
                part.read(replicate, copies, (shared, safe))
            thresholds.append((shared, safe))
            bar.update()
    return thresholds
