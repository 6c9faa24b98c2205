"""The errors that a set of pairs makes at given thresholds: in all, and person by person."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from lface_tf.metrics.trials import Pairs, Trials


@dataclasses.dataclass(frozen=True)
class PerPerson:
    """The pairs that each person is in, and the errors among them."""

    genuine: np.ndarray
    impostor: np.ndarray
    false_matches: np.ndarray
    false_non_matches: np.ndarray


@dataclasses.dataclass(frozen=True)
class Tally:
    """The errors are counted at each of some thresholds, and `per_person` at the first."""

    people: int
    people_with_genuine: int
    genuine: int
    impostor: int
    false_matches: np.ndarray
    false_non_matches: np.ndarray
    per_person: PerPerson

    def rates_at(self, place: int) -> tuple[float, float]:
        """The FMR and the FNMR at one of the thresholds."""
        return (
            int(self.false_matches[place]) / (self.impostor or math.nan),
            int(self.false_non_matches[place]) / (self.genuine or math.nan),
        )


def tally_errors(
    trials: Trials, thresholds: Sequence[float], watch: Callable[[Pairs], None] | None = None
) -> Tally:
    """One pass over the pairs. `watch` is shown each block of impostors on the way."""
    size, genuine = trials.num_people, trials.genuine
    cuts = np.array(thresholds, genuine.scores.dtype)
    own_matches, matches = np.zeros(size, np.int64), np.zeros(len(cuts), np.int64)
    for block in trials.impostors():
        own_matches += block.where(block.scores > cuts[0]).per_person(size)
        tail = np.sort(block.scores[block.scores > cuts.min()])
        matches += len(tail) - np.searchsorted(tail, cuts, side="right")
        if watch:
            watch(block)
    own = PerPerson(
        genuine.per_person(size),
        trials.impostors_per_person(),
        own_matches,
        genuine.where(genuine.scores <= cuts[0]).per_person(size),
    )
    return Tally(
        int(np.count_nonzero(own.genuine + own.impostor)),
        int(np.count_nonzero(own.genuine)),
        len(genuine.scores),
        trials.num_impostors,
        matches,
        np.array([np.count_nonzero(genuine.scores <= cut) for cut in cuts]),
        own,
    )
