"""Finds identical files that are filed under more than one person."""

import numpy as np

from lface_tf.data.sources import Source


def find_duplicates(source: Source, digests: np.ndarray) -> list[tuple[int, str, str]]:
    """The number of its set, the path and the person of each. A digest of zeros is unknown."""
    order = np.argsort(digests, kind="stable")
    ordered, person = digests[order], source.person[order]
    clash = (ordered[1:] == ordered[:-1]) & (person[1:] != person[:-1])
    shared = np.unique(ordered[1:][clash])
    shared = shared[shared != np.zeros((), digests.dtype)]
    ends = (np.searchsorted(ordered, shared, side) for side in ("left", "right"))
    sets = sorted(order[start:end].tolist() for start, end in zip(*ends, strict=True))
    faces = ((number, source.faces[row]) for number, rows in enumerate(sets, 1) for row in rows)
    return [(number, face.name, face.person) for number, face in faces]
