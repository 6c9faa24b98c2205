"""Every face of a photo, by a search at all scales. It is never served, so it is plain NumPy."""

import math

import numpy as np

from lface_tf.faces.cells import MIN_SCORE, distinct_faces
from lface_tf.faces.finder import SEARCHES, Finder, Sighting
from lface_tf.faces.offline import NUMPY
from lface_tf.faces.warping import Decoded

# The last search has the photo's own size, up to this side. A view's side is a multiple of 64.
_FINEST, _MULTIPLE = 2048, 64
_MAX_CELLS = 4096


def every_face(finder: Finder, photo: Decoded) -> list[Sighting]:
    """The largest first. Each is seen in a search, and then confirmed in a view of its own."""
    middle, longer = finder.extent(photo)
    finest = min(_FINEST, _MULTIPLE * math.ceil(longer / _MULTIPLE))
    coarse = SEARCHES[:-1]
    candidates: list[tuple[float, complex, float]] = []
    for side in [*coarse, finest] if finest > coarse[-1] else coarse:
        cells = finder.look(photo, middle, longer / side, side, side in coarse)
        candidates += zip(*distinct_faces(NUMPY, cells, _MAX_CELLS), strict=True)
    faces: list[Sighting] = []
    for score, centre, side in sorted(candidates, key=lambda candidate: -candidate[0]):
        if score > MIN_SCORE and not _is_taken(centre, faces):
            face = finder.sighting(finder.look_closely(photo, centre, side), centre, side)
            if face.found and not _overlaps(face, faces):
                faces.append(face)
    return sorted(faces, key=lambda face: -_side(face))


def _centre(face: Sighting) -> complex:
    return complex(*(face.box[:2] + face.box[2:] / 2))


def _side(face: Sighting) -> float:
    return float(np.sqrt(face.box[2] * face.box[3]))


def _is_taken(point: complex, faces: list[Sighting]) -> bool:
    return any(abs(point - _centre(face)) < _side(face) / 2 for face in faces)


def _overlaps(face: Sighting, faces: list[Sighting]) -> bool:
    """Whether it is one of them again, a part of one, or several heads taken for one."""
    holds_another = any(_is_taken(_centre(other), [face]) for other in faces)
    return holds_another or _is_taken(_centre(face), faces)
