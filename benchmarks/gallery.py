"""Measures a gallery's real FPIR, what enrolling refuses, and its speed.

    python benchmarks/gallery.py toddlers MODEL EMBEDDINGS.npz LISTS
    python benchmarks/gallery.py mixed MODEL EMBEDDINGS.npz LISTS [CALIBRATION.npz]
    python benchmarks/gallery.py speed [TEMPLATES ...]

The embeddings are those of the family photos, and LISTS is as for `cohorts.py toddlers`.
"""

import contextlib
import itertools
import logging
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from cohorts import found_group, owners, read

import lface_tf as lf
from lface_tf.gallery.enrolling import Applicant, judge
from lface_tf.gallery.index import Index
from lface_tf.gallery.threshold import ImpostorScores, find_thresholds
from lface_tf.metrics.templates import unit
from lface_tf.models.record import ModelInfo

FPIR = 0.01


def read_half(embeddings, lists, half):
    """Returns the faces of the test or of the cohort, and each one's person."""
    faces = read(embeddings, Path(lists, f"family_{half}.txt"))
    return faces, owners(faces)


def first_photos(people, chosen, count):
    return np.concatenate([np.flatnonzero(people == person)[:count] for person in chosen])


def error_rates(impostors, templates, people, enrolled, in_group):
    """The FPIR of all strangers and of the group's, and the FNIR of members' other photos."""
    index = Index().extended(list(map(str, people[enrolled])), templates.take(enrolled))
    scores, member = index.scores(templates), np.isin(people, people[enrolled])
    above = scores.max(axis=1) > find_thresholds(index, FPIR, impostors).threshold
    named = above & (people[enrolled][scores.argmax(axis=1)] == people)
    stranger = ~member
    member[enrolled] = False
    return above[stranger].mean(), above[stranger & in_group].mean(), 1 - named[member].mean()


def toddlers(model, embeddings, lists):
    """The toddlers' FPIR in random galleries, under each way in which a user might calibrate."""
    model, generator = lf.load_model(model), np.random.default_rng(0)
    test, others = (read_half(embeddings, lists, half) for half in ("test", "cohort"))
    faces, people = test
    in_group = found_group(Path(lists, "found_groups.csv"), faces)
    bundled = ImpostorScores.of(model).bundled

    def draw(among, count):
        return generator.permutation(among.max() + 1)[:count]

    def deciding(calibrated):
        return ImpostorScores.of(calibrated, bundled), calibrated.templates(
            faces.vectors, faces.features
        )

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

    print(f"{'calibration':24} people photos galleries       FPIR  toddlers' their 90th       FNIR")
    measure("default", [calibrated(*others)], 200)
    measure("uncalibrated", [deciding(model)], 100)
    measure("for everyone", [calibrated(*others, threshold_for="everyone")], 100)
    for size, whom in itertools.product((100, 300), ("lookalikes", "everyone")):
        found = []
        for _ in range(20):
            rows = first_photos(people, draw(people, size), 2)
            way = calibrated(*test, rows, threshold_for=whom)
            found.append(error_rates(*way, people, rows, in_group))
        show(f"members, for {whom}", size, 2, found)


def mixed(model, embeddings, lists, calibration=""):
    """What enrolling makes of one person's photos, of two people's, and of a second name."""
    model = lf.load_model(model).with_settings(calibration)
    faces, people = read_half(embeddings, lists, "test")
    impostors, templates = ImpostorScores.of(model), model.templates(faces.vectors, faces.features)
    in_group = found_group(Path(lists, "found_groups.csv"), faces)
    own = [np.flatnonzero(people == person) for person in np.unique(people)]
    generator = np.random.default_rng(0)

    def gallery_of(chosen):
        rows = first_photos(people, chosen, 2)
        index = Index().extended(list(map(str, people[rows])), templates.take(rows))
        return index, find_thresholds(index, FPIR, impostors)

    def kept(rows, index, thresholds):
        applicant = Applicant("new", ["photo"] * len(rows), {}, templates.take(np.array(rows)))
        left_out = range(len(rows))
        with contextlib.suppress(lf.LfaceError):
            left_out = judge([applicant], index, thresholds, False)[0][0].left_out
        return np.array([place not in left_out for place in range(len(rows))])

    order = generator.permutation(len(own))
    empty = Index(), gallery_of(order[:300])[1]
    for count in (2, 3, 4):
        found = np.array([kept(rows[:count], *empty) for rows in own if len(rows) >= count])
        print(
            f"{count} photos of one person: {1 - found.any(axis=1).mean():.1%} of {len(found)} "
            f"sets refused, {1 - found.mean():.1%} of photos left out"
        )
    for title, pool in (("anyone", own), ("toddlers", [rows[in_group[rows]] for rows in own])):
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


def seconds(work, *arguments):
    start = time.process_time()
    work(*arguments)
    return time.process_time() - start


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


if __name__ == "__main__":
    logging.disable()
    command, *arguments = sys.argv[1:]
    if command == "speed":
        with tempfile.TemporaryDirectory() as folder:
            speed(Path(folder), *arguments)
    else:
        {"toddlers": toddlers, "mixed": mixed}[command](*arguments)
