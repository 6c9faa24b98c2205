"""Finds the five landmarks of a photo's faces with MTCNN, for `align=detect` with no YuNet."""

import functools
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from PIL import Image

from lface_tf.formats.images import NoFace
from lface_tf.runtime import at_least_two

# A photo is searched at this longer side at most, for faces of at least this share of its shorter
# side. Most photos have a large face, and are spared the second, slower search.
_SEARCHES = ((320, 1 / 5), (1024, 1 / 40))
_SMALLEST_FACE, _WINDOW = 20, 12
_POINTS = ("left_eye", "right_eye", "nose", "mouth_left", "mouth_right")


class Found(NamedTuple):
    """A face's five landmarks, (5, 2), and its box as x, y, width and height."""

    landmarks: np.ndarray
    box: tuple[float, ...]


def find_face(image: Image.Image) -> tuple[Found, bool]:
    """Returns the main face, and whether a larger one was passed over."""
    for longest, share in _SEARCHES:
        if faces := _search(image, longest, share):
            boxes = np.array([face.box for face in faces])
            main, areas = main_face(boxes, image.size), boxes[:, 2] * boxes[:, 3]
            return faces[main], bool(areas.max() > areas[main])
    raise NoFace("no face found")


def find_faces(image: Image.Image) -> list[Found]:
    """Returns every face that the finer search shows, the largest first."""
    return sorted(_search(image, *_SEARCHES[-1]), key=lambda face: -face.box[2] * face.box[3])


def main_face(boxes: np.ndarray, size: tuple[int, int]) -> int:
    """Returns the index of the box whose side, less its distance from the centre, is greatest."""
    centres = boxes[:, :2] + boxes[:, 2:] / 2
    distances = np.linalg.norm(centres - np.divide(size, 2), axis=1)
    return int(np.argmax(np.sqrt(boxes[:, 2] * boxes[:, 3]) - distances))


def _search(image: Image.Image, longest: int, share: float) -> list[Found]:
    small = image.copy()
    small.thumbnail((longest, longest), Image.Resampling.BILINEAR)
    smallest, faces = max(_SMALLEST_FACE, share * min(small.size)), []
    if min(small.size) <= smallest:
        return []
    scale = np.divide(image.size, small.size)
    for face in _detector().detect_faces(np.asarray(small), min_face_size=smallest):
        points = np.array([face["keypoints"][name] for name in _POINTS], float)
        box = np.tile(scale, 2) * face["box"]
        faces.append(Found((points + 0.5) * scale - 0.5, tuple(box.tolist())))
    return faces


@functools.cache
def _detector() -> Any:
    from mtcnn import MTCNN

    detector = MTCNN()
    # MTCNN runs its networks eagerly, which costs more than their arithmetic.
    for stage, side in zip(detector.stages, (None, 24, 48), strict=True):
        signature = [tf.TensorSpec((None, side, side, 3))]
        network = tf.function(stage.model.call, input_signature=signature)
        stage._model = functools.partial(_run_network, network)
    return detector


def _run_network(network: Any, pixels: tf.Tensor) -> Any:
    # With a large `min_face_size`, MTCNN shrinks a photo below its window and finds no face.
    if min(pixels.shape[1:3]) < _WINDOW:
        return tf.zeros((1, 1, 1, 4)), tf.zeros((1, 1, 1, 2))
    return [output[: len(pixels)] for output in network(at_least_two(np.asarray(pixels)))]
