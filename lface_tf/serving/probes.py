"""The images on which every export must agree with the offline model."""

import io

import numpy as np
from PIL import Image, ImageDraw

from lface_tf.errors import LfaceError
from lface_tf.faces.bundled import bundled_faces
from lface_tf.formats import images
from lface_tf.runtime import TOLERANCE

# Two engines find a raw photo's face, and round its crop's pixels a little differently.
PHOTO_COSINE = 0.999


def probe_images(size: int, stretched: bool = False) -> tuple[list[bytes], np.ndarray]:
    """JPEG and PNG files of bundled faces, and the crops that the offline path makes of them.

    With `stretched`, some files have another size than the model's. No export holds any of them.
    """
    shapes = [(size, size)] * 4
    if stretched:
        shapes[1:3] = (size + 37, size + 9), (250, 301)
    files = []
    for face, kind, shape in zip(bundled_faces()[0], ("JPEG", "PNG") * 2, shapes, strict=False):
        file = io.BytesIO()
        Image.fromarray(face).resize(shape, Image.Resampling.BICUBIC).save(file, kind)
        files.append(file.getvalue())
    return files, np.array([images.resize(images.decode(file).image, size) for file in files])


def probe_face(shape: tuple[int, int] = (200, 240)) -> bytes:
    """A drawing that a detector takes for a face, so that a warm-up goes all the way."""
    image = Image.new("RGB", (200, 240), (90, 120, 150))
    draw = ImageDraw.Draw(image)
    for box, colour in (
        ((45, 30, 155, 150), (50, 35, 25)),
        ((52, 50, 148, 190), (200, 150, 120)),
        ((68, 90, 92, 95), (50, 35, 25)),
        ((108, 90, 132, 95), (50, 35, 25)),
        ((70, 101, 90, 111), (240, 240, 240)),
        ((110, 101, 130, 111), (240, 240, 240)),
        ((75, 101, 85, 111), (30, 20, 20)),
        ((115, 101, 125, 111), (30, 20, 20)),
        ((91, 130, 109, 139), (150, 100, 80)),
        ((80, 152, 120, 163), (140, 60, 60)),
    ):
        draw.ellipse(box, colour)
    file = io.BytesIO()
    image.resize(shape).save(file, "JPEG")
    return file.getvalue()


def real_face() -> bytes:
    """A bundled face for the check, since the gate refuses a drawing. No export holds it."""
    file, padded = io.BytesIO(), np.pad(bundled_faces()[0, 0], ((24, 24), (24, 24), (0, 0)), "edge")
    Image.fromarray(padded).save(file, "PNG")
    return file.getvalue()


def check_agreement(what: str, exported: np.ndarray, offline: np.ndarray) -> None:
    difference = float(np.abs(exported - offline).max())
    if not difference <= TOLERANCE:
        raise LfaceError(
            f"The export was not published: its {what} differs from the offline result by "
            f"{difference:.2g}, and {TOLERANCE:g} is allowed."
        )


def check_photos(exported: np.ndarray, offline: np.ndarray) -> None:
    """The rows are unit embeddings, or zeros for a photo that is not ok."""
    cosine = 1 - float(np.square(exported - offline).sum(axis=1).max()) / 2
    if not cosine >= PHOTO_COSINE:
        raise LfaceError(
            f"The export was not published: its embedding of a photo has a cosine of {cosine:.4f} "
            f"with the offline one, and {PHOTO_COSINE:g} is needed."
        )
