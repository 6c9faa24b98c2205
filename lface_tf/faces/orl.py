"""The ORL faces that come with the package. Credit: AT&T Laboratories Cambridge.

The demo trains on them. The import, the quality gate and the gallery use them to probe a model.
"""

from __future__ import annotations

import collections
import functools
import io
import tarfile
from importlib import resources
from pathlib import Path

import numpy as np
from PIL import Image

from lface_tf.faces.align import align
from lface_tf.formats import images

# ORL's photos are all framed alike, so one set of landmarks serves.
LANDMARKS = np.array([(27.5, 52), (63.5, 52), (45.5, 72), (31, 90), (60, 90)])
PEOPLE, PHOTOS_EACH = 40, 2
# The photos are narrower than a crop, whose sides would otherwise be black.
_MARGIN = 16


def read_orl() -> dict[str, bytes]:
    """Reads the photos' files, by their paths."""
    packed = resources.files("lface_tf") / "data" / "orl" / "orl.tar.gz"
    with packed.open("rb") as file, tarfile.open(fileobj=file) as archive:
        files = ((member.name, archive.extractfile(member)) for member in archive)
        return {name: content.read() for name, content in files if content}


def photos_by_person() -> list[list[bytes]]:
    by_person = collections.defaultdict(list)
    for name, content in read_orl().items():
        by_person[name.rpartition("/")[0]].append(content)
    return [files for _, files in sorted(by_person.items())]


def unpack_demo(folder: Path) -> Path:
    """Writes the bundled ORL faces as `<person>/<photo>`, and returns their folder."""
    for name, content in read_orl().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder / "orl"


@functools.cache
def bundled_faces() -> np.ndarray:
    """Returns aligned ORL faces, as uint8 (photos, people, 112, 112, 3), with a tint of skin."""
    random, people = np.random.default_rng(0), photos_by_person()
    return np.array(
        [[_tinted_crop(files[photo], random) for files in people] for photo in range(PHOTOS_EACH)]
    )


def resized(crops: np.ndarray, size: int) -> np.ndarray:
    """Resizes crops that have any number of leading axes, and returns (crops, size, size, 3)."""
    flat = crops.reshape(-1, *crops.shape[-3:])
    return np.array([images.resize(Image.fromarray(crop), size) for crop in flat])


def _tinted_crop(file: bytes, random: np.random.Generator) -> Image.Image:
    grey = np.pad(np.asarray(Image.open(io.BytesIO(file)).convert("L")), _MARGIN, "edge")
    tint = np.cumprod(random.uniform((0.8, 0.72, 0.75), (1.25, 0.9, 0.95)))
    pixels = np.clip(grey[..., None] * tint, 0, 255).astype(np.uint8)
    return align(Image.fromarray(pixels), LANDMARKS + _MARGIN, 112)
