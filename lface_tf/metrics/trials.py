"""Sets of scored pairs: a list of them, or all pairs of some images, a block at a time."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lface_tf.errors import LfaceError
from lface_tf.metrics.templates import Templates

MAX_GENUINE = 20_000_000
_BLOCK = 4_000_000
_PROBES = 32_768


class Pairs(NamedTuple):
    """Scores, and the two people of each, which broadcast to them. A NaN score is no pair."""

    scores: np.ndarray
    a: np.ndarray
    b: np.ndarray

    def where(self, mask: np.ndarray) -> "Pairs":
        places = np.unravel_index(np.flatnonzero(mask), mask.shape)
        return Pairs(*(np.broadcast_to(values, mask.shape)[places] for values in self))

    def per_person(self, num_people: int) -> np.ndarray:
        """How many of these flat pairs each person is in."""
        return np.bincount(np.append(self.a, self.b[self.a != self.b]), minlength=num_people)


def first_of_each(people: np.ndarray, count: int) -> np.ndarray:
    """The places of each person's first `count` images, person by person."""
    order = np.argsort(people, kind="stable")
    rank = np.arange(len(people)) - np.searchsorted(people[order], people[order])
    return order[rank < count]


def join(parts: list[Pairs]) -> Pairs:
    empty = Pairs(np.empty(0, np.float32), np.empty(0, np.int32), np.empty(0, np.int32))
    return Pairs(*map(np.concatenate, zip(empty, *parts, strict=True)))


@dataclasses.dataclass(frozen=True)
class ListedPairs:
    """The pairs of a protocol. `within` takes a mask over pairs."""

    pairs: Pairs
    same: np.ndarray
    num_people: int

    def within(self, mask: np.ndarray) -> "ListedPairs":
        return ListedPairs(self.pairs.where(mask), self.same[mask], self.num_people)

    @functools.cached_property
    def genuine(self) -> Pairs:
        return self.pairs.where(self.same)

    def impostors(self) -> Iterator[Pairs]:
        yield self.pairs.where(~self.same)

    def impostors_per_person(self) -> np.ndarray:
        return next(self.impostors()).per_person(self.num_people)

    def probes(self) -> np.ndarray:
        """Scores spread over the range of all the scores."""
        return np.sort(self.pairs.scores)[:: -1 - len(self.same) // _PROBES]


class AllPairs:
    """Every pair of some images, never all in memory. `within` takes a mask over images."""

    def __init__(self, templates: Templates, people: np.ndarray, num_people: int) -> None:
        self._order = np.argsort(people, kind="stable")
        self._templates = templates.take(self._order)
        self._people = people[self._order].astype(np.int32)
        self.num_people = num_people
        self._images = np.bincount(self._people, minlength=num_people)
        genuine = int((self._images * (self._images - 1) // 2).sum())
        if genuine > MAX_GENUINE:
            raise LfaceError(
                f"All pairs would hold {genuine:,} genuine pairs, past the limit of "
                f"{MAX_GENUINE:,}. Use fewer images of each person, as --max_per_person does."
            )

    def within(self, mask: np.ndarray) -> "AllPairs":
        mask = mask[self._order]
        return AllPairs(self._templates.take(mask), self._people[mask], self.num_people)

    @functools.cached_property
    def genuine(self) -> Pairs:
        parts, ends = [], np.cumsum(self._images)
        for person in np.flatnonzero(self._images > 1):
            own = self._templates.take(slice(ends[person] - self._images[person], ends[person]))
            scores = own.against(own)[np.triu_indices(self._images[person], 1)]
            who = np.full(len(scores), person, np.int32)
            parts.append(Pairs(scores, who, who))
        return join(parts)

    def impostors(self) -> Iterator[Pairs]:
        start, count = 0, len(self._people)
        while start < count:
            end = min(count, start + max(64, min(512, _BLOCK // (count - start))))
            a, b = self._people[start:end, None], self._people[None, start:]
            scores = self._templates.take(slice(start, end)).against(
                self._templates.take(slice(start, None))
            )
            # Images are sorted by person, so repeats and genuine pairs are all at the left.
            near = np.searchsorted(b[0], a[-1, 0], side="right")
            scores[:, :near][b[:, :near] <= a] = np.nan
            yield Pairs(scores, a, b)
            start = end

    def impostors_per_person(self) -> np.ndarray:
        return self._images * (len(self._people) - self._images)

    def probes(self) -> np.ndarray:
        """Scores spread over the range of all the scores."""
        count = len(self._people)
        rows = np.random.default_rng(0).integers(count, size=(2, min(_PROBES, count**2)))
        return self._templates.pair_scores(*rows)


@dataclasses.dataclass(frozen=True)
class Pooled:
    """Several sets of pairs as one, for a curve and a threshold."""

    parts: list[AllPairs]

    @property
    def genuine(self) -> Pairs:
        return join([part.genuine for part in self.parts])

    def impostors(self) -> Iterator[Pairs]:
        for part in self.parts:
            yield from part.impostors()

    def probes(self) -> np.ndarray:
        return np.concatenate([part.probes() for part in self.parts])


Trials = ListedPairs | AllPairs
