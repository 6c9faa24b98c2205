"""A gallery's real FPIR at each size, and its speed.

python benchmarks/gallery.py rates MODEL EMBEDDINGS.npz SUBSET.txt [CALIBRATION.npz]
python benchmarks/gallery.py names MODEL EMBEDDINGS.npz SUBSET.txt
python benchmarks/gallery.py speed [TEMPLATES ...]
"""

import logging
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import lface_tf as lf
from lface_tf.formats.embeddings import read_embeddings
from lface_tf.gallery.enrolling import Applicant, judge
from lface_tf.gallery.evidence import Evidence
from lface_tf.gallery.index import Index
from lface_tf.gallery.threshold import find_limits
from lface_tf.metrics.templates import unit
from lface_tf.recognition.metadata import ModelInfo
from lface_tf.runs.spec import EmbedderSpec

FPIR = 0.01


def read_faces(model, embeddings, subset, calibration=""):
    """The model's evidence, the templates, and each one's person."""
    model = lf.load_model(model).with_settings(calibration)
    faces = read_embeddings(Path(embeddings)).only(Path(subset).read_text().split())
    people = np.unique([path.partition("/")[0] for path in faces.paths], return_inverse=True)[1]
    return Evidence.of(model), model.templates(faces.vectors, faces.features), people


def rates(evidence, templates, people):
    """Random galleries with each person's first photo. Everyone else is a stranger."""
    firsts, generator = np.unique(people, return_index=True)[1], np.random.default_rng(0)
    print("people  mean FPIR  90th percentile  FNIR")
    for size in (1, 3, 10, 30, 100, 300, 1000):
        admitted, missed = [], []
        for _ in range(100 if size <= 100 else 10):
            chosen = generator.permutation(len(firsts))[:size]
            index = Index().extended(list(map(str, chosen)), templates.take(firsts[chosen]))
            scores, member = index.scores(templates), np.isin(people, chosen)
            above = scores.max(axis=1) > find_limits(index, FPIR, evidence).threshold
            admitted.append(above[~member].mean())
            member[firsts] = False
            missed.append(~(above & (chosen[scores.argmax(axis=1)] == people))[member])
        figures = np.mean(admitted), np.quantile(admitted, 0.9), np.concatenate(missed).mean()
        print(f"{size:6}", *(f"{figure:10.2%}" for figure in figures))


def names(evidence, templates, people):
    """A third photo under a name that has two: the person's own, and then another person's."""
    own = [np.flatnonzero(people == person) for person in np.flatnonzero(np.bincount(people) > 2)]
    labels = [str(person) for person in range(len(own))]
    held = np.concatenate([rows[:2] for rows in own])
    index = Index().extended(np.repeat(labels, 2).tolist(), templates.take(held))
    limits = find_limits(index, FPIR, evidence)
    for title, shift in (("own", 0), ("another's", 1)):
        photos = [templates.take(own[person - shift][2:3]) for person in range(len(own))]
        applicants = [
            Applicant(name, ["photo"], {}, one) for name, one in zip(labels, photos, strict=True)
        ]
        applicants.append(Applicant("new", ["photo"], {}, photos[0]))  # So that someone is left.
        refused = sum(bool(one.left_out) for one in judge(applicants, index, limits, False)[0])
        print(f"{title}: {refused} of {len(own)} refused")


class Projection:
    """A stand-in for a network, which costs next to nothing, so that the gallery's work shows."""

    weights = np.random.default_rng(0).normal(size=(16 * 16 * 3, 128)).astype("f4")

    def describe(self, pixels):
        return unit((pixels.reshape(len(pixels), -1) - np.float32(127.5)) @ self.weights), None


def made_up_people(count):
    """Two photos each."""
    generator = np.random.default_rng(count)
    faces = generator.integers(128, size=(count, 1, 16, 16, 3), dtype=np.uint8)
    faces = faces + generator.integers(128, size=(count, 2, 16, 16, 3), dtype=np.uint8)
    return {f"{count}-{person}": list(own) for person, own in enumerate(faces)}


def seconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def speed(*sizes):
    logging.disable()
    info = ModelInfo(EmbedderSpec("onnx", 16, 128), "projection", "", quality_gate=False)
    model = lf.LoadedModel(info, Projection())
    ((name, photos),) = made_up_people(1).items()
    probe = model.embed_photos(photos[0]).templates
    with tempfile.TemporaryDirectory() as scratch:
        for size in map(int, sizes or (10_000, 100_000)):
            path, people = Path(scratch, f"{size}.db"), made_up_people(size // 2)
            gallery, client = lf.Gallery(path, model), lf.Gallery(path)
            print(f"{size:,} templates\n  enroll_all: {seconds(gallery.enroll_all, people):.2f} s")
            print(f"  one more person: {seconds(gallery.enroll, name, photos):.2f} s")
            print(f"  the first search: {seconds(client.search, probe):.2f} s")
            searches = [seconds(client.search, probe) for _ in range(100)]
            print(f"  a later search: {1e3 * np.median(searches):.2f} ms")
            print(f"  erasing one: {seconds(gallery.unenroll, name):.2f} s")
        gallery, waits = lf.Gallery(Path(scratch, "busy.db"), model), []
        gallery.enroll(name, photos)
        writer = threading.Thread(target=gallery.enroll_all, args=[made_up_people(8000)])
        writer.start()
        while writer.is_alive():
            waits.append(seconds(gallery.identify, photos[0]))
            time.sleep(0.02)
        print(
            f"identify while 8,000 people are enrolled: {1e3 * np.median(waits):.0f} ms, and at "
            f"most {1e3 * max(waits):.0f} ms"
        )


if __name__ == "__main__":
    if sys.argv[1] == "speed":
        speed(*sys.argv[2:])
    else:
        {"rates": rates, "names": names}[sys.argv[1]](*read_faces(*sys.argv[2:]))
