"""Measures calibrations on real faces: python benchmarks/cohorts.py TABLE LISTS MODEL...

LISTS holds what audit_lists.py and family_lists.py write. A MODEL is NAME=FILE, with a file from
`lface embed`. FILE+OTHER takes the features from OTHER, and FILE+ uses none. The calibrations come
from `lf.calibrate`, and their true rates are counted here. An FMR is a multiple of the target.

    groups    the worst of LFW's eight groups, and the ninth, before and after calibration
    peers     the worst of the eight groups under published methods, and with labels
    sizes     the worst of the eight groups at the default threshold, by the size of the cohort
    toddlers  the same for the small children in the family photos

`toddlers` reads LISTS/found_groups.csv. The audit of the family photos finds that group:

    lface evaluate --model=models/y1 --images=family --subset=LISTS/family_test.txt \\
        --person_depth=2 --show_names --output=runs/family
"""

import csv
import dataclasses
import itertools
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np

import lface_tf as lf
from lface_tf.calibration.fitting import find_looks
from lface_tf.calibration.formulas import CohortSample
from lface_tf.formats.attributes import read_attributes
from lface_tf.formats.embeddings import read_embeddings, write_embeddings
from lface_tf.metrics.lookalikes import draw
from lface_tf.metrics.templates import Templates, unit

FMR = 1e-3
GROUPS = ("Male", "Female", "Asian", "White", "Black", "Youth", "Middle Aged", "Senior")
# This group has too few pairs to set a threshold on, so it is reported beside the others.
NINTH = "Indian"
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
    if second:
        other = read_embeddings(Path(second)).only(faces.paths)
        return dataclasses.replace(
            faces, features=other.features, features_model=other.features_model
        )
    return dataclasses.replace(faces, features=None) if plus else faces


def found_group(file, faces):
    """Marks the photos of the first group in an audit's found_groups.csv."""
    with Path(file).open(encoding="utf-8-sig", newline="") as lines:
        paths = [line["path"] for line in csv.DictReader(lines) if line["group"] == "1"]
    return np.isin(faces.paths, paths)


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
    """Some faces' genuine pairs, and their highest impostor pairs.

    `scoring` is a calibration or templates. Impostors differ in `apart`, by default their person.
    """

    def __init__(self, faces, scoring, apart=None):
        people, templates = owners(faces), scoring
        self.apart = people if apart is None else apart
        if isinstance(scoring, lf.Calibration):
            templates = scoring.templates(faces.vectors, faces.features)
        a, b = np.random.default_rng(0).integers(len(people), size=(2, 100_000))
        strangers = templates.pair_scores(a, b)[self.apart[a] != self.apart[b]]
        lowest, pairs = np.quantile(strangers, 1 - 10 * FMR), []
        for start in range(0, len(people), 500):
            rows = slice(start, start + 500)
            scores = templates.take(rows).against(templates.take(slice(start, None)))
            a, b = np.nonzero((scores > lowest) & (self.apart[rows, None] < self.apart[start:]))
            pairs.append((scores[a, b], a + start, b + start))
        scores, a, b = map(np.concatenate, zip(*pairs, strict=True))
        order = np.argsort(-scores)
        self.scores, self.a, self.b = scores[order], a[order], b[order]
        self.genuine_rows = np.nonzero(np.triu(people[:, None] == people, 1))
        self.genuine = templates.pair_scores(*self.genuine_rows)
        self.everyone = np.ones(len(people), bool)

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

    def fnmr(self, threshold, group=None):
        within = (self.everyone if group is None else group)[np.array(self.genuine_rows)].all(0)
        return f"{np.mean(self.genuine[within] <= threshold):.2%}"


def halves(lists, files):
    return [read(files, lists / f"audit_{half}.txt") for half in ("cohort", "test")]


def attributes(lists, faces, names):
    return read_attributes(lists / "attributes_26.csv", faces.paths, names).groups


def neighbourhoods(faces):
    looks = find_looks(CohortSample(unit(faces.vectors), owners(faces), faces.features))
    return draw(looks.vectors, np.random.default_rng(1))


def groups(lists, models):
    """The shared and the safe thresholds are set on the test, and the safe one needs its labels."""
    races = ("White", "Black", "Asian", NINTH)
    heading(f"Model|Scores|Threshold|Worst of eight|{NINTH}|FNMR|" + "|".join(races))
    for name, files in models:
        cohort, test = halves(lists, files)
        labels, fitted = attributes(lists, test, (*GROUPS, NINTH)), calibrate(cohort)
        eight, ninth = [labels[group] for group in GROUPS], labels[NINTH]
        for scores, scoring in (("raw", Templates.of(test.vectors)), ("calibrated", fitted)):
            scored = Scored(test, scoring)
            thresholds = {
                "shared": scored.threshold(scored.everyone),
                "safe": max(map(scored.threshold, eight)),
            }
            if scoring is fitted:
                thresholds["stored"] = fitted.threshold
            for kind, threshold in thresholds.items():
                over, pairs = scored.over(ninth, threshold), scored.pairs(ninth)
                row(
                    name, scores, kind, f"{scored.worst(eight, threshold):.2f}",
                    f"{over:.2f} ({over * FMR * pairs:.0f} of {pairs:,.0f} pairs)",
                    scored.fnmr(threshold), *(scored.fnmr(threshold, labels[r]) for r in races),
                )  # fmt: skip


def peers(lists, models):
    """Each method is at the threshold that gives the target over all the test's pairs."""
    from calibration_peers import adaptive_s_norm, faircal, labelled_offsets

    heading("Model|Method|Worst of eight")
    for name, files in models:
        cohort, test = halves(lists, files)
        known, faces, labels = (
            unit(cohort.vectors),
            unit(test.vectors),
            attributes(lists, test, GROUPS),
        )
        offsets = labelled_offsets(known, owners(cohort), attributes(lists, cohort, GROUPS))
        for method, scoring in {
            "isolation": calibrate(cohort, method="isolation", threshold_for="everyone"),
            "Adaptive s-norm": adaptive_s_norm(known, faces),
            "FairCal": faircal(known, owners(cohort), faces, clusters=100),
            "With labels": Templates(faces, sum(offsets[g] * labels[g] for g in GROUPS)),
        }.items():
            scored = Scored(test, scoring)
            worst = scored.worst(labels.values(), scored.threshold(scored.everyone))
            row(name, method, f"{worst:.2f}")


def sizes(lists, models):
    heading("Model|People|Worst group, in each draw|FNMR|With no margin: worst group|FNMR")
    for name, files in models:
        cohort, test = halves(lists, files)
        eight = attributes(lists, test, GROUPS).values()
        for size, draws in ((100, 5), (300, 5), (1000, 3), (len(set(owners(cohort))), 1)):
            cells = []
            for seed in range(draws):
                fitted = calibrate(some_people(cohort, size, seed))
                scored, own = Scored(test, fitted), []
                for threshold in (fitted.threshold, fitted.threshold - fitted.margin):
                    own += [f"{scored.worst(eight, threshold):.2f}", scored.fnmr(threshold)]
                cells.append(own)
            row(name, size, *map(", ".join, zip(*cells, strict=True)))


def toddlers(lists, models):
    """Impostors are people of different families."""
    heading("Model|People|Toddlers, in each draw|Worst race|FNMR|For everyone: toddlers|FNMR")
    race_of = dict(line.split(",") for line in (lists / "family_races.csv").read_text().split())
    for name, files in models:
        cohort, test = (read(files, lists / f"family_{half}.txt") for half in ("cohort", "test"))
        children = found_group(lists / "found_groups.csv", test)
        labels = np.array([race_of[path] for path in test.paths])
        races = [labels == race for race in ("African", "Asian", "Caucasian")]
        for size, draws in ((len(set(owners(cohort))), 1), (1000, 3), (300, 5), (100, 5)):
            cells = []
            for seed in range(draws):
                fitted = calibrate(some_people(cohort, size, seed))
                scored = Scored(test, fitted, owners(test, up=2))
                own, everyones = fitted.threshold, fitted.threshold - fitted.headroom
                cells.append([
                    f"{scored.over(children, own):.2f}", f"{scored.worst(races, own):.2f}",
                    scored.fnmr(own), f"{scored.over(children, everyones):.2f}",
                    scored.fnmr(everyones),
                ])  # fmt: skip
            row(name, size, *map(", ".join, zip(*cells, strict=True)))


TABLES = {own.__name__: own for own in (groups, peers, sizes, toddlers)}

if __name__ == "__main__":
    if len(sys.argv) < 4 or sys.argv[1] not in TABLES:
        sys.exit(__doc__)
    logging.getLogger("lface_tf").setLevel(logging.ERROR)
    TABLES[sys.argv[1]](Path(sys.argv[2]), [model.split("=", 1) for model in sys.argv[3:]])
