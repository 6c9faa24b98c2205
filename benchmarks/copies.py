"""How many copies of each kind `evaluate` tells by their embeddings: MODEL PHOTOS [COUNT].

It takes the first photo of COUNT people. The distance is a share of the mean one between photos.
"""

import io
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import lface_tf as lf
from lface_tf.metrics.copies import find_copies

# The scale of each kind of copy, and its JPEG quality.
KINDS = {"Re-saved": (1, 75), "Re-saved poorly": (1, 30), "Doubled": (2, 75), "Halved": (0.5, 75)}


def copy_of(path: Path, scale: float, quality: int) -> bytes:
    image, file = Image.open(path), io.BytesIO()
    image.resize([round(side * scale) for side in image.size]).save(file, "JPEG", quality=quality)
    return file.getvalue()


def main(model_folder: str, photos: str, count: str = "100") -> None:
    model = lf.load_model(model_folder)
    firsts = {path.parent: path for path in sorted(Path(photos).glob("*/*.jpg"), reverse=True)}
    paths = sorted(firsts.values())[: int(count)]
    originals = model.embed_photos(paths)
    for kind, options in KINDS.items():
        copies = model.embed_photos([copy_of(path, *options) for path in paths])
        both = originals.ok & copies.ok
        first, second = originals.embeddings[both], copies.embeddings[both]
        found = find_copies(np.vstack([first, second]), np.tile(np.arange(both.sum()), 2))
        distances = (1 - np.sum(first * second, axis=1)) / (1 - np.sum(first.mean(axis=0) ** 2))
        print(
            f"{kind}: {found.of_own.sum()} of {both.sum()} found; distance at 50%, 90% and most:",
            np.quantile(distances, (0.5, 0.9, 1)).round(3),
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
