"""Builds and compiles the model of a run."""

import contextlib
from collections.abc import Iterator

import keras

from lface_tf.backbones.norm import Norm
from lface_tf.config.train import TrainConfig
from lface_tf.internals import nested_layers
from lface_tf.recognition.embedder import new_backbone
from lface_tf.runs.spec import EmbedderSpec
from lface_tf.training.face_model import FaceModel, new_head
from lface_tf.training.fusion import fuse
from lface_tf.training.optimizers import new_optimizer


def assemble(
    config: TrainConfig, spec: EmbedderSpec, num_classes: int, steps_per_epoch: int
) -> FaceModel:
    """Call it in the strategy's scope. The optimiser is built, ready for a checkpoint."""
    keras.utils.set_random_seed(config.seed)
    with _policy(config.precision):
        backbone = new_backbone(spec)
    model = FaceModel(backbone, new_head(config, num_classes))
    for layer in nested_layers(backbone):
        if isinstance(layer, Norm):
            layer.synchronized = config.sync_batch_norm
    if config.xla:
        fuse(model)
    optimizer = new_optimizer(config, steps_per_epoch)
    model.compile(optimizer=optimizer, jit_compile=False, auto_scale_loss=False)
    optimizer.build(model.trainable_variables)
    return model


@contextlib.contextmanager
def _policy(name: str) -> Iterator[None]:
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous)
