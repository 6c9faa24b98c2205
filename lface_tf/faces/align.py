"""Aligns a face, so that its five landmarks lie as near as they can to ArcFace's template.

`align` takes landmarks from a file or from MTCNN. YuNet's crops come from `template_frame` and
`view`, which are written once for NumPy and for the served graph: their `ops` is
`numpy_backend.NumPyOps` or `served.GraphOps`. They hold a point as the complex number x + iy, so
that one multiplication rotates and scales it. The centre of the first pixel is at 0.5 + 0.5i.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from lface_tf.formats.images import NoFace

Ops = Any
Tensor = Any

# These are the eyes, the nose and the corners of the mouth as (x, y), in a crop of 112 px.
TEMPLATE = np.array([
    (38.2946, 51.6963), (73.5318, 51.5014), (56.0252, 71.7366),
    (41.5493, 92.3655), (70.7299, 92.2041),
])  # fmt: skip
# The same points as complex numbers: their mean from the crop's centre, and each from that mean.
_TEMPLATE = ((TEMPLATE + 0.5 - 56) @ [1, 1j]).astype("c8")
_MIDDLE, _SHAPE = _TEMPLATE.mean(), _TEMPLATE - _TEMPLATE.mean()
# Points that miss the template by more than this (root mean square, in its pixels) are no face's.
# LFW's faces reach 12.2. A file that lists the five x before the five y gives 14.4 or more.
_MAX_MISFIT = 14.0
# To avoid aliasing, each pixel of a much smaller view averages up to this many samples a side.
_MAX_SAMPLES = 4
# A view for the detector takes at most this many samples along its whole side.
_MAX_SAMPLED = 1280
# A JPEG can be decoded at a half, a quarter or an eighth of its size, which is much faster.
_RATIOS = np.array([2, 4, 8], "f4")


def align(image: Image.Image, landmarks: np.ndarray, size: int) -> Image.Image:
    """Rotates, scales and shifts the image to bring `landmarks` closest to the template."""
    if np.isnan(landmarks).any():
        raise NoFace("no face: no landmarks")
    if not ((landmarks.mean(0) >= 0) & (landmarks.mean(0) < image.size)).all():
        raise NoFace("no face: landmarks outside the image")
    # As complex numbers a similarity is z -> a z + b. Pillow puts pixel centres at halves.
    source, target = ((points + 0.5) @ [1, 1j] for points in (landmarks, TEMPLATE))
    spread, wanted = source - source.mean(), target - target.mean()
    if np.abs(spread).max() < 2:
        raise NoFace("no face: landmarks less than two pixels apart")
    a = np.vdot(spread, wanted) / np.vdot(spread, spread)
    if np.sqrt(np.mean(np.abs(a * spread - wanted) ** 2)) > _MAX_MISFIT:
        raise NoFace("no face: landmarks unlike eyes, nose and mouth corners in that order")
    origin = source.mean() - target.mean() / a
    step = 112 / size / a
    # A large face is sampled at its own resolution and then averaged, so it does not alias.
    factor = max(1, round(abs(step)))
    step /= factor
    matrix = (step.real, -step.imag, origin.real, step.imag, step.real, origin.imag)
    large = image.transform(
        (size * factor, size * factor), Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR
    )
    return large.reduce(factor)


class ReducedPhoto(NamedTuple):
    """A photo that was decoded at 1 / `ratio` of its size.

    Points are always given in the coordinates of the full photo.
    """

    pixels: Any
    ratio: Tensor


def template_frame(ops: Ops, landmarks: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the centre and step of the 112 px view that fits five points to the template."""
    mean = ops.mean(landmarks)
    spread = landmarks - mean
    fit = ops.sum(ops.conj(spread) * _SHAPE)
    step = ops.sum(ops.conj(spread) * spread) / fit
    return mean - step * _MIDDLE, step


def view(ops: Ops, photo: ReducedPhoto, centre: Tensor, step: Tensor, size: Tensor) -> Tensor:
    """Cuts a square of uint8 (size, size, 3) out of the photo, around `centre`.

    `step` is how far, and in which direction, one pixel to the right in the view moves in the
    photo.
    """
    return _sampled(ops, photo, centre, step, size, 0.75, _MAX_SAMPLES)


def rough_view(ops: Ops, photo: ReducedPhoto, centre: Tensor, step: Tensor, size: Tensor) -> Tensor:
    """Is like `view`, but several times faster, and good enough for a detector."""
    # A reduced photo is smooth already, so it needs fewer samples.
    most = ops.where(photo.ratio > 1, _MAX_SAMPLES // 2, _MAX_SAMPLES)
    return _sampled(ops, photo, centre, step, size, 0.0, ops.clip(_MAX_SAMPLED // size, 1, most))


def ratio_within(ops: Ops, limit: Tensor) -> Tensor:
    """Returns the greatest of 1, 2, 4 and 8 that is not above `limit`, or else 1."""
    return ops.max(ops.where(limit >= _RATIOS, _RATIOS, 1.0))


def _sampled(
    ops: Ops,
    photo: ReducedPhoto,
    centre: Tensor,
    step: Tensor,
    size: Tensor,
    extra: float,
    most: Tensor,
) -> Tensor:
    """Averages one sample for each two pixels of the photo, plus `extra`, up to `most` a side."""
    ratio = ops.complex(photo.ratio)
    centre, step = centre / ratio, step / ratio
    samples = ops.clip(ops.nearest(ops.abs(step) / 2 + extra), 1, most)
    corner = centre - step * ops.complex(size, size) / 2
    return ops.sample(photo.pixels, corner, step / ops.complex(samples), size, samples)
