"""`lf.audit`: audits the arrays, lists or pandas columns that a program gives."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lface_tf.audit.dataset import AuditSet
from lface_tf.audit.provenance import (
    python_call,
)
from lface_tf.audit.result import AuditedModel, Evaluation, audit_provenance, run_audit
from lface_tf.audit.settings import Criteria
from lface_tf.audit.verdict import check_sample_size
from lface_tf.calibration.calibration import Calibration, checked_rows
from lface_tf.errors import LfaceError
from lface_tf.formats.attributes import attributes_of
from lface_tf.formats.embeddings import Embeddings
from lface_tf.options import running


def audit(
    embeddings: ArrayLike,
    people: ArrayLike,
    groups: Mapping[str, ArrayLike] | ArrayLike | None = None,
    *,
    fmr: float | None = None,
    calibration: Calibration | str | Path | None = None,
    features: ArrayLike | None = None,
    bootstrap: int = Criteria.bootstrap,
    seed: int = Criteria.seed,
    enrolled: ArrayLike | None = None,
    fpir: float = Criteria.fpir,
    max_group_fmr: float | None = None,
    max_fnmr: float | None = None,
    paths: ArrayLike | None = None,
    name: str = "",
    threshold: float | None = None,
    max_fmr: float | None = None,
    max_group_fnmr: float | None = None,
    max_group_ratio: float | None = None,
    show_names: bool = False,
) -> Evaluation:
    """Audits all pairs of any model's embeddings, as `lface evaluate` does. It writes nothing.

    Arrays, lists and pandas columns all have one row an image. The other arguments are the
    command's flags of the same names.

    >>> people, generator = np.arange(240) // 4, np.random.default_rng(0)
    >>> faces = generator.normal(size=(60, 16))[people] + generator.normal(0, 0.6, (240, 16))
    >>> faces[people < 20, 0] += 5  # These twenty people are packed close together.
    >>> result = lf.audit(faces, people, groups={"close": people < 20}, fmr=0.02, bootstrap=50)
    >>> result.groups["close"].fmr > 5 * result.fmr, result.safe.set_by
    (True, 'close')
    >>> result.safe.fnmr > result.fnmr
    True

    Args:
        people: each image's person, as names or numbers.
        groups: named masks or columns of labels, a DataFrame of them, or one column of labels.
        calibration: a `Calibration` or its file. Some need each image's `features` too.
        enrolled: a mask of the gallery's images, to audit identification; the rest are probes.
        paths: the images' names, by which `lf.compare` can tell that two audits are of the same.
    """
    settings = {"fmr": fmr, "fpir": fpir, "bootstrap": bootstrap, "seed": seed, "name": name}
    limits = {
        "max_group_fmr": max_group_fmr,
        "max_fmr": max_fmr,
        "max_fnmr": max_fnmr,
        "max_group_fnmr": max_group_fnmr,
        "max_group_ratio": max_group_ratio,
    }
    with running(
        Criteria, **settings, **limits, threshold=threshold, show_names=show_names
    ) as criteria:
        if enrolled is None and criteria.fpir != Criteria.fpir:
            raise LfaceError("`fpir` has no effect without `enrolled`.")
        if isinstance(calibration, str | Path):
            calibration = Calibration.load(calibration)
        elif not isinstance(calibration, Calibration | None):
            raise LfaceError(f"`calibration` must be one, or its file; got {calibration!r:.80}.")
        dataset, embedded = _read_arrays(embeddings, people, groups, features, enrolled, paths)
        check_sample_size(criteria.limits, dataset)
        dataset = dataset.with_embeddings(embedded, calibration)
        optional = {"groups": groups, "calibration": calibration, "features": features}
        optional |= {"enrolled": enrolled, "paths": paths}
        arguments = ["embeddings", "people"]
        arguments += [f"{name}={name}" for name, value in optional.items() if value is not None]
        provenance = audit_provenance(python_call("audit", criteria, arguments), criteria, dataset)
        audited = AuditedModel.of_embeddings("embeddings", calibration)
        return run_audit(dataset, audited, criteria, provenance, arguments)


def _read_arrays(
    embeddings: Any, people: Any, groups: Any, features: Any, enrolled: Any, paths: Any
) -> tuple[AuditSet, Embeddings]:
    """The images and their embeddings, in the order of any `paths`."""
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
    images = AuditSet([*map(str, order)], owners, named=False)
    if paths is not None:
        names = _names("paths", paths, count)
        if (most := Counter(names).most_common(1)[0])[1] > 1:
            raise LfaceError(f"paths: {most[0]} is there {most[1]} times.")
        order = np.argsort(names)
        images = AuditSet(sorted(names), [owners[row] for row in order])
    if columns:
        cells = {
            name: _cells(f"groups[{name!r}]", column, count) for name, column in columns.items()
        }
        images = images.labelled(attributes_of(cells, "groups"), order)
    described = None if features is None else _rows("features", features, count)[order]
    embedded = Embeddings(images.paths, vectors[order], features=described)
    if enrolled is not None:
        images = dataclasses.replace(images, enrolled=_mask(enrolled, count)[order])
    return images, embedded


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
        first, first_index = indexes[0]
        if not index.equals(first_index) and set(index) == set(first_index):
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
