"""Where each face lies among the others by broad appearance, which finds its look-alikes."""

from typing import NamedTuple

import numpy as np

from lface_tf.calibration.appearance import MAX_FEATURES, discriminants, looks_of
from lface_tf.calibration.evidence import FEWEST_PEOPLE, RELIABLE_EMBEDDINGS, weigh
from lface_tf.calibration.formula import CohortSample
from lface_tf.calibration.ops import NUMPY
from lface_tf.metrics.templates import unit


class Looks(NamedTuple):
    """A unit vector for each face, or None with the reason why there are none."""

    vectors: np.ndarray | None
    reason: str = ""


def find_looks(faces: CohortSample) -> Looks:
    """From the features. Without them, from the embeddings, if those show broad appearance."""
    people = len(np.unique(faces.people))
    if people < 2:
        return Looks(None, "there are fewer than two people")
    if faces.features is not None and faces.features.shape[1] <= MAX_FEATURES:
        return Looks(looks_of(NUMPY, faces.features, *discriminants(faces)))
    missing = "there are no features"
    if faces.features is not None:
        missing = f"there are more than {MAX_FEATURES:,} features an image"
    if people < FEWEST_PEOPLE:
        return Looks(None, f"{missing}, and {people} people are too few to do without them")
    reliability = weigh(faces, by_features=False).reliability
    if reliability < RELIABLE_EMBEDDINGS:
        shown = f"a reliability of {reliability:.2f}, where {RELIABLE_EMBEDDINGS} is needed"
        return Looks(None, f"{missing}, and the embeddings do not show broad appearance ({shown})")
    return Looks(unit(faces.embeddings - faces.embeddings.mean(axis=0)))
