"""How some traffic's faces differ from those of a calibration's cohort."""

import dataclasses
import math

import numpy as np

from lface_tf.calibration.formula import chunks
from lface_tf.metrics.templates import unit

_CHANCE = 0.01
# Another model's faces share under this much of the cohort's shape.
_LEAST_SHAPE = 0.15
# So many standard errors are not chance.
_SURELY = 5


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
    """From unit vectors, one for each person. None if the traffic has too few.

    A face is unlike the cohort if several other visitors are nearer to it than any of the cohort.
    How often that happens by chance follows from the two sets' sizes alone, whatever the model.
    """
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


def shared_shape(traffic: np.ndarray, cohort: np.ndarray) -> tuple[float, float]:
    """How far the traffic favours the directions that the cohort does, and the standard error.

    Both are unit vectors, one for each person. It is about 1 for people like the cohort's, and 0
    for another model's embeddings, whose axes mean something else.
    """
    traffic, cohort = (unit(rows - rows.mean(axis=0)) for rows in (traffic, cohort))
    count, size = cohort.shape
    moments = cohort.T @ cohort / count
    # Each is a face's mean squared cosine to the cohort, less what unrelated directions give.
    theirs, own = (((rows @ moments) * rows).sum(axis=1) - 1 / size for rows in (traffic, cohort))
    own = (count * own - 1 + 1 / size) / (count - 1)  # Without its cosine to itself.
    own_error = 2 * own.std() / math.sqrt(count)
    if own.mean() <= _SURELY * own_error:
        return 1.0, math.inf
    return theirs.mean() / own.mean(), theirs.std() / math.sqrt(len(theirs)) / own.mean()


def is_another_model(traffic: np.ndarray, cohort: np.ndarray) -> bool:
    """Whether the traffic surely lacks the cohort's shape."""
    shape, error = shared_shape(traffic, cohort)
    return bool(shape < _LEAST_SHAPE and shape + _SURELY * error < 1)
