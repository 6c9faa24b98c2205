"""How many copies of each kind `evaluate` tells: MODEL PHOTOS [COUNT].

It takes the first photo of COUNT people.
"""

import io
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import lface_tf as lf
from lface_tf.audit.dataset import find_copies, thumbnail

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
    files = [path.read_bytes() for path in paths]
    originals = model.embed_photos(files)
    for kind, options in KINDS.items():
        copied = [copy_of(path, *options) for path in paths]
        copies = model.embed_photos(copied)
        both = originals.ok & copies.ok
        first, second = originals.embeddings[both], copies.embeddings[both]
        vectors, people = np.vstack([first, second]), np.tile(np.arange(both.sum()), 2)
        pictures = np.array([thumbnail(data) for data in (*files, *copied)])[np.tile(both, 2)]
        alone, helped = (find_copies(vectors, people, own).of_own.sum() for own in (None, pictures))
        print(f"{kind}: of {both.sum()}, {alone} by embeddings, {helped} with pixels", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
