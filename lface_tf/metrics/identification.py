"""Identification (1:N): each probe is searched for among the enrolled people.

A person scores the highest of their enrolled images, and a probe's candidate is the person who
scores highest. A tie for first place is a wrong answer.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping

import numpy as np

from lface_tf.metrics.catalogue import Key
from lface_tf.metrics.curve import allowed_errors
from lface_tf.metrics.resampling import person_weights
from lface_tf.metrics.templates import Templates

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


@dataclasses.dataclass(frozen=True)
class Identification:
    """Keys are () for everyone or ("groups", name), followed by a figure's or a count's name.

    Attributes:
        growth: for each gallery size, the FPIR at the threshold, as a mean over every gallery of
            that many of the enrolled people.
    """

    values: dict[Key, float]
    replicates: dict[Key, np.ndarray]
    counts: dict[Key, int]
    growth: dict[int, float]


def identify(search: Search, fpir: float, replicates: int = 0, seed: int = 0) -> Identification:
    """The threshold is the lowest within `fpir`. A replicate draws the probes' people."""
    rows, gallery = np.flatnonzero(search.probes), search.gallery
    people = search.people[rows]
    best, right = np.empty(len(rows), np.float32), np.empty(len(rows), bool)
    for some, scores in search.scores(rows):
        best[some] = scores.max(axis=1)
        alone = (scores == best[some, None]).sum(axis=1) == 1
        right[some] = alone & (gallery[scores.argmax(axis=1)] == people[some])
    known = np.isin(people, gallery)
    parts: dict[Key, np.ndarray] = {(): np.ones(len(rows), bool)}
    parts |= {("groups", name): mask[rows] for name, mask in search.groups.items()}
    strangers = np.flatnonzero(~known)
    strangers = strangers[np.argsort(-best[strangers])]

    def figures(weights: np.ndarray) -> dict[Key, float]:
        running, threshold = np.cumsum(weights[strangers]), math.nan
        if running.any():
            rank = np.searchsorted(running, allowed_errors(fpir, running[-1]), side="right")
            threshold = float(best[strangers[min(int(rank), len(strangers) - 1)]])
        admitted = np.where(math.isnan(threshold), np.nan, best > threshold)
        outcomes = {"rank1": (known, right), "fnir": (known, 1 - right * admitted)}
        values: dict[Key, float] = {("threshold",): threshold}
        for name, (among, outcome) in (outcomes | {"fpir": (~known, admitted)}).items():
            for key, mask in parts.items():
                own = weights * (mask & among)
                values[*key, name] = float(own @ outcome / (own.sum() or math.nan))
        return values

    values = figures(np.ones(len(rows)))
    drawn = [figures(c[people]) for c in person_weights(search.num_people, replicates, seed)]
    counts: dict[Key, int] = {("enrolled",): len(gallery)}
    for key, mask in parts.items():
        for name, among in (("probes", mask & known), ("strangers", mask & ~known)):
            counts[*key, name] = int(among.sum())
            counts[*key, f"{name}_people"] = len(np.unique(people[among]))
    return Identification(
        values,
        {key: np.array([row[key] for row in drawn]) for key in values},
        counts,
        _growth(search, rows[strangers], values["threshold",]) if len(strangers) else {},
    )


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
