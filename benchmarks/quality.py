"""What the quality gate stops, and whom it refuses.

python benchmarks/quality.py damage MODEL PHOTOS SUBSET.txt LANDMARKS THRESHOLD CACHE [PEOPLE]
python benchmarks/quality.py groups MODEL EMBEDDINGS.npz SUBSET.txt ATTRIBUTES GROUP,GROUP...
python benchmarks/quality.py accuracy MODEL EMBEDDINGS.npz PAIRS.txt

`damage` spoils one photo each of the first PEOPLE who have two, in every way of `damage.py`, and
keeps their crops and embeddings in the folder CACHE. The others take embeddings that no gate saw.
"""

import collections
import functools
import hashlib
import sys
from pathlib import Path

import numpy as np
from damage import DAMAGE, things
from PIL import Image

import lface_tf as lf
from lface_tf.faces import degradations, pixel_checks
from lface_tf.faces.crops import Crop, Cropper
from lface_tf.formats.attributes import read_attributes
from lface_tf.formats.embeddings import read_embeddings
from lface_tf.formats.image_lists import read_landmarks
from lface_tf.formats.protocols import read_pairs
from lface_tf.metrics.rates import cross_validate
from lface_tf.metrics.templates import unit
from lface_tf.models.quality_gate import ProbeEmbeddings, fit_gate

# The gate's own degradations that resemble each kind of damage. It has none like the others.
ALIKE = {
    "blur with noise": (degradations.blurred, degradations.noisy),
    "blocks": (degradations.blocky,),
    "heavy JPEG": (degradations.compressed,),
    "darkness": (degradations.dark, degradations.in_poor_light),
    "drawings": (degradations.drawing,),
    "16 px": (degradations.shrunk, degradations.from_a_poor_camera),
    "masks": (degradations.masked,),
    "sunglasses": (degradations.in_sunglasses,),
    "things": (degradations.clutter,),
}


def cached(file, make):
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(file, **make())
    return dict(np.load(file))


def crop(cropper, photos):
    """Whether each has a face, whether its pixels fall short in each way, and its crop."""
    found = list(cropper.crop_each(photos))
    faces = [face for face in found if isinstance(face, Crop)]
    return {
        "found": np.array([isinstance(face, Crop) for face in found]),
        "short": np.array(
            [[fault in face.defects for fault in pixel_checks.LEAST] for face in faces]
        ),
        "pixels": np.array([face.pixels for face in faces]),
    }


def crops_of(model, photos, subset, landmarks, cache, people):
    own = collections.defaultdict(list)
    for path in Path(subset).read_text().split():
        own[path.partition("/")[0]].append(path)
    pairs = [paths[:2] for paths in own.values() if len(paths) > 1][:people]
    firsts, seconds = (
        [Image.open(Path(photos, p)).copy() for p in one] for one in zip(*pairs, strict=True)
    )
    marks = read_landmarks(Path(landmarks), [second for _, second in pairs])
    finder = Cropper(112, "detect", model.detector)
    sources = {kind: (finder, map(spoil, seconds, marks)) for kind, spoil in DAMAGE.items()}
    # A detector finds few faces in these, so they go in as if it had found them all.
    sources |= {"enrolled": (finder, firsts), "things": (Cropper(112), things(people))}
    return {
        kind: cached(cache / f"{kind}.npz", functools.partial(crop, *source))
        for kind, source in sources.items()
    }


def embed(model, crops):
    """Zeros where no face was found."""
    embeddings = np.zeros((len(crops["found"]), model.info.embedding_size), np.float32)
    if crops["found"].any():
        embeddings[crops["found"]] = model.embed(crops["pixels"])
    return {"embeddings": embeddings}


def embed_once(model, cache, pixels):
    file = cache / model.info.fingerprint / f"{hashlib.sha256(pixels).hexdigest()[:16]}.npz"
    return cached(file, lambda: {"embeddings": model.embed(pixels)})["embeddings"]


def passes(crops, embeddings, gate=None):
    """With no `gate`, by the pixels alone."""
    faults = [np.compress(short, list(pixel_checks.LEAST)).tolist() for short in crops["short"]]
    if gate:
        faults = gate.faults(embeddings[crops["found"]], faults)
    passed = crops["found"].copy()
    passed[crops["found"]] = [not own for own in faults]
    return passed


def damage(model, photos, subset, landmarks, threshold, cache, people=100):
    cache, threshold = Path(cache), float(threshold)
    crops = crops_of(model, photos, subset, landmarks, cache, int(people))
    files = {kind: cache / model.info.fingerprint / f"{kind}.npz" for kind in crops}
    embedded = {
        kind: cached(files[kind], functools.partial(embed, model, own))["embeddings"]
        for kind, own in crops.items()
    }
    probes = ProbeEmbeddings.of(functools.partial(embed_once, model, cache), model.info.image_size)
    gate, enrolled = fit_gate(probes), embedded.pop("enrolled")
    print("Strangers who both pass and match: by pixels alone, gated, and with that kind left out.")
    print("Then the photos refused, and the people not recognised: by pixels alone, and gated.")
    for kind, embeddings in embedded.items():
        unaware = fit_gate(probes.without(ALIKE.get(kind, ())))
        passed = [passes(crops[kind], embeddings, one) for one in (None, gate, unaware)]
        strangers = np.triu_indices(len(embeddings), 1)
        matched = embeddings @ embeddings.T > threshold
        recognised = (embeddings * enrolled).sum(axis=1) > threshold
        print(
            f"{kind:16}",
            *(f"{(matched & np.outer(ok, ok))[strangers].mean():7.2%}" for ok in passed),
            *(f"{1 - ok.mean():7.0%}" for ok in passed[:2]),
            *(f"{1 - (ok & recognised).mean():7.0%}" for ok in passed[:2]),
        )


def refusals(model, embeddings):
    faults = model.gate.faults(unit(embeddings), [()] * len(embeddings))
    return np.array([bool(own) for own in faults])


def groups(model, embeddings, subset, attributes, names):
    """The intervals resample the top folders: people, or families."""
    faces = read_embeddings(Path(embeddings)).only(Path(subset).read_text().split())
    refused = refusals(model, faces.vectors)
    folders = np.unique([path.partition("/")[0] for path in faces.paths], return_inverse=True)[1]
    masks = read_attributes(Path(attributes), faces.paths, names.split(",")).groups
    for name, mask in {"Everyone": np.ones(len(refused), bool), **masks}.items():
        counts = np.array([np.bincount(folders, rows) for rows in (refused & mask, mask)])
        counts = counts[:, counts[1] > 0]
        people = counts.shape[1]
        drawn = counts[:, np.random.default_rng(0).integers(people, size=(2000, people))].sum(2)
        low, high = np.quantile(drawn[0] / drawn[1], [0.025, 0.975])
        high = high or 3 / people  # The rule of three, where none was refused.
        print(f"{name:16} {mask.sum():6,} {refused[mask].mean():.2%} ({low:.2%} to {high:.2%})")


def accuracy(model, embeddings, pairs):
    faces, pairs = read_embeddings(Path(embeddings)), read_pairs(Path(pairs))
    rows = {path: row for row, path in enumerate(faces.paths)}
    first, second = (
        np.array([rows[name] for name in side]) for side in (pairs.first, pairs.second)
    )
    refused, vectors = refusals(model, faces.vectors), unit(faces.vectors)
    scores, kept = (
        (vectors[first] * vectors[second]).sum(axis=1),
        ~refused[first] & ~refused[second],
    )
    print(f"{refused.sum()} of {len(refused):,} photos are refused, in {(~kept).sum()} pairs")
    for title, *own in (
        ("no gate", scores, pairs.same, pairs.folds),
        ("their pairs left out", scores[kept], pairs.same[kept], pairs.folds[kept]),
        ("their pairs as no match", np.where(kept, scores, -1), pairs.same, pairs.folds),
    ):
        print(f"{title}: {cross_validate(*own).mean():.2%}")


if __name__ == "__main__":
    command = {"damage": damage, "groups": groups, "accuracy": accuracy}[sys.argv[1]]
    command(lf.load_model(sys.argv[2]), *sys.argv[3:])
