"""Trains the package's layers many times in one process, tracing each kind of step once."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from methods import Method
from people import Split, last_layers

import lface_tf as lf
from lface_tf.heads.epoch import Favoritism, class_table
from lface_tf.heads.labellessface import margin_coefficients
from lface_tf.models.backbones import Norm, build_backbone
from lface_tf.training.kernels import fuse
from lface_tf.training.optimizers import AdamW

_DECAY, _HELD_OUT_EVERY = 0.05, 5


class FixedBias(lf.MixFairFace):
    """MixFairFace with no gradient through ε."""

    def feature_offsets(self, *arguments: Any) -> Any:
        return tf.stop_gradient(super().feature_offsets(*arguments))


class FixedCIFP(lf.CIFP):
    """CIFP with no gradient through its further margin."""

    def target_entries(self, batch: Any) -> Any:
        return batch.target + tf.stop_gradient(super().target_entries(batch) - batch.target)


_HEADS = {
    "cosface": lf.CosFace, "cifp": lf.CIFP, "fixed_cifp": FixedCIFP,
    "mixfairface": lf.MixFairFace, "fixed_bias": FixedBias,
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Network:
    """The study's network or, given `y1`, that model's last two layers."""

    y1: Path | None

    def build(self) -> tuple[keras.Layer, keras.Model]:
        if self.y1 is None:
            scaling, trunk, neck = build_backbone("small", 32, 128).layers[1:]
            return keras.Sequential([keras.Input((32, 32, 3)), scaling, trunk]), neck
        neck = keras.Sequential([keras.Input((512,)), keras.layers.Dense(128), Norm()])
        neck.set_weights(last_layers(self.y1))
        return keras.layers.Identity(), neck

    def augment(self, inputs: np.ndarray, strength: np.ndarray, generator: Any) -> np.ndarray:
        """`train`'s light augmentation of pixels, or dropout of features, at each strength."""
        count = len(inputs)
        if self.y1:
            rate = 0.1 * strength[:, None]
            return np.float32(inputs * (generator.random(inputs.shape, "f4") >= rate) / (1 - rate))
        draws = np.float32(generator.uniform(-1, 1, (5, count)) * strength)
        rows, columns = np.clip(np.arange(32) + np.int32(np.round(draws[:2, :, None])), 0, 31)
        columns = np.where(draws[2, :, None] < 0, 31 - columns, columns)
        places = (np.arange(count)[:, None, None] * 32 + rows[:, :, None]) * 32 + columns[:, None]
        moved = np.float32(inputs.reshape(-1, 3).take(places, axis=0))
        gain, lift = 1 + 0.2 * draws[3, :, None, None, None], 20 * draws[4, :, None, None, None]
        return np.clip(moved * gain + (127.5 * (1 - gain) + lift), 0, 255)


@functools.cache
def _first_weights(network: Network, seed: int) -> list[np.ndarray]:
    keras.utils.set_random_seed(seed)
    return [weights for part in network.build() for weights in part.get_weights()]


class Trainer:
    def __init__(self, network: Network, head: lf.MarginHead) -> None:
        self.network, self.head = network, head
        self.trunk, self.neck = network.build()
        head.build((None, 128))
        self.learnt = [v for part in (self.trunk, self.neck, head) for v in part.trainable_weights]
        self.optimizer = AdamW(0.0, 0.9, _DECAY)
        self.optimizer.build(self.learnt)
        self.fresh = [(v, v.numpy()) for v in head.variables + self.optimizer.variables]
        if network.y1 is None:
            fuse(self.trunk)

    def restart(self, seed: int) -> None:
        weights = self.trunk.weights + self.neck.weights
        first = zip(weights, _first_weights(self.network, seed), strict=True)
        for variable, value in [*self.fresh, *first]:
            variable.assign(value)
        shape = self.head.class_weights.shape
        self.head.class_weights.assign(np.random.default_rng(seed).normal(0, 0.01, shape))

    @tf.function(reduce_retracing=True)
    def epoch(self, inputs: Any, labels: Any, weights: Any, rates: Any) -> Any:
        """Each argument has one entry a step. Returns the accuracy."""
        accuracy, neck = 0.0, functools.partial(self.neck, training=True)
        for step in tf.range(tf.shape(rates)[0]):
            tf.autograph.experimental.set_loop_options(parallel_iterations=1)
            with tf.GradientTape() as tape:
                features = self.trunk(inputs[step], training=True)
                embeddings = neck(features)
                mixes = hasattr(self.head, "feature_offsets")
                offsets = self.head.feature_offsets(features, embeddings, neck) if mixes else None
                losses, right = self.head.training_loss(embeddings, labels[step], offsets)
                loss = tf.reduce_mean(losses * weights[step])
            self.optimizer.learning_rate = rates[step]
            self.optimizer.apply(tape.gradient(loss, self.learnt), self.learnt)
            accuracy += tf.reduce_mean(tf.cast(right, "float32"))
        return accuracy / tf.cast(tf.shape(rates)[0], "float32")

    @tf.function(reduce_retracing=True)
    def _embed(self, inputs: Any) -> Any:
        return self.neck(self.trunk(inputs))

    def embed(self, inputs: np.ndarray) -> np.ndarray:
        parts = np.array_split(inputs, len(inputs) // 256 + 1)
        return np.concatenate([self._embed(np.float32(part)) for part in parts])


@functools.cache
def _trainer(network: Network, classes: int, kind: str, **settings: Any) -> Trainer:
    return Trainer(network, _HEADS.get(kind, lf.FairClassMargin)(classes, **settings))


def train(
    network: Network, split: Split, method: Method, seed: int, mean_d_c: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """One run's embeddings and history. `mean_d_c` gives every class that d_c, epoch by epoch."""
    inputs, labels, classes = split.train.inputs, split.train.labels, len(split.deprived)
    fair = method.head == "arcface"
    # For these heads the margin is put into d_c, so that one traced step serves every margin.
    settings = {"confidence": method.confidence} if fair else {"margin": method.margin}
    trainer = _trainer(
        network, classes, method.head, scale=method.scale, lookalike=method.lookalike, **settings
    )
    trainer.restart(seed)
    head, generator = trainer.head, np.random.default_rng(seed)
    place = np.arange(len(labels)) - np.searchsorted(labels, labels)
    held = (place % _HELD_OUT_EVERY == 0) & (method.signal == "held_out")
    rows, steps = np.flatnonzero(~held), len(labels) // method.batch
    balance = np.bincount(labels[rows]) ** -method.balance
    done = (np.arange(method.epochs * steps) + 1) / steps
    rates = np.minimum(done, (1 + np.cos(np.pi * (done - 1) / max(method.epochs - 1, 1))) / 2)
    f_c, d_c, history = np.zeros(classes), np.ones(classes), []
    update = Favoritism(*np.full((4, classes), np.nan))
    for epoch, rate in enumerate(np.float32(method.rate * rates).reshape(-1, steps)):
        levers = dict.fromkeys(("margin", "weight", "sample", "augment"), np.ones(classes))
        levers |= {"margin": 2 - d_c} if method.lever == "narrow" else {method.lever: d_c}
        margins = levers["margin"] if mean_d_c is None else np.full(classes, mean_d_c[epoch])
        if fair:
            head.d_c.assign(margins * method.margin / head.margin)
        order = _draw(rows, levers["sample"][labels[rows]], steps * method.batch, generator)
        y = labels[order]
        x = network.augment(inputs[order], method.augment * levers["augment"][y], generator)
        weights = np.float32((balance * levers["weight"])[y])
        batches = (
            a.reshape(steps, method.batch, *a.shape[1:]) for a in (x, y, weights / weights.mean())
        )
        accuracy = float(trainer.epoch(*batches, rate))
        if fair:
            update = head.update_favoritism(method.gamma, method.h)
        if held.any():
            class_weights = head.class_weights.numpy()
            table = class_table(
                trainer.embed(inputs[held]), labels[held], class_weights, head.scale
            )
            seen, confidence = table.held_out_photos > 0, table.held_out_confidence
            next_f = np.where(seen, confidence - confidence[seen].mean(), f_c)
            next_d = np.where(seen, margin_coefficients(next_f, method.gamma, method.h), d_c)
            update = Favoritism(table.held_out_photos, confidence, next_f, next_d)
        if fair:
            f_c, d_c = update.f_c, update.d_c
        history.append((accuracy, margins[y].mean(), update.saturated, *update.confidence))
    figures = np.array(history).reshape(-1, 3 + classes)
    return {
        **{name: trainer.embed(getattr(split, name).inputs) for name in ("train", "known", "new")},
        "class_weights": head.class_weights.numpy(),
        "f_c": f_c,
        "accuracy": figures[:, 0],
        "mean_d_c": figures[:, 1],
        "saturated": figures[:, 2],
        "confidence": figures[:, 3:],
    }


def _draw(rows: np.ndarray, shares: np.ndarray, count: int, generator: Any) -> np.ndarray:
    """`count` of `rows` in a random order, each as near as can be to its share."""
    mixed = generator.permutation(len(rows))
    marks = (np.arange(count) + generator.random()) / count * shares.sum()
    return generator.permutation(rows[mixed][np.searchsorted(np.cumsum(shares[mixed]), marks)])
