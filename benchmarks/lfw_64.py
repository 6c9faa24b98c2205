"""LFW at 64 px, framed as the study's CelebA images are: lfw_64.py LFW LANDMARKS OUTPUT"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from lface_tf.faces.align import TEMPLATE, align
from lface_tf.formats.folders import list_folder
from lface_tf.formats.image_lists import read_landmarks

POINTS = np.array([(20.03, 33.22), (43.06, 33.12), (31.21, 47.19), (21.29, 57.35), (41.56, 57.33)])

if len(sys.argv) != 4:
    sys.exit(__doc__)
photos, landmarks, output = map(Path, sys.argv[1:])
paths, target = list_folder(photos).paths, POINTS @ [1, 1j]
arcface = ((TEMPLATE + 0.5) * 64 / 112 - 0.5) @ [1, 1j]
for path, points in zip(paths, read_landmarks(landmarks, paths), strict=True):
    source = points @ [1, 1j]
    spread = source - source.mean()
    scale = np.vdot(spread, target - target.mean()) / np.vdot(spread, spread)
    # Where the wanted crop has ArcFace's template, in the photo.
    marks = source.mean() + (arcface - target.mean()) / scale
    crop = align(Image.open(photos / path), np.stack([marks.real, marks.imag], 1), 64)
    (output / path).parent.mkdir(parents=True, exist_ok=True)
    crop.save(output / path, quality=95)
