"""The formula that finds small groups in a network's last feature map.

A good embedding has had most of a face's broad appearance trained out of it. The features that it
is made from still have it, beside pose and lighting, which the cohort's discriminants drop.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.linalg

from lface_tf.calibration.formula import Faces, Formula, chunks
from lface_tf.calibration.neighbours import WIDE_SHARE, Cohort, Method, isolation
from lface_tf.calibration.ops import NUMPY, Ops, Tensor, cosines, unit_rows
from lface_tf.errors import LfaceError
from lface_tf.metrics.trials import first_of_each
from lface_tf.storage import Arrays

_DISCRIMINANTS, _RIDGE, _NEAREST = 32, 0.2, 10


@dataclasses.dataclass(frozen=True)
class AppearanceMethod:
    base: Method
    strength: float
    wide: int = 0
    weight: float = 0.0
    mean: float = 0.0

    def fit(self, faces: Faces) -> "Appearance":
        if faces.features is None:
            raise LfaceError(
                "The appearance method needs each image's features beside its embedding. "
                "`lface embed` writes them; --appearance_from takes them from a second model."
            )
        centre, projection = discriminants(faces.features, faces.people)
        kept = faces.take(np.sort(first_of_each(faces.people, 2)))
        looks = unit_rows(NUMPY, (kept.features - centre) @ projection)
        wide = max(1, round(WIDE_SHARE * len(kept)))
        own = np.empty(len(kept))
        for rows in chunks(len(kept)):
            alike = cosines(NUMPY, looks[rows], looks)
            alike[kept.people[rows, None] == kept.people] = -2
            own[rows] = isolation(NUMPY, alike, min(_NEAREST, wide), wide)
        some = kept.take(slice(None, None, 1 + len(kept) // 2000))
        sigma = (some.embeddings @ some.embeddings.T)[some.people[:, None] != some.people].std()
        weight = self.strength * sigma / max(own.std(), 1e-6)
        method = dataclasses.replace(self, wide=wide, weight=float(weight), mean=float(own.mean()))
        base = self.base.fit(faces)
        return Appearance(method, base, *(a.astype("f4") for a in (centre, projection, looks)))


@dataclasses.dataclass(frozen=True)
class Appearance(Formula):
    method: AppearanceMethod
    base: Cohort
    centre: np.ndarray
    projection: np.ndarray
    looks: np.ndarray

    def __post_init__(self) -> None:
        object.__setattr__(self, "embeddings", self.base.embeddings)
        object.__setattr__(self, "method", dataclasses.replace(self.method, base=self.base.method))

    @classmethod
    def load(cls, settings: Mapping[str, Any], arrays: Arrays) -> "Appearance":
        base = Cohort.load(settings["base"], arrays)
        method = AppearanceMethod(**{**settings, "base": base.method})
        return cls(method, base, arrays["centre"], arrays["projection"], arrays["looks"])

    def arrays(self) -> dict[str, np.ndarray]:
        own = {"centre": self.centre, "projection": self.projection, "looks": self.looks}
        return self.base.arrays() | own

    def refit(self, faces: Faces) -> "Appearance":
        return self.method.fit(faces)

    @property
    def feature_size(self) -> int:
        return len(self.centre)

    def apply(
        self, ops: Ops, arrays: Mapping[str, Tensor], embeddings: Tensor, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        vectors, offsets = self.base.apply(ops, arrays, embeddings, features)
        looks = unit_rows(ops, ops.matmul(features - arrays["centre"], arrays["projection"]))
        wide = self.method.wide
        apart = isolation(ops, cosines(ops, looks, arrays["looks"]), min(_NEAREST, wide), wide)
        return vectors, offsets + self.method.weight * (apart - self.method.mean)


def discriminants(features: np.ndarray, people: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centre, and the projection that best tells the people apart."""
    centre, spread = features.mean(axis=0), np.maximum(features.std(axis=0), 1e-9)
    standard = (features - centre) / spread
    _, ids, counts = np.unique(people, return_inverse=True, return_counts=True)
    means = np.zeros((len(counts), len(centre)))
    np.add.at(means, ids, standard / counts[ids, None])
    within = (standard - means[ids]).T @ (standard - means[ids]) / max(len(ids) - len(counts), 1)
    within += (_RIDGE * np.trace(within) / len(centre) or 1) * np.eye(len(centre))
    directions = scipy.linalg.eigh(means.T @ means / len(means), within)[1]
    return centre, directions[:, -_DISCRIMINANTS:] / spread[:, None]
