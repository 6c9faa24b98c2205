"""The neighbourhoods of an audit's photos, which its section and its verdict both measure."""

import dataclasses

import numpy as np

from lface_tf.calibration.formula import CohortSample
from lface_tf.calibration.looks import find_looks
from lface_tf.metrics import neighbourhoods
from lface_tf.metrics.neighbourhoods import Population, Tail
from lface_tf.metrics.templates import unit
from lface_tf.metrics.trials import first_of_each

# With fewer, a neighbourhood is a handful of faces.
FEWEST_PHOTOS, FEWEST_PEOPLE = 200, 50
# One person must not fill a neighbourhood, and the time grows as the square of the photos.
PHOTOS_EACH, MOST_PHOTOS = 10, 20_000


@dataclasses.dataclass(frozen=True)
class Neighbourhoods:
    """The faces are in an order that does not depend on how they were listed.

    Attributes:
        rows: each face's place among the audit's photos.
        measured: the faces whose pairs count: no copy, and not too many of one person.
        masks: each neighbourhood's measured faces.
    """

    rows: np.ndarray
    population: Population
    looks: np.ndarray
    measured: np.ndarray
    masks: np.ndarray

    def tails(self, threshold: float, fmr: float) -> list[Tail]:
        return [self.population.tail(mask, threshold, fmr) for mask in self.masks]


def draw_neighbourhoods(
    population: Population,
    embeddings: np.ndarray,
    features: np.ndarray | None,
    copies: np.ndarray,
    seed: int,
) -> Neighbourhoods | str:
    """They do not depend on a calibration. A string is the reason why there are none."""
    embeddings, generator = unit(embeddings), np.random.default_rng(seed)
    keys = embeddings @ np.sin(np.arange(1, embeddings.shape[1] + 1))
    turns = generator.permutation(population.num_people)[population.people]
    rows = np.lexsort((keys, copies, turns))
    measured = np.zeros(len(rows), bool)
    measured[first_of_each(turns[rows], PHOTOS_EACH)[:MOST_PHOTOS]] = True
    measured &= ~copies[rows]

    people = population.people[rows]
    photos, present = np.count_nonzero(measured), len(np.unique(people[measured]))
    if photos < FEWEST_PHOTOS or present < FEWEST_PEOPLE:
        return f"it takes {FEWEST_PHOTOS} distinct photos of {FEWEST_PEOPLE} people or more"
    faces = CohortSample(embeddings[rows], people, None if features is None else features[rows])
    looks, reason = find_looks(faces)
    if looks is None:
        return reason
    masks = neighbourhoods.draw(looks, generator, among=measured) & measured
    ordered = Population(population.templates.take(rows), people)
    return Neighbourhoods(rows, ordered, looks, measured, masks)
