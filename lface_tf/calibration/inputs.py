"""Checks the arrays that a program hands to a calibration."""

from typing import Any

import numpy as np

from lface_tf.errors import LfaceError


def checked_rows(name: str, values: Any, count: int | None = None) -> np.ndarray:
    """`values` as one row of finite numbers an image."""
    try:
        rows = np.asarray(values, np.float64)
    except (TypeError, ValueError):
        raise LfaceError(
            f"{name} must be one row of numbers an image, all of one length."
        ) from None
    if rows.ndim != 2 or not rows.shape[1] or count not in (None, len(rows)):
        wanted = "one row an image" if count is None else f"{count:,} rows, one an image"
        raise LfaceError(f"{name} must have {wanted}; got shape {rows.shape}.")
    if (bad := ~np.isfinite(rows).all(axis=1)).any():
        raise LfaceError(f"{name}: row {bad.argmax()} holds NaN or infinity.")
    return rows


def checked_names(people: Any) -> np.ndarray:
    """Each image's person, as strings or as numbers, which keep their own order."""
    labels = list(people)
    for row, label in enumerate(labels):
        if not isinstance(label, str | int | float | np.number) or label != label:
            raise LfaceError(f"people: row {row} must be a name or a number; got {label!r:.80}.")
    return np.array(labels)
