"""One run's figures, with their replicates over people."""

from typing import Any

import numpy as np
from methods import Method
from people import Split
from scipy.special import softmax

from lface_tf.layers.known_people import KnownPeople
from lface_tf.metrics.curve import measure_curve, threshold_at
from lface_tf.metrics.individuals import individuals
from lface_tf.metrics.resampling import Thinner, person_weights
from lface_tf.metrics.templates import Templates, unit
from lface_tf.metrics.trials import AllPairs


def templates(run: Any, split: Split, method: Method) -> list[Templates]:
    """The known and the new people's. Nothing here reads a test photo's label."""
    weights, embeddings = run["class_weights"], [run["known"], run["new"]]
    if method.pull:
        embeddings = list(map(KnownPeople.of(weights, method.scale, method.pull), embeddings))
    photos = np.bincount(split.train.labels)
    sums = np.add.reduceat(unit(run["train"]), np.cumsum(photos) - photos)
    alike = (np.square(sums).sum(axis=1) - photos) / (photos * (photos - 1))
    offsets = method.offset * (alike - alike.mean())
    return [
        Templates(x, softmax(method.scale * x @ unit(weights).T, axis=1) @ offsets)
        for x in map(unit, embeddings)
    ]


def against_strangers(known: Templates, new: Templates, split: Split) -> dict[str, list[float]]:
    """FNMRs at the thresholds where new people pass as known ones at FMRs of 0.1% and 0.01%."""
    thresholds = np.quantile(known.against(new), [0.999, 0.9999])
    figures = {}
    for name, found in (("known", known), ("new", new)):
        genuine = AllPairs(found, getattr(split, name).labels, len(split.deprived)).genuine.scores
        for power, threshold in enumerate(thresholds, 3):
            figures[f"{name}_fnmr_{power}"] = [np.mean(genuine <= threshold)]
    return figures


def measure(
    templates: Templates, labels: np.ndarray, deprived: np.ndarray, replicates: int
) -> dict:
    """Each figure's value, then its replicates. Every run has the same draws of people."""
    trials = AllPairs(templates, labels, len(deprived))
    curve = measure_curve(trials)
    rated = individuals(trials, threshold_at(trials, curve, curve.eer))
    marked = deprived[rated.people]
    rows = [{"eer": curve.eer, **rated.figures()}]
    if replicates:
        thinner = Thinner(curve, 0)
        for block in trials.impostors():
            thinner.add(block)
        resampler = thinner.finish(trials.genuine)
        rows += [
            {"eer": resampler.replicate(copies, 0, 0)[0].eer, **rated.figures(copies)}
            for copies in person_weights(len(deprived), replicates, 0)
        ]
    return {name: [row[name] for row in rows] for name in rows[0]} | {
        "deprived": [rated.errors[marked].mean()],
        "others": [rated.errors[~marked].mean()],
    }
