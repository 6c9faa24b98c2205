"""Checks the arrays, lists and pandas columns that a program hands to an audit."""

from collections import Counter
from typing import Any

import numpy as np

from lface_tf.calibration.inputs import checked_rows
from lface_tf.errors import LfaceError
from lface_tf.evaluation.images import Images
from lface_tf.formats.attributes import attributes_of
from lface_tf.formats.embeddings import Embeddings


def read_arrays(
    embeddings: Any, people: Any, groups: Any, features: Any, enrolled: Any, paths: Any
) -> tuple[Images, Embeddings, np.ndarray | None]:
    """The images, their embeddings and the mask of the enrolled, in the order of any `paths`."""
    columns = _columns(groups)
    given = {"embeddings": embeddings, "people": people, "features": features}
    given |= {"enrolled": enrolled, "paths": paths}
    _check_aligned(given | {f"groups[{name!r}]": column for name, column in columns.items()})
    vectors = _rows("embeddings", embeddings)
    if (blank := ~vectors.any(axis=1)).any():
        raise LfaceError(f"embeddings: row {blank.argmax()} is all zeros.")
    if (count := len(vectors)) < 2:
        raise LfaceError(f"embeddings: an audit needs two rows or more; got {count}.")
    owners, order = _names("people", people, count), np.arange(count)
    images = Images(owners, owners, named=False)
    if paths is not None:
        names = _names("paths", paths, count)
        if (most := Counter(names).most_common(1)[0])[1] > 1:
            raise LfaceError(f"paths: {most[0]} is there {most[1]} times.")
        order = np.argsort(names)
        images = Images(sorted(names), [owners[row] for row in order])
    if columns:
        cells = {name: _cells(f"groups[{name!r}]", own, count) for name, own in columns.items()}
        images = images.labelled(attributes_of(cells, "groups"), order)
    described = None if features is None else _rows("features", features, count)[order]
    embedded = Embeddings(images.paths, vectors[order], features=described)
    return images, embedded, None if enrolled is None else _mask(enrolled, count)[order]


def _columns(groups: Any) -> dict[str, Any]:
    if groups is None:
        return {}
    if hasattr(groups, "items") and getattr(groups, "ndim", 2) == 2:
        columns = {str(name): column for name, column in groups.items()}
        if len(columns) < len(list(groups)):
            raise LfaceError("groups: two columns have the same name.")
        return columns
    return {str(getattr(groups, "name", None) or "group"): groups}


def _check_aligned(given: dict[str, Any]) -> None:
    """Rows are taken by position, which pandas indexes in different orders would contradict."""
    indexes = [(name, v.index) for name, v in given.items() if hasattr(v, "iloc")]
    for name, index in indexes[1:]:
        first, own = indexes[0]
        if not index.equals(own) and set(index) == set(own):
            raise LfaceError(
                f"{first} and {name} have the same pandas index in different orders. Reindex one, "
                "or pass .to_numpy() if their rows do match by position."
            )


def _rows(name: str, values: Any, count: int | None = None) -> np.ndarray:
    a_column_of_vectors = getattr(values, "ndim", 2) == 1 and values.dtype == object
    return checked_rows(name, list(values) if a_column_of_vectors else values, count)


def _cells(name: str, values: Any, count: int) -> list[str]:
    """As a CSV file would hold them. A missing value is an empty cell."""
    column = np.asarray(values, object)
    if column.shape != (count,):
        got = f"shape {column.shape}" if column.ndim else f"{values!r:.80}"
        raise LfaceError(f"{name} must have one value for each of the {count:,} images; got {got}.")
    return [_cell(value) for value in column]


def _cell(value: object) -> str:
    if isinstance(value, bool | np.bool_):
        return str(int(value))
    if isinstance(value, float | np.floating):
        return "" if np.isnan(value) else repr(float(value)).removesuffix(".0")
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None or type(value).__name__ in ("NAType", "NaTType") else str(value)


def _names(name: str, values: Any, count: int) -> list[str]:
    names = _cells(name, values, count)
    if "" in names:
        raise LfaceError(f"{name}: row {names.index('')} is missing.")
    return names


def _mask(enrolled: Any, count: int) -> np.ndarray:
    cells = _cells("enrolled", enrolled, count)
    if not {"1"} <= set(cells) <= {"0", "1"}:
        raise LfaceError("enrolled must be True for the gallery's images, and False for the rest.")
    return np.array(cells) == "1"
