"""Whether a face is too small, blurred or dark to trust, and whether a crop shows anything."""

import numpy as np

from lface_tf.faces.warping import Ops, Tensor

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
