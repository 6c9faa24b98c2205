"""`appearance`, and a further offset for faces that the embeddings crowd far more than most.

It suits a good model that fails on one kind of face, such as small children. `isolation` would
offset every face by its neighbours, which for the others is noise.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from lface_tf.calibration.appearance import Appearance, AppearanceMethod
from lface_tf.calibration.formula import MOST_FACES, CohortSample, chunks
from lface_tf.calibration.methods import appearance
from lface_tf.calibration.neighbours import reaches
from lface_tf.calibration.ops import NUMPY, Ops, Tensor, cosines, mean_of_largest
from lface_tf.storage import Arrays


@dataclasses.dataclass(frozen=True)
class CombinedMethod(AppearanceMethod):
    """
    Attributes:
        knee: a face's offset gains whatever its mean cosine to its nearest few is above this.
    """

    knee: float = 0.0

    def fit(self, faces: CohortSample) -> "Combined":
        fitted, kept = super().fit(faces), faces.sample(MOST_FACES)
        near = np.empty(len(kept))
        for rows in chunks(len(kept)):
            alike = fitted.embeddings[rows] @ fitted.embeddings.T
            alike[kept.people[rows, None] == kept.people] = -2
            near[rows] = _nearness(NUMPY, alike)
        # One deviation above the median, by the lower half, which the crowded faces do not reach.
        low, median = np.quantile(near, [0.1587, 0.5])
        method = CombinedMethod(**dataclasses.asdict(fitted.method), knee=float(2 * median - low))
        return Combined(method, **fitted.arrays())


@dataclasses.dataclass(frozen=True)
class Combined(Appearance):
    method: CombinedMethod

    def apply(
        self, ops: Ops, arrays: Mapping[str, Tensor], embeddings: Tensor, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        vectors, offsets = super().apply(ops, arrays, embeddings, features)
        near = _nearness(ops, cosines(ops, embeddings, arrays["embeddings"]))
        return vectors, offsets + ops.maximum(near - self.method.knee, 0.0)


def _nearness(ops: Ops, alike: Tensor) -> Tensor:
    return mean_of_largest(ops, alike, reaches(alike.shape[1])[0])


def load(settings: Mapping[str, Any], arrays: Arrays) -> Combined:
    return Combined(CombinedMethod(**settings), *(arrays[name] for name in Combined.ARRAYS))


fit = CombinedMethod(appearance.METHOD.isolation, appearance.METHOD.crowding).fit
