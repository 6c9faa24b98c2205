"""One run's figures, with their replicates over people."""

import numpy as np
from people import Split

from lface_tf.layers.class_table import class_table
from lface_tf.metrics.curve import measure_curve, threshold_at
from lface_tf.metrics.individuals import individuals
from lface_tf.metrics.resampling import Thinner, person_weights
from lface_tf.metrics.templates import Templates
from lface_tf.metrics.trials import AllPairs


def measure(templates: Templates, labels: np.ndarray, deprived: np.ndarray, replicates: int) -> dict:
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
