"""People who seem, by their faces, to be here under two names, or in the calibration's cohort."""

from typing import NamedTuple

import numpy as np

from lface_tf.calibration import Calibration
from lface_tf.calibration.linking import merge_names
from lface_tf.metrics.templates import unit


class Recurring(NamedTuple):
    """For each person: the first of those who are the same person, and whether in the cohort."""

    same_as: np.ndarray
    in_cohort: np.ndarray

    def sets(self) -> list[np.ndarray]:
        """The people of each set that is one person."""
        shared = np.flatnonzero(np.bincount(self.same_as) > 1)
        return [np.flatnonzero(self.same_as == first) for first in shared]


def find_recurring(
    embeddings: np.ndarray, people: np.ndarray, num_people: int, calibration: Calibration | None
) -> Recurring:
    """Each photo of the cohort stands for a person, since a calibration keeps no names."""
    present, firsts, labels = np.unique(people, return_index=True, return_inverse=True)
    cohort = calibration.cohort.embeddings if calibration else embeddings[:0]
    labels = np.append(labels, len(present) + np.arange(len(cohort)))
    merged = merge_names(np.vstack([unit(embeddings), cohort]), labels)
    _, leaders, sets = np.unique(merged[firsts], return_index=True, return_inverse=True)
    same_as, in_cohort = np.arange(num_people), np.zeros(num_people, bool)
    same_as[present] = present[leaders[sets]]
    in_cohort[present] = np.isin(merged[firsts], merged[len(people) :])
    return Recurring(same_as, in_cohort)
