"""Inputs for the tests of evaluation."""

import numpy as np
from samples import synthetic_faces


def crowd(people=60, images=4, **options):
    """Embeddings, people and two groups, of which the first is crowded together."""
    paths, vectors = synthetic_faces(people, images, **options)
    ids = np.arange(len(paths)) // images
    return vectors, ids, {"crowded": ids < people // 2, "sparse": ids >= people // 2}


def save_missing(path, paths, vectors, missed, reason="no face found"):
    """An embeddings file from a model that found no face in the images `missed`."""
    kept = [row for row, name in enumerate(paths) if name not in missed]
    failed = {"failed_paths": missed, "failed_reasons": [reason] * len(missed)}
    found = {"paths": [paths[row] for row in kept], "embeddings": vectors[kept]}
    np.savez(path, **found, **{name: np.array(values, str) for name, values in failed.items()})
    return path
