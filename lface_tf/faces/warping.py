"""Views of a photo, for NumPy and the served graph.

A point is x + iy, and pixel centres are at halves. `ops` is `offline.NumPyOps` or
`served.GraphOps`.
"""

from typing import Any, NamedTuple

import numpy as np

from lface_tf.faces.alignment import TEMPLATE

Ops = Any
Tensor = Any
# A pixel of a much smaller view is the mean of up to this many samples a side, so it hardly
# aliases. A view for the detector takes at most `_MAX_SAMPLED` along its side.
_MAX_SAMPLES, _MAX_SAMPLED = 4, 1280
# A JPEG can be decoded at a half, a quarter or an eighth of its size, which is much faster.
_RATIOS = np.array([2, 4, 8], "f4")
_TEMPLATE = ((TEMPLATE + 0.5 - 56) @ [1, 1j]).astype("c8")
_MIDDLE, _SHAPE = _TEMPLATE.mean(), _TEMPLATE - _TEMPLATE.mean()


class Decoded(NamedTuple):
    """A photo's pixels, each of which spans `ratio` of its own. Points are always in its own."""

    pixels: Any
    ratio: Tensor


def ratio_within(ops: Ops, limit: Tensor) -> Tensor:
    """The greatest of 1, 2, 4 and 8 that is not above `limit`, or 1."""
    return ops.max(ops.where(limit >= _RATIOS, _RATIOS, 1.0))


def view(ops: Ops, photo: Decoded, centre: Tensor, step: Tensor, size: Tensor) -> Tensor:
    """uint8 (size, size, 3) around `centre`, where one pixel to the right is `step`."""
    return _sampled(ops, photo, centre, step, size, 0.75, _MAX_SAMPLES)


def glimpse(ops: Ops, photo: Decoded, centre: Tensor, step: Tensor, size: Tensor) -> Tensor:
    """A rougher `view`, which is several times faster and suits a detector."""
    most = ops.where(photo.ratio > 1, _MAX_SAMPLES // 2, _MAX_SAMPLES)  # Reducing has smoothed it.
    return _sampled(ops, photo, centre, step, size, 0.0, ops.clip(_MAX_SAMPLED // size, 1, most))


def _sampled(
    ops: Ops, photo: Decoded, centre: Tensor, step: Tensor, size: Tensor, extra: float, most: Tensor
) -> Tensor:
    """A bilinear sample spans two pixels. It takes one for each two, and `extra`."""
    ratio = ops.complex(photo.ratio)
    centre, step = centre / ratio, step / ratio
    samples = ops.clip(ops.nearest(ops.abs(step) / 2 + extra), 1, most)
    corner = centre - step * ops.complex(size, size) / 2
    return ops.sample(photo.pixels, corner, step / ops.complex(samples), size, samples)


def template_frame(ops: Ops, landmarks: Tensor) -> tuple[Tensor, Tensor]:
    """The centre and the step of the 112 px view that puts five points nearest the template."""
    mean = ops.mean(landmarks)
    spread = landmarks - mean
    fit = ops.sum(ops.conj(spread) * _SHAPE)
    step = ops.sum(ops.conj(spread) * spread) / fit
    return mean - step * _MIDDLE, step
