"""Checks the head on a GPU, and times a training step there beside PyTorch's.

    pip install keras filelock torch "jax[cuda13]"  # Choose the CUDA that PyTorch is built for.
    pip install --no-deps -e .
    python benchmarks/gpu.py

It needs no TensorFlow: our side is `FaceModel` under Keras's JAX back end. Both sides run the
backbone in bfloat16 and the head in float32, and update by SGD with momentum. Where the GPU has
TF32, both use it for the head's products while they are timed. `--miniature` runs the same code on
tiny sizes, to test the script on a CPU. Without PyTorch, only our side is timed.

Each contender has a process of its own, since JAX and PyTorch each keep the memory that they have
used. A time runs from an idle device to an idle device, and leaves out compilation and the input
pipeline: the one batch is on the device already.
"""

from __future__ import annotations

import argparse
import importlib.util
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

os.environ["KERAS_BACKEND"] = "jax"
sys.path.append(str(Path(__file__).parents[1] / "tests"))

TOLERANCE = 1e-4
WARM_UP_STEPS, ROUNDS = 3, 5
LEARNING_RATE, MOMENTUM = 1e-5, 0.9


class Work(NamedTuple):
    """A training step to time. With no `backbone`, it is that of the head alone."""

    backbone: str | None
    classes: int
    batch: int = 256
    image_size: int = 112
    embedding_size: int = 512
    steps_per_round: int = 20

    def __str__(self) -> str:
        network = f"{self.backbone} at {self.image_size} px" if self.backbone else "The head alone"
        return f"{network}, {self.classes:,} classes, batch {self.batch}"


FULL_SIZE = (Work("iresnet34", 28_000), Work(None, 1_000_000))
MINIATURE = (Work("small", 50, 4, 16, 8, 2), Work(None, 500, 4, 16, 8, 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--miniature", action="store_true", help="Use tiny sizes, on any device.")
    parser.add_argument("--no_compile", action="store_true", help="Leave torch.compile out.")
    given = parser.parse_args()
    works, needs_gpu = MINIATURE if given.miniature else FULL_SIZE, not given.miniature

    speeds = {"FaceModel": in_own_process(check_and_time_ours, works, needs_gpu)}
    if importlib.util.find_spec("torch"):
        speeds["PyTorch"] = in_own_process(time_pytorch, works, needs_gpu, False)
        if not given.no_compile:
            speeds["torch.compile"] = in_own_process(time_pytorch, works, needs_gpu, True)
    else:
        print("PyTorch is not installed, so only FaceModel is timed.")

    for work in works:
        print(f"{work}: images a second, as the median of {ROUNDS} rounds and their range")
        ours = statistics.median(speeds["FaceModel"][work])
        for name, speeds_by_work in speeds.items():
            rounds = speeds_by_work[work]
            median = statistics.median(rounds)
            line = f"  {name:<14}{median:>10,.0f} ({min(rounds):,.0f} to {max(rounds):,.0f})"
            print(line if name == "FaceModel" else f"{line}; ours is {ours / median:.2f} times it")


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def images_per_second(work: Work, step: Callable[[], Any], wait: Callable[[], Any]) -> list[float]:
    """The speed in each round. `step` queues work and gives its loss, and `wait` lets it finish."""
    for _ in range(WARM_UP_STEPS):
        step()
    speeds = []
    for _ in range(ROUNDS):
        wait()
        start = time.perf_counter()
        for _ in range(work.steps_per_round):
            loss = step()
        wait()
        speeds.append(work.batch * work.steps_per_round / (time.perf_counter() - start))
    if not np.isfinite(float(loss)):
        sys.exit(f"{work}: the loss is not finite, so the time means nothing.")
    return speeds


# Our side.


def check_and_time_ours(works: tuple[Work, ...], needs_gpu: bool) -> dict[Work, list[float]]:
    import jax

    device = jax.devices()[0]
    if needs_gpu and device.platform != "gpu":
        sys.exit("JAX sees no GPU. Install its build for CUDA, or try --miniature.")
    print(f"JAX {jax.__version__} is on {device.device_kind}.", flush=True)
    with jax.default_matmul_precision("highest"):  # TF32 keeps only three digits.
        errors = errors_of_head()
    listed = ", ".join(f"{name} {error:.0e}" for name, error in errors.items())
    print(f"The head's errors against tests/naive.py: {listed}", flush=True)
    if not all(error <= TOLERANCE for error in errors.values()):
        sys.exit(f"The head is wrong on this device: an error is above {TOLERANCE}.")
    return {work: time_ours(work) for work in works}


def errors_of_head() -> dict[str, float]:
    """The largest errors in one compiled step of `FaceModel`, and in the margins that follow it."""
    import keras
    import naive

    import lface_tf as lf

    classes, size, scale = 5, 4, 8.0
    generator = np.random.default_rng(0)
    x, w = generator.normal(size=(10, size)), generator.normal(size=(classes, size))
    labels, d_c = np.arange(len(x)) % classes, generator.uniform(0.2, 1.8, classes)
    # The embedder is a matrix that starts as the identity, so its gradient checks the embeddings'.
    dense = keras.layers.Dense(size, use_bias=False, kernel_initializer="identity")
    head = lf.FairClassMargin(classes, scale)
    model = lf.FaceModel(keras.Sequential([keras.Input((size,)), dense]), head)
    head.class_weights.assign(w)
    head.d_c.assign(d_c)
    model.compile(keras.optimizers.SGD(1.0), jit_compile=True)
    history = model.fit(x, labels, batch_size=len(x), verbose=0).history

    def loss(kernel: np.ndarray, weights: np.ndarray) -> float:
        return naive.head_loss("FairClassMargin", x @ kernel, weights, labels, scale, None, d_c)

    identity, f_c = np.eye(size), np.zeros(classes)
    _, next_d_c = naive.favoritism(x, w, labels, f_c, d_c, "margin", scale, 0.3, gamma=10, h=1)
    compared = {
        "loss": (history["loss"][0], loss(identity, w)),
        "embedder's gradient": (
            identity - dense.kernel.numpy(),
            naive.gradient(lambda kernel: loss(kernel, w), identity),
        ),
        "class weights' gradient": (
            w - head.class_weights.numpy(),
            naive.gradient(lambda weights: loss(identity, weights), w),
        ),
        "d_c": (head.d_c.numpy(), next_d_c),
    }
    return {name: np.abs(np.subtract(*pair)).max() for name, pair in compared.items()}


def time_ours(work: Work) -> list[float]:
    """Times `FaceModel.train_step`, compiled and given its state back as `fit` does it."""
    import jax
    import keras

    import lface_tf as lf
    from lface_tf.models.backbones import build_backbone

    keras.config.set_dtype_policy("mixed_bfloat16")
    if work.backbone:
        embedder = build_backbone(work.backbone, work.image_size, work.embedding_size)
    else:  # One small layer, so that the step includes the gradient of the embeddings.
        size = work.embedding_size
        embedder = keras.Sequential([keras.Input((size,)), keras.layers.Dense(size)])
    model = lf.FaceModel(embedder, lf.FairClassMargin(work.classes))
    model.compile(keras.optimizers.SGD(LEARNING_RATE, MOMENTUM))
    model.optimizer.build(model.trainable_variables)

    generator = np.random.default_rng(0)
    inputs = generator.uniform(0, 255, (work.batch, *embedder.input_shape[1:])).astype("float32")
    batch = jax.device_put((inputs, generator.integers(work.classes, size=work.batch)))
    variables = (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )
    state = tuple([variable.value for variable in group] for group in variables)
    train_step = jax.jit(model.train_step, donate_argnums=0)

    def step() -> Any:
        nonlocal state
        logs, state = train_step(state, batch)
        return logs["loss"]

    return images_per_second(work, step, lambda: jax.block_until_ready(state))


# PyTorch's side.


def time_pytorch(
    works: tuple[Work, ...], needs_gpu: bool, compiled: bool
) -> dict[Work, list[float]]:
    import torch

    on_gpu = torch.cuda.is_available()
    if needs_gpu and not on_gpu:
        sys.exit("PyTorch sees no GPU. Install its build for CUDA.")
    device = torch.cuda.get_device_name() if on_gpu else "cpu"
    print(f"PyTorch {torch.__version__} is on {device}.", flush=True)
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")  # This allows TF32, which is JAX's default.
    wait = torch.cuda.synchronize if on_gpu else torch.cpu.synchronize
    return {
        work: images_per_second(
            work, pytorch_step(work, "cuda" if on_gpu else "cpu", compiled), wait
        )
        for work in works
    }


def pytorch_step(work: Work, device: str, compiled: bool) -> Callable[[], Any]:
    import torch
    import torch_reference

    if work.backbone:
        embedder = torch_reference.network(work.backbone, work.image_size, work.embedding_size)
        inputs = torch_reference.random_images(work.batch, work.image_size)
    else:
        embedder = torch.nn.Linear(work.embedding_size, work.embedding_size)
        inputs = torch.randn(work.batch, work.embedding_size)
    return torch_reference.training_step(
        embedder.to(device),
        inputs.to(device),
        (work.classes, work.embedding_size),
        compiled=compiled,
        bfloat16=True,
    )


if __name__ == "__main__":
    main()
