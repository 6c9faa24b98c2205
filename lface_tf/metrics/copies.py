"""Photos that are copies or near copies of others, told by their embeddings and their pixels.

A re-saved or resized photo lands far nearer to its original than a second photo of the person
does. Models differ in how widely they spread faces, so nearness is a share of that spread.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lface_tf.metrics.templates import unit

# A copy's cosine distance is under this share of the mean one. Chosen on LFW's photos.
NEAR = 0.06
# A weak model fills fewer directions than this, and puts different photos close by chance.
_ROOMY = 32
# Shrinking a small photo moves its embedding as far as another photo would, but not its thumbnail.
_SAME_PIXELS, _DRIFT = 0.997, 0.5
_BLOCK = 4_000_000


class Copies(NamedTuple):
    """Masks over the photos. Of each set of copies, the first is in neither."""

    of_own: np.ndarray
    of_others: np.ndarray


def find_copies(
    embeddings: np.ndarray,
    people: np.ndarray,
    thumbnails: np.ndarray | None = None,
    labels: Sequence[np.ndarray] = (),
) -> Copies:
    """Those that copy another photo of the same person, and else one of another person.

    The dot product of two `thumbnails` is the correlation of their pixels. The masks in `labels`
    settle which of two equal vectors is first.
    """
    vectors = unit(embeddings)
    copies = Copies(np.zeros(len(vectors), bool), np.zeros(len(vectors), bool))
    spread = 1 - np.sum(vectors.mean(axis=0) ** 2)
    if spread < 1e-9:
        return copies
    order = _order(vectors, people, labels)
    # Centred, so that float32 keeps the small distances of a model that spreads faces little.
    points = ((vectors[order] - vectors.mean(axis=0)) / np.sqrt(spread)).astype(np.float32)
    halves, people = np.sum(points**2, axis=1) / 2, people[order]
    covariance = points.T @ points / len(points)
    directions = np.trace(covariance) ** 2 / np.sum(covariance**2)
    reach = NEAR * min(1, directions / _ROOMY) ** 2
    pictures = None if thumbnails is None else thumbnails[order]
    step = max(64, _BLOCK // len(points))
    for start in range(0, len(points), step):
        end = min(start + step, len(points))
        distances = halves[start:end, None] + halves[:end] - points[start:end] @ points[:end].T
        near = distances < reach
        if pictures is not None:
            near |= (pictures[start:end] @ pictures[:end].T > _SAME_PIXELS) & (distances < _DRIFT)
        near[:, start:] &= np.tri(end - start, k=-1, dtype=bool)
        own = (near & (people[start:end, None] == people[:end])).any(axis=1)
        copies.of_own[order[start:end]] = own
        copies.of_others[order[start:end]] = near.any(axis=1) & ~own
    return copies


def _order(vectors: np.ndarray, people: np.ndarray, labels: Sequence[np.ndarray]) -> np.ndarray:
    """Person by person, and by the vectors alone, so that no name decides which copy is first."""
    keys = vectors @ np.sin(np.arange(1, vectors.shape[1] + 1))
    return np.lexsort((*labels, keys, people, np.bincount(people, keys)[people].round(9)))
