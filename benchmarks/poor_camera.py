"""LFW as a 16 px camera would see it: poor_camera.py LFW LANDMARKS PEOPLE OUTPUT

Aligns up to 10 photos of each person in PEOPLE, such as peopleDevTrain.txt, who has two or more.
OUTPUT/clean holds the 112 px crops, and OUTPUT/poor the same, shrunk to 16 px and back.
"""

import collections
import sys
from pathlib import Path

from PIL import Image

from lface_tf.faces.align import align
from lface_tf.formats.folders import list_folder
from lface_tf.formats.image_lists import read_landmarks, select_subset
from lface_tf.formats.images import resize

if len(sys.argv) != 5:
    sys.exit(__doc__)
photos, landmarks, people, output = map(Path, sys.argv[1:])
paths = list_folder(photos).paths
points, by_person = read_landmarks(landmarks, paths), collections.defaultdict(list)
for row in select_subset(people, paths):
    by_person[Path(paths[row]).parent].append(row)
for row in (row for rows in by_person.values() if len(rows) > 1 for row in rows[:10]):
    crop = align(Image.open(photos / paths[row]).convert("RGB"), points[row], 112)
    for kind, image in (("clean", crop), ("poor", resize(resize(crop, 16), 112))):
        file = (output / kind / paths[row]).with_suffix(".png")
        file.parent.mkdir(parents=True, exist_ok=True)
        image.save(file, compress_level=1)
