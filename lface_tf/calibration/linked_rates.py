"""The FMR among photos that were linked into people, and how far the links can be trusted."""

import math
from typing import NamedTuple

import numpy as np

from lface_tf.metrics.bootstrap import interval, person_weights
from lface_tf.metrics.lookalikes import SHARE, Population, draw, high_percentile, impostor_pairs
from lface_tf.metrics.pairs import AllPairs, first_of_each
from lface_tf.metrics.rates import count_errors
from lface_tf.metrics.templates import Templates

# So that a frequent visitor does not outweigh everyone else.
MOST_PHOTOS = 20
# The highest ratio of the FMR with strict links to that with loose ones that is trusted.
_MOST_SPREAD = 1.6
# So many false matches can be due where none is seen.
_UNSEEN = 3
_REPLICATES = 200
# Another draw's 95th percentile lies between these of this one.
_OTHER_DRAWS = 92, 98
# With fewer people in a neighbourhood, one false match would be several times the usual target.
_FEWEST_NEIGHBOURS = 50


class Rate(NamedTuple):
    """An FMR, with its 95% interval over people."""

    value: float
    low: float
    high: float


def kept_photos(people: np.ndarray, most: int = MOST_PHOTOS) -> np.ndarray:
    """The rows of at most `most` photos of each person, drawn at random."""
    shuffled = np.random.default_rng(0).permutation(len(people))
    return np.sort(shuffled[first_of_each(people[shuffled], most)])


def everyones_fmr(templates: Templates, people: np.ndarray, threshold: float) -> Rate:
    errors = count_errors(AllPairs(templates, people, people.max() + 1), [threshold])
    evidence = errors["fmr"].evidence()
    return Rate(evidence.rate, *evidence.interval())


def draw_neighbourhoods(looks: np.ndarray, num_people: int) -> np.ndarray:
    """One mask over the faces for each neighbourhood. Among few people, each is a larger share."""
    return draw(looks, np.random.default_rng(0), max(SHARE, _FEWEST_NEIGHBOURS / num_people))


def lookalikes_fmr(
    templates: Templates, people: np.ndarray, threshold: float, neighbourhoods: np.ndarray
) -> Rate:
    """Noise in the neighbourhoods' rates raises their percentile, so the two ends differ in kind.

    The lower is a percentile of their lower ends. The upper is from resampling the people.
    """
    population = Population(templates, people)
    copies = np.stack(list(person_weights(population.num_people, _REPLICATES, seed=0)), axis=1)
    rates, lows, resampled, sizes = [], [], [], []
    for members in neighbourhoods:
        tail = population.tail(members, threshold, fmr=0)
        if not tail.impostors:
            continue
        evidence = tail.evidence(threshold)
        matched = tail.pairs.where(tail.pairs.scores > np.float32(threshold))
        present = tail.photos > 0
        pairs = impostor_pairs(tail.photos[present, None] * copies[present])
        resampled.append((copies[matched.a] * copies[matched.b]).sum(axis=0) / np.maximum(pairs, 1))
        rates.append(evidence.rate)
        lows.append(evidence.interval()[0])
        sizes.append(tail.impostors)
    if not rates:
        return Rate(math.nan, 0.0, 1.0)
    rate, replicates = float(high_percentile(np.array(rates))), high_percentile(np.array(resampled))
    high = max(
        rate + interval(replicates)[1] - np.median(replicates),
        rate + _UNSEEN / np.median(sizes),
        np.percentile(rates, _OTHER_DRAWS[1]),
    )
    return Rate(rate, float(np.percentile(lows, _OTHER_DRAWS[0])), min(1.0, float(high)))


def disagreement(strict_fmr: float, loose_fmr: float) -> str:
    """Why an FMR from these links may be far from what true names would give, or ""."""
    if strict_fmr <= _MOST_SPREAD * loose_fmr:
        return ""
    return (
        f"the FMR is {strict_fmr:.2g} if only the surest photos are linked, and {loose_fmr:.2g} if "
        "doubtful ones are too"
    )
