"""Identification (1:N): each probe is searched for among the enrolled people.

A person scores the highest of their enrolled images, and a probe's candidate is the person who
scores highest. A tie for first place is a wrong answer.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from lface_tf.calibration.templates import Templates
from lface_tf.metrics.bootstrap import Bootstrap
from lface_tf.metrics.rates import allowed_errors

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
