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
# Unless its side there is within `_SUITED`, a face is looked at again, in a view that it half fills.
_CLOSE, _SUITED = 96, (44, 80)
_MIN_SCORE, _MAX_CELLS = 0.6, 1024
# The way up is the turn whose best cells, this many, score highest. A tie goes to no turn.
_VOTERS, _UPRIGHT = 8, 0.01


class Cells(NamedTuple):
    """What each cell of four turns of a view says, in the photo's pixels. Each is (4, cells)."""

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
            lambda images: network(images), [tf.TensorSpec((4, None, None, 3))], autograph=False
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
        centre, step = template_frame(
            tf.where(face["found"], face["landmarks"], np.arange(5, dtype="c8"))
        )
        crop = view(image, centre, step * (112 / self._size), self._size)
        points = face["landmarks"] - (0.5 + 0.5j)
        return {
            "found": face["found"],
            "crop": tf.cast(tf.round(crop), tf.uint8),
            "box": tf.where(face["found"], face["box"], 0.0),
            "landmarks": tf.stack([tf.math.real(points), tf.math.imag(points)], 1),
            "quality": quality.measure(crop, tf.abs(step)),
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
        seen = window(image, centre, step, side)[..., ::-1]
        across = tf.transpose(seen, (1, 0, 2))
        outputs = self._network(tf.stack([seen, across[::-1], seen[::-1, ::-1], across[:, ::-1]]))
        kind, there, box, marks = (
            tf.concat([outputs[f"{name}_{stride}"] for stride in STRIDES], 1) for name in OUTPUTS
        )
        corners, strides = _grid(side)
        back = as_points(step) * np.array([[1], [1j], [-1], [-1j]], "c8")

        def placed(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
            return centre + back * (corners + as_points(strides) * as_points(x, y))

        sides = tf.exp(box[..., 2:]) * strides[:, None] * step
        sides = tf.where(np.arange(4)[:, None, None] % 2 == 1, sides[..., ::-1], sides)
        marks = tf.transpose(marks, (2, 0, 1))
        return Cells(
            tf.sqrt(kind * there)[..., 0],
            placed(box[..., 0], box[..., 1]),
            as_points(sides[..., 0], sides[..., 1]),
            tf.transpose(placed(marks[::2], marks[1::2]), (1, 2, 0)),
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
    weights = tf.nn.relu(scores[turn] - 0.8 * best[turn])
    weights = as_points(tf.math.divide_no_nan(weights, tf.reduce_sum(weights)))
    middle, size = (tf.reduce_sum(weights * part[turn]) for part in (cells.centres, cells.sizes))
    landmarks = tf.reduce_sum(weights[:, None] * cells.landmarks[turn], 0)
    corner = middle - size / 2
    return {
        "found": best[turn] > _MIN_SCORE,
        "box": tf.stack([f(z) for z in (corner, size) for f in (tf.math.real, tf.math.imag)]),
        "landmarks": _snapped(landmarks, step / 4),
    }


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
