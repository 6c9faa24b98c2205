"""Identification (1:N): each probe is searched for among the enrolled people.

A person scores the highest of their enrolled images, and a probe's candidate is the person who
scores highest. A tie for first place is a wrong answer.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from lface_tf.audit.dataset import AuditSet
from lface_tf.audit.provenance import digest_of
from lface_tf.errors import LfaceError
from lface_tf.metrics.intervals import Bootstrap, Estimate
from lface_tf.metrics.rates import allowed_errors, supports
from lface_tf.metrics.templates import Templates

_BLOCK = 4_000_000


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
        growth: the FPIR at the same threshold, as a mean over every smaller gallery of each size.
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
    """Searches the gallery for every other image. It is None if no image was to be enrolled."""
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
        not_enrolled=[dataset.names[person] for person in failed],
    )
    return identify(search, fpir, replicates, seed)


@dataclasses.dataclass(frozen=True)
class Search:
    """Images and their people. The masks are over the images; `enrolled` is not empty."""

    templates: Templates
    people: np.ndarray
    num_people: int
    enrolled: np.ndarray
    probes: np.ndarray
    groups: Mapping[str, np.ndarray]
    not_enrolled: list[str] = dataclasses.field(default_factory=list)

    @property
    def gallery(self) -> np.ndarray:
        """The enrolled people."""
        return np.unique(self.people[self.enrolled])

    def scores(self, rows: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Scores the images `rows` against each person of the gallery, a block at a time."""
        order = np.flatnonzero(self.enrolled)
        order = order[np.argsort(self.people[order])]
        enrolled, step = self.templates.take(order), max(64, _BLOCK // len(order))
        starts = np.unique(self.people[order], return_index=True)[1]
        for start in range(0, len(rows), step):
            some = slice(start, start + step)
            scores = self.templates.take(rows[some]).against(enrolled)
            yield some, np.maximum.reduceat(scores, starts, axis=1)


def identify(search: Search, fpir: float, replicates: int = 0, seed: int = 0) -> SearchAudit:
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
            [
                [_mean(outcome, weights * (mask & among)) for among, outcome in outcomes]
                for mask in masks
            ]
        )

    by_mask = np.moveaxis(np.array(drawn), 0, -1)
    everyone, *groups = (
        _search_rates(rates, people[mask & known], people[mask & ~known])
        for rates, mask in zip(by_mask, masks, strict=True)
    )
    everyone.fpir.interval = None  # The choice of the threshold fixes it.
    return SearchAudit(
        **vars(everyone),
        threshold=Estimate.of_thresholds(thresholds, everyone.fpir.reason),
        target_fpir=fpir,
        fpir_supported=supports(everyone.strangers, fpir),
        enrolled=len(gallery),
        enrolled_digest=digest_of(np.sort(search.people[search.enrolled]).tolist()),
        not_enrolled=search.not_enrolled,
        groups=dict(zip(search.groups, groups, strict=True)),
        growth=_growth(search, rows[strangers], thresholds[0]) if len(strangers) else [],
    )


def _search_rates(drawn: np.ndarray, known: np.ndarray, strangers: np.ndarray) -> SearchRates:
    """`drawn` has the three rates on each draw. The others have the person of each probe."""
    size = f"it has {len(known):,} probes of enrolled people and {len(strangers):,} of strangers"
    rank1, fpir, fnir = (Estimate.of_draws(draws, size) for draws in drawn)
    return SearchRates(
        rank1, fpir, fnir, len(known), len(set(known)), len(strangers), len(set(strangers))
    )


def _threshold(falling: np.ndarray, weights: np.ndarray, fpir: float) -> float:
    running = np.cumsum(weights)
    if not running.any():
        return math.nan
    rank = np.searchsorted(running, allowed_errors(fpir, running[-1]), side="right")
    return float(falling[min(int(rank), len(falling) - 1)])


def _mean(values: np.ndarray, weights: np.ndarray) -> float:
    return float(weights @ values / (weights.sum() or math.nan))


def _growth(search: Search, strangers: np.ndarray, threshold: float) -> list[GallerySize]:
    above = np.concatenate([(s > threshold).sum(axis=1) for _, s in search.scores(strangers)])
    size = len(search.gallery)
    shares, places = np.bincount(above, minlength=size + 1) / len(above), np.arange(size)

    def admitted(some: int) -> float:
        """A stranger gets in unless all whom they match are among those left out."""
        avoided = np.cumprod(np.maximum(1 - some / (size - places), 0))
        return float(shares[1:] @ (1 - avoided))

    sizes = [step * 10**power for power in range(len(str(size))) for step in (1, 3)]
    sizes = [some for some in sizes if some < size]
    return [GallerySize(some, admitted(some)) for some in (*sizes, size)]
