"""Whether error rates meet a requirement: `meets`, `fails` or `undecided`."""

from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np

from lface_tf.evaluation.figures import Figures, finite
from lface_tf.metrics.bounds import Evidence
from lface_tf.metrics.tallies import tally_errors
from lface_tf.metrics.trials import Trials

Verdict = Literal["meets", "fails", "undecided"]


def against_limit(low: float, high: float, limit: float) -> Verdict:
    return "meets" if high <= limit else "fails" if low > limit else "undecided"


def overall(verdicts: Iterable[str]) -> Verdict:
    found = set(verdicts)
    return "fails" if "fails" in found else "meets" if found == {"meets"} else "undecided"


def judge(
    trials: Trials,
    groups: Mapping[str, np.ndarray],
    threshold: float,
    max_group_fmr: float | None = None,
    max_fnmr: float | None = None,
    lost: np.ndarray | int = 0,
) -> list[Figures]:
    """One check for each rate that has a limit. A `group` of None is everyone.

    `lost` has each person's genuine pairs that a missed face left unscored. They are refusals.
    """
    checks, everyone = [], tally_errors(trials, [threshold])
    if max_fnmr is not None:
        own, total = everyone.per_person, int(np.sum(lost))
        errors, pairs = int(everyone.false_non_matches[0]) + total, everyone.genuine + total
        evidence = Evidence.of(errors, pairs, own.false_non_matches + lost, own.genuine + lost)
        checks.append(_check("fnmr", None, evidence, max_fnmr))
    if max_group_fmr is not None:
        for group, mask in ((None, None), *groups.items()):
            tally = everyone if mask is None else tally_errors(trials.within(mask), [threshold])
            own, matches = tally.per_person, int(tally.false_matches[0])
            evidence = Evidence.of(matches, tally.impostor, own.false_matches, own.impostor)
            checks.append(_check("fmr", group, evidence, max_group_fmr))
    return checks


def _check(rate: str, group: str | None, evidence: Evidence, limit: float) -> Figures:
    low, high = evidence.interval()
    verdict = against_limit(low, high, limit)
    return {
        "rate": rate,
        "group": group,
        "value": finite(evidence.rate),
        "interval": [low, high],
        "limit": limit,
        "verdict": verdict,
        "errors": evidence.errors,
        "pairs": evidence.pairs,
        "people": evidence.people,
        "people_needed": evidence.people_needed(limit) if verdict == "undecided" else None,
    }
