"""Inputs for the tests of evaluation."""

import numpy as np
from samples import read_rows, synthetic_faces

NINE = ["Male", "Female", "Asian", "White", "Black", "Indian", "Youth", "Middle Aged", "Senior"]


def lfw_audit(reference, model):
    """The sorted paths, embeddings, people and nine groups of the audit on half of LFW."""
    lfw = reference / "lfw"
    paths = sorted((lfw / "audit_test.txt").read_text().split())
    with np.load(lfw / f"{model}_embeddings.npz") as arrays:
        rows = {path: row for row, path in enumerate(arrays["paths"])}
        vectors = arrays["embeddings"][[rows[path] for path in paths]]
    table = {row["path"]: row for row in read_rows(lfw / "attributes_26.csv")}
    groups = {g: np.array([table.get(path, {}).get(g) == "1" for path in paths]) for g in NINE}
    return paths, vectors, [path.partition("/")[0] for path in paths], groups


def crowd(people=60, images=4, **options):
    """Embeddings, people and two groups, of which the first is crowded together."""
    paths, vectors = synthetic_faces(people, images, **options)
    ids = np.arange(len(paths)) // images
    return vectors, ids, {"crowded": ids < people // 2, "sparse": ids >= people // 2}


def save_missing(path, paths, vectors, missed):
    """An embeddings file from a model that found no face in the images `missed`."""
    kept = [row for row, name in enumerate(paths) if name not in missed]
    failed = {"failed_paths": missed, "failed_reasons": ["no face found"] * len(missed)}
    found = {"paths": [paths[row] for row in kept], "embeddings": vectors[kept]}
    np.savez(path, **found, **{name: np.array(values, str) for name, values in failed.items()})
    return path
