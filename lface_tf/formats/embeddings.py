"""The embeddings file: an `.npz` of `paths` and `embeddings`."""

import dataclasses
from pathlib import Path

import numpy as np

from lface_tf.errors import LfaceError
from lface_tf.formats.paths import clean_path
from lface_tf.storage import Arrays, open_arrays, write_arrays


@dataclasses.dataclass(frozen=True)
class Embeddings:
    """
    Attributes:
        failed: the images that have no embedding, with the reasons.
        model: the fingerprint of the model, if it is one of ours.
        features: each image's last feature map, averaged over its positions, if it is known.
        features_model: the fingerprint of the network that gave them.
    """

    paths: list[str]
    vectors: np.ndarray
    failed: dict[str, str] = dataclasses.field(default_factory=dict)
    model: str = ""
    features: np.ndarray | None = None
    features_model: str = ""

    def only(self, wanted: list[str]) -> "Embeddings":
        """The images of `wanted`, in that order."""
        rows = {path: row for row, path in enumerate(self.paths)}
        paths = [path for path in wanted if path in rows]
        failed = {path: self.failed[path] for path in wanted if path not in rows}
        kept = [rows[path] for path in paths]
        features = None if self.features is None else self.features[kept]
        return dataclasses.replace(
            self, paths=paths, vectors=self.vectors[kept], failed=failed, features=features
        )


def write_embeddings(path: Path, embeddings: Embeddings) -> None:
    arrays = {
        "paths": np.array(embeddings.paths, str),
        "embeddings": embeddings.vectors,
        "failed_paths": np.array(list(embeddings.failed), str),
        "failed_reasons": np.array(list(embeddings.failed.values()), str),
        "model": np.array([embeddings.model]),
    }
    if embeddings.features is not None:
        arrays["features"] = embeddings.features
        arrays["features_model"] = np.array([embeddings.features_model])
    write_arrays(path, arrays, "embeddings")


def read_embeddings(path: Path) -> Embeddings:
    with open_arrays(path) as arrays:
        names, vectors = _strings(arrays, "paths"), arrays["embeddings"]
        if (
            vectors.dtype.kind not in "fiu"
            or vectors.ndim != 2
            or not 0 < len(names) == len(vectors)
        ):
            raise LfaceError(
                f"{path}: expected one row of numbers for each of the {len(names):,} paths; "
                f"'embeddings' is {vectors.dtype} of shape {vectors.shape}."
            )
        failed_paths, reasons, model, features_model = (
            _strings(arrays, name) if name in arrays.names else np.array([], str)
            for name in ("failed_paths", "failed_reasons", "model", "features_model")
        )
        features = arrays["features"] if "features" in arrays.names else None
        clean = _cleaned if "failed_reasons" in arrays.names else clean_path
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
    failed = dict(zip(map(str, failed_paths), map(str, reasons), strict=False))
    return Embeddings(
        paths, vectors, failed, "".join(model[:1]), features, "".join(features_model[:1])
    )


def _cleaned(path: str) -> str:
    """In a file of ours, a backslash beside a slash is part of a name."""
    return path if "\\" in path and "/" in path else clean_path(path)


def _strings(arrays: Arrays, name: str) -> np.ndarray:
    values = arrays[name]
    if values.dtype.kind not in "US" or values.ndim > 1:
        raise LfaceError(f"{arrays.path}: '{name}' must be a list of strings.")
    return (
        np.char.decode(values, errors="replace") if values.dtype.kind == "S" else values
    ).ravel()
