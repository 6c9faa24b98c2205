"""Neighbourhoods of look-alikes, which stand in for the groups that nobody labelled.

A neighbourhood is the faces whose looks are nearest to that of one face, drawn at random. The
look-alikes' rate is a high percentile of the neighbourhoods' rates, and not the highest, which
would be mostly noise.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from lface_tf.metrics.bounds import Evidence, count_more_people
from lface_tf.metrics.curve import allowed_errors
from lface_tf.metrics.templates import Templates
from lface_tf.metrics.trials import Pairs, join

COUNT = 200
SHARE = 0.05
PERCENTILE = 95
# Two standard errors, in percent, of the share of the neighbourhoods below the percentile.
_DRAWING_ERROR = 2 * math.sqrt(PERCENTILE * (100 - PERCENTILE) / COUNT)
_BLOCK_ROWS = 512
# A replicate reweights the pairs, so its threshold can lie this many times as far down the tail.
_TAIL_DEPTH = 8


def draw(
    looks: np.ndarray,
    generator: np.random.Generator,
    share: float = SHARE,
    count: int = COUNT,
    among: np.ndarray | None = None,
) -> np.ndarray:
    """One mask over the faces for each neighbourhood, from their unit `looks`.

    With `among`, those faces alone give the centres and the radii, and every face within a
    radius is a member.
    """
    rows = np.arange(len(looks)) if among is None else np.flatnonzero(among)
    centres = generator.choice(rows, min(count, len(rows)), replace=False)
    likeness = looks[centres] @ looks.T
    size = min(len(rows), max(2, round(share * len(rows))))
    radii = np.partition(likeness[:, rows], -size, axis=1)[:, -size]
    return likeness >= radii[:, None]


def high_percentile(values: np.ndarray) -> np.ndarray:
    """Over the neighbourhoods, which are the first axis. One with no pairs is NaN, and left out."""
    return np.nanpercentile(values, PERCENTILE, axis=0)


def impostor_pairs(photos: np.ndarray) -> np.ndarray:
    """How many there are among people with these many photos each, along the first axis."""
    return (photos.sum(axis=0) ** 2 - (photos**2).sum(axis=0)) // 2


@dataclasses.dataclass(frozen=True)
class Population:
    """Faces' templates, and each one's person as a number from 0."""

    templates: Templates
    people: np.ndarray

    @functools.cached_property
    def num_people(self) -> int:
        return int(self.people.max()) + 1

    def photos(self, members: np.ndarray) -> np.ndarray:
        """How many of `members` each person has."""
        return np.bincount(self.people[members], minlength=self.num_people)

    def highest_impostors(self, members: np.ndarray, above: float, at_least: int = 0) -> Pairs:
        """The members' impostor pairs that score above a threshold, and `at_least` the highest.

        They are sorted from the highest down. Their `a` and `b` are faces, not people.
        """
        rows, kept = np.flatnonzero(members), []
        own, people = self.templates.take(rows), self.people[rows]
        for start in range(0, len(rows), _BLOCK_ROWS):
            some = slice(start, start + _BLOCK_ROWS)
            scores = own.take(some).against(own)
            first, second = np.nonzero(people[some, None] < people)
            block = Pairs(scores[first, second], rows[start + first], rows[second])
            kept.append(block.where(_is_high(block.scores, above, at_least)))
        pairs = join(kept)
        pairs = pairs.where(_is_high(pairs.scores, above, at_least))
        order = np.argsort(-pairs.scores, kind="stable")
        return Pairs(*(values[order] for values in pairs))

    def tail(self, members: np.ndarray, threshold: float, fmr: float) -> "Tail":
        """What gives the members' FMR at `threshold`, and their threshold for `fmr`."""
        photos = self.photos(members)
        depth = _TAIL_DEPTH * (allowed_errors(fmr, int(impostor_pairs(photos))) + 1)
        scores, a, b = self.highest_impostors(members, threshold, depth)
        return Tail(Pairs(scores, self.people[a], self.people[b]), photos)


def _is_high(scores: np.ndarray, above: float, at_least: int) -> np.ndarray:
    if len(scores) <= at_least:
        return np.ones(len(scores), bool)
    high = scores > np.float32(above)
    if np.count_nonzero(high) >= at_least:
        return high
    return scores >= np.partition(scores, -at_least)[-at_least]


@dataclasses.dataclass(frozen=True)
class Tail:
    """Some faces' highest impostor pairs, from the highest down, and each person's photos."""

    pairs: Pairs
    photos: np.ndarray

    @property
    def impostors(self) -> int:
        return int(impostor_pairs(self.photos))

    def evidence(self, threshold: float) -> Evidence:
        """The FMR and its interval. `threshold` is no lower than the one that the tail is for."""
        matched = self.pairs.where(self.pairs.scores > np.float32(threshold))
        own_pairs = self.photos * (self.photos.sum() - self.photos)
        own_matches = matched.per_person(len(self.photos))
        return Evidence.of(len(matched.scores), self.impostors, own_matches, own_pairs)

    def fmrs(self, thresholds: np.ndarray) -> np.ndarray:
        """At each of `thresholds`. Below the tail's end, the FMR is at least what this gives."""
        rising = self.pairs.scores[::-1]
        above = len(rising) - np.searchsorted(rising, thresholds.astype(np.float32), side="right")
        return above / (self.impostors or math.nan)

    def threshold(self, fmr: float) -> float:
        """The lowest that holds these faces to `fmr`. NaN where they are all one person's."""
        if not self.impostors:
            return np.nan
        return float(self.pairs.scores[allowed_errors(fmr, self.impostors)])

    def resampled_thresholds(self, fmr: float, copies: np.ndarray) -> np.ndarray:
        """`threshold` for each column of `copies`, which has the copies of each person."""
        if not self.impostors:
            return np.full(copies.shape[1], np.nan)
        present = self.photos > 0
        photos, own_copies = self.photos[present], copies[present]
        impostors = ((photos @ own_copies) ** 2 - photos**2 @ own_copies**2) / 2
        depth = slice(_TAIL_DEPTH * (allowed_errors(fmr, self.impostors) + 1))
        scores, a, b = (values[depth] for values in self.pairs)
        accepted = np.cumsum(copies[a] * copies[b], axis=0)
        ranks = np.count_nonzero(accepted <= fmr * impostors * (1 + 1e-12), axis=0)
        return scores[np.minimum(ranks, len(scores) - 1)].astype(np.float64)


@dataclasses.dataclass(frozen=True)
class Refusals:
    """The genuine pairs that each face is in, and how many of them a threshold refuses."""

    people: np.ndarray
    pairs: np.ndarray
    refused: np.ndarray

    @classmethod
    def of(cls, population: Population, measured: np.ndarray, threshold: float) -> "Refusals":
        people, rows = population.people, np.flatnonzero(measured)
        rows = rows[np.argsort(people[rows], kind="stable")]
        pairs, refused = np.zeros((2, len(people)), np.int64)
        for gap in range(1, population.photos(measured).max()):
            same = people[rows[gap:]] == people[rows[:-gap]]
            ends = rows[gap:][same], rows[:-gap][same]
            is_refused = population.templates.pair_scores(*ends) <= np.float32(threshold)
            for end in ends:
                pairs[end] += 1
                refused[end] += is_refused
        return cls(people, pairs, refused)

    def evidence(self, members: np.ndarray) -> Evidence:
        """A pair counts for each of its faces that is a member.

        Asking for both would leave out the pairs that look least alike, which are the refused ones.
        """
        people, size = self.people[members], self.people.max() + 1
        refused = np.bincount(people, self.refused[members], size).astype(np.int64)
        pairs = np.bincount(people, self.pairs[members], size).astype(np.int64)
        return Evidence.of(int(refused.sum()), int(pairs.sum()), refused, pairs)


@dataclasses.dataclass(frozen=True)
class LookalikeEvidence:
    """One rate's high percentile over the neighbourhoods.

    The ends of its interval are percentiles of their own ends, a lower and a higher one, since
    other neighbourhoods might have been drawn. A bootstrap would add noise to every
    neighbourhood, and so lift both ends.
    """

    each: Sequence[Evidence]

    @classmethod
    def of(cls, tails: Sequence[Tail], threshold: float) -> "LookalikeEvidence":
        return cls([tail.evidence(threshold) for tail in tails])

    @functools.cached_property
    def _measured(self) -> list[Evidence]:
        return [own for own in self.each if own.pairs]

    @property
    def rate(self) -> float:
        rates = np.array([own.rate for own in self._measured])
        return float(high_percentile(rates)) if self._measured else math.nan

    @property
    def group(self) -> Evidence:
        """That of the neighbourhood whose rate is nearest to the percentile."""
        rate, nobody = self.rate, Evidence.of(0, 0, np.zeros(1), np.zeros(1))
        return min(self._measured, key=lambda own: abs(own.rate - rate), default=nobody)

    def interval(self, growth: float = 1) -> tuple[float, float]:
        if not self._measured:
            return 0.0, 1.0
        lows, highs = np.array([own.interval(growth) for own in self._measured]).T
        low, high = PERCENTILE - _DRAWING_ERROR, PERCENTILE + _DRAWING_ERROR
        return float(np.percentile(lows, low)), float(np.percentile(highs, high))

    def people_needed(self, limit: float) -> int | None:
        """How many more in a neighbourhood, if everyone else grows in proportion."""
        return (
            count_more_people(self.interval, self.group.people, limit) if self._measured else None
        )
