"""The FMR among photos that were linked into people, and how far the links can be trusted."""

from typing import NamedTuple

import numpy as np

from lface_tf.metrics.bounds import Evidence
from lface_tf.metrics.tallies import tally_errors
from lface_tf.metrics.templates import Templates
from lface_tf.metrics.trials import AllPairs, first_of_each

# So that a frequent visitor does not outweigh everyone else.
MOST_PHOTOS = 20
# The highest ratio of the FMR with strict links to that with loose ones that is trusted.
_MOST_SPREAD = 1.6


class Rate(NamedTuple):
    """An FMR, with its 95% interval over people."""

    value: float
    low: float
    high: float


def kept_photos(people: np.ndarray) -> np.ndarray:
    """The rows of at most `MOST_PHOTOS` photos of each person, drawn at random."""
    shuffled = np.random.default_rng(0).permutation(len(people))
    return np.sort(shuffled[first_of_each(people[shuffled], MOST_PHOTOS)])


def everyones_fmr(templates: Templates, people: np.ndarray, threshold: float) -> Rate:
    tally = tally_errors(AllPairs(templates, people, people.max() + 1), [threshold])
    own, matches = tally.per_person, int(tally.false_matches[0])
    evidence = Evidence.of(matches, tally.impostor, own.false_matches, own.impostor)
    return Rate(evidence.rate, *evidence.interval())


def disagreement(strict_fmr: float, loose_fmr: float) -> str:
    """Why an FMR from these links may be far from what true names would give, or ""."""
    if strict_fmr <= _MOST_SPREAD * loose_fmr:
        return ""
    return (
        f"the FMR is {strict_fmr:.2g} if only the surest photos are linked, and {loose_fmr:.2g} if "
        "doubtful ones are too"
    )
