"""A gallery's real FPIR at each size, and its speed.

python benchmarks/gallery.py rates MODEL EMBEDDINGS.npz SUBSET.txt [CALIBRATION.npz]
python benchmarks/gallery.py names MODEL EMBEDDINGS.npz SUBSET.txt
python benchmarks/gallery.py speed [TEMPLATES ...]
python benchmarks/gallery.py wait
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


def seconds(work, *arguments, clock=time.process_time):
    start = clock()
    work(*arguments)
    return clock() - start


INFO = ModelInfo(EmbedderSpec("onnx", 16, 128), "projection", "", quality_gate=False)
STAND_IN = lf.LoadedModel(INFO, Projection())
((NAME, PHOTOS),) = made_up_people(1).items()


def speed(scratch, *sizes):
    """In seconds of CPU."""
    probe = STAND_IN.embed_photos(PHOTOS[0]).templates
    for size in map(int, sizes or (10_000, 100_000)):
        path, people = scratch / f"{size}.db", made_up_people(size // 2)
        gallery, client = lf.Gallery(path, STAND_IN), lf.Gallery(path)
        print(f"{size:,} templates\n  enroll_all: {seconds(gallery.enroll_all, people):.2f} s")
        print(f"  the first search: {seconds(client.search, probe):.2f} s")
        searches = [seconds(client.search, probe) for _ in range(50)]
        print(f"  a later search: {1e3 * np.median(searches):.2f} ms")
        print(f"  one more person: {seconds(gallery.enroll, NAME, PHOTOS):.2f} s")
        print(f"  erasing one: {seconds(gallery.unenroll, NAME):.2f} s")


def wait(scratch):
    """How long `identify` takes while another thread enrols 8,000 people."""
    gallery, waits = lf.Gallery(scratch / "desk.db", STAND_IN), []
    gallery.enroll(NAME, PHOTOS)
    writer = threading.Thread(target=gallery.enroll_all, args=[made_up_people(8000)])
    writer.start()
    while writer.is_alive():
        waits.append(seconds(gallery.identify, PHOTOS[0], clock=time.perf_counter))
        time.sleep(0.05)
    print(f"{1e3 * np.median(waits):.0f} ms, and at most {1e3 * max(waits):.0f}, in {len(waits)}")


if __name__ == "__main__":
    logging.disable()
    command, *arguments = sys.argv[1:]
    if command in ("speed", "wait"):
        with tempfile.TemporaryDirectory() as folder:
            {"speed": speed, "wait": wait}[command](Path(folder), *arguments)
    else:
        {"rates": rates, "names": names}[command](*read_faces(*arguments))
