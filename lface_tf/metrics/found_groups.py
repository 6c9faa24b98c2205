"""Finds groups of look-alikes who are falsely matched far more often than look-alikes usually are.

A group is chosen on half of the people, and measured and tested on the others. Without that test,
a search through hundreds of neighbourhoods finds a group in any data.
"""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
from scipy import sparse

from lface_tf.metrics import neighbourhoods
from lface_tf.metrics.bounds import Evidence
from lface_tf.metrics.neighbourhoods import Population, impostor_pairs
from lface_tf.metrics.safe import MIN_ERRORS

# The share of the faces in a neighbourhood, and how many are drawn. A group of 1% is lost in a
# wide neighbourhood, so narrow ones are searched too.
SCALES = ((neighbourhoods.SHARE, neighbourhoods.COUNT), (0.015, 400))
# How many times the median neighbourhood's FMR stands out.
STANDS_OUT = 3
_SHARED_FACES, _SIGNIFICANCE = 0.25, 0.01
_MOST_CANDIDATES, _FEWEST_PEOPLE, _DRAWS_AT_ONCE = 6, 5, 200


@dataclasses.dataclass(frozen=True)
class Found:
    """
    Attributes:
        members: a mask over all the faces, of both halves.
        evidence: its false matches among the people whom it was not chosen on.
    """

    members: np.ndarray
    evidence: Evidence


@dataclasses.dataclass(frozen=True)
class _Candidate:
    """`reach` is every face of the joined neighbourhoods. `usual` is the median one's FMR."""

    core: np.ndarray
    reach: np.ndarray
    usual: float


class _Half:
    """Some of the people, and the false matches among their faces."""

    def __init__(self, population: Population, faces: np.ndarray, threshold: float) -> None:
        self.faces, self.people = faces, population.people
        _, a, b = population.highest_impostors(faces, threshold)
        self._matches = sparse.csr_array((np.ones(len(a), "f4"), (a, b)), (len(faces),) * 2)
        rows = np.arange(len(faces))
        self._owners = sparse.csr_array((np.ones(len(rows)), (self.people, rows)))

    def fmrs(self, masks: np.ndarray) -> np.ndarray:
        """Of each mask's faces in this half. One with no pairs has 0."""
        chosen = np.ascontiguousarray((masks & self.faces).T, "f4")
        matches = np.einsum("fm,fm->m", chosen, self._matches @ chosen, dtype="f8")
        return matches / np.maximum(impostor_pairs(self._owners @ chosen), 1)

    def rules_out_chance(
        self, members: np.ndarray, level: float, generator: np.random.Generator
    ) -> bool:
        """Whether as many faces, of people drawn at random, do as badly less often than `level`."""
        rows, size = np.flatnonzero(self.faces), np.count_nonzero(members & self.faces)
        own, as_bad = self.fmrs(members[None])[0], 0
        # By chance, the members are among the worst two of n draws with a probability of 2 / n.
        for _ in range(math.ceil(2 / level / _DRAWS_AT_ONCE)):
            turns = generator.random((_DRAWS_AT_ONCE, self.people.max() + 1), np.float32)
            firsts = np.argpartition(turns[:, self.people[rows]], size - 1)[:, :size]
            drawn = np.zeros((_DRAWS_AT_ONCE, len(members)), bool)
            np.put_along_axis(drawn, rows[firsts], True, axis=1)
            as_bad += int(np.count_nonzero(self.fmrs(drawn) >= own))
            if as_bad > 1:
                return False
        return True


def find_groups(
    population: Population, looks: np.ndarray, measured: np.ndarray, threshold: float, seed: int
) -> list[Found]:
    """The worst first. Only the `measured` faces count, but any face can be a member."""
    generator = np.random.default_rng([seed, 1])
    in_first = (generator.permutation(population.num_people) % 2 == 0)[population.people]
    first = _Half(population, measured & in_first, threshold)
    second = _Half(population, measured & ~in_first, threshold)
    candidates = []
    for share, count in SCALES:
        masks = neighbourhoods.draw(looks, generator, share, count, among=first.faces)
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
            found.append(Found(members, evidence))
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


def _stands_out(evidence: Evidence, usual: float) -> bool:
    if evidence.people < _FEWEST_PEOPLE or evidence.errors < MIN_ERRORS:
        return False
    return evidence.rate >= STANDS_OUT * usual and evidence.interval()[0] > usual
