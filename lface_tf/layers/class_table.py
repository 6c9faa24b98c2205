"""Whom a model neglects, by photos that it was not trained on, beside whom favoritism says."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special, stats

from lface_tf.layers.favoritism import Favoritism
from lface_tf.metrics.templates import unit

COLUMNS = (
    "class_name", "photos", "confidence", "held_out_photos", "held_out_confidence",
    "held_out_accuracy", "f_c", "d_c",
)  # fmt: skip
_LOGITS_AT_ONCE = 2**24


@dataclasses.dataclass(frozen=True)
class ClassTable:
    """One entry a class in each array, and NaN where there is nothing to measure.

    Attributes:
        photos: the training photos that the last epoch saw.
        confidence: their mean probability of the true class, as the layer reads it.
        held_out_photos: the photos that were not trained on.
        held_out_confidence: their mean probability of the true class, with no margin, so that
            `d_c` cannot make it agree with `f_c`.
        held_out_accuracy: the share of them whose nearest class is their own.
        f_c: the favoritism.
        d_c: the margin coefficient.
    """

    photos: np.ndarray
    confidence: np.ndarray
    held_out_photos: np.ndarray
    held_out_confidence: np.ndarray
    held_out_accuracy: np.ndarray
    f_c: np.ndarray
    d_c: np.ndarray

    @property
    def agreement(self) -> float:
        """Spearman's correlation of `f_c` with the held-out confidence, or NaN.

        Near 1, favoritism finds the neglected classes. At 0 or below, it does not.
        """
        both = np.stack([self.f_c, self.held_out_confidence])
        both = both[:, np.isfinite(both).all(axis=0)]
        if both.shape[1] < 3 or not np.ptp(both, axis=1).all():
            return math.nan
        return float(stats.spearmanr(*both)[0])

    def neglected(self, count: int = 10) -> np.ndarray:
        """The classes with the lowest held-out confidence, the lowest first."""
        measured = np.flatnonzero(self.held_out_photos)
        return measured[np.argsort(self.held_out_confidence[measured], kind="stable")[:count]]

    def rows(self, names: Sequence[str] | None = None) -> list[tuple[Any, ...]]:
        """`COLUMNS`, then a row for each class, with "" for NaN: for a CSV file."""
        columns = [
            ["" if math.isnan(value) else float(f"{value:.6g}") for value in column]
            if column.dtype.kind == "f"
            else column.tolist()
            for column in (getattr(self, name) for name in COLUMNS[1:])
        ]
        labels = range(len(self.photos)) if names is None else names
        return [COLUMNS, *zip(labels, *columns, strict=True)]


def class_table(
    embeddings: np.ndarray,
    labels: np.ndarray,
    class_weights: np.ndarray,
    scale: float,
    favoritism: Favoritism | None = None,
) -> ClassTable:
    """Scores held-out photos of the training classes. Without `favoritism`, its columns are NaN."""
    count, labels = len(class_weights), np.ravel(labels)
    if len(labels) != len(embeddings) or not np.isin(labels, np.arange(count)).all():
        raise ValueError(
            f"Expected one label from 0 to {count - 1} for each held-out photo. They are other "
            "photos of the training classes, not photos of other people."
        )
    finite = np.isfinite(embeddings).all(axis=1)
    embeddings, labels = unit(embeddings[finite]).astype("f4"), labels[finite].astype(np.int64)
    weights = unit(class_weights).astype("f4")
    confidence, right = np.zeros((2, len(labels)))
    step = max(1, _LOGITS_AT_ONCE // count)
    for start in range(0, len(labels), step):
        rows = slice(start, start + step)
        logits = scale * embeddings[rows] @ weights.T
        own = np.take_along_axis(logits, labels[rows, None], axis=1)[:, 0].astype("f8")
        np.put_along_axis(logits, labels[rows, None], -np.inf, axis=1)
        confidence[rows] = special.expit(own - special.logsumexp(logits, axis=1))
        right[rows] = own > logits.max(axis=1)
    photos, nothing = np.bincount(labels, minlength=count), np.full(count, np.nan)
    confidence, right = (
        np.divide(np.bincount(labels, values, count), photos, out=nothing.copy(), where=photos > 0)
        for values in (confidence, right)
    )
    seen = favoritism or Favoritism(nothing, nothing, nothing, nothing)
    return ClassTable(seen.images, seen.confidence, photos, confidence, right, seen.f_c, seen.d_c)
