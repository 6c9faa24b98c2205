"""Reads and writes the embeddings file, which is an `.npz` of `paths` and `embeddings`."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lface_tf.errors import LfaceError
from lface_tf.formats.folders import clean_path
from lface_tf.formats.images import Failure
from lface_tf.migrations import failure_status
from lface_tf.storage import Arrays, open_arrays, write_arrays

if TYPE_CHECKING:
    from lface_tf.metrics.templates import Templates


@dataclasses.dataclass(frozen=True)
class Embeddings:
    """Some images' embeddings. `vectors` has a row for each of `paths`, and may be of any length.

    Attributes:
        failures: the images that have no embedding, each with its code and its reason.
        model: the fingerprint of the model, if it is one of ours.
        features: each image's last feature map, averaged over its positions, if it is known.
        features_model: the fingerprint of the network that gave them.
        several_faces: the images whose largest face is not the one that was embedded.
        templates: what `embed` made of them with a calibration. A file keeps these as `vectors`
            and `offsets`, for other programs: lface makes them afresh.
    """

    paths: list[str]
    vectors: np.ndarray
    failures: dict[str, Failure] = dataclasses.field(default_factory=dict)
    model: str = ""
    features: np.ndarray | None = None
    features_model: str = ""
    several_faces: frozenset[str] = frozenset()
    templates: Templates | None = None

    @property
    def failed(self) -> dict[str, str]:
        """The reason why each failed image has no embedding."""
        return {path: failure.reason for path, failure in self.failures.items()}

    def only(self, wanted: list[str]) -> Embeddings:
        """The images of `wanted`, in that order."""
        rows = {path: row for row, path in enumerate(self.paths)}
        paths = [path for path in wanted if path in rows]
        failures = {path: self.failures[path] for path in wanted if path not in rows}
        kept = [rows[path] for path in paths]
        features = None if self.features is None else self.features[kept]
        return dataclasses.replace(
            self,
            paths=paths,
            vectors=self.vectors[kept],
            failures=failures,
            features=features,
            several_faces=self.several_faces.intersection(paths),
            templates=self.templates.take(np.array(kept, int)) if self.templates else None,
        )


def write_embeddings(path: Path, embeddings: Embeddings) -> None:
    arrays = {
        "paths": np.array(embeddings.paths, str),
        "embeddings": embeddings.vectors,
        "failed_paths": np.array(list(embeddings.failed), str),
        "failed_reasons": np.array(list(embeddings.failed.values()), str),
        "failed_statuses": np.array([why.status for why in embeddings.failures.values()], str),
        "several_faces": np.array(sorted(embeddings.several_faces), str),
        "model": np.array([embeddings.model]),
    }
    if embeddings.features is not None:
        arrays["features"] = embeddings.features
        arrays["features_model"] = np.array([embeddings.features_model])
    if embeddings.templates:
        arrays["vectors"] = embeddings.templates.vectors.astype(np.float32)
        arrays["offsets"] = embeddings.templates.offsets.astype(np.float32)
        arrays["fingerprint"] = np.array(embeddings.templates.fingerprint)
    write_arrays(path, arrays, "embeddings")


def read_embeddings(path: Path) -> Embeddings:
    """Reads our own file or another program's, which needs only the array `embeddings`."""
    with open_arrays(path) as arrays:
        vectors = arrays["embeddings"]
        numbered = np.arange(len(vectors) if vectors.ndim else 0).astype(str)
        names = _strings(arrays, "paths") if "paths" in arrays.names else numbered
        if (
            vectors.dtype.kind not in "fiu"
            or vectors.ndim != 2
            or not 0 < len(names) == len(vectors)
        ):
            raise LfaceError(
                f"{path}: expected one row of numbers for each of the {len(names):,} paths; "
                f"'embeddings' is {vectors.dtype} of shape {vectors.shape}."
            )
        failures, several = _failures(arrays), frozenset(_optional(arrays, "several_faces"))
        model = "".join(_optional(arrays, "model")[:1])
        features_model = "".join(_optional(arrays, "features_model")[:1])
        features = arrays["features"] if "features" in arrays.names else None
        clean = _clean_own_path if "failed_reasons" in arrays.names else clean_path
    rows: dict[str, int] = {}
    for row, name in enumerate(map(clean, map(str, names))):
        if rows.setdefault(name, row) != row:
            raise LfaceError(f"{path}, row {row}: {name} is a duplicate of row {rows[name]}.")
    paths = list(rows)
    if features is not None and not (
        features.dtype.kind == "f"
        and features.ndim == 2
        and len(features) == len(paths)
        and np.isfinite(features).all()
    ):
        raise LfaceError(f"{path}: 'features' must have one row of finite floats for each path.")
    for bad, problem in (
        (~np.isfinite(vectors).all(axis=1), "holds NaN or infinity"),
        (~vectors.any(axis=1), "is all zeros"),
    ):
        if bad.any():
            row = int(bad.argmax())
            raise LfaceError(f"{path}, row {row}: the embedding of {paths[row]} {problem}.")
    return Embeddings(paths, vectors, failures, model, features, features_model, several)


def _failures(arrays: Arrays) -> dict[str, Failure]:
    reasons, statuses = _optional(arrays, "failed_reasons"), _optional(arrays, "failed_statuses")
    failures = map(Failure, statuses or map(failure_status, reasons), reasons)
    return dict(zip(_optional(arrays, "failed_paths"), failures, strict=False))


def _optional(arrays: Arrays, name: str) -> list[str]:
    return _strings(arrays, name).tolist() if name in arrays.names else []


def _clean_own_path(path: str) -> str:
    """In a file of ours, a backslash beside a slash is part of a name."""
    return path if "\\" in path and "/" in path else clean_path(path)


def _strings(arrays: Arrays, name: str) -> np.ndarray:
    values = arrays[name]
    if values.dtype.kind not in "US" or values.ndim > 1:
        raise LfaceError(f"{arrays.path}: '{name}' must be a list of strings.")
    return (
        np.char.decode(values, errors="replace") if values.dtype.kind == "S" else values
    ).ravel()
