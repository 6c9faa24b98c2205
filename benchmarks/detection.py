"""Detected landmarks against known ones, on photos as they are, turned and tightly cropped.

python benchmarks/detection.py yunet|YUNET.onnx|mtcnn PHOTOS LANDMARKS ATTRIBUTES GROUP ...

Of more than 300 photos, it takes the 300 that are nearest to a profile.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from lface_tf.faces.numpy_backend import find_main_face, finder_for
from lface_tf.formats.attributes import read_attributes
from lface_tf.formats.folders import list_people
from lface_tf.formats.image_lists import read_landmarks
from lface_tf.formats.images import NoFace, decode
from lface_tf.models.hub import read_detector
from lface_tf.runtime import start_tensorflow

detector = None if sys.argv[1] == "mtcnn" else read_detector(sys.argv[1])
photos, landmarks, attributes = map(Path, sys.argv[2:5])


def find(pixels):
    try:
        if detector:
            return find_main_face(finder_for(detector, 112), Image.fromarray(pixels))[1].landmarks
        start_tensorflow()
        from lface_tf.faces.mtcnn import find_face

        return find_face(Image.fromarray(pixels))[0].landmarks
    except NoFace:
        return np.inf


def turned(pixels, points, turns):
    for _ in range(turns):
        points = np.stack([points[:, 1], pixels.shape[1] - 1 - points[:, 0]], 1)
        pixels = np.rot90(pixels)
    return pixels, points


def tight(pixels, points):
    """From the brows to the chin, and no wider than the face."""
    half = 1.25 * np.ptp(points[:, 1])
    left, top = np.maximum(points.mean(axis=0) - half, 0).astype(int)
    return pixels[top : top + int(2 * half), left : left + int(2 * half)], points - (left, top)


paths = list_people(photos).paths
truth = np.array(read_landmarks(landmarks, paths))
aside = np.abs(truth[:, 2, 0] - truth[:, :2, 0].mean(axis=1)) / np.ptp(truth[:, :2, 0], axis=1)
rows = np.sort(np.argsort(-aside)[:300])
paths, truth = [paths[row] for row in rows], truth[rows]
print(f"The nose is a median {np.median(aside[rows]):.0%} of the eyes' distance from their middle.")
groups = {"All": np.ones(len(paths), bool)} | read_attributes(
    attributes, paths, sys.argv[5:]
).groups
changes = {f"{90 * n}°": lambda *photo, n=n: turned(*photo, n) for n in range(4)} | {"tight": tight}
for title, change in changes.items():
    errors = np.zeros(len(paths))
    for row, path in enumerate(paths):
        pixels, points = change(np.asarray(decode((photos / path).read_bytes()).image), truth[row])
        eyes = np.linalg.norm(points[0] - points[1])
        errors[row] = np.linalg.norm(find(pixels) - points, axis=1).mean() / eyes
    # Within half an eye distance, it is the face that the known landmarks mark, the right way up.
    counts = (f"{name} {(errors[mask] < 0.5).sum()}/{mask.sum()}" for name, mask in groups.items())
    print(f"{title}: {', '.join(counts)}; median error {np.median(errors):.1%}", flush=True)
