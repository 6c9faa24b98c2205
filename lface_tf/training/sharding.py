"""Classes divided among the replicas, as in Partial FC (An et al., 2021).

Each replica has a head of its own for a slice of the classes, and scores the whole batch against
it. Only embeddings, their gradients and a few numbers an image pass between the replicas.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from lface_tf.heads.base import MarginHead
from lface_tf.heads.cosines import Softmax
from lface_tf.heads.epoch import EpochSummary, apply_rules
from lface_tf.heads.lookalike import References, reference_classes
from lface_tf.training.distributed import Replicas, replica_number
from lface_tf.training.optimizers import Parameter, without_loss_scaling

_log = logging.getLogger(__name__)
# Class weights are made, saved and restored this many at a time, so that none is held twice.
BLOCK = 1 << 18
_SEED_STATE = "seed_generator_state"
_NAMED_GENERATORS = ("sampler", "mixer")


class ShardedModel(keras.Model):
    """An embedder on every replica, and a shard of the head on each."""

    def __init__(self, embedder: keras.Model, head: Shards, batch_size: int) -> None:
        super().__init__(name="face_model", dtype="float32")
        self.embedder, self.head, self.batch_size = embedder, head, batch_size
        self.accuracy = keras.metrics.Mean(name="accuracy", dtype="float32")
        self.built = True

    def train_step(self, data: Any) -> dict[str, Any]:
        pixels, labels = data
        context = tf.distribute.get_replica_context()
        replica = replica_number()
        shard = self.head.local[replica % len(self.head.local)]
        optimizer = without_loss_scaling(self.optimizer)
        iterations, rate = tf.identity(optimizer.iterations.value), optimizer.learning_rate

        with tf.GradientTape() as tape:
            local = tf.cast(self.embedder(pixels, training=True), tf.float32)
            # A user's network may have regularisers, of which each replica bears an equal share.
            penalties = [tf.reduce_sum(tf.cast(term, tf.float32)) for term in self.embedder.losses]
        labels = tf.identity(labels)  # A collective needs each tensor to have a device.
        embeddings, labels = context.all_gather([local, labels], axis=0)
        # Collectives lose the shapes, which sampling and the XLA kernels need.
        labels = tf.ensure_shape(labels, [self.batch_size])
        embeddings = tf.ensure_shape(embeddings, (self.batch_size, local.shape[1]))
        seed = tf.stack([self.head.seed, tf.cast(iterations, tf.int64) * 2**16 + replica])
        loss, right, to_embeddings, to_classes = _head_step(shard, embeddings, labels, seed)
        to_own = tf.split(context.all_reduce("SUM", to_embeddings), context.num_replicas_in_sync)
        weights = self.embedder.trainable_weights
        shares = [tf.constant(1 / context.num_replicas_in_sync)] * len(penalties)
        upstream = [tf.ensure_shape(to_own[replica], local.shape), *shares]
        scaled = [self.optimizer.scale_loss(gradient) for gradient in upstream]
        self.optimizer.apply(tape.gradient([local, *penalties], weights, scaled), weights)

        def update_classes() -> None:
            classes = Parameter(shard.head.class_weights.value, shard.slots)
            optimizer.take_step([to_classes], [classes], rate, iterations)

        if optimizer is self.optimizer:
            update_classes()
        else:  # An overflow in float16 skips the step.
            tf.cond(optimizer.iterations.value > iterations, update_classes, lambda: None)
        for metric in self.metrics:
            metric.update_state(loss + sum(penalties) if metric.name == "loss" else right)
        return self.get_metrics_result()


@dataclasses.dataclass
class Shard:
    """The classes from `start` up to `stop`, in plain variables on one device."""

    start: int
    stop: int
    head: MarginHead
    slots: dict[str, tf.Variable] = dataclasses.field(default_factory=dict)

    def variables(self, *, by_class: bool) -> dict[str, tf.Variable]:
        """Those with a row for each class, or the others, under their names in a checkpoint."""
        found = {}
        for name, variable in head_variables(self.head).items():
            has_rows = variable.shape[:1] == (self.stop - self.start,) and not is_seed(variable)
            if has_rows == by_class:
                found[name] = variable.value
        if by_class:
            found |= {f"optimizer/{kind}/head/class_weights": v for kind, v in self.slots.items()}
        return found

    def put(self, variable: tf.Variable, classes: np.ndarray, values: np.ndarray) -> None:
        """Takes this shard's rows of `values`, which has one for each of `classes`."""
        owned = (self.start <= classes) & (classes < self.stop)
        if owned.any():
            rows = tf.cast(values[owned], variable.dtype)
            variable.scatter_update(
                tf.IndexedSlices(rows, tf.constant(classes[owned] - self.start))
            )


class Shards:
    """This worker's shards, with the methods of one head. Make it outside the strategy's scope.

    Every worker must call `class_values`, `sampling_weights` and `end_epoch` together. With up to
    `BLOCK` classes, the shards start from the same weights as an unsharded head would.
    """

    def __init__(
        self,
        new_head: Callable[[int], MarginHead],
        shape: tuple[int, int],
        slot_names: tuple[str, ...],
        replicas: Replicas,
        seed: int,
    ) -> None:
        self.num_classes, size = shape
        self.replicas, self.seed = replicas, seed
        self.edges = [self.num_classes * r // replicas.count for r in range(replicas.count + 1)]

        def built(classes: int) -> MarginHead:
            head = new_head(classes)
            head.build((None, size))
            return head

        def zero_class_weights(create: Callable[..., tf.Variable], **settings: Any) -> tf.Variable:
            if settings["name"] == "class_weights":
                settings["initial_value"] = lambda: tf.zeros((stop - start, size))
            return create(**settings)

        whole = built(min(BLOCK, self.num_classes))
        if len(whole.trainable_weights) > 1:
            _log.warning("With `shard_classes`, the class weights are all that a head learns.")
        self.local: list[Shard] = []
        for replica, device in enumerate(replicas.devices, replicas.rank * len(replicas.devices)):
            start, stop = self.edges[replica : replica + 2]
            with tf.device(device):
                with tf.variable_creator_scope(zero_class_weights):
                    head = built(stop - start)
                slots = {name: tf.Variable(tf.zeros((stop - start, size))) for name in slot_names}
            for variable, shared in zip(head.variables, whole.variables, strict=True):
                if is_seed(variable):  # Each shard sees the whole batch, so all must draw alike.
                    variable.assign(shared.numpy())
            self.local.append(Shard(start, stop, head, slots))
        for first in range(self.local[0].start // BLOCK * BLOCK, self.local[-1].stop, BLOCK):
            if first:
                keras.utils.set_random_seed((seed + first) % 2**31)
                whole = built(BLOCK)
            block = whole.class_weights.numpy()
            self.set_class_values("class_weights", block, first + np.arange(len(block)))

    def class_values(self, name: str) -> np.ndarray:
        shape = getattr(self.local[0].head, name).shape[1:]
        values = np.zeros((self.num_classes, *shape), np.float32)
        for shard in self.local:
            values[shard.start : shard.stop] = shard.head.class_values(name)
        return self.replicas.summed(values)

    def set_class_values(self, name: str, values: np.ndarray, rows: Any = None) -> None:
        classes = np.arange(self.num_classes) if rows is None else rows
        for shard in self.local:
            shard.put(getattr(shard.head, name).value, classes, values)

    def sampling_weights(self, strength: float) -> np.ndarray:
        """Only the reference classes' weights, and one number a class, pass between the workers."""
        classes, head = reference_classes(self.num_classes), self.local[0].head
        rows = np.zeros((len(classes), head.class_weights.shape[1]), np.float32)
        for shard in self.local:
            owned = (shard.start <= classes) & (classes < shard.stop)
            rows[owned] = keras.ops.take(
                shard.head.class_weights, classes[owned] - shard.start, axis=0
            )
        references = References(classes, self.replicas.summed(rows))
        contrast = np.zeros(self.num_classes, np.float32)
        for shard in self.local:
            weights = shard.head.class_weights.numpy()
            contrast[shard.start : shard.stop] = references.contrast(weights, shard.start)
        return head.sampling_weights(strength, self.replicas.summed(contrast))

    def reset_sums(self) -> None:
        for shard in self.local:
            shard.head.reset_sums()

    def end_epoch(self, **settings: Any) -> EpochSummary:
        return apply_rules(self.local[0].head, self, settings)


def _head_step(
    shard: Shard, embeddings: tf.Tensor, labels: tf.Tensor, seed: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, Any]:
    """The whole batch's losses and hits, and this shard's part of the mean loss's gradients."""
    head, context = shard.head, tf.distribute.get_replica_context()
    owned = (labels >= shard.start) & (labels < shard.stop)
    labels = tf.where(owned, labels - shard.start, 0)
    rows, columns = sampled_classes(labels, owned, head.num_classes, head.sample_rate, seed)
    weights = head.class_weights.value
    weights = tf.convert_to_tensor(weights) if rows is None else tf.gather(weights, rows)
    columns = tf.where(owned, columns, -1)
    softmax_of = functools.partial(_shared_softmax, head, weights, columns, owned)

    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch([embeddings, weights])
        scores = head.scores(embeddings, labels, softmax_of, training=True)
        own_loss = tf.where(owned, scores.loss(), 0.0)  # Only a row's owner knows its target.
        own_part = tf.reduce_mean(own_loss)
    own_right = tf.cast(owned & scores.right(), "float32")
    loss, right = tf.unstack(context.all_reduce("SUM", tf.stack([own_loss, own_right])))
    to_embeddings, to_classes = tape.gradient(own_part, [embeddings, weights])
    if rows is not None:
        to_classes = tf.IndexedSlices(to_classes, rows)
    return loss, right, to_embeddings, to_classes


def _shared_softmax(
    head: MarginHead,
    weights: tf.Tensor,
    columns: tf.Tensor,
    owned: tf.Tensor,
    directions: tf.Tensor,
    labels: tf.Tensor,
) -> Softmax:
    """One softmax over every replica's classes."""
    target, *of_shard = head.softmax_terms(directions, weights, columns, head.scale)
    negative_logsumexp, best = _over_all_shards(*of_shard)
    return Softmax(weights, labels, columns, target, negative_logsumexp, best, owned=owned)


@tf.custom_gradient
def _over_all_shards(own_logsumexp: tf.Tensor, own_best: tf.Tensor) -> Any:
    """A row's gradient comes from its owner, and each shard takes its share of the softmax."""
    context = tf.distribute.get_replica_context()
    terms = context.all_gather(tf.stack([own_logsumexp, own_best])[None], axis=0)
    logsumexp = tf.ensure_shape(tf.reduce_logsumexp(terms[:, 0], 0), own_best.shape)
    best = tf.ensure_shape(tf.reduce_max(terms[:, 1], 0), own_best.shape)

    def gradient(upstream: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, None]:
        from_owners = tf.ensure_shape(context.all_reduce("SUM", upstream), own_best.shape)
        return from_owners * tf.exp(own_logsumexp - logsumexp), None

    return (logsumexp, best), gradient


def sampled_classes(
    labels: tf.Tensor, owned: tf.Tensor, classes: int, rate: float, seed: tf.Tensor
) -> tuple[tf.Tensor | None, tf.Tensor]:
    """Returns this step's classes, or None for all of them, and each label's place among them.

    They are the classes of the owned labels, and others at random. One other is drawn from each of
    equal stretches of the classes, so the cost depends on the size of the sample alone.
    """
    batch = labels.shape[0]
    count = max(math.ceil(rate * classes), batch)
    if count >= classes:
        return None, labels
    edges = tf.range(count + 1, dtype=tf.int64) * classes // count
    draws = tf.random.stateless_uniform([count + 1], seed, 0, 2**62, tf.int64)
    shift, within = draws[0], draws[1:] % (edges[1:] - edges[:-1])
    fill = tf.cast((edges[:-1] + within + shift) % classes, "int32")
    rows, places = tf.unique(tf.concat([tf.where(owned, labels, fill[:batch]), fill], 0))
    return tf.ensure_shape(rows[:count], [count]), places[:batch]


def head_variables(head: MarginHead) -> dict[str, keras.Variable]:
    """A head's variables, by their names in a checkpoint.

    Where several share a name, as the states of generators do, all but the last are numbered.
    """
    generators = {name: getattr(head, name, None) for name in _NAMED_GENERATORS}
    named = {f"head/{name}": found.state for name, found in generators.items() if found}
    taken = {id(state) for state in named.values()}
    uses: collections.Counter[str] = collections.Counter()
    for variable in reversed(head.variables):
        if id(variable) not in taken:
            number = f"#{uses[variable.name]}" if uses[variable.name] else ""
            named[f"head/{variable.name}{number}"] = variable
            uses[variable.name] += 1
    return named


def is_seed(variable: keras.Variable) -> bool:
    return bool(variable.name == _SEED_STATE)


def is_replica_sum(variable: keras.Variable) -> bool:
    """Whether each replica holds its own share of the variable, as it does of an epoch's sums."""
    return bool(variable.value.synchronization == tf.VariableSynchronization.ON_READ)
