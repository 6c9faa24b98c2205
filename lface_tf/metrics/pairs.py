"""Sets of scored pairs: a list of them, or all pairs of some images, a block at a time."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lface_tf.errors import LfaceError
from lface_tf.metrics.templates import Templates

MAX_GENUINE = 20_000_000
_BLOCK, _ROWS = 4_000_000, 512
_SAMPLE = 32_768


class Pairs(NamedTuple):
    """Scores, and the two people of each, which broadcast to them. A NaN score is no pair."""

    scores: np.ndarray
    a: np.ndarray
    b: np.ndarray

    def where(self, mask: np.ndarray) -> "Pairs":
        places = np.unravel_index(np.flatnonzero(mask), mask.shape) if mask.ndim > 1 else mask
        return Pairs(*(np.broadcast_to(values, mask.shape)[places] for values in self))

    def per_person(self, num_people: int) -> np.ndarray:
        """How many of these flat pairs each person is in."""
        sides = self.a, self.b[self.a != self.b]
        return np.add(*(np.bincount(side, minlength=num_people) for side in sides))


def first_of_each(people: np.ndarray, count: int) -> np.ndarray:
    """The places of each person's first `count` images, person by person."""
    order = np.argsort(people, kind="stable")
    rank = np.arange(len(people)) - np.searchsorted(people[order], people[order])
    return order[rank < count]


def sort_keys(vectors: np.ndarray) -> np.ndarray:
    """A number for each vector, which puts images in one order however they were listed."""
    return vectors @ np.sin(np.arange(1, vectors.shape[1] + 1))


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

    @property
    def num_impostors(self) -> int:
        return int(np.count_nonzero(~self.same))

    def impostors_per_person(self) -> np.ndarray:
        return next(self.impostors()).per_person(self.num_people)

    def sample_scores(self) -> np.ndarray:
        """Some of the scores, which cover the range of them all."""
        return np.sort(self.pairs.scores)[:: -1 - len(self.same) // _SAMPLE]


class AllPairs:
    """Every pair of some images, never all in memory. `within` takes a mask over images.

    Attributes:
        templates, people: the images, person by person.
        keys: the images' `sort_keys`.
        images: how many each person has.
    """

    def __init__(self, templates: Templates, people: np.ndarray, num_people: int) -> None:
        keys = sort_keys(templates.vectors)
        self._order = np.lexsort((keys, people))
        self.templates, self.keys = templates.take(self._order), keys[self._order]
        self.people = people[self._order].astype(np.int32)
        self.num_people = num_people
        self.images = np.bincount(self.people, minlength=num_people)
        self._genuine = self.images * (self.images - 1) // 2
        if (genuine := int(self._genuine.sum())) > MAX_GENUINE:
            raise LfaceError(
                f"All pairs would hold {genuine:,} genuine pairs, past the limit of "
                f"{MAX_GENUINE:,}. Use fewer images of each person, as `max_per_person` does."
            )

    def within(self, mask: np.ndarray) -> "AllPairs":
        mask = mask[self._order]
        return AllPairs(self.templates.take(mask), self.people[mask], self.num_people)

    def rows_of(self, people: np.ndarray) -> list[slice]:
        ends = np.cumsum(self.images)
        return [slice(ends[person] - self.images[person], ends[person]) for person in people]

    def own_scores(self, rows: slice) -> Iterator[tuple[slice, np.ndarray]]:
        """Scores one person's images against each other, in blocks. A repeated pair is NaN."""
        templates = self.templates.take(rows)
        columns = np.arange(len(templates.offsets))
        for start in range(0, len(columns), _ROWS):
            some = slice(start, start + _ROWS)
            scores = templates.take(some).against(templates)
            scores[columns <= columns[some, None]] = np.nan
            yield some, scores

    @functools.cached_property
    def genuine(self) -> Pairs:
        parts = [
            scores[~np.isnan(scores)]
            for rows in self.rows_of(np.flatnonzero(self._genuine))
            for _, scores in self.own_scores(rows)
        ]
        who = np.repeat(np.arange(self.num_people, dtype=np.int32), self._genuine)
        return Pairs(np.concatenate([np.empty(0, np.float32), *parts]), who, who)

    def impostors(self) -> Iterator[Pairs]:
        """Each block is the next few images, against themselves and all that follow."""
        start, count = 0, len(self.people)
        while start < count:
            end = min(count, start + max(64, min(_ROWS, _BLOCK // (count - start))))
            a, b = self.people[start:end, None], self.people[None, start:]
            scores = self.templates.take(slice(start, end)).against(
                self.templates.take(slice(start, None))
            )
            # Images are sorted by person, so repeats and genuine pairs are all at the left.
            near = np.searchsorted(b[0], a[-1, 0], side="right")
            scores[:, :near][b[:, :near] <= a] = np.nan
            yield Pairs(scores, a, b)
            start = end

    @property
    def num_impostors(self) -> int:
        return int(self.impostors_per_person().sum()) // 2

    def impostors_per_person(self) -> np.ndarray:
        return self.images * (len(self.people) - self.images)

    def sample_scores(self) -> np.ndarray:
        """Some of the scores, which cover the range of them all."""
        count = len(self.people)
        rows = np.random.default_rng(0).integers(count, size=(2, min(_SAMPLE, count**2)))
        return self.templates.pair_scores(*rows)


Trials = ListedPairs | AllPairs
