"""Finds people who are being enrolled under a second name."""

from collections.abc import Mapping

import numpy as np

from lface_tf.gallery.index import Index, joined
from lface_tf.metrics.templates import Templates, unit


def find_doubles(
    added: Mapping[str, Templates], enrolled: Index, threshold: float
) -> dict[str, tuple[str, float]]:
    """For each of `added` who matches someone else, enrolled or added, that person and the score.

    This is the one step of enrolling that grows with the pairs of people. So each pair is scored
    once, by the newcomers' mean templates, and only the nearest by their own.
    """
    names = [name for name, own in added.items() if len(own.offsets)]
    if not names:
        return {}
    everyone = enrolled.extended(names, _means([added[name] for name in names]))
    matches = []
    for rows in everyone.blocks(np.arange(len(enrolled.owners), len(everyone.owners))):
        scores = everyone.scores(everyone.templates.take(rows), among=rows[-1] + 1)
        scores[:, rows[0] :][np.triu_indices(len(rows))] = -np.inf
        for owner, row in zip(everyone.owners[rows], scores, strict=True):
            name = everyone.names[owner]
            if name in enrolled.places:
                row[everyone.owners[: len(row)] == owner] = -np.inf
            nearest = row.argmax()
            if row[nearest] == -np.inf:
                continue
            other = everyone.names[everyone.owners[nearest]]
            theirs = (
                enrolled.templates_of(other) if nearest < len(enrolled.owners) else added[other]
            )
            if (score := added[name].against(theirs).max()) > threshold:
                matches += [(score, name, other), (score, other, name)]
    return {name: (other, float(score)) for score, name, other in sorted(matches) if name in added}


def _means(people: list[Templates]) -> Templates:
    counts = np.array([len(own.offsets) for own in people])
    sums = [np.add.reduceat(rows, np.cumsum(counts) - counts) for rows in joined(people)]
    return Templates(unit(sums[0]), sums[1] / counts)
