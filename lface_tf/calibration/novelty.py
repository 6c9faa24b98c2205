"""The share of some traffic's faces that are unlike any in a calibration's cohort.

Such a face has several other visitors nearer to it than the nearest of the cohort. How often that
happens by chance follows from the two sets' sizes alone, whatever the model and its scale.
"""

import dataclasses
import math

import numpy as np

from lface_tf.calibration.formula import chunks

_CHANCE = 0.01


@dataclasses.dataclass(frozen=True)
class Novelty:
    """
    Attributes:
        share: of the traffic's people.
        by_chance: the share that people like the cohort's would give.
    """

    share: float
    by_chance: float


def measure_novelty(traffic: np.ndarray, cohort: np.ndarray) -> Novelty | None:
    """From unit vectors, one for each person. None if the traffic has too few."""
    others = len(traffic) - 1
    if others < 1:
        return None
    visitors_share = others / (others + len(cohort))
    nearer = math.ceil(math.log(_CHANCE) / math.log(visitors_share))
    if nearer > others:
        return None
    novel = 0
    for rows in chunks(len(traffic)):
        nearest = (traffic[rows] @ cohort.T).max(axis=1, keepdims=True)
        alike = traffic[rows] @ traffic.T
        alike[np.arange(len(alike)), np.arange(len(traffic))[rows]] = -np.inf
        novel += int(np.count_nonzero(np.count_nonzero(alike > nearest, axis=1) >= nearer))
    return Novelty(novel / len(traffic), visitors_share**nearer)
