"""Groups found in the embeddings themselves, for when there are no attributes."""

import warnings

import numpy as np

from lface_tf.metrics.templates import unit

_MOST, _PEOPLE_EACH = 8, 20


def cluster_people(embeddings: np.ndarray, people: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    """Masks over the images, largest cluster first. A person's images stay together."""
    _, people = np.unique(people, return_inverse=True)
    centres = np.zeros((people.max() + 1, embeddings.shape[1]))
    np.add.at(centres, people, unit(embeddings))
    if len(centres) < 8:
        return {}
    from sklearn.cluster import KMeans  # It is slow to load, and every command loads this module.

    count = min(_MOST, max(2, len(centres) // _PEOPLE_EACH))
    with warnings.catch_warnings(action="ignore"):  # Identical embeddings give fewer clusters.
        found = KMeans(count, n_init=3, random_state=seed % 2**32).fit_predict(unit(centres))
    labels, sizes = np.unique(found, return_counts=True)
    ranked = labels[np.argsort(-sizes, kind="stable")]
    return {f"cluster {n}": found[people] == label for n, label in enumerate(ranked, 1)}
