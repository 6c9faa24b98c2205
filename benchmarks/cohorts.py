"""Prints the tables of docs/results/cohorts.md: python benchmarks/cohorts.py TABLE LISTS MODEL...

LISTS holds what audit_lists.py and family_lists.py write. A MODEL is NAME=FILE, with a file from
`lface embed`. FILE+OTHER takes the features from OTHER, and FILE+ uses none. Calibrations come
from `lf.calibrate`. True rates are counted here.

    hold      thresholds for look-alikes on LFW, both ways round, against a tenth of the target
    sizes     the worst of eight groups with no optional flag, from 100 people to the whole cohort
    families  each method and threshold on the family photos
"""

import dataclasses
import itertools
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np

import lface_tf as lf
from lface_tf.calibration.formulas import CohortSample
from lface_tf.calibration.templates import unit
from lface_tf.calibration.threshold import find_looks
from lface_tf.formats.attributes import read_attributes
from lface_tf.formats.embeddings import read_embeddings, write_embeddings
from lface_tf.metrics.lookalikes import draw

FMR, SIZEABLE = 1e-3, 100
GROUPS = ("Male", "Female", "Asian", "White", "Black", "Youth", "Middle Aged", "Senior")
WORK = tempfile.TemporaryDirectory()


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(columns):
    row(*columns.split("|"))
    row(*["---"] * len(columns.split("|")))


def read(files, listed=None):
    first, plus, second = files.partition("+")
    faces = read_embeddings(Path(first))
    wanted = set(listed.read_text().split() if listed else faces.paths)
    faces = faces.only(sorted(wanted.intersection(faces.paths)))
    if plus:
        features = read_embeddings(Path(second)).only(faces.paths).features if second else None
        faces = dataclasses.replace(faces, features=features)
    return faces


def owners(faces, up=1):
    """Each photo's person, or with `up=2` its family."""
    return np.unique([path.rsplit("/", up)[0] for path in faces.paths], return_inverse=True)[1]


def of_people(faces, chosen):
    return faces.only(list(itertools.compress(faces.paths, np.isin(owners(faces), chosen))))


def some_people(faces, count, seed):
    return of_people(faces, np.random.default_rng(seed).permutation(owners(faces)[-1] + 1)[:count])


def stored(faces):
    write_embeddings(path := Path(WORK.name, "faces.npz"), faces)
    return path


def calibrate(faces, **settings):
    if faces.paths[0].count("/") == 2:
        settings["person_depth"] = 2
    output = Path(WORK.name, "c.npz")
    return lf.calibrate(embeddings=stored(faces), output=output, overwrite=True, **settings)


class Scored:
    """Some faces' genuine scores, and their highest impostor pairs. `apart` says who those are."""

    def __init__(self, faces, calibration, apart=None):
        people = owners(faces)
        self.apart = people if apart is None else apart
        vectors, offsets = calibration.templates(faces.vectors, faces.features)
        vectors, halves = vectors.astype("f4"), offsets.astype("f4") / 2
        lowest, pairs, genuine = calibration.threshold_at(5 * FMR, "everyone"), [], []
        for start in range(0, len(people), 500):
            rows = slice(start, start + 500)
            scores = vectors[rows] @ vectors[start:].T - halves[rows, None] - halves[start:]
            genuine.append(scores[np.triu(people[rows, None] == people[start:], 1)])
            a, b = np.nonzero((scores > lowest) & (self.apart[rows, None] < self.apart[start:]))
            pairs.append((scores[a, b], a + start, b + start))
        scores, a, b = map(np.concatenate, zip(*pairs, strict=True))
        order = np.argsort(-scores)
        self.scores, self.a, self.b = scores[order], a[order], b[order]
        self.genuine, self.everyone = np.concatenate(genuine), np.ones(len(people), bool)

    def pairs(self, group):
        return (group.sum() ** 2 - np.sum(np.bincount(self.apart[group]) ** 2)) / 2

    def over(self, group, threshold):
        """The group's FMR, over the target."""
        above = slice(np.count_nonzero(self.scores > threshold))
        return np.sum(group[self.a[above]] & group[self.b[above]]) / self.pairs(group) / FMR

    def worst(self, groups, threshold):
        return max(self.over(group, threshold) for group in groups)

    def threshold(self, group):
        own = np.append(self.scores[group[self.a] & group[self.b]], self.scores[-1])
        return own[min(int(FMR * self.pairs(group)), len(own) - 1)]

    def fnmr(self, threshold):
        return f"{np.mean(self.genuine <= threshold):.2%}"


def halves(lists, files):
    return [read(files, lists / f"audit_{half}.txt") for half in ("cohort", "test")]


def attributes(lists, faces, names=()):
    return read_attributes(lists / "attributes_26.csv", faces.paths, names).groups.values()


def sizeable(groups, faces):
    people = owners(faces)
    return [group for group in groups if len(np.unique(people[group])) >= SIZEABLE]


def neighbourhoods(faces):
    looks = find_looks(CohortSample(unit(faces.vectors), owners(faces), faces.features))
    return draw(looks.vectors, np.random.default_rng(1))


def chosen(calibration):
    return calibration.summary()["method"].get("chosen", calibration.name)


def hold(lists, models):
    heading(
        "Model|Cohort|Method|Worst attribute|Worst two at once|FNMR|A tenth: worst attribute"
        "|A tenth: FNMR|Safe FNMR, with labels"
    )
    for name, files in models:
        both = halves(lists, files)
        for way, (cohort, test) in (("cohort", both), ("test", both[::-1])):
            groups = sizeable(attributes(lists, test), test)
            crossed = sizeable([a & b for a, b in itertools.combinations(groups, 2)], test)
            for method in ("none", "auto"):
                fitted = calibrate(cohort, method=method, threshold_for="lookalikes")
                scored, own = Scored(test, fitted), fitted.threshold
                tenth = fitted.threshold_at(FMR / 10, "everyone")
                row(
                    name, way, chosen(fitted), f"{scored.worst(groups, own):.2f}",
                    f"{scored.worst(crossed, own):.2f}", scored.fnmr(own),
                    f"{scored.worst(groups, tenth):.2f}", scored.fnmr(tenth),
                    scored.fnmr(max(map(scored.threshold, groups))),
                )  # fmt: skip


def sizes(lists, models):
    heading("Model|People|Worst group, in each draw|FNMR|With no margin: worst group|FNMR")
    for name, files in models:
        cohort, test = halves(lists, files)
        groups = attributes(lists, test, GROUPS)
        for size, draws in ((100, 5), (300, 5), (1000, 3), (len(set(owners(cohort))), 1)):
            cells = []
            for seed in range(draws):
                fitted = calibrate(some_people(cohort, size, seed))
                scored, own = Scored(test, fitted), []
                for threshold in (fitted.threshold, fitted.threshold - fitted.margin):
                    own += [f"{scored.worst(groups, threshold):.2f}", scored.fnmr(threshold)]
                cells.append(own)
            row(name, size, *map(", ".join, zip(*cells, strict=True)))


def families(lists, models):
    """Impostors are people of different families. The shared threshold is set on the test."""
    heading("Model|Method|Threshold|African|Asian|Caucasian|Look-alikes|FNMR")
    races = dict(line.split(",") for line in (lists / "family_races.csv").read_text().split())
    for name, files in models:
        cohort, test = (read(files, lists / f"family_{half}.txt") for half in ("cohort", "test"))
        labels, alike = np.array([races[path] for path in test.paths]), neighbourhoods(test)
        groups = [labels == race for race in ("African", "Asian", "Caucasian")]
        for method in ("none", "auto", "isolation", "appearance"):
            whom = "lookalikes" if method in ("none", "auto") else "everyone"
            fitted = calibrate(cohort, method=method, threshold_for=whom)
            scored = Scored(test, fitted, owners(test, up=2))
            needed = np.percentile([scored.threshold(own) for own in alike], 95)
            thresholds = {
                "shared": scored.threshold(scored.everyone),
                "safe, with labels": max(needed, *map(scored.threshold, groups)),
                "a tenth": fitted.threshold_at(FMR / 10, "everyone"),
                whom: fitted.threshold,
            }
            for kind, threshold in thresholds.items():
                rates = [scored.over(group, threshold) for group in groups]
                rates.append(np.percentile([scored.over(own, threshold) for own in alike], 95))
                cells = (f"{rate:.1f}" for rate in rates)
                row(name, f"{method}: {chosen(fitted)}", kind, *cells, scored.fnmr(threshold))


TABLES = {own.__name__: own for own in (hold, sizes, families)}

if __name__ == "__main__":
    if len(sys.argv) < 4 or sys.argv[1] not in TABLES:
        sys.exit(__doc__)
    logging.getLogger("lface_tf").setLevel(logging.ERROR)
    TABLES[sys.argv[1]](Path(sys.argv[2]), [model.split("=", 1) for model in sys.argv[3:]])
