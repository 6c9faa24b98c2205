"""One run's figures, with their replicates over people."""

from typing import Any

import numpy as np
from methods import Method
from people import Split
from scipy.special import softmax

from lface_tf.metrics.fairness import individuals
from lface_tf.metrics.intervals import Replicate, Thinner, pair_weights, person_weights
from lface_tf.metrics.pairs import AllPairs, Pairs
from lface_tf.metrics.rates import measure_curve, threshold_at
from lface_tf.metrics.templates import Templates, unit

# One stranger in 25 then passes as one of 400 known people.
STRICT_FMR = 1e-4
TRAIN_FMR, _TAIL = 1e-3, 0.01
# Templates, and the person of each.
Side = tuple[Templates, np.ndarray]


def templates(run: Any, split: Split, method: Method) -> list[Templates]:
    """Those of the training, the known and the new photos. No test photo's label is read."""
    weights, embeddings = unit(run["class_weights"]), unit(run["train"])
    photos = np.bincount(split.train.labels)
    sums = np.add.reduceat(embeddings, np.cumsum(photos) - photos)
    alike = (np.square(sums).sum(axis=1) - photos) / (photos * (photos - 1))
    found, centres = [], unit(sums) if method.means else weights
    for x in (embeddings, unit(run["known"]), unit(run["new"])):
        offsets = softmax(method.scale * x @ weights.T, axis=1) @ (alike - alike.mean())
        moved = x + method.pull * softmax(method.scale * x @ centres.T, axis=1) @ centres
        found.append(Templates(unit(moved), method.offset * offsets))
    return found


def against_strangers(
    train: Templates, known: Templates, new: Templates, split: Split, replicates: int
) -> dict[str, list[float]]:
    """FNMRs at `STRICT_FMR`, where the impostors are new people.

    `pairs` is between a known person's test photos, `enrolled` between each of those and the mean
    of that person's training photos, and `new` between a new person's photos. Those that end in
    `_others` leave out the deprived people, on both sides.
    """
    count = len(split.deprived)
    means = np.eye(count)[:, split.train.labels] / np.bincount(split.train.labels)[:, None]
    enrolled = Templates(unit(means @ train.vectors), means @ train.offsets), np.arange(count)
    probes, strangers = (known, split.known.labels), (new, split.new.labels + count)
    drawn = zip(*(person_weights(count, replicates, seed) for seed in (0, 1)), strict=True)
    draws = [np.ones(2 * count), *map(np.hstack, drawn)]
    figures = {}
    for name, first, second in (
        ("pairs", probes, probes), ("enrolled", enrolled, probes), ("new", strangers, strangers)
    ):  # fmt: skip
        for suffix, counted in (("", np.ones(count, bool)), ("_others", ~split.deprived)):
            genuine, _ = _pairs(first, second, np.tile(counted, 2), genuine=True)
            impostors, total = _pairs(first, strangers, np.tile(counted, 2), genuine=False)
            figures[name + suffix] = [_fnmr(genuine, impostors, total, copies) for copies in draws]
    # `train` sets its threshold on new people. This is the FMR there, over the target.
    among_new, _ = _pairs(strangers, strangers, np.ones(2 * count, bool), genuine=False)
    threshold = np.quantile(among_new.scores, 1 - TRAIN_FMR / _TAIL)
    return figures | {"passed": [np.mean(known.against(new) > threshold) / TRAIN_FMR]}


def _pairs(first: Side, second: Side, counted: np.ndarray, genuine: bool) -> tuple[Pairs, int]:
    """Pairs from the highest score down, of impostors only the highest; and how many there are."""
    (a, a_people), (b, b_people) = first, second
    scores = a.against(b)
    kept = (
        ((a_people[:, None] == b_people) == genuine) & counted[a_people, None] & counted[b_people]
    )
    if first is second:
        kept = np.triu(kept, 1)
    total = int(kept.sum())
    if not genuine:
        kept &= scores >= np.quantile(scores[kept], 1 - _TAIL)
    order, (rows, columns) = np.argsort(-scores[kept]), np.nonzero(kept)
    return Pairs(scores[kept][order], a_people[rows[order]], b_people[columns[order]]), total


def _fnmr(genuine: Pairs, impostors: Pairs, total: int, copies: np.ndarray) -> float:
    rank = np.searchsorted(np.cumsum(pair_weights(impostors, copies)), STRICT_FMR * total, "right")
    rejected = genuine.scores <= impostors.scores.take(rank, mode="clip")
    return float(np.average(rejected, weights=pair_weights(genuine, copies)))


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
            {"eer": Replicate(resampler, copies).curve.eer, **rated.figures(copies)}
            for copies in person_weights(len(deprived), replicates, 0)
        ]
    return {name: [row[name] for row in rows] for name in rows[0]} | {
        "deprived": [rated.errors[marked].mean()],
        "others": [rated.errors[~marked].mean()],
    }
