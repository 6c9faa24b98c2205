"""Error rates among look-alikes, who stand in for the groups that nobody labelled.

A neighbourhood is the faces that look most like one face, drawn at random. The look-alikes' rate
is a high percentile of the neighbourhoods' rates, since the highest would be mostly noise.

`find_groups` looks for clusters of neighbourhoods that are falsely matched far more often than
look-alikes usually are. It chooses a group on half of the people, and measures and tests it on the
others. Without that test, a search through hundreds of neighbourhoods finds a group in any data.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import scipy

from lface_tf.metrics.intervals import RateEvidence, count_more_people
from lface_tf.metrics.pairs import Pairs, join
from lface_tf.metrics.rates import MIN_ERRORS, Errors, allowed_errors
from lface_tf.metrics.templates import Templates

COUNT = 200
SHARE = 0.05
PERCENTILE = 95
# Two standard errors, in percent, of the share of the neighbourhoods below the percentile.
_DRAWING_ERROR = 2 * math.sqrt(PERCENTILE * (100 - PERCENTILE) / COUNT)
_BLOCK_ROWS = 512
# A replicate reweights the pairs, so its threshold can lie this many times as far down the tail.
_TAIL_DEPTH = 8
# The share of the faces in a neighbourhood, and how many are drawn. A group of 1% is lost in a
# wide neighbourhood, so narrow ones are searched too.
SCALES = ((SHARE, COUNT), (0.015, 400))
# How many times the median neighbourhood's FMR stands out.
STANDS_OUT = 3
_SHARED_FACES, _SIGNIFICANCE = 0.25, 0.01
_MOST_CANDIDATES, _FEWEST_PEOPLE, _DRAWS_AT_ONCE = 6, 5, 200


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
    """The percentile over the neighbourhoods, which are the first axis. It leaves out NaNs."""
    return np.nanpercentile(values, PERCENTILE, axis=0)


def impostor_pairs(photos: np.ndarray) -> np.ndarray:
    """Counts the impostor pairs among people who have these many photos each (the first axis)."""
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
        templates, people = self.templates.take(rows), self.people[rows]
        for start in range(0, len(rows), _BLOCK_ROWS):
            some = slice(start, start + _BLOCK_ROWS)
            scores = templates.take(some).against(templates)
            wanted = people[some, None] < people
            if not at_least:
                wanted &= scores > np.float32(above)
            first, second = np.nonzero(wanted)
            block = Pairs(scores[first, second], rows[start + first], rows[second])
            kept.append(block.where(_is_high(block.scores, above, at_least)))
        pairs = join(kept)
        pairs = pairs.where(_is_high(pairs.scores, above, at_least))
        order = np.argsort(-pairs.scores, kind="stable")
        return Pairs(*(values[order] for values in pairs))

    def tail(self, members: np.ndarray, threshold: float, fmr: float) -> "Tail":
        """Enough of the members' highest pairs for their FMR at `threshold`, or to set `fmr`."""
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

    def evidence(self, threshold: float) -> RateEvidence:
        """The FMR and its interval. `threshold` is no lower than the one that the tail is for."""
        matched = self.pairs.where(self.pairs.scores > np.float32(threshold))
        own_pairs = self.photos * (self.photos.sum() - self.photos)
        own_matches = matched.per_person(len(self.photos))
        return RateEvidence.of(len(matched.scores), self.impostors, own_matches, own_pairs)

    def fmrs(self, thresholds: np.ndarray) -> np.ndarray:
        """The FMR at each threshold. Below the tail's last score, it is only a lower bound."""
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
class GenuineScores:
    """The genuine pairs of some faces. Each pair is listed twice, once for each of its faces."""

    people: np.ndarray
    faces: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(cls, population: Population, measured: np.ndarray) -> "GenuineScores":
        people, rows = population.people, np.flatnonzero(measured)
        rows = rows[np.argsort(people[rows], kind="stable")]
        ends = [np.empty((2, 0), int)]
        for gap in range(1, population.photos(measured).max()):
            same = people[rows[gap:]] == people[rows[:-gap]]
            ends.append(np.stack([rows[gap:][same], rows[:-gap][same]]))
        faces = np.hstack(ends)
        return cls(people, faces.ravel(), np.tile(population.templates.pair_scores(*faces), 2))

    def refusals(self, members: np.ndarray, thresholds: np.ndarray) -> Errors:
        """Counts the members' refused pairs. A pair counts for each of its faces that is a member.

        Asking for both would leave out the pairs that look least alike, which are the refused ones.
        """
        inside, cuts = members[self.faces], thresholds.astype(np.float32)
        scores, people = self.scores[inside], self.people[self.faces[inside]]
        size = self.people.max() + 1
        return Errors(
            counts=np.searchsorted(np.sort(scores), cuts, side="right"),
            pairs=len(scores),
            own_errors=np.bincount(people[scores <= cuts[0]], minlength=size),
            own_pairs=np.bincount(people, minlength=size),
        )


@dataclasses.dataclass(frozen=True)
class LookalikeEvidence:
    """One rate's high percentile over the neighbourhoods.

    The ends of its interval are percentiles of their own ends, a lower and a higher one, since
    other neighbourhoods might have been drawn. A bootstrap would add noise to every
    neighbourhood, and so lift both ends.
    """

    each: Sequence[RateEvidence]

    @functools.cached_property
    def _measured(self) -> list[RateEvidence]:
        return [evidence for evidence in self.each if evidence.pairs]

    @property
    def rate(self) -> float:
        rates = np.array([evidence.rate for evidence in self._measured])
        return float(high_percentile(rates)) if self._measured else math.nan

    @property
    def median(self) -> float:
        """The rate of the median neighbourhood, which is what look-alikes usually cost."""
        return float(np.nanmedian([evidence.rate for evidence in self.each]))

    @property
    def group(self) -> RateEvidence:
        """The evidence of the neighbourhood whose rate is nearest to the percentile."""
        rate, nobody = self.rate, RateEvidence.of(0, 0, np.zeros(1), np.zeros(1))
        return min(self._measured, key=lambda evidence: abs(evidence.rate - rate), default=nobody)

    def interval(self, growth: float = 1) -> tuple[float, float]:
        if not self._measured:
            return 0.0, 1.0
        lows, highs = np.array([evidence.interval(growth) for evidence in self._measured]).T
        low, high = PERCENTILE - _DRAWING_ERROR, PERCENTILE + _DRAWING_ERROR
        return float(np.percentile(lows, low)), float(np.percentile(highs, high))

    def people_needed(self, limit: float) -> int | None:
        """How many more in a neighbourhood, if everyone else grows in proportion."""
        return (
            count_more_people(self.interval, self.group.people, limit) if self._measured else None
        )


@dataclasses.dataclass(frozen=True)
class FoundFaces:
    """A group that stands out.

    Attributes:
        members: a mask over all the faces, of both halves.
        tested: the members whom the group was not chosen on.
        evidence: the false matches among the tested members.
    """

    members: np.ndarray
    tested: np.ndarray
    evidence: RateEvidence


@dataclasses.dataclass(frozen=True)
class _Candidate:
    """A cluster of overlapping neighbourhoods that may be a group.

    Attributes:
        core: the faces that are in at least half of those neighbourhoods.
        reach: the faces that are in any of them.
        usual: the FMR of the median neighbourhood of that size.
    """

    core: np.ndarray
    reach: np.ndarray
    usual: float


class _Half:
    """Some of the people, and the false matches among their faces."""

    def __init__(self, population: Population, faces: np.ndarray, threshold: float) -> None:
        self.faces, self.people = faces, population.people
        _, a, b = population.highest_impostors(faces, threshold)
        self._matches = scipy.sparse.csr_array((np.ones(len(a), "f4"), (a, b)), (len(faces),) * 2)
        rows = np.arange(len(faces))
        self._owners = scipy.sparse.csr_array((np.ones(len(rows)), (self.people, rows)))

    def fmrs(self, masks: np.ndarray) -> np.ndarray:
        """The FMR among each mask's faces in this half. It is 0 where they have no pairs."""
        chosen = np.ascontiguousarray((masks & self.faces).T, "f4")
        matches = np.einsum("fm,fm->m", chosen, self._matches @ chosen, dtype="f8")
        return matches / np.maximum(impostor_pairs(self._owners @ chosen), 1)

    def rules_out_chance(
        self, members: np.ndarray, level: float, generator: np.random.Generator
    ) -> bool:
        """Whether as many faces, of people drawn at random, do as badly less often than `level`."""
        rows, size = np.flatnonzero(self.faces), np.count_nonzero(members & self.faces)
        observed, as_bad = self.fmrs(members[None])[0], 0
        # By chance, the members are among the worst two of n draws with a probability of 2 / n.
        for _ in range(math.ceil(2 / level / _DRAWS_AT_ONCE)):
            turns = generator.random((_DRAWS_AT_ONCE, self.people.max() + 1), np.float32)
            firsts = np.argpartition(turns[:, self.people[rows]], size - 1)[:, :size]
            drawn = np.zeros((_DRAWS_AT_ONCE, len(members)), bool)
            np.put_along_axis(drawn, rows[firsts], True, axis=1)
            as_bad += int(np.count_nonzero(self.fmrs(drawn) >= observed))
            if as_bad > 1:
                return False
        return True


def find_groups(
    population: Population, looks: np.ndarray, measured: np.ndarray, threshold: float, seed: int
) -> list[FoundFaces]:
    """Finds groups, the worst first. Only `measured` faces count, but any can be a member."""
    generator = np.random.default_rng([seed, 1])
    in_first = (generator.permutation(population.num_people) % 2 == 0)[population.people]
    first = _Half(population, measured & in_first, threshold)
    second = _Half(population, measured & ~in_first, threshold)
    candidates = []
    for share, count in SCALES:
        masks = draw(looks, generator, share, count, among=first.faces)
        usual = float(np.median(second.fmrs(masks)))
        candidates += [_Candidate(core, reach, usual) for core, reach in _joined(masks, first)]

    found, taken = [], np.zeros(len(looks), bool)
    for candidate in candidates:
        # Otherwise the worst group comes back inside each of its neighbours.
        members = candidate.core & ~taken
        tested = members & second.faces
        evidence = population.tail(tested, threshold, 0).evidence(threshold)
        stands_out = _stands_out(evidence, candidate.usual)
        level = _SIGNIFICANCE / len(candidates)
        if stands_out and second.rules_out_chance(members, level, generator):
            found.append(FoundFaces(members, tested, evidence))
            taken |= candidate.reach
    return sorted(found, key=lambda group: -group.evidence.rate)


def _joined(masks: np.ndarray, half: _Half) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The core and the reach of each cluster of neighbourhoods that stand out, the worst first."""
    fmrs = half.fmrs(masks)
    worst_first = np.argsort(-fmrs, kind="stable")
    left = masks[worst_first[fmrs[worst_first] > STANDS_OUT * np.median(fmrs)]]
    for _ in range(_MOST_CANDIDATES):
        if not len(left):
            return
        worst = left[0] & half.faces
        joins = np.count_nonzero(left & worst, axis=1) >= _SHARED_FACES * worst.sum()
        votes = np.count_nonzero(left[joins], axis=0)
        yield votes >= math.ceil(joins.sum() / 2), votes > 0
        left = left[~joins]


def _stands_out(evidence: RateEvidence, usual: float) -> bool:
    if evidence.people < _FEWEST_PEOPLE or evidence.errors < MIN_ERRORS:
        return False
    return evidence.rate >= STANDS_OUT * usual and evidence.interval()[0] > usual
