"""Detected landmarks against known ones: detection.py PHOTOS LANDMARKS ATTRIBUTES GROUP ..."""

import sys
from pathlib import Path

import numpy as np

from lface_tf.formats.attributes import read_attributes
from lface_tf.formats.folder import list_people
from lface_tf.formats.images import BadImage, decode
from lface_tf.formats.landmarks import read_landmarks
from lface_tf.runtime import start_tensorflow

start_tensorflow()
from lface_tf.faces.mtcnn import find_face  # noqa: E402

photos, landmarks, attributes = map(Path, sys.argv[1:4])
paths = list_people(photos).paths
truth, errors = read_landmarks(landmarks, paths), np.full(len(paths), np.inf)
for row, path in enumerate(paths):
    try:
        points = find_face(decode((photos / path).read_bytes()).image)[0]
    except BadImage:
        continue
    eyes = np.linalg.norm(truth[row, 0] - truth[row, 1])
    errors[row] = np.linalg.norm(points - truth[row], axis=1).mean() / eyes

groups = {"All": np.ones(len(paths), bool)} | read_attributes(
    attributes, paths, sys.argv[4:]
).groups
for name, mask in groups.items():
    # Within half an eye distance, it is the face that the known landmarks mark.
    found = int((errors[mask] < 0.5).sum())
    print(f"{name}: {found} of {mask.sum()} found, median error {np.median(errors[mask]):.1%}")
