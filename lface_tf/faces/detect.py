"""From a photo to its main face's crop, by YuNet. It is written once, for NumPy and for serving."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lface_tf.errors import LfaceError, some_of
from lface_tf.faces import align as quality
from lface_tf.faces.align import Decoded, Ops, Tensor, glimpse, ratio_within, template_frame, view
from lface_tf.formats.networks import read_onnx

# MERGED: What a detector's ONNX file must be.


STRIDES = (8, 16, 32)
OUTPUTS = ("cls", "obj", "bbox", "kps")


def check_detector(path: Path) -> bytes:
    """The graph, with its weights inside it, if it has YuNet's outputs."""
    model = read_onnx(path)
    found = [output.name for output in model.graph.output]
    if missing := [f"{o}_{s}" for o in OUTPUTS for s in STRIDES if f"{o}_{s}" not in found]:
        raise LfaceError(
            f"`detector`: {path} is not a YuNet. It lacks the outputs {some_of(missing)}."
        )
    return bytes(model.SerializeToString())


# MERGED: What YuNet says of each cell of a view, for NumPy and the served graph.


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


# MERGED: From a photo to its main face's crop, by YuNet. It is written once, for NumPy and for serving.


# The whole photo is searched at the first side and, where that shows no face, at the next.
SEARCHES = (128, 256, 640, 1280)
# A JPEG is searched with at least this longer side. Only such a photo gets the last search.
_LARGE, _NARROWEST = 960, 32
# Unless its side there is within `_SUITED`, a face is seen again, in a view that it half fills.
_CLOSE, _SUITED = 96, (44, 80)
# Its landmarks come from an aligned view and its mirror: their side, and their span over a crop's.
_FINE, _WIDER = 128, 1.3
_MAX_CELLS = 1024
# A view is also turned unless its vote is above `_SURE`, which no turned face of LFW's sample got.
# The way up is then the turn with the highest vote, and a near tie goes to no turn.
_SURE, _FAVOUR = 0.89, np.array([0.01, 0, 0, 0], "f4")
_TURNS = np.array([1, 1j, -1, -1j], "c8")


class Sighting(NamedTuple):
    """`box` is x, y, width and height. `several_faces` says that a larger face was passed over."""

    found: Tensor
    score: Tensor
    box: Tensor
    landmarks: Tensor
    several_faces: Tensor


class Aligned(NamedTuple):
    """uint8 (size, size, 3); the five points, (5, 2); and the measures of `quality`."""

    crop: Tensor
    landmarks: Tensor
    quality: Tensor


_NOTHING = Sighting(np.False_, np.float32(0), np.zeros(4, "f4"), np.zeros(5, "c8"), np.False_)


def search_ratio(ops: Ops, sides: Tensor) -> Tensor:
    """By how much a JPEG with these two sides is reduced to be searched."""
    return ratio_within(ops, ops.minimum(ops.max(sides) / _LARGE, ops.min(sides) / _NARROWEST))


class Finder:
    """`network` maps uint8 RGB views to YuNet's outputs, as `cells.joined` has them."""

    def __init__(self, ops: Ops, network: Callable[[Tensor], Tensor], size: int) -> None:
        self._ops, self._network, self._size = ops, network, size
        self.look = ops.shared(self._look)

    def main_face(self, photo: Decoded) -> Sighting:
        """The face with the greatest side less its distance from the photo's centre."""
        ops, (_, longer) = self._ops, self.extent(photo)
        searches = ops.where(longer >= _LARGE, len(SEARCHES), len(SEARCHES) - 1)
        return ops.while_loop(
            lambda tried, face: (tried < searches) & ~face.found,
            lambda tried, _: (tried + 1, self._search(photo, ops.take(SEARCHES, tried, 0))),
            (0, _NOTHING),
        )[1]

    def aligned(
        self, photo: Decoded, face: Sighting, decode: Callable[[Tensor], Tensor]
    ) -> Aligned:
        """`decode` gives the pixels at another ratio, should the face be too small at this one."""
        ops, scale = self._ops, 112 / self._size
        rough_step = ops.abs(template_frame(ops, face.landmarks)[1])
        ratio = ops.minimum(ratio_within(ops, rough_step * min(scale, 1)), photo.ratio)
        pixels = ops.cond(ratio < photo.ratio, lambda: decode(ratio), lambda: photo.pixels)
        photo = Decoded(pixels, ratio)
        landmarks = self._refine(photo, face.landmarks)
        centre, step = template_frame(ops, landmarks)
        crop = view(ops, photo, centre, step * scale, self._size)
        judged = crop if self._size == 112 else view(ops, photo, centre, step, 112)
        points = ops.stack([ops.real(landmarks), ops.imag(landmarks)], 1) - 0.5
        return Aligned(crop, points, quality.measure(ops, judged, ops.abs(step)))

    def extent(self, photo: Decoded) -> tuple[Tensor, Tensor]:
        """The photo's middle, and its longer side."""
        width, height = (side * photo.ratio for side in self._ops.sides(photo.pixels))
        return self._ops.complex(width / 2, height / 2), self._ops.maximum(width, height)

    def look_closely(self, photo: Decoded, centre: Tensor, side: Tensor) -> Cells:
        return self.look(photo, centre, side * (2 / _CLOSE), _CLOSE, True)

    def sighting(self, cells: Cells, centre: Tensor, side: Tensor) -> Sighting:
        """Decides which way up a face is, and averages the cells that see it that way."""
        ops = self._ops
        scores = ops.where(ops.abs(cells.centres - centre) < 0.4 * side, cells.scores, 0.0)
        turn = ops.argmax(votes(ops, scores) + ops.take(_FAVOUR, ops.rows(scores), 0))
        middle, size, landmarks = blend(ops, scores[turn], *(part[turn] for part in cells[1:]))
        corner, score = middle - size / 2, ops.max(scores[turn])
        box = ops.stack([ops.real(corner), ops.imag(corner), ops.real(size), ops.imag(size)])
        return Sighting(score > MIN_SCORE, score, box, landmarks, np.False_)

    def _search(self, photo: Decoded, view_side: Tensor) -> Sighting:
        ops, (middle, longer) = self._ops, self.extent(photo)
        step = longer / ops.floats(view_side)
        cells = self.look(photo, middle, step, view_side, view_side < SEARCHES[-1])
        scores, centres, sides = distinct_faces(ops, cells, _MAX_CELLS)
        seen, main = scores[0] > MIN_SCORE, ops.argmax(sides - ops.abs(centres - middle))
        centre, side = centres[main], sides[main]
        unsuited = (side <= (_SUITED[0] - 1) * step) | (side > _SUITED[1] * step)
        cells = ops.cond(
            seen & unsuited, lambda: self.look_closely(photo, centre, side), lambda: cells
        )
        face = self.sighting(cells, centre, side)
        found = seen & face.found
        return face._replace(found=found, several_faces=found & (ops.max(sides) > side))

    def _look(
        self, photo: Decoded, centre: Tensor, step: Tensor, side: Tensor, may_turn: Tensor
    ) -> Cells:
        """The cells of a view and, if that leaves doubt, of its turns, in the photo's pixels."""
        ops, step = self._ops, self._ops.complex(step)
        seen = glimpse(ops, photo, centre, step, side)
        upright = self._network(seen[None])

        def with_turns() -> Tensor:
            across = ops.transpose(seen, (1, 0, 2))
            turned = ops.stack([across[::-1], seen[::-1, ::-1], across[:, ::-1]])
            return ops.concatenate([upright, self._network(turned)], 0)

        doubtful = votes(ops, scores_of(ops, upright))[0] <= _SURE
        cells = read_cells(ops, ops.cond(doubtful & may_turn, with_turns, lambda: upright), side)
        back = step * ops.take(_TURNS, ops.rows(cells.scores), 0)[:, None]
        sizes = cells.sizes * back
        return Cells(
            cells.scores,
            centre + back * cells.centres,
            ops.complex(ops.abs(ops.real(sizes)), ops.abs(ops.imag(sizes))),
            centre + back[..., None] * cells.landmarks,
        )

    def _refine(self, photo: Decoded, rough: Tensor) -> Tensor:
        ops = self._ops
        centre, step = template_frame(ops, rough)
        step *= 112 * _WIDER / _FINE
        seen = glimpse(ops, photo, centre, step, _FINE)
        cells = read_cells(ops, self._network(ops.stack([seen, seen[:, ::-1]])), _FINE)
        mirrored = -ops.conj(ops.take(cells.landmarks[1], [1, 0, 2, 4, 3], 1))
        scores = ops.reshape(ops.where(ops.abs(cells.centres) < _FINE / 5, cells.scores, 0.0), [-1])
        (marks,) = blend(ops, scores, ops.concatenate([cells.landmarks[0], mirrored], 0))
        return ops.where(ops.max(scores) > MIN_SCORE, centre + step * marks, rough)
