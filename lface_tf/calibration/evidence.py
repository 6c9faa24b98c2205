"""What a cohort shows, with no attributes, about whether an offset would help.

The people are split in three. Each part's faces are judged against each of the other two, which
share no person with it or with each other.
"""

import dataclasses
import itertools
import math

import numpy as np

from lface_tf.calibration.appearance import discriminants, looks_of
from lface_tf.calibration.formula import CohortSample
from lface_tf.calibration.neighbours import isolation, reaches
from lface_tf.calibration.ops import NUMPY

# Reliability grows with the cohort, so its bars hold for a sample of at most this many faces.
_SAMPLE = 3000
_LOOKALIKES = 0.05
FEWEST_PEOPLE = 60
# The reliability at which embeddings alone show broad appearance.
RELIABLE_EMBEDDINGS = 0.4


@dataclasses.dataclass(frozen=True)
class Evidence:
    """
    Attributes:
        reliability: the correlation of a face's isolation against one part with that against
            the other. Near 0, an offset made from it is noise.
        excess: how far the mean cosine of the 5% of impostor pairs that look most alike is above
            that of all, in deviations. Near 0, the looks have no bearing on false matches.
    """

    reliability: float
    excess: float


def weigh(faces: CohortSample, by_features: bool) -> Evidence:
    """The evidence in the embeddings, or in the looks, whose discriminants each part fits anew."""
    faces = faces.sample(_SAMPLE)
    thirds = faces.folds(3)
    parts = [faces.take(thirds == third) for third in range(3)]
    apart, excesses = {}, []
    for cohort, part in enumerate(parts):
        rows = [other.embeddings for other in parts]
        if by_features:
            fitted = discriminants(part)
            rows = [looks_of(NUMPY, other.features, *fitted) for other in parts]
        for probes in {0, 1, 2} - {cohort}:
            alike = rows[probes] @ rows[cohort].T
            found = isolation(NUMPY, alike, *reaches(len(part)))
            # A good model embeds its few unusable photos alike. Ranks keep them from passing
            # for the broad structure that a weak model's embeddings have.
            apart[probes, cohort] = found if by_features else _ranks(found)
        probes = (cohort + 1) % 3
        excesses.append(_excess(parts[probes], rows[probes]))
    correlations = [
        _standard(apart[probes, a]) @ _standard(apart[probes, b]) / len(parts[probes])
        for probes, a, b in itertools.permutations(range(3))
    ]
    return Evidence(float(np.mean(correlations)), float(np.mean(excesses)))


def _excess(faces: CohortSample, looks: np.ndarray) -> float:
    impostors = faces.people[:, None] < faces.people
    scores, alike = ((rows @ rows.T)[impostors] for rows in (faces.embeddings, looks))
    count = math.ceil(_LOOKALIKES * len(alike))
    return float(_standard(scores)[np.argpartition(alike, -count)[-count:]].mean())


def _ranks(values: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.sort(values), values)


def _standard(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / max(values.std(), 1e-9)
