"""Whether a face that was found is too small, blurred or dark to trust."""

import numpy as np

from lface_tf.faces.warping import Ops, Tensor

# What a face below the least of each measure is called. There, y1 refuses half of genuine pairs.
LEAST = {"too small": 8.0, "blurred": 0.07, "too dark": 16.0}
_EYES = 35.24  # Apart, in the template's pixels.
_SIDE = 56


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
    around = face[:-2, 1:-1] + face[2:, 1:-1] + face[1:-1, :-2] + face[1:-1, 2:]
    detail = ops.std(face[1:-1, 1:-1] - around / 4) / (ops.std(face) + 1e-3)
    brightest = ops.top_values(ops.reshape(grey, [-1]), _SIDE**2 // 20)
    return ops.stack([_EYES * step, detail, ops.mean(brightest)])


def shortfalls(measures: Tensor) -> Tensor:
    """True for each measure that is below its least."""
    return measures < np.array(list(LEAST.values()), np.float32)
