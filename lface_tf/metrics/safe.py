"""The safe threshold: the lowest at which everyone's FMR and every group's are within a target."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from lface_tf.metrics.curve import allowed_errors, measure_curve, threshold_at
from lface_tf.metrics.trials import Trials

# A rate or a threshold that rests on fewer errors than this is mostly noise.
MIN_ERRORS = 10


@dataclasses.dataclass(frozen=True)
class SafeThreshold:
    """
    Attributes:
        fnmr: everyone's, at the safe threshold.
        set_by: the group that needs it, or None where everyone's own threshold is already safe.
        left_out: the groups with too few impostor pairs to set a threshold on.
        worst_group: of the others, the one most falsely matched at everyone's own threshold.
        worst_over_target: its FMR there, over the target. NaN where there is no such group.
    """

    threshold: float
    fnmr: float
    set_by: str | None
    left_out: list[str]
    worst_group: str | None
    worst_over_target: float


def supports(impostors: float, fmr: float) -> bool:
    """Whether there are enough impostor pairs to set a threshold for `fmr`."""
    return allowed_errors(fmr, impostors) >= MIN_ERRORS


def safe_threshold(
    trials: Trials, groups: Mapping[str, np.ndarray], fmr: float, shared: float | None = None
) -> SafeThreshold:
    """`groups` holds masks for `trials.within`. `shared` is everyone's threshold, if known."""
    if shared is None:
        shared = threshold_at(trials, measure_curve(trials), fmr)
    needed, rates = dict[str, float](), dict[str, float]()
    for name, mask in sorted(groups.items()):
        part = trials.within(mask)
        if supports(part.num_impostors, fmr):
            matched = np.concatenate([b.scores[b.scores > shared] for b in part.impostors()])
            rates[name] = len(matched) / part.num_impostors
            if (excess := len(matched) - allowed_errors(fmr, part.num_impostors)) > 0:
                needed[name] = float(np.partition(matched, excess - 1)[excess - 1])
    threshold, genuine = max(needed.values(), default=shared), trials.genuine.scores
    return SafeThreshold(
        threshold,
        int(np.count_nonzero(genuine <= threshold)) / (len(genuine) or math.nan),
        max(needed, key=needed.__getitem__, default=None),
        [name for name in groups if name not in rates],
        max(rates, key=rates.__getitem__, default=None),
        max(rates.values(), default=math.nan) / fmr,
    )
