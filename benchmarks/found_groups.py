"""How well an audit finds the groups that nobody labelled, at an FMR of 0.1%.

    python benchmarks/found_groups.py JOB FILE[+FEATURES] SUBSET [ATTRIBUTES COLUMN ...]

FILE is what `lface embed` wrote, and FEATURES a second such file to take the features from. The
person is a photo's folder. The jobs:

found     The worst found group of 20 seeds, and the share of its photos that have any COLUMN.
shuffled  The runs of 20 with a finding, when each person takes another's mean look. All are false.
planted   How often a crowded group of look-alikes is found, by its size and its FMR.
"""

import csv
import dataclasses
import sys
from pathlib import Path

import numpy as np
from scipy.optimize import brentq

from lface_tf.audit.dataset import AuditSet
from lface_tf.audit.groups import draw_neighbourhoods
from lface_tf.formats.embeddings import Embeddings, read_embeddings
from lface_tf.metrics.lookalikes import Population, find_groups
from lface_tf.metrics.templates import Templates, unit

FMR, RUNS, PLANTINGS = 1e-3, 20, 5


class Photos:
    def __init__(self, files, subset):
        scored, *others = (read_embeddings(Path(file)) for file in files.split("+"))
        described = (others or [scored])[0].only(Path(subset).read_text().split())
        scored = scored.only(described.paths)
        self.paths, self.features = scored.paths, described.features
        self.vectors = unit(scored.vectors)
        folders = [path.rpartition("/")[0] for path in self.paths]
        self.people = np.unique(folders, return_inverse=True)[1]
        everyone = np.ones(len(self.people), bool)
        population = Population(Templates.of(self.vectors), self.people)
        self.threshold = population.tail(everyone, np.inf, FMR).threshold(FMR)

        embedded = Embeddings(self.paths, self.vectors, features=self.features)
        self.dataset = AuditSet(self.paths, folders).with_embeddings(embedded)

    def draw(self, seed):
        return draw_neighbourhoods(self.dataset, self.threshold, self.threshold, FMR, seed)

    def groups(self, drawn, seed, looks=None):
        looks = drawn.looks if looks is None else looks
        return find_groups(drawn.population, looks, drawn.measured, self.threshold, seed)


def spread(values):
    return f"{np.median(values):.3g} ({min(values):.3g} to {max(values):.3g})" if values else "none"


def found(photos, attributes=None, *columns):
    rows = csv.DictReader(Path(attributes).read_text().splitlines()) if attributes else []
    marked = {row["path"] for row in rows if any(row[column] == "1" for column in columns)}
    labelled = np.array([path in marked for path in photos.paths])
    lookalikes, ratios, sizes, shares = [], [], [], []
    for seed in range(RUNS):
        drawn = photos.draw(seed)
        evidence = drawn.fmr
        lookalikes.append(evidence.rate / FMR)
        for worst in drawn.found[:1]:
            ratios.append(worst.evidence.rate / FMR)
            sizes.append(100 * worst.members.mean())
            shares.append(100 * labelled[drawn.rows][worst.members].mean())
    print(f"Look-alikes over target: {spread(lookalikes)}. Found in {len(ratios)} of {RUNS}.")
    print(f"The worst group: {spread(ratios)} times the target, {spread(sizes)}% of the photos.")
    if columns:
        print(f"Labelled: {spread(shares)}%, over half in {sum(share > 50 for share in shares)}.")


def shuffled(photos):
    findings = 0
    for seed in range(RUNS):
        drawn = photos.draw(seed)
        others = np.random.default_rng(seed).permutation(mean_looks(drawn))
        looks = others[drawn.population.people]
        findings += bool(photos.groups(drawn, seed, looks))
    print(f"A finding in {findings} of {RUNS} runs.")


def mean_looks(drawn):
    means = np.zeros((drawn.population.num_people, drawn.looks.shape[1]))
    np.add.at(means, drawn.population.people, drawn.looks)
    return unit(means)


def plant(photos, drawn, share, over_target, seed):
    """The people who look most like a random one are pulled together, to `over_target`."""
    generator, means = np.random.default_rng(seed), mean_looks(drawn)
    people, vectors = drawn.population.people, drawn.population.templates.vectors
    nearest = np.argsort(-means @ generator.choice(means))[: round(share * len(means))]
    inside = np.isin(people, nearest)
    direction = unit(generator.normal(size=(1, vectors.shape[1])))
    strangers = people[inside, None] < people[inside]

    def excess(pull):
        own = unit(vectors[inside] + pull * direction)
        return np.mean((own @ own.T)[strangers] > photos.threshold) - over_target * FMR

    pull = brentq(excess, 0, 3, xtol=1e-3) if excess(0) < 0 else 0
    population = Population(Templates.of(vectors + pull * np.outer(inside, direction)), people)
    groups = photos.groups(dataclasses.replace(drawn, population=population), seed)
    masks = [group.members for group in groups]
    return any(2 * (mask & inside).sum() > min(mask.sum(), inside.sum()) for mask in masks)


def planted(photos):
    drawn = photos.draw(0)
    for share in (0.005, 0.01, 0.02, 0.05):
        for ratio in (30, 60, 120, 240):
            hits = sum(plant(photos, drawn, share, ratio, seed) for seed in range(PLANTINGS))
            print(f"{share:.1%} of people at {ratio} times: {hits} of {PLANTINGS}", flush=True)


if __name__ == "__main__":
    job, files, subset, *rest = sys.argv[1:]
    jobs = {"found": found, "shuffled": shuffled, "planted": planted}
    jobs[job](Photos(files, subset), *rest)
