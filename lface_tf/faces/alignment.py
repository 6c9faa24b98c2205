"""Five-point alignment to the ArcFace template."""

import numpy as np
from PIL import Image

from lface_tf.formats.images import NoFace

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
