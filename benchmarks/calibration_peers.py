"""Published ways to normalise scores, each written from its description, and a labelled ceiling."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np
from scipy.special import expit
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression

from lface_tf.metrics.templates import Templates


@dataclasses.dataclass(frozen=True)
class Rescored:
    """Stands in for `Templates` where a score is any function of a cosine and its two images.

    Attributes:
        offsets: a row of numbers for each image.
        score: from cosines and the columns of both images' rows, all of which broadcast.
    """

    vectors: np.ndarray
    offsets: np.ndarray
    score: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]

    def take(self, rows):
        return Rescored(self.vectors[rows], self.offsets[rows], self.score)

    def against(self, others):
        first, second = self.offsets.T[:, :, None], others.offsets.T[:, None]
        return self.score(self.vectors @ others.vectors.T, first, second).astype("f4")

    def pair_scores(self, first, second):
        a, b = self.take(first), self.take(second)
        return self.score((a.vectors * b.vectors).sum(1), a.offsets.T, b.offsets.T).astype("f4")


def adaptive_s_norm(cohort: np.ndarray, faces: np.ndarray, top: int = 300) -> Rescored:
    """A score is standardised by each side's highest cohort scores, and the two are averaged."""
    highest = np.partition(faces @ cohort.T, -top, axis=1)[:, -top:]
    return Rescored(
        faces,
        np.stack([highest.mean(axis=1), highest.std(axis=1)], axis=1),
        lambda cosine, a, b: ((cosine - a[0]) / a[1] + (cosine - b[0]) / b[1]) / 2,
    )


def faircal(cohort: np.ndarray, people: np.ndarray, faces: np.ndarray, clusters: int) -> Rescored:
    """Salvador et al., ICLR 2022: a beta calibration for the pairs that touch each cluster.

    It is fitted on all the cohort's genuine pairs and a sample of its impostor pairs. A cluster
    with no genuine pair takes the calibration of all pairs.
    """
    kmeans = KMeans(clusters, n_init=1, random_state=0).fit(cohort)
    drawn = np.random.default_rng(0).integers(len(people), size=(2, 200_000))
    genuine = np.nonzero(np.triu(people[:, None] == people, 1))
    a, b = np.hstack([genuine, drawn[:, people[drawn[0]] != people[drawn[1]]]])
    logs = np.stack(_beta_terms(Templates.of(cohort).pair_scores(a, b)), axis=1).astype("f8")
    same, fitted = people[a] == people[b], []
    for cluster in range(clusters):
        touch = (kmeans.labels_[a] == cluster) | (kmeans.labels_[b] == cluster)
        used = touch if same[touch].any() else slice(None)
        model = LogisticRegression(C=1e6, solver="newton-cholesky").fit(logs[used], same[used])
        fitted.append([*model.coef_[0], *model.intercept_, touch.sum()])

    def score(cosine, first, second):
        up, down = _beta_terms(cosine)
        one, other = (c[3] * expit(c[0] * up + c[1] * down + c[2]) for c in (first, second))
        return (one + other) / (first[3] + second[3])

    return Rescored(faces, np.array(fitted)[kmeans.predict(faces)], score)


def _beta_terms(cosine: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    share = np.clip((cosine + 1) / 2, 1e-6, 1 - 1e-6)
    return np.log(share), -np.log1p(-share)


def labelled_offsets(
    cohort: np.ndarray, people: np.ndarray, groups: Mapping[str, np.ndarray], fmr: float = 1e-2
) -> dict[str, float]:
    """An offset for each group, which a face pays for every group that it is labelled with.

    A group's rises until its own threshold for `fmr` is no higher than the median group's. That
    FMR is loose, so that a small group has enough false matches to set one on.
    """
    labels = np.array(list(groups.values()), float).T
    raw, within = Templates.of(cohort), []
    for mask in groups.values():
        rows = np.flatnonzero(mask)[:: 1 + mask.sum() // 700]
        a, b = np.nonzero(people[rows, None] < people[rows])
        within.append((raw.take(rows).against(raw.take(rows))[a, b], rows[a], rows[b]))
    weights = np.zeros(len(groups))
    for _ in range(50):
        paid = labels @ weights / 2
        needs = np.array([np.quantile(s - paid[a] - paid[b], 1 - fmr) for s, a, b in within])
        weights = np.maximum(weights + (needs - np.median(needs)) / 2, 0)
    return dict(zip(groups, weights, strict=True))
