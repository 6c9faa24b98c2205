"""Chooses a method from what the cohort alone shows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lface_tf.calibration.formula import Faces, Formula
from lface_tf.calibration.methods import appearance, isolation, none
from lface_tf.storage import Arrays


def fit(faces: Faces) -> Formula:
    some = faces.take(slice(6000))
    probes, *halves = (some.take(some.people % 3 == part) for part in range(3))
    if min(map(len, halves)) >= 40:
        alike = (np.sort(probes.embeddings @ half.embeddings.T)[:, ::-1] for half in halves)
        apart = [a[:, :10].mean(1) - a[:, : int(0.3 * a.shape[1])].mean(1) for a in alike]
        if np.corrcoef(apart)[0, 1] > 0.6:
            return isolation.fit(faces)
    return (none if faces.features is None else appearance).fit(faces)


def load(settings: Mapping[str, Any], arrays: Arrays) -> Formula:
    return (appearance if "base" in settings else none).load(settings, arrays)
