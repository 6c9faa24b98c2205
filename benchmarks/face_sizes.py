"""How small a face is found: alone on a grey ground, and among 30 in a 12-megapixel photo.

python benchmarks/face_sizes.py alone|group MODEL PHOTOS [SIZE ...]

PHOTOS are LFW's, whose faces are about 110 px (the square root of the box's area). SIZE is the
ground's side for `alone`, and a face's for `group`, where 0 mixes them from 60 to 240 px.
"""

import io
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import lface_tf as lf

FACE = 110
model, paths = lf.load_model(sys.argv[2]), sorted(Path(sys.argv[3]).glob("*/*.jpg"))
generator = np.random.default_rng(0)


def as_jpeg(image):
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def is_at(box, centre, side):
    return np.linalg.norm(np.add(box[:2], np.divide(box[2:], 2)) - centre) < side / 3


def alone(side):
    """It is in the middle, as a second face in it could otherwise be the nearer to that."""
    found = 0
    for path in np.random.default_rng(side).choice(paths, 20, replace=False):
        photo = Image.new("RGB", (side, side), "grey")
        photo.paste(Image.open(path), (side // 2 - 125,) * 2)
        found += is_at(model.embed_photos(as_jpeg(photo)).boxes[0], side / 2, FACE)
    print(f"On {side} px: {found} of 20", flush=True)


def group(size):
    """A head's surroundings are cut away, so that nobody else shows."""
    photo, places = Image.new("RGB", (4000, 3000), "grey"), []
    for place, path in enumerate(generator.choice(paths, 30, replace=False)):
        side = size or generator.integers(60, 240)
        centre = np.array([place % 6 * 650 + 370, place // 6 * 580 + 330])
        centre += generator.integers(-60, 60, 2)
        head = Image.open(path).crop((55, 35, 195, 215))
        head = head.resize([round(length * side / FACE) for length in head.size])
        photo.paste(head, tuple(centre - np.array(head.size) // 2))
        places.append((centre, side))
    faces = model.find_faces(as_jpeg(photo))
    hits = np.array([[is_at(face.box, *place) for place in places] for face in faces], bool)
    ok = hits[[face.status == "ok" for face in faces]].any(axis=0).sum()
    found, others = hits.any(axis=0).sum(), len(faces) - hits.any(axis=0).sum()
    print(f"Faces of {size or 'mixed'} px: {found} of 30, {ok} ok; {others} others", flush=True)


for size in sys.argv[4:]:
    {"alone": alone, "group": group}[sys.argv[1]](int(size))
