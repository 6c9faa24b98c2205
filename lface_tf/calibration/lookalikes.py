"""A threshold that holds every sizeable group to the target, set without knowing the groups."""

import logging
import math

import numpy as np

from lface_tf.calibration.formula import MOST_FACES, CohortSample
from lface_tf.calibration.looks import find_looks
from lface_tf.calibration.threshold import Measured
from lface_tf.metrics.lookalikes import Population, draw
from lface_tf.metrics.templates import Templates

# Everyone's FMR is at least this many times under the target, and without looks, this many.
_UNDER, _UNDER_WITHOUT_LOOKS = 10, 30
# A neighbourhood's share of the faces, and the percentile of the neighbourhoods that is held.
# Without offsets a small group stands further out, and a neighbourhood that misses it costs more.
_WITH_OFFSETS, _WITHOUT_OFFSETS = (0.05, 96), (0.03, 98)
# More than an audit draws, so that the threshold hardly depends on the draw.
_NEIGHBOURHOODS = 800
# The margin of a cohort with a quarter of the people needed, in deviations of impostor scores.
# It was chosen on the cohort half of the LFW audit, to hold four models with 100 and 300 people.
_MARGIN = 0.45
_log = logging.getLogger(__name__)


def lookalike_threshold(
    templates: Templates, cohort: CohortSample, fmr: float, everyone: Measured
) -> float:
    """It holds nearly all neighbourhoods of look-alikes to `fmr`. `templates` are held out."""
    looks, rows = find_looks(cohort), cohort.sample_rows(2 * MOST_FACES)
    population = Population(templates.take(rows), cohort.people[rows])
    if looks.vectors is None:
        _log.warning(
            "Look-alikes cannot be found: %s. So the threshold holds everyone to 1/%d of the "
            "target instead. To aim at them, give `model` and `images`, or `lface embed`'s file.",
            looks.reason,
            _UNDER_WITHOUT_LOOKS,
        )
        # The pairs within the folds, which `everyone` rests on, can be too few for so low a rate.
        rate = fmr / _UNDER_WITHOUT_LOOKS
        all_pairs = population.tail(np.ones(len(rows), bool), np.inf, rate)
        return max(everyone.threshold_at(rate), all_pairs.threshold(rate))
    share, percentile = _WITH_OFFSETS if templates.offsets.any() else _WITHOUT_OFFSETS
    neighbourhoods = draw(looks.vectors[rows], np.random.default_rng(0), share, _NEIGHBOURHOODS)
    needed = [population.tail(own, np.inf, fmr).threshold(fmr) for own in neighbourhoods]
    floor = everyone.threshold_at(fmr / _UNDER)
    return (
        floor if np.isnan(needed).all() else max(float(np.nanpercentile(needed, percentile)), floor)
    )


def people_needed(fmr: float) -> int:
    """With so many, `fmr` lets about one pair of people match in a neighbourhood of 5%."""
    return round(math.sqrt(1000 / fmr))


def small_cohort_margin(templates: Templates, cohort: CohortSample, fmr: float) -> float:
    """What to add to `lookalike_threshold`, for the close strangers that few people do not show.

    It shrinks as a standard error does, and is 0 from `people_needed` on.
    """
    rows = cohort.sample_rows(2 * MOST_FACES)
    shortfall = people_needed(fmr) / len(np.unique(cohort.people[rows]))
    if shortfall <= 1:
        return 0.0
    rows = cohort.sample_rows(2000)
    faces, people = templates.take(rows), cohort.people[rows]
    deviation = faces.against(faces)[people[:, None] < people].std(dtype=np.float64)
    return float(_MARGIN * deviation * (math.sqrt(shortfall) - 1))
