"""Synthetic inputs, and small ways of running and reading things."""

import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).parents[1]
# With the `prepared` fixture: 12 people and 72 images to train on, in 4 steps an epoch.
TINY = ("--batch_size=16", "--scale=16", "--embedding_size=16", "--validation_people=4", "--noxla")


def serving_library():
    """TensorFlow's C++ library, on which TF Serving is built. It may be another release's."""
    import tensorflow as tf

    own = Path(tf.__file__).with_name("libtensorflow_cc.so.2")
    return Path(os.environ.get("LFACE_SERVING_LIBRARY", own)).resolve()


def pattern(seed, size=(32, 32)):
    colours = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC)


def encoded(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def write_people(root, people=3, images=2, size=32, first=0):
    """Each person is a pattern of colours, and each of their images is it with noise."""
    for person in range(first, first + people):
        name = f"p{person:03d}"
        (root / name).mkdir(parents=True)
        base = np.asarray(pattern(person, (size, size)), float)
        for number in range(1, images + 1):
            noise = np.random.default_rng([person, number]).normal(0, 20, base.shape)
            image = Image.fromarray((base + noise).clip(0, 255).astype(np.uint8))
            image.save(root / name / f"{name}_{number:04d}.jpg")
    return root


def synthetic_faces(people=40, images=4, size=16, seed=0, noise=0.7):
    """Paths and embeddings. The first half of the people are crowded together."""
    generator = np.random.default_rng(seed)
    centres = np.random.default_rng(people).normal(size=(people, size))
    centres[: people // 2, 0] += 4
    vectors = np.repeat(centres, images, 0) + noise * generator.normal(size=(people * images, size))
    names = [f"p{person:03d}" for person in range(people)]
    return [f"{n}/{n}_{i + 1:04d}.jpg" for n in names for i in range(images)], vectors


def save_embeddings(path, paths, vectors):
    np.savez(path, paths=paths, embeddings=vectors)
    return path


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_metrics(folder):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return json.loads((folder / "metrics.json").read_text(), parse_constant=refuse)


def last_checkpoint(run):
    with np.load(max((run / "checkpoints").glob("step-*.npz"))) as arrays:
        return {name: arrays[name] for name in arrays if name != "progress"}


def start(*arguments, **environment):
    """A new Python process, with its output captured."""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, status=0):
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def python(*arguments, **environment):
    return finish(start(*arguments, **environment))


def visitors(count, most_photos, seed=0, noise=0.6, crowding=0):
    """Embeddings, people and features. Person n has `most_photos` less n % `most_photos` photos.

    Every tenth person is of a group that the features show, and that `crowding` packs closer.
    """
    generator = np.random.default_rng(seed)
    people = np.repeat(np.arange(count), most_photos - np.arange(count) % most_photos)
    embeddings, features = (
        generator.normal(size=(count, size))[people]
        + generator.normal(0, noise, (len(people), size))
        for size in (128, 16)
    )
    embeddings[people % 10 == 0, 0] += crowding
    features[people % 10 == 0, :4] += 4
    return embeddings, people, features
