"""What YuNet says of each cell of a view, for NumPy and the served graph."""

from typing import NamedTuple

import numpy as np

from lface_tf.faces.detector_file import OUTPUTS, STRIDES
from lface_tf.faces.warping import Ops, Tensor

MIN_SCORE = 0.6
# Of a cell's outputs, side by side.
_DEPTHS = dict(zip(OUTPUTS, (1, 1, 4, 10), strict=True))
_VOTERS = 8


class Cells(NamedTuple):
    """Each is (views, cells), and `landmarks` has five more. A size is width + i · height."""

    scores: Tensor
    centres: Tensor
    sizes: Tensor
    landmarks: Tensor


def joined(ops: Ops, outputs: dict[str, Tensor], views: Tensor) -> Tensor:
    """YuNet's twelve outputs as one, (views, cells, 16)."""
    kinds = [
        ops.concatenate(
            [ops.reshape(outputs[f"{name}_{s}"], (views, -1, depth)) for s in STRIDES], 1
        )
        for name, depth in _DEPTHS.items()
    ]
    return ops.concatenate(kinds, 2)


def scores_of(ops: Ops, outputs: Tensor) -> Tensor:
    return ops.sqrt(outputs[..., 0] * outputs[..., 1])


def grid(ops: Ops, side: Tensor) -> tuple[Tensor, Tensor]:
    """Each cell's corner, from the view's centre, and its stride: row by row, stride by stride."""
    corners, strides = [], []
    for stride in STRIDES:
        line = ops.arange(-side // 2, side // 2, stride)
        corners.append(ops.reshape(ops.complex(line, line[:, None]), [-1]))
        strides.append(ops.full_like(corners[-1], stride))
    return ops.concatenate(corners, 0), ops.concatenate(strides, 0)


def read_cells(ops: Ops, outputs: Tensor, side: Tensor) -> Cells:
    """In the views' own pixels, from their centres."""
    corners, strides = ops.grid(side)
    places = ops.complex(outputs[..., 2::2], outputs[..., 3::2])
    places = corners[:, None] + strides[:, None] * places
    sizes = strides * ops.complex(ops.exp(outputs[..., 4]), ops.exp(outputs[..., 5]))
    return Cells(scores_of(ops, outputs), places[..., 0], sizes, places[..., 2:])


def votes(ops: Ops, scores: Tensor) -> Tensor:
    """For each view, the mean score of its best few cells."""
    return ops.mean(ops.top_values(scores, _VOTERS), 1)


def distinct_faces(ops: Ops, cells: Cells, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """The scores, centres and sides of the faces among the `most` best cells, the best first.

    A cell with a better one inside its box is no face of its own: a turned view can take two heads
    for one large one. Where no cell passes `MIN_SCORE`, the best is given all the same.
    """
    scores, centres, sizes = (ops.reshape(part, [-1]) for part in cells[:3])
    count = ops.clip(ops.count_nonzero(scores > MIN_SCORE), 1, most)
    best, ranks = ops.top_places(scores, count), ops.arange(count)
    scores, centres, sizes = (ops.take(part, best, 0) for part in (scores, centres, sizes))
    sides = ops.sqrt(ops.real(sizes) * ops.imag(sizes))
    inside = ops.abs(centres[:, None] - centres) < sides[:, None] / 2
    own = ops.flatnonzero(~ops.any(inside & (ranks < ranks[:, None]), 1))
    return ops.take(scores, own, 0), ops.take(centres, own, 0), ops.take(sides, own, 0)


def blend(ops: Ops, scores: Tensor, *parts: Tensor) -> list[Tensor]:
    """Each part's mean over the cells that score nearly as high as the best."""
    weights = ops.maximum(scores - 0.8 * ops.max(scores), 0.0)
    weights = ops.complex(weights / ops.maximum(ops.sum(weights), np.float32(1e-30)))
    return [ops.sum(weights * ops.transpose(points), -1) for points in parts]
