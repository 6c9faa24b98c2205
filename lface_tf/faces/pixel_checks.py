"""Judges a crop by its pixels: whether it is too small, blurred or dark, or shows nothing at all.

These checks are the same for every model. `models.quality_gate` judges a face by its embedding.
"""

import numpy as np

from lface_tf.faces.align import Ops, Tensor

# A face has one of these faults if that result of `measure` is below the number. At these limits,
# InsightFace's MobileFaceNet refuses half of the genuine pairs.
LEAST = {"too small": 8.0, "blurred": 0.07, "too dark": 16.0}
# These are the faults of a crop that shows nothing. Finding them needs no detector.
EMPTY = ("blank", "only noise")

_TEMPLATE_EYE_DISTANCE = 35.24
# A crop is halved to this side before it is measured.
_SIDE = 56
# A blank crop's grey levels deviate by less than this. White noise has a detail of 1.12 times its
# contrast, and a face has less than half of that.
_LEAST_CONTRAST, _MOST_DETAIL = 2.0, 0.95


def measure(ops: Ops, crop: Tensor, step: Tensor) -> Tensor:
    """Returns the distance between the eyes, the sharpness and the brightness of a 112 px crop.

    `step` is the number of the photo's pixels in one of the crop's. Sharpness is the face's fine
    detail as a share of its contrast. Brightness is that of the brightest twentieth of the crop.
    Neither depends on the brightness of the skin, which would turn dark faces away.
    """
    pixels = ops.floats(crop)
    rows = pixels[::2] + pixels[1::2]
    summed = rows[..., 0] + rows[..., 1] + rows[..., 2]
    grey = (summed[:, ::2] + summed[:, 1::2]) / 12
    face = grey[16:50, 14:42]
    brightest = ops.top_values(ops.reshape(grey, [-1]), _SIDE**2 // 20)
    return ops.stack([_TEMPLATE_EYE_DISTANCE * step, _detail(ops, face), ops.mean(brightest)])


def defects(measures: Tensor) -> Tensor:
    """Returns, for each fault in `LEAST`, whether the result of `measure` has it."""
    return measures < np.array(list(LEAST.values()), np.float32)


def emptiness(ops: Ops, crop: Tensor) -> Tensor:
    """Returns, for each fault in `EMPTY`, whether a crop of any size has it."""
    pixels = ops.floats(crop)
    grey = (pixels[..., 0] + pixels[..., 1] + pixels[..., 2]) / 3
    blank = ops.std(grey) < _LEAST_CONTRAST
    return ops.stack([blank, ~blank & (_detail(ops, grey) > _MOST_DETAIL)])


def _detail(ops: Ops, grey: Tensor) -> Tensor:
    """Measures how far pixels are from their four neighbours' mean, as a share of the contrast."""
    around = grey[:-2, 1:-1] + grey[2:, 1:-1] + grey[1:-1, :-2] + grey[1:-1, 2:]
    return ops.std(grey[1:-1, 1:-1] - around / 4) / (ops.std(grey) + 1e-3)
