"""Angles and softmax sums on the unit sphere, with finite gradients everywhere."""

import math
from typing import Any

from keras import ops

_TINY = 1e-12
# Below every logit, yet finite after scaling.
EXCLUDED = -1e4


def inverse_norm(rows: Any) -> Any:
    return ops.rsqrt(ops.maximum(ops.sum(ops.square(rows), axis=-1), _TINY))


def norm(rows: Any) -> Any:
    return 1.0 / inverse_norm(rows)


def unit(rows: Any) -> Any:
    return rows * inverse_norm(rows)[:, None]


def add_angle(cosine: Any, angle: Any) -> Any:
    """cos(θ + angle), given cos θ."""
    sine = ops.sqrt(ops.maximum((1.0 - cosine) * (1.0 + cosine), _TINY))
    return cosine * ops.cos(angle) - sine * ops.sin(angle)


def arcface_target(cosine: Any, margin: Any) -> Any:
    """cos(θ + margin), with ArcFace's guard, which keeps it falling past θ = π − margin."""
    margin = ops.convert_to_tensor(margin, "float32")
    return ops.where(
        cosine > ops.cos(math.pi - margin),
        add_angle(cosine, margin),
        cosine - margin * ops.sin(margin),
    )


def target_mask(cosines: Any, columns: Any) -> Any:
    """True at each row's own column."""
    return ops.equal(ops.arange(ops.shape(cosines)[1], dtype="int32")[None, :], columns[:, None])


def cosines_to(directions: Any, weights: Any) -> Any:
    """Cosines of unit rows to the rows of `weights`, with no normalised copy of `weights`."""
    return ops.matmul(directions, ops.transpose(weights)) * inverse_norm(weights)[None, :]


def split_cosines(cosines: Any, columns: Any, scale: float) -> tuple[Any, Any, Any]:
    """Per row: the target cosine, the log-sum-exp of the other logits, the best other cosine."""
    target = ops.take_along_axis(cosines, columns[:, None], axis=1)[:, 0]
    others = ops.where(target_mask(cosines, columns), EXCLUDED, cosines)
    return target, ops.logsumexp(scale * others, axis=1), ops.max(others, axis=1)


def mean_square(values: Any, chosen: Any) -> Any:
    """Each row's mean square over its chosen entries, or 0 where it has none."""
    total = ops.sum(ops.where(chosen, ops.square(values), 0.0), axis=1)
    return total / ops.maximum(ops.sum(ops.cast(chosen, "float32"), axis=1), 1.0)
