"""Classes divided among the replicas, as in Partial FC (An et al., 2021).

Each replica has a head of its own for a slice of the classes, and scores the whole batch against
it. Only embeddings, their gradients and a few numbers an image pass between the replicas.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from lface_tf.layers import geometry
from lface_tf.layers.fair_class_margin import Favoritism, next_favoritism
from lface_tf.layers.margin_head import Batch, MarginHead
from lface_tf.training.optimizers import row_optimizer
from lface_tf.training.strategy import Replicas

# Class weights are made, saved and restored this many at a time, so that none is held twice.
BLOCK = 1 << 18


@dataclasses.dataclass
class Shard:
    """The classes from `start` up to `stop`, in plain variables on one device."""

    start: int
    stop: int
    head: MarginHead
    slots: dict[str, tf.Variable] = dataclasses.field(default_factory=dict)

    def variables(self, *, by_class: bool) -> dict[str, tf.Variable]:
        """Those with a row for each class, or the others, under their names in a checkpoint."""
        named = {f"head/{v.name}": v.value for v in self.head.weights}
        named |= {f"optimizer/{kind}/head/class_weights": v for kind, v in self.slots.items()}
        rows = (self.stop - self.start,)
        return {name: v for name, v in named.items() if (v.shape[:1] == rows) == by_class}

    def put(self, variable: tf.Variable, first: int, values: np.ndarray) -> None:
        """Takes this shard's rows of `values`, which begin at the class `first`."""
        start, stop = max(first, self.start), min(first + len(values), self.stop)
        if start < stop:
            rows = tf.range(start - self.start, stop - self.start)
            variable.scatter_update(tf.IndexedSlices(values[start - first : stop - first], rows))


class Shards:
    """This worker's shards. Make it outside the strategy's scope.

    Up to `BLOCK` classes start from the very weights that one head would draw in its place.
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

        def unset(create: Callable[..., tf.Variable], **settings: Any) -> tf.Variable:
            if settings["name"] == "class_weights":
                settings["initial_value"] = lambda: tf.zeros((stop - start, size))
            return create(**settings)

        block = built(min(BLOCK, self.num_classes)).class_weights.numpy()
        self.local: list[Shard] = []
        for replica, device in enumerate(replicas.devices, replicas.rank * len(replicas.devices)):
            start, stop = self.edges[replica : replica + 2]
            with tf.device(device):
                with tf.variable_creator_scope(unset):
                    head = built(stop - start)
                slots = {name: tf.Variable(tf.zeros((stop - start, size))) for name in slot_names}
            self.local.append(Shard(start, stop, head, slots))
        for first in range(self.local[0].start // BLOCK * BLOCK, self.local[-1].stop, BLOCK):
            if first:
                keras.utils.set_random_seed((seed + first) % 2**31)
                block = built(BLOCK).class_weights.numpy()
            self.assign("class_weights", block, first)

    def assign(self, name: str, values: np.ndarray, first: int = 0) -> None:
        for shard in self.local:
            shard.put(getattr(shard.head, name).value, first, values.astype(np.float32, copy=False))

    def gathered(self, name: str) -> np.ndarray:
        """One number for each of all the classes. Every worker must call this together."""
        values = np.zeros(self.num_classes, np.float32)
        for shard in self.local:
            values[shard.start : shard.stop] = getattr(shard.head, name).numpy()
        return self.replicas.summed(values)

    def update_favoritism(self, gamma: float, h: float) -> Favoritism:
        """`FairClassMargin.update_favoritism`, over the classes of every replica."""
        summed, images, f_c, d_c = (
            self.gathered(name).astype(np.float64)
            for name in ("confidence_sum", "images_seen", "f_c", "d_c")
        )
        update = next_favoritism(summed, images, f_c, d_c, gamma, h)
        self.assign("f_c", update.f_c)
        self.assign("d_c", update.d_c)
        for shard in self.local:
            for name in ("confidence_sum", "images_seen", "invalid_labels"):
                total = getattr(shard.head, name)
                total.assign(np.zeros(total.shape, np.float32))
        return update


class ShardedModel(keras.Model):
    """A backbone on every replica, and a shard of the head on each."""

    def __init__(self, backbone: keras.Model, shards: Shards, batch_size: int) -> None:
        super().__init__(name="face_model", dtype="float32")
        self.backbone, self.shards, self.batch_size = backbone, shards, batch_size
        self.accuracy = keras.metrics.Mean(name="accuracy", dtype="float32")
        self.built = True

    def train_step(self, data: Any) -> dict[str, Any]:
        ((pixels, labels),) = data
        context = tf.distribute.get_replica_context()
        replica = int(tf.get_static_value(context.replica_id_in_sync_group))
        shard = self.shards.local[replica % len(self.shards.local)]
        optimizer = row_optimizer(self.optimizer)
        iterations, rate = tf.identity(optimizer.iterations.value), optimizer.learning_rate

        with tf.GradientTape() as tape:
            own = tf.cast(self.backbone(pixels, training=True), tf.float32)
        labels = tf.identity(labels)  # A collective needs each tensor to have a device.
        embeddings, labels = context.all_gather([own, labels], axis=0)
        # Collectives lose the shapes, which sampling and the XLA kernels need.
        labels = tf.ensure_shape(labels, [self.batch_size])
        embeddings = tf.ensure_shape(embeddings, (self.batch_size, own.shape[1]))
        seed = tf.stack([self.shards.seed, tf.cast(iterations, tf.int64) * 2**16 + replica])
        loss, right, to_embeddings, to_classes = _head_step(shard, embeddings, labels, seed)
        to_own = tf.split(context.all_reduce("SUM", to_embeddings), context.num_replicas_in_sync)
        weights = self.backbone.trainable_weights
        scaled = self.optimizer.scale_loss(tf.ensure_shape(to_own[replica], own.shape))
        self.optimizer.apply(tape.gradient(own, weights, scaled), weights)

        def update_classes() -> None:
            state = [shard.head.class_weights.value, *shard.slots.values()]
            optimizer.update(to_classes, state, rate, iterations)

        if optimizer is self.optimizer:
            update_classes()
        else:  # An overflow in float16 skips the step.
            tf.cond(optimizer.iterations.value > iterations, update_classes, lambda: None)
        for metric in self.metrics:
            metric.update_state(loss if metric.name == "loss" else right)
        return self.get_metrics_result()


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

    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch([embeddings, weights])
        directions = geometry.unit(embeddings)
        target, own_rivals, best = head.softmax_terms(directions, weights, columns, head.scale)
        with tape.stop_recording():
            terms = context.all_gather(tf.stack([own_rivals, best])[None], axis=0)
            rivals, best = tf.reduce_logsumexp(terms[:, 0], 0), tf.reduce_max(terms[:, 1], 0)
        batch = Batch(embeddings, weights, labels, columns, target, rivals, owned, True)
        entropy = tf.nn.softplus(rivals - head.scale * head.target_entries(batch))
        added = head.added_loss(batch)
        own_loss = tf.where(owned, entropy if added is None else entropy + added, 0.0)
        with tape.stop_recording():
            # Only a row's owner knows its loss, and the loss's slope in `rivals`.
            known = tf.stack(
                [own_loss, -tf.math.expm1(-entropy), tf.cast(target > best, "float32")]
            )
            loss, slope, right = tf.unstack(context.all_reduce("SUM", tf.where(owned, known, 0.0)))
        surrogate = tf.reduce_mean(own_loss + slope * tf.exp(own_rivals - rivals))
    to_embeddings, to_classes = tape.gradient(surrogate, [embeddings, weights])
    if rows is not None:
        to_classes = tf.IndexedSlices(to_classes, rows)
    return loss, right, to_embeddings, to_classes


def sampled_classes(
    labels: tf.Tensor, owned: tf.Tensor, classes: int, rate: float, seed: tf.Tensor
) -> tuple[tf.Tensor | None, tf.Tensor]:
    """The owned labels' classes topped up at random, or None for all; and each label's place.

    The fill is one class from each of equal stretches, so its cost follows the sample's size.
    """
    batch = labels.shape[0]
    count = max(math.ceil(rate * classes), batch)
    if count >= classes:
        return None, labels
    edges = tf.range(count + 1, dtype=tf.int64) * classes // count
    draws = tf.random.stateless_uniform([count + 1], seed, 0, 2**62, tf.int64)
    fill = tf.cast(
        (edges[:-1] + draws[1:] % (edges[1:] - edges[:-1]) + draws[0]) % classes, "int32"
    )
    rows, places = tf.unique(tf.concat([tf.where(owned, labels, fill[:batch]), fill], 0))
    return tf.ensure_shape(rows[:count], [count]), places[:batch]
