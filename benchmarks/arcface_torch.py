"""Checks that our trainer gives the losses of InsightFace's arcface_torch, step by step.

    python benchmarks/arcface_torch.py insightface/recognition/arcface_torch

The argument is a folder of your own checkout of https://github.com/deepinsight/insightface, whose
code this script runs. It needs PyTorch, and no GPU.

Their side is `main` of their train_v2.py, with their configs/ms1mv3_r50.py. Our side is the model
that `lface train` assembles from configs/ms1mv3_r50.flags. Both train one small network in
float32, from the same weights, on the same 200 batches of the bundled faces. Each control then
changes one of our settings, and must fail the same check.

The network's hidden layers use tanh. With PReLU there, a rounding error moves some input across
zero, which changes a gradient, and the runs drift apart. Their code then fails the check against
itself, as `--prelu` shows.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import dataclasses
import importlib
import io
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch import nn

from lface_tf.runtime import start_tensorflow

start_tensorflow(gpus=False)
import keras  # noqa: E402

from lface_tf.faces.orl import read_orl  # noqa: E402
from lface_tf.flags import parse  # noqa: E402
from lface_tf.models.backbones import Norm, Slope, joined  # noqa: E402
from lface_tf.training.distributed import Replicas  # noqa: E402
from lface_tf.training.model import assemble  # noqa: E402
from lface_tf.training.settings import TrainConfig  # noqa: E402

RECIPE = Path(__file__).parents[1] / "configs/ms1mv3_r50.flags"
TOLERANCE = 1e-3
CONTROLS = {
    "no clipping": {"clip_norm": 0.0},
    "no weight decay": {"weight_decay": 0.0},
    "a schedule of power 2": {"schedule": "polynomial"},
    "the margin's own gradient": {"head_options": ""},
}
PEOPLE, SIDE, BATCH, STEPS_PER_EPOCH = 40, 17, 128, 10
# Noise in the pixels keeps the network from learning the faces by heart, and the loss above zero.
NOISE = 60
# Their README trains this config on eight GPUs.
THEIR_GPUS = 8

Batch = tuple[np.ndarray, np.ndarray]


class TheirRun(NamedTuple):
    """The weights that their trainer began with, and its loss at each step."""

    network: nn.Module
    class_weights: np.ndarray
    losses: np.ndarray


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path, help="The folder that holds their train_v2.py.")
    parser.add_argument("--seed", type=int, default=0, help="Of the network and the batches.")
    parser.add_argument("--prelu", action="store_true", help="Use PReLU in place of tanh.")
    given = parser.parse_args()
    if not (given.checkout / "train_v2.py").is_file():
        parser.error(f"{given.checkout} has no train_v2.py. Give recognition/arcface_torch.")

    recipe, _ = parse(TrainConfig, [f"--flagfile={RECIPE}"])
    epochs = draw_batches(recipe.epochs, given.seed)
    torch.manual_seed(given.seed)
    network = their_network(recipe.embedding_size, given.prelu)
    with their_trainer(given.checkout) as trainer:
        config = trainer.get_config("configs/ms1mv3_r50")
        check_other_settings(recipe, config)
        theirs = run_theirs(trainer, config, network, epochs)
        again = run_theirs(trainer, config, with_rounding_errors(network), epochs)

    def gap(name: str, losses: np.ndarray) -> float:
        largest = np.abs(losses - theirs.losses).max()
        print(f"  {name:<48}{largest:.1e}", flush=True)
        return largest

    first, last = theirs.losses[[0, -1]]
    print(f"In {len(theirs.losses)} steps their loss falls from {first:.4f} to {last:.4f}.")
    print("The largest difference from it, at any step:")
    gap("theirs, from weights that differ by rounding", again.losses)
    if not gap("ours", run_ours(recipe, theirs, epochs, given.prelu)) <= TOLERANCE:
        sys.exit(f"Our losses are not within {TOLERANCE} of theirs.")
    for name, change in CONTROLS.items():
        losses = run_ours(dataclasses.replace(recipe, **change), theirs, epochs, given.prelu)
        if gap(f"ours with {name}", losses) <= TOLERANCE:
            sys.exit(f"The check does not notice {name}.")
    print(f"Our losses are within {TOLERANCE} of theirs, and no control's are.")


def check_other_settings(recipe: TrainConfig, config: Any) -> None:
    """Compares the settings that a small run on a CPU replaces, or does not use."""
    benchmarks = [Path(file).stem for file in recipe.benchmarks.split(",")]
    compared = {
        "backbone": (recipe.backbone, config.network.replace("r", "iresnet")),
        "batch_size": (recipe.batch_size, config.batch_size * THEIR_GPUS),
        "precision": (recipe.precision, "mixed_float16" if config.fp16 else "float32"),
        "benchmarks": (benchmarks, config.val_targets),
    }
    for name, (ours, theirs) in compared.items():
        if ours != theirs:
            sys.exit(f"{RECIPE.name} has {ours} for --{name}, where their config means {theirs}.")


def draw_batches(epochs: int, seed: int) -> list[list[Batch]]:
    """Each epoch's batches of ORL's faces, as RGB pixels and labels."""
    files = read_orl()
    names = sorted(name for name in files if name.endswith(".png"))
    faces = [Image.open(io.BytesIO(files[name])).convert("RGB") for name in names]
    pixels = np.array([face.resize((SIDE, SIDE)) for face in faces], np.float32)
    labels = np.unique([name.split("/")[1] for name in names], return_inverse=True)[1]
    generator = np.random.default_rng(seed)

    def batch() -> Batch:
        rows = generator.integers(len(names), size=BATCH)
        noise = generator.standard_normal(pixels[rows].shape, np.float32)
        return pixels[rows] + NOISE * noise, labels[rows]

    return [[batch() for _ in range(STEPS_PER_EPOCH)] for _ in range(epochs)]


# The network, in each framework. It has every kind of weight that an IResNet has: its PReLU acts on
# the pixels, which are equal on both sides. Each map has an odd side, so that both pad it alike.


def their_network(embedding_size: int, prelu: bool) -> nn.Module:
    network = nn.Sequential(nn.PReLU(3))
    for inputs, outputs in ((3, 16), (16, 32)):
        network.append(nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False))
        network.extend([nn.BatchNorm2d(outputs), nn.PReLU(outputs) if prelu else nn.Tanh()])
    network.append(nn.Conv2d(32, embedding_size, 5, bias=False))
    return network.extend([nn.Flatten(), nn.BatchNorm1d(embedding_size)])


def our_network(embedding_size: int, prelu: bool) -> keras.Model:
    trunk = keras.Sequential([keras.Input((SIDE, SIDE, 3)), Slope()], name="trunk")
    for filters in (16, 32):
        trunk.add(keras.layers.Conv2D(filters, 3, strides=2, padding="same", use_bias=False))
        trunk.add(Norm(activate=prelu))
        trunk.add(keras.layers.Activation(None if prelu else "tanh"))
    embedding = keras.layers.Conv2D(embedding_size, 5, use_bias=False)
    neck = keras.Sequential([embedding, keras.layers.Flatten(), Norm()], name="neck")
    return joined("network", keras.layers.Rescaling(1 / 127.5, -1, name="scaling"), trunk, neck)


def with_rounding_errors(network: nn.Module) -> nn.Module:
    """A copy in which each weight has moved by about the precision of float32."""
    network = copy.deepcopy(network)
    for weight in network.parameters():
        weight.data *= 1 + 1e-7 * torch.randn_like(weight)
    return network


# Our side.


def run_ours(
    recipe: TrainConfig, start: TheirRun, epochs: list[list[Batch]], prelu: bool
) -> np.ndarray:
    """The loss at each step, from the weights that their run began with."""
    recipe = dataclasses.replace(recipe, precision="float32", batch_size=BATCH)
    model = assemble(
        recipe,
        lambda: our_network(recipe.embedding_size, prelu),
        PEOPLE,
        STEPS_PER_EPOCH,
        Replicas(),
    )
    weights = zip(model.embedder.trainable_weights, start.network.parameters(), strict=True)
    for ours, theirs in weights:
        values = theirs.detach().numpy()
        ours.assign(values.transpose(2, 3, 1, 0) if values.ndim == 4 else values)
    model.head.class_weights.assign(start.class_weights)
    losses = []
    for batches in epochs:
        for pixels, labels in batches:
            model.reset_metrics()  # Keras reports the mean loss since the last reset.
            losses.append(model.train_on_batch(pixels, labels, return_dict=True)["loss"])
        gamma, h = recipe.gamma_and_h()
        model.head.end_epoch(gamma=gamma, h=h)
    return np.array(losses)


# Their side.


def run_theirs(
    trainer: ModuleType, config: Any, network: nn.Module, epochs: list[list[Batch]]
) -> TheirRun:
    """Runs their `main`, with our small network and our batches in place of its own."""
    losses, class_weights, make_head = [], [], trainer.PartialFC_V2

    def recorded_head(*arguments: Any) -> nn.Module:
        head = make_head(*arguments)
        class_weights.append(head.weight.detach().numpy().copy())
        return head

    def record_loss(step: int, loss: Any, *_: Any) -> None:
        losses.append(loss.val)

    loader = mock.MagicMock()  # Each pass over it gives the next epoch.
    loader.__iter__.side_effect = [map(_as_tensors, batches) for batches in epochs]
    with tempfile.TemporaryDirectory() as output:
        config = _Config(config, num_classes=PEOPLE, batch_size=BATCH, fp16=False, output=output)
        config.num_image = BATCH * STEPS_PER_EPOCH
        with mock.patch.multiple(
            trainer,
            get_config=lambda _: config,
            get_model=lambda *_, **__: copy.deepcopy(network),
            get_dataloader=lambda *_: loader,
            PartialFC_V2=recorded_head,
            CallBackLogging=lambda **_: record_loss,
            init_logging=mock.Mock(),
            logging=mock.Mock(),
        ):
            trainer.main(SimpleNamespace(config=None))
    return TheirRun(network, class_weights[0], np.array(losses))


def _as_tensors(batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    pixels, labels = map(torch.tensor, batch)
    return pixels.permute(0, 3, 1, 2) / 127.5 - 1, labels


@contextlib.contextmanager
def their_trainer(checkout: Path) -> Iterator[ModuleType]:
    """Imports their train_v2.py, with stand-ins for CUDA, MXNet's records and TensorBoard.

    None of the stand-ins computes anything: their head, margin, clipping, optimiser and schedule
    run as they are written.
    """
    unused = ("dataset", "utils.utils_callbacks", "torch.utils.tensorboard")
    sys.modules.update({name: mock.MagicMock() for name in unused})
    sys.modules["easydict"] = mock.Mock(EasyDict=_Config)
    sys.path.insert(0, str(checkout))
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    scheduler = torch.optim.lr_scheduler.LRScheduler
    with (
        warnings.catch_warnings(action="ignore"),
        mock.patch("torch.distributed.init_process_group"),
        mock.patch("torch.cuda.set_device"),
        mock.patch("torch.Tensor.cuda", lambda tensor: tensor),
        mock.patch("torch.nn.Module.cuda", lambda module: module),
        mock.patch("torch.nn.parallel.DistributedDataParallel", _OneProcess),
        # Their scheduler passes `verbose`, which PyTorch no longer takes.
        mock.patch(
            "torch.optim.lr_scheduler._LRScheduler.__init__",
            lambda self, *arguments, verbose, **rest: scheduler.__init__(self, *arguments, **rest),
        ),
    ):
        yield importlib.import_module("train_v2")
    torch.distributed.destroy_process_group()


class _Config(dict):
    """Stands in for `EasyDict`, a dictionary whose keys are also attributes."""

    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


class _OneProcess(nn.Module):
    """Stands in for `DistributedDataParallel`, which has nothing to sum in one process."""

    register_comm_hook = _set_static_graph = mock.Mock()

    def __init__(self, module: nn.Module, **_: Any) -> None:
        super().__init__()
        self.module = module

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.module(images)


if __name__ == "__main__":
    main()
