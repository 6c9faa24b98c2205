"""Five-point alignment to the ArcFace template."""

from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from lface_tf.formats.images import NoFace

# MERGED: Five-point alignment to the ArcFace template.


# Eyes, nose and mouth corners as (x, y), in a 112 × 112 crop.
TEMPLATE = np.array([
    (38.2946, 51.6963), (73.5318, 51.5014), (56.0252, 71.7366),
    (41.5493, 92.3655), (70.7299, 92.2041),
])  # fmt: skip
# The root-mean-square misfit, in the template's pixels, past which points are not a face's.
# LFW's faces reach 12.2, and with the five x before the five y they start at 14.4.
_MAX_MISFIT = 14.0


def align(image: Image.Image, landmarks: np.ndarray, size: int) -> Image.Image:
    """The crop whose rotation, scale and shift bring `landmarks` closest to the template."""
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


# MERGED: Views of a photo, for NumPy and the served graph.
#
# A point is x + iy, and pixel centres are at halves. `ops` is `offline.NumPyOps` or
# `served.GraphOps`.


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


# MERGED: A face as a network takes it.


class Crop(NamedTuple):
    """
    Attributes:
        pixels: uint8 (size, size, 3).
        box: the face's x, y, width and height, or the whole photo's if none was looked for.
        several_faces: whether the photo has a larger face than this one.
        shortfalls: the measures of `quality` that it fails, if YuNet found it.
    """

    pixels: np.ndarray
    box: tuple[float, ...]
    several_faces: bool = False
    shortfalls: tuple[str, ...] = ()


# MERGED: Whether a face is too small, blurred or dark to trust, and whether a crop shows anything.


# What a face below the least of each measure is called. There, y1 refuses half of genuine pairs.
LEAST = {"too small": 8.0, "blurred": 0.07, "too dark": 16.0}
_EYES = 35.24  # Apart, in the template's pixels.
_SIDE = 56
# What a crop that shows nothing is called. These need no detector, and hold for every model.
EMPTY = ("blank", "only noise")
# A blank crop's grey levels deviate by less than this. White noise has a detail of 1.12 times its
# contrast, and a face has less than half of that.
_LEAST_CONTRAST, _MOST_DETAIL = 2.0, 0.95


def measure(ops: Ops, crop: Tensor, step: Tensor) -> Tensor:
    """The pixels between the eyes, the sharpness and the brightness, of a 112 px crop.

    Sharpness is the face's fine detail as a share of its contrast. Brightness is that of the
    brightest twentieth of the crop. Neither is the skin's own brightness, which would turn dark
    faces away.
    """
    pixels = ops.floats(crop)
    rows = pixels[::2] + pixels[1::2]
    summed = rows[..., 0] + rows[..., 1] + rows[..., 2]
    grey = (summed[:, ::2] + summed[:, 1::2]) / 12
    face = grey[16:50, 14:42]
    brightest = ops.top_values(ops.reshape(grey, [-1]), _SIDE**2 // 20)
    return ops.stack([_EYES * step, _detail(ops, face), ops.mean(brightest)])


def shortfalls(measures: Tensor) -> Tensor:
    """True for each measure that is below its least."""
    return measures < np.array(list(LEAST.values()), np.float32)


def emptiness(ops: Ops, crop: Tensor) -> Tensor:
    """True for each of `EMPTY` that a crop of any size is."""
    pixels = ops.floats(crop)
    grey = (pixels[..., 0] + pixels[..., 1] + pixels[..., 2]) / 3
    blank = ops.std(grey) < _LEAST_CONTRAST
    return ops.stack([blank, ~blank & (_detail(ops, grey) > _MOST_DETAIL)])


def _detail(ops: Ops, grey: Tensor) -> Tensor:
    """How far pixels are from the mean of their four neighbours, as a share of the contrast."""
    around = grey[:-2, 1:-1] + grey[2:, 1:-1] + grey[1:-1, :-2] + grey[1:-1, 2:]
    return ops.std(grey[1:-1, 1:-1] - around / 4) / (ops.std(grey) + 1e-3)
