"""Builds and compiles the model of a run."""

import contextlib
from collections.abc import Callable, Iterator

import keras

from lface_tf.heads.model import FaceModel
from lface_tf.models.backbones import Norm
from lface_tf.runtime import nested_layers
from lface_tf.training.distributed import Replicas
from lface_tf.training.fine_tuning import freeze_early_layers, freeze_statistics
from lface_tf.training.kernels import fuse
from lface_tf.training.optimizers import (
    OPTIMIZERS,
    AgreedLossScaling,
    WarmupDecay,
    without_loss_scaling,
)
from lface_tf.training.settings import TrainConfig
from lface_tf.training.sharding import ShardedModel, Shards

Trained = FaceModel | ShardedModel


def assemble(
    config: TrainConfig,
    new_backbone: Callable[[], keras.Model],
    num_classes: int,
    steps_per_epoch: int,
    replicas: Replicas,
) -> Trained:
    """`config` has its defaults resolved. The optimiser is built, ready for a checkpoint."""
    keras.utils.set_random_seed(config.seed)
    with replicas.strategy.scope(), _policy(config.precision):
        backbone = new_backbone()
    for layer in nested_layers(backbone):
        if isinstance(layer, Norm):
            layer.synchronized = config.sync_batch_norm
    if config.freeze_batch_norm:
        freeze_statistics(backbone)
    freeze_early_layers(backbone.get_layer("trunk"), config.freeze_trunk)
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
