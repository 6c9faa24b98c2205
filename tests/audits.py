"""Inputs for the tests of evaluation."""

from types import SimpleNamespace

import numpy as np
from samples import synthetic_faces

from lface_tf.audit.performance import measure_performance
from lface_tf.metrics.intervals import Bootstrap
from lface_tf.metrics.rates import measure_curve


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


def performance(trials, groups, fmr, replicates=0, seed=0, lost=0):
    """An audit's rates for bare scored pairs. `lost` has each person's pairs with no score."""
    size = trials.num_people
    dataset = SimpleNamespace(
        trials=trials, groups=groups, within=trials.within, scored=slice(None), names=[],
        image_groups={}, pairs=None, lost=lambda _: np.zeros(size, int) + lost,
    )  # fmt: skip
    bootstrap = Bootstrap(replicates, seed, size)
    return measure_performance(dataset, measure_curve(trials), fmr, None, bootstrap)


def lookalike_faces(crowding, seed=0):
    """Embeddings, people and features. The first 66 of 600 people look alike, and may crowd."""
    generator, people = np.random.default_rng(seed), np.arange(1200) // 2
    vectors = generator.normal(size=(600, 32))[people] + generator.normal(0, 0.8, (1200, 32))
    features = generator.normal(size=(600, 16))[people] + generator.normal(0, 0.4, (1200, 16))
    vectors[people < 66, 0] += crowding
    features[people < 66, :4] += 6
    return vectors, people, features
