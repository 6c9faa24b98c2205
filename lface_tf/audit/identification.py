"""Identification (1:N): each probe is searched for among the enrolled people.

A person scores the highest of their enrolled images, and a probe's candidate is the person who
scores highest. A tie for first place is a wrong answer.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from lface_tf.audit.dataset import AuditSet, digest_of
from lface_tf.calibration.templates import Templates
from lface_tf.errors import LfaceError
from lface_tf.metrics.intervals import Bootstrap, Estimate
from lface_tf.metrics.rates import allowed_errors, supports

_BLOCK = 4_000_000


@dataclasses.dataclass(frozen=True)
class Search:
    """Images and their people. The masks are over the images; `enrolled` is not empty."""

    templates: Templates
    people: np.ndarray
    num_people: int
    enrolled: np.ndarray
    probes: np.ndarray
    groups: Mapping[str, np.ndarray]

    @property
    def gallery(self) -> np.ndarray:
        """The enrolled people."""
        return np.unique(self.people[self.enrolled])

    def scores(self, rows: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Some of the images `rows` at a time, against each person of the gallery."""
        order = np.flatnonzero(self.enrolled)
        order = order[np.argsort(self.people[order])]
        enrolled, step = self.templates.take(order), max(64, _BLOCK // len(order))
        starts = np.unique(self.people[order], return_index=True)[1]
        for start in range(0, len(rows), step):
            some = slice(start, start + step)
            scores = self.templates.take(rows[some]).against(enrolled)
            yield some, np.maximum.reduceat(scores, starts, axis=1)


class ProbeRates(NamedTuple):
    """Of everyone's probes or a group's. A rate has its value on each of `Bootstrap.draws`."""

    rank1: np.ndarray
    fpir: np.ndarray
    fnir: np.ndarray
    probes: int
    probes_people: int
    strangers: int
    strangers_people: int


class Searched(NamedTuple):
    """
    Attributes:
        thresholds: on each of `Bootstrap.draws`.
        growth: for each gallery size, the FPIR at the threshold, as a mean over every gallery of
            that many of the enrolled people.
    """

    thresholds: np.ndarray
    everyone: ProbeRates
    groups: dict[str, ProbeRates]
    growth: dict[int, float]


def identify(search: Search, fpir: float, replicates: int = 0, seed: int = 0) -> Searched:
    """The threshold is the lowest within `fpir`. A replicate draws the probes' people."""
    rows, gallery = np.flatnonzero(search.probes), search.gallery
    people = search.people[rows]
    best, right = np.empty(len(rows), np.float32), np.empty(len(rows), bool)
    for some, scores in search.scores(rows):
        best[some] = scores.max(axis=1)
        alone = (scores == best[some, None]).sum(axis=1) == 1
        right[some] = alone & (gallery[scores.argmax(axis=1)] == people[some])
    known = np.isin(people, gallery)
    strangers = np.flatnonzero(~known)
    strangers = strangers[np.argsort(-best[strangers])]
    masks = [np.ones(len(rows), bool), *(mask[rows] for mask in search.groups.values())]

    thresholds, drawn = [], []
    for copies in Bootstrap(replicates, seed, search.num_people).draws():
        weights = copies[people]
        threshold = _threshold(best[strangers], weights[strangers], fpir)
        admitted = np.where(math.isnan(threshold), np.nan, best > threshold)
        outcomes = (known, right), (~known, admitted), (known, 1 - right * admitted)
        thresholds.append(threshold)
        drawn.append(
            [[_mean(own, weights * (mask & among)) for among, own in outcomes] for mask in masks]
        )

    def probe_rates(rates: np.ndarray, mask: np.ndarray) -> ProbeRates:
        rank1, fpirs, fnirs = rates
        enrolled, others = people[mask & known], people[mask & ~known]
        return ProbeRates(
            rank1, fpirs, fnirs, len(enrolled), len(set(enrolled)), len(others), len(set(others))
        )

    everyone, *groups = map(probe_rates, np.moveaxis(np.array(drawn), 0, -1), masks)
    growth = _growth(search, rows[strangers], thresholds[0]) if len(strangers) else {}
    named = dict(zip(search.groups, groups, strict=True))
    return Searched(np.array(thresholds), everyone, named, growth)


def _threshold(falling: np.ndarray, weights: np.ndarray, fpir: float) -> float:
    running = np.cumsum(weights)
    if not running.any():
        return math.nan
    rank = np.searchsorted(running, allowed_errors(fpir, running[-1]), side="right")
    return float(falling[min(int(rank), len(falling) - 1)])


def _mean(values: np.ndarray, weights: np.ndarray) -> float:
    return float(weights @ values / (weights.sum() or math.nan))


def _growth(search: Search, strangers: np.ndarray, threshold: float) -> dict[int, float]:
    above = np.concatenate([(s > threshold).sum(axis=1) for _, s in search.scores(strangers)])
    size = len(search.gallery)
    shares, places = np.bincount(above, minlength=size + 1) / len(above), np.arange(size)

    def admitted(some: int) -> float:
        """A stranger gets in unless all whom they match are among those left out."""
        avoided = np.cumprod(np.maximum(1 - some / (size - places), 0))
        return float(shares[1:] @ (1 - avoided))

    sizes = [step * 10**power for power in range(len(str(size))) for step in (1, 3)]
    return {some: admitted(some) for some in (*(some for some in sizes if some < size), size)}


@dataclasses.dataclass(frozen=True)
class SearchRates:
    """`probes` are the enrolled people's other images, and `strangers` are everyone else's."""

    rank1: Estimate
    fpir: Estimate
    fnir: Estimate
    probes: int
    probes_people: int
    strangers: int
    strangers_people: int


class GallerySize(NamedTuple):
    enrolled: int
    fpir: float


@dataclasses.dataclass(frozen=True)
class SearchAudit(SearchRates):
    """Everyone's rates and each group's, at the threshold for the target FPIR.

    Attributes:
        not_enrolled: the people whose every enrolled image gave no face. They count in no rate.
        growth: the FPIR of smaller galleries, at the same threshold.
    """

    threshold: Estimate
    target_fpir: float
    fpir_supported: bool
    enrolled: int
    enrolled_digest: str
    not_enrolled: list[str]
    groups: dict[str, SearchRates]
    growth: list[GallerySize]


def measure_identification(
    dataset: AuditSet, fpir: float, replicates: int, seed: int
) -> SearchAudit | None:
    if dataset.enrolled is None or dataset.templates is None:
        return None
    enrolled, present, ids = dataset.enrolled, dataset.present, dataset.ids
    if not enrolled[present].any():
        raise LfaceError("`enrolled`: no enrolled image has an embedding.")
    # Someone who could not be enrolled is no stranger, so their other images are no probes.
    failed = np.setdiff1d(ids[enrolled & dataset.asked], ids[enrolled & present])
    search = Search(
        templates=dataset.templates,
        people=ids[present],
        num_people=dataset.num_people,
        enrolled=enrolled[present],
        probes=(~enrolled & ~np.isin(ids, failed))[present],
        groups={name: mask[present] for name, mask in dataset.image_groups.items()},
    )
    found = identify(search, fpir, replicates, seed)
    everyone = _estimated(found.everyone)
    everyone["fpir"].interval = None  # The choice of the threshold fixes it.
    return SearchAudit(
        **everyone,
        threshold=Estimate.of_thresholds(found.thresholds, everyone["fpir"].reason),
        target_fpir=fpir,
        fpir_supported=supports(found.everyone.strangers, fpir),
        enrolled=len(search.gallery),
        enrolled_digest=digest_of(np.sort(search.people[search.enrolled]).tolist()),
        not_enrolled=[dataset.names[person] for person in failed],
        groups={name: SearchRates(**_estimated(own)) for name, own in found.groups.items()},
        growth=[GallerySize(size, rate) for size, rate in found.growth.items()],
    )


def _estimated(rates: ProbeRates) -> dict[str, Any]:
    size = f"it has {rates.probes:,} probes of enrolled people and {rates.strangers:,} of strangers"
    fields = rates._asdict()
    return fields | {key: Estimate.of_draws(fields[key], size) for key in ("rank1", "fpir", "fnir")}
