"""Builds and compiles the model of a run, and keeps a copy of its network to measure it with."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from lface_tf.audit.benchmarks import Benchmark, BenchmarkRow
from lface_tf.heads.face_model import FaceModel
from lface_tf.models.embedder import USERS_OWN, TensorFlowEngine, new_backbone
from lface_tf.models.record import ModelInfo
from lface_tf.runtime import nested_layers
from lface_tf.training.distributed import Replicas, replica_number
from lface_tf.training.fine_tuning import freeze_early_layers, freeze_statistics
from lface_tf.training.kernels import fuse
from lface_tf.training.optimizers import (
    OPTIMIZERS,
    AgreedLossScaling,
    WarmupDecay,
    without_loss_scaling,
)
from lface_tf.training.run import RunFolder
from lface_tf.training.settings import TrainConfig
from lface_tf.training.sharding import ShardedModel, Shards
from lface_tf.training.validation import Subset

Trained = FaceModel | ShardedModel
# The replicas' seeds lie this far apart, so that they stay clear of seeds that a user numbered.
_SEED_STRIDE = 1_000_003


def assemble(
    config: TrainConfig,
    make_backbone: Callable[[], keras.Model],
    num_classes: int,
    steps_per_epoch: int,
    replicas: Replicas,
) -> Trained:
    """Returns the compiled model with its optimiser built. `config` has its defaults filled in."""
    keras.utils.set_random_seed(config.seed)
    with replicas.strategy.scope(), _policy(config.precision):
        backbone = make_backbone()
    _prepare_layers(backbone, config)
    with replicas.strategy.scope():
        optimizer = _optimizer(config, steps_per_epoch, backbone)
    shards = None
    if config.shard_classes:
        shape = (num_classes, backbone.output.shape[1])
        slots = without_loss_scaling(optimizer).slot_names
        shards = Shards(config.new_head, shape, slots, replicas, config.seed)
    with replicas.strategy.scope():
        model: Trained = (
            ShardedModel(backbone, shards, config.batch_size)
            if shards
            else FaceModel(backbone, config.new_head(num_classes), dtype="float32")
        )
        model.compile(optimizer=optimizer, jit_compile=False, auto_scale_loss=False)
        optimizer.build(model.trainable_variables)
    if config.xla:
        for part in (model, *(shard.head for shard in (shards.local if shards else ()))):
            fuse(part)
    return model


class InferenceCopy:
    """The network in float32 and outside the strategy, as an export will hold it.

    Each method first copies the weights that the model has at that moment.
    """

    def __init__(self, model: Trained, spec: ModelInfo, run: RunFolder) -> None:
        self._model, self._spec, self._run = model, spec, run

    @functools.cached_property
    def backbone(self) -> keras.Model:
        return new_backbone(self._spec, self._run.path)

    @functools.cached_property
    def _engine(self) -> TensorFlowEngine:
        return TensorFlowEngine.of(self.backbone, self._spec)

    def embed(self, images: Subset) -> np.ndarray:
        return self.describe(images)[0]

    def describe(self, images: Subset) -> tuple[np.ndarray, np.ndarray]:
        """Returns unit embeddings, and the features by which an audit finds look-alikes."""
        self.backbone.set_weights(self._model.embedder.get_weights())
        embeddings, features = images.described(self._engine.describe, self._spec.image_size)
        return self._finite(embeddings), features

    def score(self, benchmark: Benchmark) -> list[BenchmarkRow]:
        self.backbone.set_weights(self._model.embedder.get_weights())
        size = self._spec.image_size
        return benchmark.score(lambda crops: self._finite(self._engine.embed_raw(crops)), size)

    def _finite(self, embeddings: np.ndarray) -> np.ndarray:
        if not np.isfinite(embeddings).all():
            step = int(self._model.optimizer.iterations.numpy())
            raise self._run.diverged("the embeddings are not finite", step)
        return embeddings


def _prepare_layers(backbone: keras.Model, config: TrainConfig) -> None:
    for layer in nested_layers(backbone):
        if config.sync_batch_norm and isinstance(layer, keras.layers.BatchNormalization):
            layer.synchronized = True
        for attribute in vars(layer).values():
            if isinstance(attribute, keras.random.SeedGenerator):
                _vary_by_replica(attribute)
    if backbone.name == USERS_OWN and config.precision != "float32":
        # A layer from a file has the policy that it was saved with, whatever the global one is.
        for layer in nested_layers(backbone):
            if layer.weights and not isinstance(layer, keras.Model):
                layer.dtype_policy = config.precision
    if config.freeze_batch_norm:
        freeze_statistics(backbone)
    freeze_early_layers(backbone.get_layer("trunk"), config.freeze_trunk)


def _vary_by_replica(generator: keras.random.SeedGenerator) -> None:
    """Keras mirrors a generator's state, so every replica would draw the same dropout mask.

    The state itself stays the same on all replicas, so a checkpoint holds it once.
    """
    shared_seed = generator.next

    def own_seed(ordered: bool = True) -> Any:
        seed = shared_seed(ordered)
        return seed + keras.ops.cast([replica_number() * _SEED_STRIDE % 2**31, 0], seed.dtype)

    generator.next = own_seed


def _optimizer(
    config: TrainConfig, steps_per_epoch: int, backbone: keras.Model
) -> keras.optimizers.Optimizer:
    assert config.learning_rate is not None and config.weight_decay is not None
    updates_per_epoch = steps_per_epoch // config.accumulate_steps
    total = config.epochs * updates_per_epoch
    warmup = min(round(config.warmup_epochs * updates_per_epoch), total // 2)
    optimizer = OPTIMIZERS[config.optimizer](
        WarmupDecay(config.learning_rate, config.schedule, warmup, total, config.accumulate_steps),
        config.momentum,
        config.weight_decay,
        backbone.trainable_variables,
        relative_rate=bool(config.relative_rate),
        clip_norm=config.clip_norm,
        accumulate_steps=config.accumulate_steps,
    )
    return AgreedLossScaling(optimizer) if config.precision == "mixed_float16" else optimizer


@contextlib.contextmanager
def _policy(name: str) -> Iterator[None]:
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous)
