"""Neighbourhoods of look-alikes, which stand in for the groups that nobody labelled.

A neighbourhood is the faces whose looks are nearest to that of one face, drawn at random. The
look-alikes' rate is a high percentile of the neighbourhoods' rates, and not the highest, which
would be mostly noise.
"""

import dataclasses
import functools

import numpy as np

from lface_tf.metrics.bounds import Evidence
from lface_tf.metrics.curve import allowed_errors
from lface_tf.metrics.templates import Templates
from lface_tf.metrics.trials import Pairs, join

COUNT = 200
SHARE = 0.05
PERCENTILE = 95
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
        depth = _TAIL_DEPTH * (allowed_errors(fmr, impostor_pairs(photos)) + 1)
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
