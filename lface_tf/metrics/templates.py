"""A template is what is stored for one face. This module scores pairs of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

# A photo that is not ok gets a vector of zeros and this offset, so that it can match nothing.
NO_MATCH = 100.0


@dataclasses.dataclass(frozen=True, eq=False)
class Templates:
    """Unit vectors and offsets. A pair scores its dot product less its mean offset.

    Scores are computed in float64 and rounded to float32, so that a pair has the same score
    however the pairs were split into blocks.

    >>> templates = lf.Templates(np.eye(2), np.array([0.0, 0.5]))
    >>> templates.against(templates.take([1])).tolist()
    [[-0.25], [0.5]]
    >>> vectors, offsets = templates

    Attributes:
        fingerprint: identifies the model and the calibration that made them, or is "" if that is
            not known. A gallery searches only for templates that have its own fingerprint.
    """

    vectors: np.ndarray
    offsets: np.ndarray
    fingerprint: str = ""

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.vectors, self.offsets))

    @classmethod
    def of(cls, embeddings: np.ndarray) -> Templates:
        """Templates that score plain cosines."""
        return cls(unit(embeddings), np.zeros(len(embeddings)))

    def take(self, rows: np.ndarray | slice) -> Templates:
        return Templates(self.vectors[rows], self.offsets[rows], self.fingerprint)

    def refusing(self, rows: np.ndarray) -> Templates:
        """A copy in which each template that `rows` marks as true matches nothing."""
        vectors, offsets = (
            np.where(rows[:, None], 0, self.vectors),
            np.where(rows, NO_MATCH, self.offsets),
        )
        return Templates(vectors, offsets, self.fingerprint)

    def against(self, others: Templates) -> np.ndarray:
        """The score of every row against every row of `others`."""
        scores = self.vectors @ others.vectors.T
        if self.offsets.any() or others.offsets.any():
            scores -= self.offsets[:, None] / 2
            scores -= others.offsets[None, :] / 2
        return scores.astype(np.float32)

    def pair_scores(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The score of rows `first[i]` and `second[i]`."""
        scores = np.empty(len(first), np.float32)
        for start in range(0, len(first), 4096):
            part = slice(start, start + 4096)
            a, b = self.take(first[part]), self.take(second[part])
            dots = np.einsum("ij,ij->i", a.vectors, b.vectors)
            scores[part] = dots - a.offsets / 2 - b.offsets / 2
        return scores


def unit(rows: np.ndarray) -> np.ndarray:
    """Scales each row to a length of 1, in float64."""
    rows = np.asarray(rows, np.float64)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)


def joint_fingerprint(model: str, calibration: str) -> str:
    """The fingerprint of templates, from those of their model and of their calibration, if any."""
    return f"{model}+{calibration}" if calibration else model
