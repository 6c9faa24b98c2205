"""A gallery's real FPIR at each size, and its speed.

python benchmarks/gallery.py rates MODEL EMBEDDINGS.npz SUBSET.txt [CALIBRATION.npz]
python benchmarks/gallery.py names MODEL EMBEDDINGS.npz SUBSET.txt
python benchmarks/gallery.py group MODEL EMBEDDINGS.npz SUBSET.txt COHORT.txt GROUP.txt
python benchmarks/gallery.py mixed MODEL EMBEDDINGS.npz SUBSET.txt GROUP.txt [CALIBRATION.npz]
python benchmarks/gallery.py speed [TEMPLATES ...]
python benchmarks/gallery.py wait
"""

import contextlib
import dataclasses
import logging
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import lface_tf as lf
from lface_tf.calibration.templates import unit
from lface_tf.formats.embeddings import read_embeddings
from lface_tf.gallery.enrolling import Applicant, judge
from lface_tf.gallery.index import Index
from lface_tf.gallery.threshold import Evidence, find_limits
from lface_tf.models.record import ModelInfo

FPIR = 0.01


def listed(path):
    return Path(path).read_text().split()


def read_people(embeddings, subset):
    """The faces, and each one's person."""
    faces = read_embeddings(Path(embeddings)).only(listed(subset))
    folders = [path.rpartition("/")[0] for path in faces.paths]
    return faces, np.unique(folders, return_inverse=True)[1]


def read_faces(model, embeddings, subset, calibration=""):
    """The model's evidence, the templates, and each one's person."""
    model = lf.load_model(model).with_settings(calibration)
    faces, people = read_people(embeddings, subset)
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


def first_photos(people, chosen, count):
    return np.concatenate([np.flatnonzero(people == person)[:count] for person in chosen])


def error_rates(evidence, templates, people, enrolled, in_group):
    """The FPIR of all strangers and of the group's, and the FNIR of members' other photos."""
    index = Index().extended(list(map(str, people[enrolled])), templates.take(enrolled))
    scores, member = index.scores(templates), np.isin(people, people[enrolled])
    above = scores.max(axis=1) > find_limits(index, FPIR, evidence).threshold
    named = above & (people[enrolled][scores.argmax(axis=1)] == people)
    stranger = ~member
    member[enrolled] = False
    return above[stranger].mean(), above[stranger & in_group].mean(), 1 - named[member].mean()


def group(model, embeddings, subset, cohort, group_list):
    """One group's FPIR in random galleries, under each way in which a user might calibrate."""
    model, generator = lf.load_model(model), np.random.default_rng(0)
    test, others = read_people(embeddings, subset), read_people(embeddings, cohort)
    faces, people = test
    in_group, bundled = np.isin(faces.paths, listed(group_list)), Evidence.of(model).bundled

    def draw(among, count):
        return generator.permutation(among.max() + 1)[:count]

    def deciding(calibrated):
        return Evidence.of(calibrated, bundled), calibrated.templates(faces.vectors, faces.features)

    def calibrated(source, ids, rows=slice(None), **settings):
        vectors, features = source.vectors[rows], source.features[rows]
        fitted = lf.Calibration.fit(vectors, ids[rows], features=features, **settings)
        return deciding(model.with_settings(fitted))

    def show(title, size, photos, found):
        everyone, own, fnir = np.mean(found, axis=0)
        figures = everyone, own, np.quantile(np.array(found)[:, 1], 0.9), fnir
        print(f"{title:24}{size:7}{photos:7}{len(found):10}", *(f"{x:10.2%}" for x in figures))

    def measure(title, ways, galleries):
        for size, photos in ((30, 1), (30, 3), (300, 1), (300, 3)):
            found = [
                error_rates(
                    *way, people, first_photos(people, draw(people, size), photos), in_group
                )
                for way in ways
                for _ in range(galleries // len(ways))
            ]
            show(title, size, photos, found)

    print(f"{'calibration':24} people photos galleries       FPIR    group's   its 90th       FNIR")
    measure("default", [calibrated(*others)], 200)
    measure("uncalibrated", [deciding(model)], 100)
    measure("for everyone", [calibrated(*others, threshold_for="everyone")], 100)
    measure("isolation", [calibrated(*others, method="isolation")], 100)
    for size in (100, 300):
        cohorts = [np.isin(others[1], draw(others[1], size)) for _ in range(20)]
        measure(f"cohort of {size}", [calibrated(*others, rows) for rows in cohorts], 100)
    for size in (100, 300):
        found = {"members": [], "members, for everyone": []}
        for _ in range(20):
            rows = first_photos(people, draw(people, size), 2)
            evidence, templates = calibrated(*test, rows)
            for own, headroom in zip(found.values(), (evidence.headroom, 0), strict=True):
                way = dataclasses.replace(evidence, headroom=headroom), templates
                own.append(error_rates(*way, people, rows, in_group))
        for title, own in found.items():
            show(title, size, 2, own)


def mixed(model, embeddings, subset, group_list, calibration=""):
    """What enrolling makes of one person's photos, of two people's, and of a second name."""
    evidence, templates, people = read_faces(model, embeddings, subset, calibration)
    in_group = np.isin(read_people(embeddings, subset)[0].paths, listed(group_list))
    own = [np.flatnonzero(people == person) for person in np.unique(people)]
    generator = np.random.default_rng(0)

    def gallery_of(chosen):
        rows = first_photos(people, chosen, 2)
        index = Index().extended(list(map(str, people[rows])), templates.take(rows))
        return index, find_limits(index, FPIR, evidence)

    def kept(rows, index, limits):
        applicant = Applicant("new", ["photo"] * len(rows), {}, templates.take(np.array(rows)))
        left_out = range(len(rows))
        with contextlib.suppress(lf.LfaceError):
            left_out = judge([applicant], index, limits, False)[0][0].left_out
        return np.array([place not in left_out for place in range(len(rows))])

    order = generator.permutation(len(own))
    empty = Index(), gallery_of(order[:300])[1]
    for count in (2, 3, 4):
        found = np.array([kept(rows[:count], *empty) for rows in own if len(rows) >= count])
        print(
            f"{count} photos of one person: {1 - found.any(axis=1).mean():.1%} of {len(found)} "
            f"sets refused, {1 - found.mean():.1%} of photos left out"
        )
    for title, pool in (("anyone", own), ("the group", [rows[in_group[rows]] for rows in own])):
        for count in (1, 2):
            sets = [rows[:count] for rows in pool if len(rows) >= count]
            pairs = (generator.choice(len(sets), 2, replace=False) for _ in range(2000))
            found = [kept([*sets[a], *sets[b]], *empty) for a, b in pairs]
            both = np.reshape(found, (-1, 2, count)).any(axis=2).all(axis=1).mean()
            print(f"{count} photos each of two people, from {title}: both kept in {both:.1%}")
    full = gallery_of(order[:300])
    again = [not kept(own[p][2:3], *full).any() for p in order[:300] if len(own[p]) > 2]
    new = [not kept(own[person][:1], *full).any() for person in order[300:]]
    print(
        f"With 300 enrolled, refused as a second name: {np.mean(again):.1%} of {len(again)} "
        f"members, and {np.mean(new):.1%} of {len(new)} newcomers"
    )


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


INFO = ModelInfo("onnx", 16, 128, fingerprint="projection", quality_gate=False)
STAND_IN = lf.LoadedModel(INFO, Projection())
((NAME, PHOTOS),) = made_up_people(1).items()


def speed(scratch, *sizes):
    """In seconds of CPU."""
    probe = STAND_IN.embed_photos(PHOTOS[0]).templates
    for size in map(int, sizes or (10_000, 100_000)):
        path, people = scratch / f"{size}.db", made_up_people(size // 2)
        gallery, client = (lf.Gallery(path, own, uncalibrated=True) for own in (STAND_IN, None))
        print(f"{size:,} templates\n  enroll_all: {seconds(gallery.enroll_all, people):.2f} s")
        print(f"  the first search: {seconds(client.search, probe):.2f} s")
        searches = [seconds(client.search, probe) for _ in range(50)]
        print(f"  a later search: {1e3 * np.median(searches):.2f} ms")
        print(f"  one more person: {seconds(gallery.enroll, NAME, PHOTOS):.2f} s")
        print(f"  erasing one: {seconds(gallery.unenroll, NAME):.2f} s")


def wait(scratch):
    """How long `identify` takes while another thread enrols 8,000 people."""
    gallery, waits = lf.Gallery(scratch / "desk.db", STAND_IN, uncalibrated=True), []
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
    elif command in ("group", "mixed"):
        {"group": group, "mixed": mixed}[command](*arguments)
    else:
        {"rates": rates, "names": names}[command](*read_faces(*arguments))
