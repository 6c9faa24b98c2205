"""Inputs for the tests of evaluation."""

import numpy as np
from samples import read_rows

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
