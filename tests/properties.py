"""Hypothesis settings: a few seeded examples, or LFACE_EXAMPLES times as many, new on each run."""

import os

from hypothesis import HealthCheck, settings

_TIMES = int(os.environ.get("LFACE_EXAMPLES", "0"))


def examples(count):
    return settings(
        max_examples=count * (_TIMES or 1),
        derandomize=not _TIMES,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
