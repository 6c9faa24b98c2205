"""Times our trainer's step on a CPU, in turns with PyTorch's, eager and compiled.

    python benchmarks/train_speed.py small iresnet34 head

Both sides use SGD with momentum and L2 decay, and clip the backbone's gradient. It needs PyTorch,
and torch.compile needs a C++ compiler. `million` times our head alone, with a tenth of a million
classes sampled and with all of them.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch_reference
from timing import interleaved, report

from lface_tf.runtime import start_tensorflow

start_tensorflow(gpus=False)
import keras  # noqa: E402
import tensorflow as tf  # noqa: E402

from lface_tf.models.backbones import Norm, build_backbone  # noqa: E402
from lface_tf.training.distributed import Replicas  # noqa: E402
from lface_tf.training.model import assemble  # noqa: E402
from lface_tf.training.settings import TrainConfig  # noqa: E402

CELEBA_CLASSES, BUPT_CLASSES = 3796, 28_000
SHARED_SETTINGS = {"weight_decay": 5e-4, "clip_norm": 5.0}


def main() -> None:
    jobs = {
        "small": lambda: time_network("small", 64, 128, batch=128, rounds=12, calls=4),
        "iresnet34": lambda: time_network("iresnet34", 112, 512, batch=16, rounds=5, calls=1),
        "head": time_head,
        "million": time_sampling,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="+", choices=jobs)
    torch.set_flush_denormal(True)  # TensorFlow does so too.
    for job in parser.parse_args().jobs:
        jobs[job]()


def time_network(
    name: str, image_size: int, embedding_size: int, *, batch: int, rounds: int, calls: int
) -> None:
    model = our_model(lambda: build_backbone(name, image_size, embedding_size), CELEBA_CLASSES)
    theirs = torch_reference.network(name, image_size, embedding_size)
    steps = contenders(model, theirs, torch_reference.random_images(batch, image_size))
    report(f"{name}, {image_size} px, batch {batch}", interleaved(steps, rounds, calls), batch)


def time_head() -> None:
    model = our_model(last_layer_alone, BUPT_CLASSES)
    steps = contenders(model, torch.nn.BatchNorm1d(512), torch.randn(256, 512))
    report(f"The head, {BUPT_CLASSES:,} classes, batch 256", interleaved(steps, 12, 2), 256)


def time_sampling() -> None:
    steps = {
        name: our_step(our_model(last_layer_alone, 1_000_000, sample_rate=share), batch=256)
        for name, share in (("a tenth", 0.1), ("all", 1.0))
    }
    report("The head, 1,000,000 classes, batch 256", interleaved(steps, 3), 256)


def last_layer_alone() -> keras.Model:
    """The least backbone that gives the head's step a gradient to pass on and to clip."""
    return keras.Sequential([keras.Input((512,)), Norm(name="trunk")])


def contenders(
    model: keras.Model, theirs: torch.nn.Module, inputs: torch.Tensor
) -> dict[str, Callable[[], object]]:
    ours = sum(math.prod(weight.shape) for weight in model.embedder.trainable_weights)
    assert ours == sum(weight.numel() for weight in theirs.parameters())
    given = theirs, inputs, tuple(model.head.class_weights.shape)
    return {
        "lface": our_step(model, len(inputs)),
        "PyTorch": torch_reference.training_step(*given, **SHARED_SETTINGS),
        "torch.compile": torch_reference.training_step(*given, **SHARED_SETTINGS, compiled=True),
    }


def our_model(new_backbone: Callable[[], keras.Model], classes: int, **more: Any) -> keras.Model:
    settings = TrainConfig(
        data="-",
        run_dir="-",
        optimizer="sgd",
        learning_rate=torch_reference.LEARNING_RATE,
        **SHARED_SETTINGS,
        **more,
    )
    return assemble(settings, new_backbone, classes, 1000, Replicas())


def our_step(model: keras.Model, batch: int) -> Callable[[], object]:
    """The function that `fit` calls, on one random batch."""
    generator = np.random.default_rng(0)
    inputs = generator.uniform(0, 255, (batch, *model.embedder.input_shape[1:]))
    labels = generator.integers(model.head.num_classes, size=batch)
    data = tf.constant(inputs, tf.float32), tf.constant(labels, tf.int32)
    model.make_train_function()
    return lambda: float(model.train_function([data])["loss"])


if __name__ == "__main__":
    main()
