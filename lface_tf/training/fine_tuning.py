"""Keeps what a trained network knows while it learns new people, and measures what changed."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from lface_tf.audit.changes import Entry, RateChange, rate_changes
from lface_tf.audit.groups import MIN_GENUINE, MIN_PEOPLE
from lface_tf.audit.result import Evaluation
from lface_tf.formats.tables import csv_text
from lface_tf.heads.base import MarginHead
from lface_tf.metrics.intervals import Difference, Runs, estimate_eer, paired_difference, rounded_up
from lface_tf.metrics.pairs import first_of_each
from lface_tf.metrics.rates import MIN_ERRORS
from lface_tf.models.backbones import Norm
from lface_tf.models.record import ModelInfo
from lface_tf.runtime import nested_layers
from lface_tf.storage import open_arrays, write_arrays, write_text
from lface_tf.training.distributed import Replicas
from lface_tf.training.outcome import Change
from lface_tf.training.run import RunFolder, class_blocks
from lface_tf.training.settings import TrainConfig
from lface_tf.training.sharding import Shard, Shards, head_variables, is_replica_sum, is_seed
from lface_tf.training.validation import Subset, all_pairs, audit_held_out

_log = logging.getLogger(__name__)
_PHOTOS_FOR_A_MEAN = 32
_REPLICATES = 400
# A change is seen four times in five once it is this many half-widths of its 95% interval.
_HALF_WIDTHS = (1.96 + 0.84) / 1.96
# The number of people needed is never reckoned for a change of less than this share of the rate.
_SMALLEST_CHANGE = 0.2


# Keeping what the network knows


def freeze_statistics(backbone: keras.Model) -> None:
    """Makes every BatchNorm normalise by its stored statistics, in training too.

    Our own `Norm` still learns its scale and offset. Keras's layer cannot, so it is frozen whole.
    """
    for layer in nested_layers(backbone):
        if isinstance(layer, Norm):
            layer.frozen = True
        elif isinstance(layer, keras.layers.BatchNormalization):
            layer.trainable = False


def freeze_early_layers(trunk: keras.Layer, share: float) -> None:
    """Freezes the first `share` of the layers that have a kernel, with what follows each."""
    leaves = [layer for layer in nested_layers(trunk) if len(nested_layers(layer)) == 1]
    kernels = np.cumsum([any("kernel" in w.name for w in layer.weights) for layer in leaves])
    for layer, count in zip(leaves, kernels, strict=True):
        if share and count <= round(share * kernels[-1]):
            layer.trainable = False


def class_means(
    training: Subset, embed: Callable[[Subset], np.ndarray], replicas: Replicas
) -> np.ndarray:
    """Each class's mean embedding, at unit length. Each worker embeds a share of the photos."""
    photos = training.take(first_of_each(training.labels, _PHOTOS_FOR_A_MEAN))
    share = photos.take(slice(replicas.rank, None, replicas.workers))
    embeddings = embed(share)
    sums = np.zeros((len(training.names), embeddings.shape[1]), np.float32)
    np.add.at(sums, training.classes_of(share), embeddings)
    return keras.utils.normalize(replicas.summed(sums))


def keep_known_people(
    checkpoint: Path, head: MarginHead | Shards, names: list[str], config: TrainConfig
) -> None:
    """Gives the people of an earlier run their class weights, and with one head their state too."""
    earlier = RunFolder(checkpoint.parents[1])
    if not earlier.classes.is_file():
        _log.warning("%s is missing, so nobody keeps their class weights.", earlier.classes)
        return
    # classes.txt escapes what is not valid Unicode.
    as_listed = (name.encode(errors="backslashreplace").decode() for name in names)
    places, earlier_names = {name: i for i, name in enumerate(as_listed)}, earlier.class_names()
    recipe, blocks = earlier.read_record().recipe, class_blocks(checkpoint)
    if not blocks:
        with open_arrays(checkpoint) as arrays:
            blocks = [(0, len(arrays["head/class_weights"]), checkpoint)]
    if len(earlier_names) != blocks[-1][1]:
        _log.warning("%s does not name each class once, so nobody is kept.", earlier.classes)
        return
    classes = np.array([places.get(name, -1) for name in earlier_names])
    known = np.count_nonzero(classes >= 0)
    if not known:
        _log.info("None of these people's names is in %s.", earlier.path)
        return
    # With γ turned to 0, every margin is to be m from the first step.
    turned_off = config.takes("gamma") and recipe["gamma"] and not config.gamma
    with_state = recipe["head"] == config.head and not turned_off
    shards = head.local if isinstance(head, Shards) else [Shard(0, len(names), head)]
    for shard in shards:
        for start, stop, file in blocks:
            for variable, values in _stored(file, shard, by_class=True, with_state=with_state):
                shard.put(variable, classes[start:stop], values)
        for variable, values in _stored(checkpoint, shard, by_class=False, with_state=with_state):
            variable.assign(values)
    _log.info(
        "%s of the %s people are in %s, and keep their class weights%s.",
        f"{known:,}",
        f"{len(names):,}",
        earlier.path,
        " and state" if with_state else "",
    )
    if all(name.isdigit() for name in (*places, *earlier_names)):
        _log.warning(
            "Both sets number their people, and equal numbers are taken for one person. If they "
            "are other people, rename them, or their classes start from strangers' weights."
        )


def _stored(
    file: Path, shard: Shard, *, by_class: bool, with_state: bool
) -> list[tuple[tf.Variable, np.ndarray]]:
    """The head's variables that are to be kept, with their values. An epoch's sums are not."""
    variables, found = head_variables(shard.head), []
    with open_arrays(file) as arrays:
        for name in shard.variables(by_class=by_class).keys() & variables.keys():
            variable = variables[name]
            is_state = with_state and not is_replica_sum(variable) and not is_seed(variable)
            if name in arrays.names and (is_state or variable is shard.head.class_weights):
                found.append((variable.value, arrays[name]))
    return found


# Measuring what changed


def save_start(
    run: RunFolder, held_out: Subset, embeddings: np.ndarray, features: np.ndarray
) -> None:
    """Stores what the comparison needs, since a run that has begun no longer reads `init_from`."""
    eer = _eer(held_out, embeddings)
    described = {"embeddings": embeddings, "features": features}
    write_arrays(run.start, {**eer._asdict(), "photos": held_out.digest, **described})
    _log.info("Before the first step: held-out EER %.4f", eer.values[0])


def measure_changes(
    run: RunFolder, info: ModelInfo, held_out: Subset, embeddings: np.ndarray, after: Evaluation
) -> dict[str, Change]:
    """Compares the end with the start, and writes change.csv. Without a start it gives nothing."""
    if not run.start.exists():
        return {}
    with open_arrays(run.start) as stored:
        if stored["photos"] != held_out.digest:
            _log.warning("The held-out people have changed, so the start cannot be compared.")
            return {}
        start = Runs(stored["values"], stored["replicates"])
        # A run that 0.3 began has neither.
        first = [stored[name] for name in ("embeddings", "features") if name in stored.names]
    end = _eer(held_out, embeddings)
    changes = [Change(float(start.values[0]), float(end.values[0]), paired_difference(start, end))]
    if len(first) == 2:
        # Each model is taken at its own threshold for one overall FMR.
        untuned = dataclasses.replace(info, threshold=None, fmr=None)
        changes += _fairness_changes(audit_held_out(run, untuned, held_out, *first), after)

    rows: list[list[object]] = [
        ["figure", "start", "end", "change", "low", "high", "verdict", "people_needed"]
    ]
    for change in changes:
        figures = (change.start, change.end, *change.difference[:3])
        cells = ["" if math.isnan(figure) else figure for figure in figures]
        rows.append([change.figure, *cells, change.verdict, change.people_needed or ""])
    write_text(run.change, csv_text(rows))
    return {change.figure: change for change in changes}


def _eer(held_out: Subset, embeddings: np.ndarray) -> Runs:
    return Runs.of(estimate_eer(all_pairs(held_out, embeddings), _REPLICATES))


def _fairness_changes(before: Evaluation, after: Evaluation) -> list[Change]:
    """The two changes that need no labels, as `lface compare` finds them."""
    found = rate_changes(
        Entry("start", "start", [before.record]), Entry("end", "end", [after.record])
    )
    by_kind = {(change.kind, change.rate): change for change in found}
    changes = []
    for figure, key, ends in (
        (
            "lookalike_fmr",
            ("lookalikes", "fmr"),
            [audit.lookalikes.fmr for audit in (before, after)],
        ),
        (
            "worst_tenth",
            ("everyone", "worst_tenth"),
            [audit.individuals.worst_tenth for audit in (before, after)],
        ),
    ):
        if reasons := [estimate.reason for estimate in ends if not estimate.known]:
            unknown = Difference(math.nan, math.nan, math.nan, math.nan)
            changes.append(Change(math.nan, math.nan, unknown, figure, reason=reasons[0]))
        else:
            changes.append(_judged(by_kind[key], figure, after))
    return changes


def _judged(found: RateChange, figure: str, after: Evaluation) -> Change:
    """Where the change is undecided, it estimates how many held-out people would decide it."""
    start, end = float(found.before), float(found.after)
    low, high = found.interval if found.enough_data else (math.nan, math.nan)
    change = Change(start, end, Difference(end - start, low, high, found.p), figure)
    if change.verdict != "undecided":
        return change
    growth = 1.0 if found.enough_data else _growth_to_enough_data(figure, after)
    half_width = (found.interval[1] - found.interval[0]) / 2
    size = max(abs(end - start), _SMALLEST_CHANGE * start)
    if half_width > 0 and size > 0:  # An interval narrows with the square root of the people.
        growth = max(growth, (_HALF_WIDTHS * half_width / size) ** 2)
    if growth <= 1:
        return change
    return dataclasses.replace(change, people_needed=rounded_up(growth * (after.people or 0)))


def _growth_to_enough_data(figure: str, audit: Evaluation) -> float:
    """How many times as many people the audit needs before it judges this figure at all."""
    if figure == "worst_tenth":
        return max(MIN_PEOPLE / (audit.people or 1), MIN_GENUINE / audit.genuine)
    [row] = [row for row in audit.by_group if row["kind"] == "lookalikes"]
    errors = max(row["fmr_errors"], audit.target_fmr * row["fmr_pairs"])
    # The pairs, and so the errors, grow with the square of the people.
    return max(MIN_PEOPLE / row["people"], math.sqrt(MIN_ERRORS / errors))
