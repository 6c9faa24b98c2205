"""How well `low_quality` predicts errors, and on whom it and `no_face` fall.

python benchmarks/quality.py MODEL PHOTOS SUBSET ATTRIBUTES THRESHOLD OUTPUT.npz [PEOPLE]

Each person's first photo is kept as it is. Their second is also made smaller, blurred and darker,
as a poor camera would, and is scored against the first. Up to PEOPLE of each group take part.
"""

import contextlib
import io
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

import lface_tf as lf
from lface_tf.faces import quality
from lface_tf.faces.offline import finder_for
from lface_tf.faces.yunet import find_main_face
from lface_tf.formats.attributes import read_attributes
from lface_tf.formats.images import NoFace

GROUPS = ("White", "Black", "Asian", "Senior", "Female")
generator = np.random.default_rng(0)


def dark(image, gain):
    pixels = generator.normal(gain * np.asarray(image, float), 2)  # The sensor's noise stays.
    return Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))


CHANGES = {
    "as it is": lambda image: image,
    **{f"{n} px": lambda image, n=n: image.resize((n, n)) for n in (80, 56, 40)},
    **{
        f"blur {r}": lambda image, r=r: image.filter(ImageFilter.GaussianBlur(r)) for r in (2, 4, 6)
    },
    **{f"light {g:.0%}": lambda image, g=g: dark(image, g) for g in (0.2, 0.1, 0.05)},
}


def measure(model, photos, pairs):
    """For each pair and change: whether a face is found, its score, the measures, the embedding."""
    finder = finder_for(model.detector, model.info.spec.image_size)
    rows = np.zeros((len(pairs), len(CHANGES), 5 + model.info.spec.embedding_size))
    for row, paths in enumerate(pairs):
        first, second = (Image.open(photos / path) for path in paths)
        clean = model.embed([find_main_face(finder, first)[1].crop])[0]
        for place, change in enumerate(CHANGES.values()):
            change(second).save(file := io.BytesIO(), "JPEG", quality=90)
            with contextlib.suppress(NoFace):
                face = find_main_face(finder, file.getvalue())[1]
                embedding = model.embed([face.crop])[0]
                rows[row, place] = True, clean @ embedding, *face.quality, *embedding
    return rows


def main(model, photos, subset, attributes, threshold, output, people=60):
    own = defaultdict(list)
    for path in Path(subset).read_text().split():
        own[path.partition("/")[0]].append(path)
    pairs = np.array([paths[:2] for paths in own.values() if len(paths) > 1])
    groups = read_attributes(Path(attributes), pairs[:, 1].tolist(), GROUPS).groups
    chosen = np.unique(np.concatenate([np.flatnonzero(m)[: int(people)] for m in groups.values()]))
    if not Path(output).exists():
        np.savez(output, rows=measure(lf.load_model(model), Path(photos), pairs[chosen]))
    rows = np.load(output)["rows"]
    found, missed = rows[..., 0] > 0, rows[..., 1] <= float(threshold)
    poor = found & quality.shortfalls(rows[..., 2:5]).any(axis=-1)
    print(f"{len(rows)} people\nphoto       no_face  low_quality  FNMR if ok  FNMR if low_quality")
    for title, part in [*((t, np.s_[:, n]) for n, t in enumerate(CHANGES)), ("all", np.s_[:])]:
        kinds = (found[part] & ~poor[part], poor[part])
        rates = (f"{missed[part][k].sum()}/{k.sum()}" for k in kinds)
        print(
            f"{title:10} {(~found[part]).mean():8.1%} {poor[part].mean():12.1%}",
            *(f"{r:>11}" for r in rates),
        )
    alike = np.einsum("ick,jck->cij", rows[..., 5:], rows[..., 5:]) > float(threshold)
    for title, kind in (("ok", found & ~poor), ("low_quality", poor)):
        both = kind.T[:, :, None] & kind.T[:, None] & ~np.eye(len(rows), dtype=bool)
        print(f"FMR between two {title} photos, changed alike: {alike[both].mean():.2%}")
    print("group (people): no_face and low_quality, as it is, small, blurred and dark")
    for name, mask in groups.items():
        parts = (np.ix_(mask[chosen], c) for c in ([0], [1, 2, 3], [4, 5, 6], [7, 8, 9]))
        shares = (f"{(~found[p]).mean():5.1%} {poor[p].mean():5.1%}" for p in parts)
        print(f"{name:7}({mask[chosen].sum():3})", *shares, sep="  |  ")


if __name__ == "__main__":
    main(*sys.argv[1:])
