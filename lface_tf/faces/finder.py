"""From a photo to its main face's crop, by YuNet, as one graph that is run offline and served."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx
import tensorflow as tf

from lface_tf.backbones.translation import translate_detector
from lface_tf.faces import quality
from lface_tf.faces.detector_file import OUTPUTS, STRIDES
from lface_tf.faces.warping import as_points, template_frame, view, window

# The whole photo is searched at the first side and, where that shows no face, at the next.
_SEARCHES = (128, 256, 640)
# Unless its side there is within `_SUITED`, a face is seen again, in a view that it half fills.
_CLOSE, _SUITED = 96, (44, 80)
# Its landmarks come from an aligned view and its mirror: their side, and their span over a crop's.
_FINE, _WIDER = 128, 1.3
_MIN_SCORE, _MAX_CELLS = 0.6, 1024
# The way up is the turn whose best cells, this many, score highest. A tie goes to no turn.
_VOTERS, _UPRIGHT = 8, 0.01


class Cells(NamedTuple):
    """What each cell of some views says. Each is (views, cells)."""

    scores: tf.Tensor
    centres: tf.Tensor
    sizes: tf.Tensor
    landmarks: tf.Tensor


class Finder(tf.Module):
    """`network` maps BGR images to YuNet's outputs.

    `find` takes uint8 (height, width, 3) and gives `found`; `crop`, uint8 (size, size, 3); `box`,
    as x, y, width and height; `landmarks`, (5, 2); and the measures of `quality`.
    """

    def __init__(self, network: Callable[[Any], Any], size: int) -> None:
        super().__init__()
        self._size = size
        self._network = tf.function(
            lambda images: network(images), [tf.TensorSpec((None, None, None, 3))], autograph=False
        )
        self.find = tf.function(
            self._find, [tf.TensorSpec((None, None, 3), tf.uint8)], autograph=False
        )

    def _find(self, image: tf.Tensor) -> dict[str, tf.Tensor]:
        nothing = {"found": False, "box": tf.zeros(4), "landmarks": tf.zeros(5, tf.complex64)}
        _, face = tf.while_loop(
            lambda tried, face: (tried < len(_SEARCHES)) & ~tf.identity(face["found"]),
            lambda tried, _: (tried + 1, self._search(image, tf.gather(_SEARCHES, tried))),
            (0, nothing),
        )
        # With no face the landmarks mean nothing, and any that can be aligned will do.
        rough = tf.where(face["found"], face["landmarks"], np.arange(5, dtype="c8"))
        landmarks = self._refine(image, rough)
        centre, step = template_frame(landmarks)
        crop = view(image, centre, step * (112 / self._size), self._size)
        judged = crop if self._size == 112 else view(image, centre, step, 112)
        points = landmarks - (0.5 + 0.5j)
        return {
            "found": face["found"],
            "crop": tf.cast(tf.round(crop), tf.uint8),
            "box": tf.where(face["found"], face["box"], 0.0),
            "landmarks": tf.stack([tf.math.real(points), tf.math.imag(points)], 1),
            "quality": quality.measure(judged, tf.abs(step)),
        }

    def _search(self, image: tf.Tensor, side: tf.Tensor) -> dict[str, tf.Tensor]:
        height, width = tf.unstack(tf.cast(tf.shape(image)[:2], tf.float32))
        middle, step = (
            as_points(width / 2, height / 2),
            tf.maximum(width, height) / tf.cast(side, tf.float32),
        )
        cells = self._look(image, middle, step, side)
        found, centre, extent = _main_face(cells, middle)
        centre, pixels = _snapped(centre, step), tf.math.ceil(extent / step)
        close = pixels * step * (2 / _CLOSE)
        cells = tf.cond(
            found & ((pixels < _SUITED[0]) | (pixels > _SUITED[1])),
            lambda: self._look(image, centre, close, _CLOSE),
            lambda: cells,
        )
        face = _settle(cells, centre, close)
        return face | {"found": face["found"] & found}

    def _look(self, image: tf.Tensor, centre: tf.Tensor, step: tf.Tensor, side: Any) -> Cells:
        """The cells of four turns of a view, in the photo's pixels."""
        seen = window(image, centre, step, side)
        across = tf.transpose(seen, (1, 0, 2))
        cells = self._cells([seen, across[::-1], seen[::-1, ::-1], across[:, ::-1]], side)
        back = as_points(step) * np.array([[1], [1j], [-1], [-1j]], "c8")
        sizes = cells.sizes * back
        return Cells(
            cells.scores,
            centre + back * cells.centres,
            as_points(tf.abs(tf.math.real(sizes)), tf.abs(tf.math.imag(sizes))),
            centre + back[..., None] * cells.landmarks,
        )

    def _refine(self, image: tf.Tensor, rough: tf.Tensor) -> tf.Tensor:
        centre, step = template_frame(rough)
        step *= 112 * _WIDER / _FINE
        seen = view(image, centre, step, _FINE)
        cells = self._cells([seen, seen[:, ::-1]], _FINE)
        mirrored = -tf.math.conj(tf.gather(cells.landmarks[1], [1, 0, 2, 4, 3], axis=1))
        scores = tf.reshape(tf.where(tf.abs(cells.centres) < _FINE / 5, cells.scores, 0.0), [-1])
        marks = _blend(scores, tf.concat([cells.landmarks[0], mirrored], 0))
        fine = centre + step * _snapped(marks, tf.constant(0.25))
        return tf.where(tf.reduce_max(scores) > _MIN_SCORE, fine, rough)

    def _cells(self, views: list[tf.Tensor], side: Any) -> Cells:
        """In the views' own pixels, from their centres."""
        outputs = self._network(tf.stack(views)[..., ::-1])
        kind, there, box, marks = (
            tf.concat([outputs[f"{name}_{stride}"] for stride in STRIDES], 1) for name in OUTPUTS
        )
        corners, strides = _grid(side)
        strides = as_points(strides)
        return Cells(
            tf.sqrt(kind * there)[..., 0],
            corners + strides * as_points(box[..., 0], box[..., 1]),
            strides * as_points(tf.exp(box[..., 2]), tf.exp(box[..., 3])),
            corners[:, None] + strides[:, None] * as_points(marks[..., ::2], marks[..., 1::2]),
        )


def _main_face(cells: Cells, middle: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Whether there is a face, and the centre and the side of the main one.

    That has the greatest side less its distance from `middle`. A cell with a better one inside its
    box is no face of its own: a turned view can take two heads for one large one.
    """
    scores, centres, sizes = (tf.reshape(part, [-1]) for part in cells[:3])
    seen = tf.math.count_nonzero(scores > _MIN_SCORE, dtype=tf.int32)
    best = tf.math.top_k(scores, tf.clip_by_value(seen, 1, _MAX_CELLS))[1]
    centres, sizes = tf.gather(centres, best), tf.gather(sizes, best)
    sides, ranks = tf.sqrt(tf.math.real(sizes) * tf.math.imag(sizes)), tf.range(tf.size(best))
    inside = tf.abs(centres[:, None] - centres) < sides[:, None] / 2
    beaten = tf.reduce_any(inside & (ranks < ranks[:, None]), 1)
    main = tf.argmax(tf.where(beaten, -np.inf, sides - tf.abs(centres - middle)))
    return seen > 0, centres[main], sides[main]


def _settle(cells: Cells, centre: tf.Tensor, step: tf.Tensor) -> dict[str, tf.Tensor]:
    """Settles which way up the face is, and averages the cells that see it that way."""
    scores = tf.where(tf.abs(cells.centres - centre) < step * (_CLOSE / 5), cells.scores, 0.0)
    best = tf.reduce_max(scores, 1)
    votes = tf.reduce_mean(tf.math.top_k(scores, _VOTERS)[0], 1)
    turn = tf.argmax(votes + np.array([_UPRIGHT, 0, 0, 0], "f4"))
    middle, size, landmarks = (_blend(scores[turn], part[turn]) for part in cells[1:])
    corner = middle - size / 2
    return {
        "found": best[turn] > _MIN_SCORE,
        "box": tf.stack([f(z) for z in (corner, size) for f in (tf.math.real, tf.math.imag)]),
        "landmarks": _snapped(landmarks, step / 4),
    }


def _blend(scores: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
    """The mean over the cells that score nearly as high as the best."""
    weights = tf.nn.relu(scores - 0.8 * tf.reduce_max(scores))
    weights = as_points(tf.math.divide_no_nan(weights, tf.reduce_sum(weights)))
    return tf.reduce_sum(weights * tf.transpose(points), -1)


def _grid(side: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """Each cell's corner, from the view's centre, and its stride: row by row, stride by stride."""
    lines = [tf.range(-side // 2, side // 2, stride) for stride in STRIDES]
    corners = [tf.reshape(as_points(*tf.meshgrid(line, line)), [-1]) for line in lines]
    strides = [tf.fill(tf.shape(c), float(s)) for c, s in zip(corners, STRIDES, strict=True)]
    return tf.concat(corners, 0), tf.concat(strides, 0)


def _snapped(points: tf.Tensor, unit: tf.Tensor) -> tf.Tensor:
    """On a grid, so that another machine's rounding gives the very same crop."""
    return as_points(*(tf.round(f(points) / unit) * unit for f in (tf.math.real, tf.math.imag)))


@functools.lru_cache(maxsize=4)
def finder_for(detector: bytes, size: int) -> Finder:
    network = translate_detector(onnx.load_model_from_string(detector))
    # As constants, the weights are laid out for the kernels once, and not for each photo.
    weights = [variable.numpy() for variable in network.trainable_variables]
    fixed = [variable.numpy() for variable in network.non_trainable_variables]
    return Finder(lambda images: network.stateless_call(weights, fixed, images)[0], size)
