"""Whether the people behind a threshold were enough for the rate that it was set for."""

import logging
import math

from lface_tf.metrics.safe import MIN_ERRORS
from lface_tf.recognition.metadata import ModelInfo

_log = logging.getLogger(__name__)
# The one FMR that a run sets a threshold for.
RUN_FMR = 1e-3


def people_needed(fmr: float) -> int:
    """It counts pairs of people, since two people's many photos match or fail together."""
    return math.ceil(0.5 + math.sqrt(0.25 + 2 * MIN_ERRORS / fmr))


def supports_threshold(people: int) -> bool:
    """Whether a run that held out this many people may set a threshold for `RUN_FMR` on them."""
    return people >= people_needed(RUN_FMR)


def warn_if_threshold_is_loose(info: ModelInfo) -> None:
    """Warns if the threshold cannot be trusted to give its FMR."""
    people, pairs, fmr = info.threshold_people, info.threshold_pairs, info.fmr
    if info.threshold is None or not (people and fmr):
        return
    needed = people_needed(fmr)
    if pairs:
        needed = max(needed, math.ceil(people * math.sqrt(MIN_ERRORS / (pairs * fmr))))
    if needed > people:
        counted = f" ({pairs:,} impostor pairs)" if pairs else ""
        _log.warning(
            f"The threshold was set on {people:,} people{counted}, "
            f"too few to support its FMR of {fmr:g}: the real rate may be several times that. "
            f"About {needed:,} people would. Set it on more with `lface calibrate`."
        )
