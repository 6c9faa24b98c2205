"""The bundled ORL faces as aligned crops, to ask any model about. Credit: AT&T Laboratories."""

import collections
import functools
import io
import tarfile
from importlib import resources

import numpy as np
from PIL import Image

from lface_tf.faces.alignment import align
from lface_tf.formats import images

# ORL's photos are all framed alike, so one set of landmarks serves.
LANDMARKS = np.array([(27.5, 52), (63.5, 52), (45.5, 72), (31, 90), (60, 90)])
PEOPLE, PHOTOS_EACH = 40, 2
# The photos are narrower than a crop, whose sides would otherwise be black.
_MARGIN = 16


@functools.cache
def bundled_faces() -> np.ndarray:
    """uint8 (photos, people, 112, 112, 3). They are grey, so each gets a tint of skin."""
    by_person = collections.defaultdict(list)
    packed = resources.files("lface_tf") / "data" / "orl" / "orl.tar.gz"
    with packed.open("rb") as file, tarfile.open(fileobj=file) as archive:
        for member in archive:
            if content := archive.extractfile(member):
                by_person[member.name.rpartition("/")[0]].append(content.read())
    random = np.random.default_rng(0)
    people = [files for _, files in sorted(by_person.items())]
    return np.array([[_crop(own[photo], random) for own in people] for photo in range(PHOTOS_EACH)])


def _crop(file: bytes, random: np.random.Generator) -> Image.Image:
    grey = np.pad(np.asarray(Image.open(io.BytesIO(file)).convert("L")), _MARGIN, "edge")
    tint = np.cumprod(random.uniform((0.8, 0.72, 0.75), (1.25, 0.9, 0.95)))
    pixels = np.clip(grey[..., None] * tint, 0, 255).astype(np.uint8)
    return align(Image.fromarray(pixels), LANDMARKS + _MARGIN, 112)


def resized(crops: np.ndarray, size: int) -> np.ndarray:
    """(crops, size, size, 3), of crops with any number of leading axes."""
    flat = crops.reshape(-1, *crops.shape[-3:])
    return np.array([images.resize(Image.fromarray(crop), size) for crop in flat])
