"""Finds the photos that are copies of others, and the people who are there under two names.

A re-saved or resized photo lands far nearer to its original than a second photo of the person
does. Models differ in how widely they spread faces, so nearness is a share of that spread.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from lface_tf.calibration.calibration import Calibration
from lface_tf.calibration.linking import merge_names
from lface_tf.faces.crops import SourceImage
from lface_tf.formats.images import BadImage, decode_reduced
from lface_tf.metrics.pairs import sort_keys
from lface_tf.metrics.templates import unit

# A copy's cosine distance is under this share of the mean one. Chosen on LFW's photos.
NEAR = 0.06
# A weak model fills fewer directions than this, and puts different photos close by chance.
_ENOUGH_DIRECTIONS = 32
# Shrinking a small photo moves its embedding as far as another photo would, but not its thumbnail.
_SAME_PIXELS, _DRIFT = 0.997, 0.5
_BLOCK = 4_000_000
# A thumbnail's side. A JPEG is decoded at no less than `_LEAST_DECODED`, so that rounding its
# sides hardly shifts the picture.
_SIDE, _LEAST_DECODED = 16, 100


class Copies(NamedTuple):
    """Masks over the photos. Of each set of copies, the first is in neither."""

    of_own: np.ndarray
    of_others: np.ndarray

    @property
    def of_anyone(self) -> np.ndarray:
        return np.asarray(self.of_own | self.of_others)


def find_copies(
    embeddings: np.ndarray,
    people: np.ndarray,
    thumbnails: np.ndarray | None = None,
    labels: Sequence[np.ndarray] = (),
) -> Copies:
    """Finds the photos that copy another of the same person, or else one of another person.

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
    reach = NEAR * min(1, directions / _ENOUGH_DIRECTIONS) ** 2
    pictures = None if thumbnails is None else thumbnails[order]
    step = max(64, _BLOCK // len(points))
    for start in range(0, len(points), step):
        end = min(start + step, len(points))
        distances = halves[start:end, None] + halves[:end] - points[start:end] @ points[:end].T
        near = distances < reach
        if pictures is not None:
            near |= (pictures[start:end] @ pictures[:end].T > _SAME_PIXELS) & (distances < _DRIFT)
        near[:, start:] &= np.tri(end - start, k=-1, dtype=bool)
        same_person = (near & (people[start:end, None] == people[:end])).any(axis=1)
        copies.of_own[order[start:end]] = same_person
        copies.of_others[order[start:end]] = near.any(axis=1) & ~same_person
    return copies


def _order(vectors: np.ndarray, people: np.ndarray, labels: Sequence[np.ndarray]) -> np.ndarray:
    """Orders the photos by their vectors, so that no name decides which copy is the first."""
    keys = sort_keys(vectors)
    return np.lexsort((*labels, keys, people, np.bincount(people, keys)[people].round(9)))


def thumbnail(data: bytes) -> np.ndarray:
    """A unit vector. The dot product of two is the correlation of their pixels."""
    image, _ = decode_reduced(data, _reduction)
    small = image.convert("L").resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
    pixels = np.asarray(small, np.float64).reshape(1, -1)
    return np.asarray(unit(pixels - pixels.mean())[0])


def read_thumbnails(folder: Path, paths: Sequence[str]) -> np.ndarray:
    """The thumbnail of each photo, or zeros for one that can no longer be read."""
    thumbnails = np.zeros((len(paths), _SIDE**2), np.float32)
    for row, path in enumerate(paths):
        try:
            thumbnails[row] = thumbnail(SourceImage(path, "", folder).read())
        except BadImage:
            continue
    return thumbnails


def _reduction(size: tuple[int, int]) -> int:
    return next((ratio for ratio in (8, 4, 2) if min(size) >= ratio * _LEAST_DECODED), 1)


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
    """Finds the people who are one person by their faces, and those who are in the cohort.

    Each photo of the cohort stands for a person, since a calibration keeps no names.
    """
    present, firsts, labels = np.unique(people, return_index=True, return_inverse=True)
    cohort = calibration.cohort.embeddings if calibration else embeddings[:0]
    labels = np.append(labels, len(present) + np.arange(len(cohort)))
    merged = merge_names(np.vstack([unit(embeddings), cohort]), labels)
    _, leaders, sets = np.unique(merged[firsts], return_index=True, return_inverse=True)
    same_as, in_cohort = np.arange(num_people), np.zeros(num_people, bool)
    same_as[present] = present[leaders[sets]]
    in_cohort[present] = np.isin(merged[firsts], merged[len(people) :])
    return Recurring(same_as, in_cohort)
