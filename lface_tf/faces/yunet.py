"""Crops of the faces that YuNet finds, offline."""

import itertools
from collections.abc import Callable

import numpy as np
from PIL import Image

from lface_tf.faces import quality
from lface_tf.faces.crop import Crop
from lface_tf.faces.every_face import every_face
from lface_tf.faces.finder import Aligned, Finder, Sighting, search_ratio
from lface_tf.faces.offline import NUMPY, finder_for, framed
from lface_tf.faces.warping import Decoded
from lface_tf.formats import images


def find_main_face(finder: Finder, content: bytes | Image.Image) -> tuple[Sighting, Aligned]:
    def decode(ratio_for: Callable[[tuple[int, int]], float]) -> Decoded:
        if isinstance(content, Image.Image):
            return Decoded(framed(content), 1)
        image, ratio = images.decode_reduced(content, ratio_for)
        return Decoded(framed(image), ratio)

    photo = decode(lambda sides: search_ratio(NUMPY, np.array(sides)))
    face = finder.main_face(photo)
    if not face.found:
        raise images.NoFace("no face found")
    return face, finder.aligned(photo, face, lambda ratio: decode(lambda _: ratio).pixels)


def crop_main_face(detector: bytes, size: int, content: bytes | Image.Image) -> Crop:
    return _crop(*find_main_face(finder_for(detector, size), content))


def crop_every_face(detector: bytes, size: int, image: Image.Image) -> list[Crop]:
    finder, photo = finder_for(detector, size), Decoded(framed(image), 1.0)
    return [
        _crop(face, finder.aligned(photo, face, lambda _: photo.pixels))
        for face in every_face(finder, photo)
    ]


def _crop(face: Sighting, aligned: Aligned) -> Crop:
    shortfalls = tuple(itertools.compress(quality.LEAST, quality.shortfalls(aligned.quality)))
    return Crop(aligned.crop, tuple(face.box.tolist()), bool(face.several_faces), shortfalls)
