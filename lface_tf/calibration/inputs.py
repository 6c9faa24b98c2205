"""Checks the arrays that a program hands to a calibration."""

from typing import Any

import numpy as np

from lface_tf.errors import LfaceError

MIN_PEOPLE, MAX_IMAGES = 10, 50_000
_LIMITS = f"A cohort needs at least {MIN_PEOPLE} people and at most {MAX_IMAGES:,} images"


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


def numbered_people(people: Any) -> tuple[np.ndarray, np.ndarray]:
    """The sorted names, and each image's place among them. Numbers keep their own order.

    An image whose name is "" has none, and takes a number of its own after those of the names.
    """
    labels = list(people)
    for row, label in enumerate(labels):
        if not isinstance(label, str | int | float | np.number) or label != label:
            raise LfaceError(f"people: row {row} must be a name or a number; got {label!r:.80}.")
    named, ids = np.array([label != "" for label in labels], bool), np.empty(len(labels), int)
    names, ids[named] = np.unique(np.array(labels)[named], return_inverse=True)
    ids[~named] = len(names) + np.arange(np.count_nonzero(~named))
    return names, ids


def check_images(images: int) -> None:
    """Refuses what can be refused before it is known who is who."""
    if not MIN_PEOPLE <= images <= MAX_IMAGES:
        raise LfaceError(f"{_LIMITS}; this has {images:,} images.")


def check_size(people: int, images: int) -> None:
    if people < MIN_PEOPLE or images > MAX_IMAGES:
        raise LfaceError(f"{_LIMITS}; this has {people:,} people and {images:,} images.")
