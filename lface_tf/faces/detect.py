"""Finds the main face of a photo with YuNet, and aligns it.

The search has three steps. It looks at the whole photo in a small view, and in larger ones until a
face shows. It looks again, closely, if that face was too small or too large in the view. Then it
takes the landmarks from an aligned view. YuNet divides each view into cells, and gives every cell
a score, a box and five landmarks.

The code is written once: `numpy_backend` runs it on NumPy, and `served` as a TensorFlow graph.
`align` explains `ops`, and why points are complex numbers.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lface_tf.errors import LfaceError, some_of
from lface_tf.faces import pixel_checks
from lface_tf.faces.align import (
    Ops,
    ReducedPhoto,
    Tensor,
    ratio_within,
    rough_view,
    template_frame,
    view,
)

# YuNet has each of these outputs at each stride. `_DEPTHS` has their numbers of values for a cell.
STRIDES = (8, 16, 32)
OUTPUTS = ("cls", "obj", "bbox", "kps")
_DEPTHS = dict(zip(OUTPUTS, (1, 1, 4, 10), strict=True))
# A cell shows a face if its score is above this.
MIN_SCORE = 0.6
_MAX_CELLS = 1024

# These are the sides of the views of the whole photo, in the order in which they are tried.
SEARCHES = (128, 256, 640, 1280)
# Only a photo with a longer side of `_LARGE_PHOTO` gets the last search. A JPEG is never reduced
# to less than that, nor to a shorter side of less than `_NARROWEST_PHOTO`.
_LARGE_PHOTO, _NARROWEST_PHOTO = 960, 32
# A face whose side in the view is outside `_SUITED_FACE` is looked at again in a close view.
_SUITED_FACE, _CLOSE_VIEW = (44, 80), 96
# The view for the landmarks has this side, and spans this many times as much as a crop.
_LANDMARK_VIEW, _LANDMARK_SPAN = 128, 1.3

# A view is also tried turned, unless its vote is above `_SURE_VOTE`, which no turned face of 300
# from LFW reached. The turn with the highest vote is upright, and a near tie turns nothing.
_VOTING_CELLS, _SURE_VOTE = 8, 0.89
_TURNS = np.array([1, 1j, -1, -1j], "c8")
_UPRIGHT_BONUS = np.array([0.01, 0, 0, 0], "f4")


class FaceFinder:
    """Finds a face in a photo, and aligns it into a crop of `size` pixels a side.

    `network` runs YuNet on uint8 RGB views, and returns what `join_outputs` does.
    """

    def __init__(self, ops: Ops, network: Callable[[Tensor], Tensor], size: int) -> None:
        self._ops, self._network, self._size = ops, network, size
        self.look = ops.shared(self._look)

    def main_face(self, photo: ReducedPhoto) -> DetectedFace:
        """Finds the face whose side, less its distance from the photo's centre, is greatest."""
        ops, (_, longer) = self._ops, self.extent(photo)
        searches = ops.where(longer >= _LARGE_PHOTO, len(SEARCHES), len(SEARCHES) - 1)
        return ops.while_loop(
            lambda tried, face: (tried < searches) & ~face.found,
            lambda tried, _: (tried + 1, self._search(photo, ops.take(SEARCHES, tried, 0))),
            (0, _NO_FACE),
        )[1]

    def aligned(
        self, photo: ReducedPhoto, face: DetectedFace, decode: Callable[[Tensor], Tensor]
    ) -> Aligned:
        """Refines a face's landmarks, and cuts out its crop.

        If the face is too small in the reduced photo, `decode` is asked for the pixels at a lower
        ratio.
        """
        ops, scale = self._ops, 112 / self._size
        rough_step = ops.abs(template_frame(ops, face.landmarks)[1])
        ratio = ops.minimum(ratio_within(ops, rough_step * min(scale, 1)), photo.ratio)
        pixels = ops.cond(ratio < photo.ratio, lambda: decode(ratio), lambda: photo.pixels)
        photo = ReducedPhoto(pixels, ratio)
        landmarks = self._refine(photo, face.landmarks)
        centre, step = template_frame(ops, landmarks)
        crop = view(ops, photo, centre, step * scale, self._size)
        judged = crop if self._size == 112 else view(ops, photo, centre, step, 112)
        points = ops.stack([ops.real(landmarks), ops.imag(landmarks)], 1) - 0.5
        return Aligned(crop, points, pixel_checks.measure(ops, judged, ops.abs(step)))

    def extent(self, photo: ReducedPhoto) -> tuple[Tensor, Tensor]:
        """Returns the photo's centre, and the length of its longer side."""
        width, height = (side * photo.ratio for side in self._ops.sides(photo.pixels))
        return self._ops.complex(width / 2, height / 2), self._ops.maximum(width, height)

    def look_closely(self, photo: ReducedPhoto, centre: Tensor, side: Tensor) -> Cells:
        """Runs YuNet on a view that a face with this centre and side half fills."""
        return self.look(photo, centre, side * (2 / _CLOSE_VIEW), _CLOSE_VIEW, True)

    def average_cells(self, cells: Cells, centre: Tensor, side: Tensor) -> DetectedFace:
        """Decides which way up a face is, and averages the cells that see it that way."""
        ops = self._ops
        scores = ops.where(ops.abs(cells.centres - centre) < 0.4 * side, cells.scores, 0.0)
        turn = ops.argmax(_votes(ops, scores) + ops.take(_UPRIGHT_BONUS, ops.rows(scores), 0))
        middle, size, landmarks = _blend(ops, scores[turn], *(part[turn] for part in cells[1:]))
        corner, score = middle - size / 2, ops.max(scores[turn])
        box = ops.stack([ops.real(corner), ops.imag(corner), ops.real(size), ops.imag(size)])
        return DetectedFace(score > MIN_SCORE, score, box, landmarks, np.False_)

    def _search(self, photo: ReducedPhoto, view_side: Tensor) -> DetectedFace:
        """Looks for the main face in one view of the whole photo."""
        ops, (middle, longer) = self._ops, self.extent(photo)
        step = longer / ops.floats(view_side)
        cells = self.look(photo, middle, step, view_side, view_side < SEARCHES[-1])
        scores, centres, sides = distinct_faces(ops, cells, _MAX_CELLS)
        seen, main = scores[0] > MIN_SCORE, ops.argmax(sides - ops.abs(centres - middle))
        centre, side = centres[main], sides[main]
        unsuited = (side <= (_SUITED_FACE[0] - 1) * step) | (side > _SUITED_FACE[1] * step)
        cells = ops.cond(
            seen & unsuited, lambda: self.look_closely(photo, centre, side), lambda: cells
        )
        face = self.average_cells(cells, centre, side)
        found = seen & face.found
        return face._replace(found=found, several_faces=found & (ops.max(sides) > side))

    def _look(
        self, photo: ReducedPhoto, centre: Tensor, step: Tensor, side: Tensor, may_turn: Tensor
    ) -> Cells:
        """Runs YuNet on a view and, if that leaves doubt, on its three quarter turns.

        The cells come back in the coordinates of the photo.
        """
        ops, step = self._ops, self._ops.complex(step)
        seen = rough_view(ops, photo, centre, step, side)
        upright = self._network(seen[None])

        def with_turns() -> Tensor:
            across = ops.transpose(seen, (1, 0, 2))
            turned = ops.stack([across[::-1], seen[::-1, ::-1], across[:, ::-1]])
            return ops.concatenate([upright, self._network(turned)], 0)

        doubtful = _votes(ops, _scores(ops, upright))[0] <= _SURE_VOTE
        cells = _read_cells(ops, ops.cond(doubtful & may_turn, with_turns, lambda: upright), side)
        back = step * ops.take(_TURNS, ops.rows(cells.scores), 0)[:, None]
        sizes = cells.sizes * back
        return Cells(
            cells.scores,
            centre + back * cells.centres,
            ops.complex(ops.abs(ops.real(sizes)), ops.abs(ops.imag(sizes))),
            centre + back[..., None] * cells.landmarks,
        )

    def _refine(self, photo: ReducedPhoto, rough: Tensor) -> Tensor:
        """Finds the landmarks again in an aligned view and in its mirror, and averages them."""
        ops = self._ops
        centre, step = template_frame(ops, rough)
        step *= 112 * _LANDMARK_SPAN / _LANDMARK_VIEW
        seen = rough_view(ops, photo, centre, step, _LANDMARK_VIEW)
        cells = _read_cells(ops, self._network(ops.stack([seen, seen[:, ::-1]])), _LANDMARK_VIEW)
        mirrored = -ops.conj(ops.take(cells.landmarks[1], [1, 0, 2, 4, 3], 1))
        scores = ops.reshape(
            ops.where(ops.abs(cells.centres) < _LANDMARK_VIEW / 5, cells.scores, 0.0), [-1]
        )
        (marks,) = _blend(ops, scores, ops.concatenate([cells.landmarks[0], mirrored], 0))
        return ops.where(ops.max(scores) > MIN_SCORE, centre + step * marks, rough)


class Cells(NamedTuple):
    """What YuNet says of each cell of each view. The arrays are (views, cells).

    `landmarks` is (views, cells, 5). A size is the complex number width + i · height.
    """

    scores: Tensor
    centres: Tensor
    sizes: Tensor
    landmarks: Tensor


class DetectedFace(NamedTuple):
    """A face that was found, before it is aligned.

    `box` is its x, y, width and height. `several_faces` says that a larger face was passed over.
    """

    found: Tensor
    score: Tensor
    box: Tensor
    landmarks: Tensor
    several_faces: Tensor


_NO_FACE = DetectedFace(np.False_, np.float32(0), np.zeros(4, "f4"), np.zeros(5, "c8"), np.False_)


class Aligned(NamedTuple):
    """A uint8 crop, its (5, 2) landmarks in the photo, and the result of `pixel_checks.measure`."""

    crop: Tensor
    landmarks: Tensor
    quality: Tensor


def check_detector(path: Path) -> bytes:
    """Reads a detector's ONNX file, with its weights, and checks that it has YuNet's outputs."""
    from lface_tf.formats.networks import read_onnx

    model = read_onnx(path)
    found = [output.name for output in model.graph.output]
    if missing := [f"{o}_{s}" for o in OUTPUTS for s in STRIDES if f"{o}_{s}" not in found]:
        raise LfaceError(
            f"`detector`: {path} is not a YuNet. It lacks the outputs {some_of(missing)}."
        )
    return bytes(model.SerializeToString())


def search_ratio(ops: Ops, sides: Tensor) -> Tensor:
    """Returns the ratio by which a JPEG with these two sides is reduced for the search."""
    return ratio_within(
        ops, ops.minimum(ops.max(sides) / _LARGE_PHOTO, ops.min(sides) / _NARROWEST_PHOTO)
    )


def join_outputs(ops: Ops, outputs: dict[str, Tensor], views: Tensor) -> Tensor:
    """Joins YuNet's twelve outputs into one array of (views, cells, 16)."""
    kinds = [
        ops.concatenate(
            [ops.reshape(outputs[f"{name}_{s}"], (views, -1, depth)) for s in STRIDES], 1
        )
        for name, depth in _DEPTHS.items()
    ]
    return ops.concatenate(kinds, 2)


def grid(ops: Ops, side: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each cell's corner, from the view's centre, and its stride, in YuNet's order."""
    corners, strides = [], []
    for stride in STRIDES:
        line = ops.arange(-side // 2, side // 2, stride)
        corners.append(ops.reshape(ops.complex(line, line[:, None]), [-1]))
        strides.append(ops.full_like(corners[-1], stride))
    return ops.concatenate(corners, 0), ops.concatenate(strides, 0)


def distinct_faces(ops: Ops, cells: Cells, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the score, centre and side of each face among the `most` best cells, the best first.

    A cell is dropped if a better one lies inside its box, because a turned view can take two heads
    for one large head. If no cell passes `MIN_SCORE`, the best one is returned all the same.
    """
    scores, centres, sizes = (ops.reshape(part, [-1]) for part in cells[:3])
    count = ops.clip(ops.count_nonzero(scores > MIN_SCORE), 1, most)
    best, ranks = ops.top_places(scores, count), ops.arange(count)
    scores, centres, sizes = (ops.take(part, best, 0) for part in (scores, centres, sizes))
    sides = ops.sqrt(ops.real(sizes) * ops.imag(sizes))
    inside = ops.abs(centres[:, None] - centres) < sides[:, None] / 2
    distinct = ops.flatnonzero(~ops.any(inside & (ranks < ranks[:, None]), 1))
    return (
        ops.take(scores, distinct, 0),
        ops.take(centres, distinct, 0),
        ops.take(sides, distinct, 0),
    )


def _read_cells(ops: Ops, outputs: Tensor, side: Tensor) -> Cells:
    """Decodes YuNet's outputs into the views' own pixels, measured from their centres."""
    corners, strides = ops.grid(side)
    places = ops.complex(outputs[..., 2::2], outputs[..., 3::2])
    places = corners[:, None] + strides[:, None] * places
    sizes = strides * ops.complex(ops.exp(outputs[..., 4]), ops.exp(outputs[..., 5]))
    return Cells(_scores(ops, outputs), places[..., 0], sizes, places[..., 2:])


def _scores(ops: Ops, outputs: Tensor) -> Tensor:
    return ops.sqrt(outputs[..., 0] * outputs[..., 1])


def _votes(ops: Ops, scores: Tensor) -> Tensor:
    """Returns the vote of each view, which is the mean score of its best few cells."""
    return ops.mean(ops.top_values(scores, _VOTING_CELLS), 1)


def _blend(ops: Ops, scores: Tensor, *parts: Tensor) -> list[Tensor]:
    """Averages each of `parts` over the cells that score nearly as high as the best."""
    weights = ops.maximum(scores - 0.8 * ops.max(scores), 0.0)
    weights = ops.complex(weights / ops.maximum(ops.sum(weights), np.float32(1e-30)))
    return [ops.sum(weights * ops.transpose(points), -1) for points in parts]
