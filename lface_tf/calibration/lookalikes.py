"""A threshold that holds every sizeable group to the target, set without knowing the groups."""

import logging

import numpy as np

from lface_tf.calibration.formula import MOST_FACES, CohortSample
from lface_tf.calibration.looks import find_looks
from lface_tf.calibration.threshold import Measured
from lface_tf.metrics.neighbourhoods import Population, draw
from lface_tf.metrics.templates import Templates

# Everyone's FMR is at least this many times under the target, and without looks, this many.
_UNDER, _UNDER_WITHOUT_LOOKS = 10, 30
# A neighbourhood's share of the faces, and the percentile of the neighbourhoods that is held.
# Without offsets a small group stands further out, and a neighbourhood that misses it costs more.
_WITH_OFFSETS, _WITHOUT_OFFSETS = (0.05, 96), (0.03, 98)
# More than an audit draws, so that the threshold hardly depends on the draw.
_NEIGHBOURHOODS = 800
_FEWEST_PEOPLE = 1000
_log = logging.getLogger(__name__)


def lookalike_threshold(
    templates: Templates, cohort: CohortSample, fmr: float, everyone: Measured
) -> float:
    """It holds nearly all neighbourhoods of look-alikes to `fmr`. `templates` are held out."""
    if (people := len(np.unique(cohort.people))) < _FEWEST_PEOPLE:
        _log.warning(
            "A threshold for look-alikes needs about %s people to show the small groups, and "
            "the cohort has %s. It may not hold them.",
            f"{_FEWEST_PEOPLE:,}",
            f"{people:,}",
        )
    looks = find_looks(cohort)
    if looks.vectors is None:
        _log.warning(
            "Look-alikes cannot be found: %s. So the threshold is a rule of thumb, which holds "
            "everyone to 1/%d of the target. Give `model` and `images`, or `lface embed`'s file.",
            looks.reason,
            _UNDER_WITHOUT_LOOKS,
        )
        return everyone.threshold_at(fmr / _UNDER_WITHOUT_LOOKS)
    rows = cohort.sample_rows(2 * MOST_FACES)
    population = Population(templates.take(rows), cohort.people[rows])
    share, percentile = _WITH_OFFSETS if templates.offsets.any() else _WITHOUT_OFFSETS
    neighbourhoods = draw(looks.vectors[rows], np.random.default_rng(0), share, _NEIGHBOURHOODS)
    needed = [population.tail(own, np.inf, fmr).threshold(fmr) for own in neighbourhoods]
    floor = everyone.threshold_at(fmr / _UNDER)
    return (
        floor if np.isnan(needed).all() else max(float(np.nanpercentile(needed, percentile)), floor)
    )
