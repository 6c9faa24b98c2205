"""Tries methods against each other on a cohort, with no attributes."""

from collections.abc import Callable, Sequence

import numpy as np

from lface_tf.calibration.appearance import discriminants, looks_of
from lface_tf.calibration.formula import CohortSample, Formula
from lface_tf.calibration.ops import NUMPY
from lface_tf.metrics.lookalikes import Population, draw, high_percentile
from lface_tf.metrics.pairs import AllPairs

_SAMPLE, _FEWEST_GENUINE = 4000, 200
# Half a cohort needs wide neighbourhoods and a lenient target to give enough false matches.
_SHARE, _FMR = 0.1, 3e-3


def refusals(
    methods: Sequence[Callable[[CohortSample], Formula]], faces: CohortSample
) -> list[float] | None:
    """Each method's FNMR at a threshold that holds look-alikes; None with too few genuine pairs.

    Each half of the people is scored by the method fitted to the other. `faces` have features.
    """
    faces = faces.sample(_SAMPLE)
    genuine = len(faces) - len(np.unique(faces.people))
    if genuine < _FEWEST_GENUINE:
        return None
    refused, halves = np.zeros(len(methods)), faces.folds(2)
    for half in (0, 1):
        cohort, test = faces.take(halves != half), faces.take(halves == half)
        looks = looks_of(NUMPY, test.features, *discriminants(cohort))
        neighbourhoods = draw(looks, np.random.default_rng(0), _SHARE)
        for place, method in enumerate(methods):
            templates = method(cohort).templates(test.embeddings, test.features)
            population = Population(templates, test.people)
            needed = [population.tail(own, np.inf, _FMR).threshold(_FMR) for own in neighbourhoods]
            scores = AllPairs(templates, test.people, population.num_people).genuine.scores
            refused[place] += np.count_nonzero(scores <= high_percentile(np.array(needed)))
    return list(map(float, refused / genuine))
