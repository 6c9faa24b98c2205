"""Finds the five landmarks of a photo's main face, with MTCNN."""

import functools
from typing import Any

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


def find_face(image: Image.Image) -> tuple[np.ndarray, tuple[float, ...]]:
    """The main face's landmarks, (5, 2), and its box."""
    for longest, share in _SEARCHES:
        small = image.copy()
        small.thumbnail((longest, longest), Image.Resampling.BILINEAR)
        smallest = max(_SMALLEST_FACE, share * min(small.size))
        if min(small.size) <= smallest:
            continue
        if faces := _detector().detect_faces(np.asarray(small), min_face_size=smallest):
            face = faces[main_face(np.array([face["box"] for face in faces]), small.size)]
            points = np.array([face["keypoints"][name] for name in _POINTS], float)
            scale = np.divide(image.size, small.size)
            return (points + 0.5) * scale - 0.5, tuple(np.tile(scale, 2) * face["box"])
    raise NoFace("no face found")


def main_face(boxes: np.ndarray, size: tuple[int, int]) -> int:
    """The (x, y, width, height) box with the greatest side less its distance from the centre."""
    centres = boxes[:, :2] + boxes[:, 2:] / 2
    distances = np.linalg.norm(centres - np.divide(size, 2), axis=1)
    return int(np.argmax(np.sqrt(boxes[:, 2] * boxes[:, 3]) - distances))
