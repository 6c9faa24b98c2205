"""The errors that a set of pairs makes at given thresholds: in all, and person by person."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from lface_tf.metrics.bounds import Evidence
from lface_tf.metrics.catalogue import Rate
from lface_tf.metrics.trials import Pairs, Trials


@dataclasses.dataclass(frozen=True)
class PerPerson:
    """The pairs that each person is in, and the errors among them."""

    genuine: np.ndarray
    impostor: np.ndarray
    false_matches: np.ndarray
    false_non_matches: np.ndarray


@dataclasses.dataclass(frozen=True)
class Errors:
    """One kind of error among some pairs. Sets of pairs can be added, and taken from each other.

    Attributes:
        counts: at each of a tally's thresholds.
        own_errors: each person's, at the threshold `place`.
    """

    counts: np.ndarray
    pairs: int
    own_errors: np.ndarray
    own_pairs: np.ndarray
    place: int = 0

    @property
    def rates(self) -> np.ndarray:
        return self.counts / (self.pairs or math.nan)

    def evidence(self) -> Evidence:
        errors = int(self.counts[self.place])
        return Evidence.of(errors, self.pairs, self.own_errors, self.own_pairs)

    def with_lost(self, lost: np.ndarray) -> "Errors":
        """With each person's pairs that got no score, which are errors at every threshold."""
        return self + Errors(np.array(lost.sum()), int(lost.sum()), lost, lost)

    def __add__(self, other: "Errors") -> "Errors":
        return self._combined(other, 1)

    def __sub__(self, other: "Errors") -> "Errors":
        return self._combined(other, -1)

    def _combined(self, other: "Errors", sign: int) -> "Errors":
        return Errors(
            self.counts + sign * other.counts,
            self.pairs + sign * other.pairs,
            self.own_errors + sign * other.own_errors,
            self.own_pairs + sign * other.own_pairs,
            self.place,
        )


@dataclasses.dataclass(frozen=True)
class Tally:
    """The errors are counted at each of some thresholds, and `per_person_at` the first few."""

    people: int
    people_with_genuine: int
    genuine: int
    impostor: int
    false_matches: np.ndarray
    false_non_matches: np.ndarray
    per_person_at: list[PerPerson]

    @property
    def per_person(self) -> PerPerson:
        return self.per_person_at[0]

    def rates_at(self, place: int) -> tuple[float, float]:
        """The FMR and the FNMR at one of the thresholds."""
        return (
            int(self.false_matches[place]) / (self.impostor or math.nan),
            int(self.false_non_matches[place]) / (self.genuine or math.nan),
        )

    def errors(self, rate: Rate, place: int = 0) -> Errors:
        own = self.per_person_at[place]
        if rate == "fmr":
            return Errors(self.false_matches, self.impostor, own.false_matches, own.impostor, place)
        refusals = self.false_non_matches
        return Errors(refusals, self.genuine, own.false_non_matches, own.genuine, place)


def tally_errors(
    trials: Trials,
    thresholds: Sequence[float] | np.ndarray,
    watch: Callable[[Pairs], None] | None = None,
    by_person: int = 1,
) -> Tally:
    """One pass over the pairs. `watch` is shown each block of impostors on the way.

    Each person's errors are counted at the first `by_person` thresholds. At NaN there are none.
    """
    size, genuine = trials.num_people, trials.genuine
    cuts = np.array(thresholds, genuine.scores.dtype)
    own_matches = np.zeros((by_person, size), np.int64)
    matches = np.zeros(len(cuts), np.int64)
    for block in trials.impostors():
        matched = block.where(block.scores > cuts[:by_person].min())
        for own, cut in zip(own_matches, cuts, strict=False):
            own += matched.where(matched.scores > cut).per_person(size)
        tail = np.sort(block.scores[block.scores > cuts.min()])
        matches += len(tail) - np.searchsorted(tail, cuts, side="right")
        if watch:
            watch(block)
    own_genuine, own_impostors = genuine.per_person(size), trials.impostors_per_person()
    per_person = []
    for own, cut in zip(own_matches, cuts, strict=False):
        refused = genuine.where(genuine.scores <= cut).per_person(size)
        per_person.append(PerPerson(own_genuine, own_impostors, own, refused))
    refusals = np.searchsorted(np.sort(genuine.scores), cuts, side="right")
    return Tally(
        int(np.count_nonzero(own_genuine + own_impostors)),
        int(np.count_nonzero(own_genuine)),
        len(genuine.scores),
        trials.num_impostors,
        matches,
        np.where(np.isnan(cuts), 0, refusals),
        per_person,
    )
