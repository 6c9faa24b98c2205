"""Whether the people behind a threshold were enough for the rate that it was set for."""

import math

from lface_tf.metrics.rates import MIN_ERRORS

# The one FMR that a run sets a threshold for.
RUN_FMR = 1e-3


def people_needed(fmr: float) -> int:
    """It counts pairs of people, since two people's many photos match or fail together."""
    return math.ceil(0.5 + math.sqrt(0.25 + 2 * MIN_ERRORS / fmr))


def supports_threshold(people: int) -> bool:
    """Whether a run that held out this many people may set a threshold for `RUN_FMR` on them."""
    return people >= people_needed(RUN_FMR)
