"""A gallery's real FPIR at each size, and the speed of its search.

python benchmarks/gallery.py rates EMBEDDINGS.npz SUBSET.txt [CALIBRATION.npz]
python benchmarks/gallery.py speed MODEL
"""

import logging
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import lface_tf as lf
from lface_tf.formats.embeddings import read_embeddings
from lface_tf.gallery.index import Index
from lface_tf.gallery.store import Store
from lface_tf.gallery.threshold import find_limits
from lface_tf.metrics.templates import Templates

FPIR = 0.01


def rates(embeddings, subset, calibration=None):
    """Random galleries with each person's first photo. Everyone else is a stranger."""
    faces = read_embeddings(Path(embeddings)).only(Path(subset).read_text().split())
    calibration = lf.Calibration.load(calibration) if calibration else None
    templates = Templates.of(faces.vectors)
    if calibration:
        templates = calibration.templates(faces.vectors, faces.features)
    folders = [path.partition("/")[0] for path in faces.paths]
    _, firsts, people = np.unique(folders, return_index=True, return_inverse=True)
    generator = np.random.default_rng(0)
    print("people  mean FPIR  90th percentile  FNIR")
    for size in (3, 6, 10, 30, 100, 300, 1000):
        admitted, missed = [], []
        for _ in range(100 if size <= 100 else 10):
            chosen, index = generator.permutation(len(firsts))[:size], Index()
            index.extend(chosen.tolist(), templates.take(firsts[chosen]))
            scores, member = index.scores(templates), np.isin(people, chosen)
            above = scores.max(axis=1) > find_limits(index, FPIR, calibration).threshold
            admitted.append(above[~member].mean())
            member[firsts] = False
            missed.append(~(above & (chosen[scores.argmax(axis=1)] == people))[member])
        figures = np.mean(admitted), np.quantile(admitted, 0.9), np.concatenate(missed).mean()
        print(f"{size:6}", *(f"{figure:10.2%}" for figure in figures))


def speed(folder, people=100_000):
    logging.disable()
    model, generator = lf.load_model(folder), np.random.default_rng(0)
    rows = Templates.of(generator.normal(size=(people, model.info.spec.embedding_size)))
    with tempfile.TemporaryDirectory() as scratch:
        store = Store(Path(scratch, "desk.db"), (model.info.fingerprint, ""))
        with store.transaction():
            for row in range(people):
                store.add(str(row), rows.take(slice(row, row + 1)))
        start, probe = time.perf_counter(), rows.take(slice(1))
        with lf.Gallery(store.path, model) as gallery:
            gallery.search(probe)
            print(f"Loading {people:,} people: {time.perf_counter() - start:.1f} s")
            matrix, times = rows.vectors.astype("f4"), {"search": [], "bare product": []}
            works = (lambda: gallery.search(probe), lambda: matrix @ matrix[0])
            for _ in range(20):
                for taken, work in zip(times.values(), works, strict=True):
                    for _ in range(10):
                        start = time.perf_counter()
                        work()
                        taken.append(time.perf_counter() - start)
            print(*(f"{name}: {1e3 * np.median(taken):.2f} ms" for name, taken in times.items()))
            start = time.perf_counter()
            gallery.unenroll("7")
            print(f"Erasing one: {time.perf_counter() - start:.1f} s")
        store.close()


if __name__ == "__main__":
    {"rates": rates, "speed": speed}[sys.argv[1]](*sys.argv[2:])
