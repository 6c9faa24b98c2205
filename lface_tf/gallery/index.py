"""The enrolled templates in memory, and the exact search among them."""

from __future__ import annotations

import dataclasses
import functools
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

from lface_tf.metrics.templates import Templates

_SCORES_AT_ONCE = 2**22


@dataclasses.dataclass(frozen=True, eq=False)
class Index:
    """Everyone's templates. A person's score is that of their best template.

    An index never changes, so threads can share it without a lock.

    Attributes:
        places: each person's number, in the order in which they came.
        owners: each template's person.
    """

    places: dict[str, int] = dataclasses.field(default_factory=dict)
    owners: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int32))
    templates: Templates = dataclasses.field(default_factory=lambda: no_templates())

    def extended(self, names: Sequence[str], templates: Templates) -> Index:
        """Returns a new index that also has these templates, each under its name."""
        if not names:
            return self
        places = dict(self.places)
        owners = np.array([places.setdefault(name, len(places)) for name in names], np.int32)
        return Index(places, np.append(self.owners, owners), joined([self.templates, templates]))

    @functools.cached_property
    def names(self) -> list[str]:
        return list(self.places)

    @functools.cached_property
    def spellings(self) -> dict[str, list[str]]:
        """The stored spellings of each `composed` name. Only a file from 0.2 can hold several."""
        found: dict[str, list[str]] = {}
        for name in self.places:
            found.setdefault(composed(name), []).append(name)
        return found

    def templates_of(self, name: str) -> Templates:
        if name not in self.places:
            return no_templates()
        rows, starts = self._by_person
        person = self.places[name]
        return self.templates.take(rows[starts[person] : starts[person + 1]])

    @functools.cached_property
    def _by_person(self) -> tuple[np.ndarray, np.ndarray]:
        return np.argsort(self.owners), np.append(0, np.cumsum(np.bincount(self.owners)))

    def scores(self, probes: Templates, among: int | None = None) -> np.ndarray:
        """A row of scores for each probe, against all the templates or the first `among`."""
        held = self.templates.take(slice(among))
        scores = probes.vectors.astype(np.float32) @ held.vectors.T
        if probes.offsets.any() or held.offsets.any():
            scores -= held.offsets / 2
            scores -= probes.offsets.astype(np.float32)[:, None] / 2
        return scores

    def blocks(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Splits `rows` into parts whose scores fit in memory."""
        size = max(_SCORES_AT_ONCE // len(self.owners), 128)
        return (rows[start : start + size] for start in range(0, len(rows), size))

    def nearest(self, probe: Templates, count: int = 2) -> list[tuple[str, float]]:
        """The people who score highest against one probe, highest first."""
        if not self.places:
            return []
        scores, found = self.scores(probe)[0], []
        while True:
            row = scores.argmax()
            found.append((self.names[self.owners[row]], float(scores[row])))
            if len(found) == min(count, len(self.places)):
                return found
            scores[self.owners == self.owners[row]] = -np.inf


def composed(name: str) -> str:
    """Names are compared in Unicode's composed form, NFC."""
    return unicodedata.normalize("NFC", name)


def no_templates() -> Templates:
    return Templates(np.zeros((0, 0), np.float32), np.zeros(0, np.float32))


def joined(parts: Sequence[Templates]) -> Templates:
    filled = [part for part in parts if len(part.offsets)] or [no_templates()]
    vectors, offsets = (
        np.concatenate(arrays, dtype=np.float32) for arrays in zip(*filled, strict=True)
    )
    return Templates(vectors, offsets)
