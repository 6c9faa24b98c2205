"""The training step beside PyTorch's: train_speed.py small iresnet34 head favoritism million MODEL

MODEL is the folder of an imported model to fine-tune. `compiled` adds torch.compile as a contender,
of the backbone or in `head` of the loss, and `direct` our own step with oneDNN's convolutions.
Needs: pip install torch
"""

import functools
import math
import statistics
import sys
import timeit
from collections.abc import Callable
from pathlib import Path
from unittest import mock

from timing import interleaved, peak_gb, report

from lface_tf.runtime import start_tensorflow

start_tensorflow()
import keras  # noqa: E402
import tensorflow as tf  # noqa: E402
from op_profile import print_profile  # noqa: E402

from lface_tf import ArcFace, FaceModel, FairClassMargin  # noqa: E402
from lface_tf.models.embedder import new_backbone  # noqa: E402
from lface_tf.models.origin import open_origin  # noqa: E402
from lface_tf.models.record import ModelInfo  # noqa: E402
from lface_tf.runtime import nested_layers  # noqa: E402
from lface_tf.training.distributed import Replicas  # noqa: E402
from lface_tf.training.kernels import fuse  # noqa: E402
from lface_tf.training.model import assemble  # noqa: E402
from lface_tf.training.optimizers import MomentumSGD  # noqa: E402
from lface_tf.training.settings import TrainConfig  # noqa: E402

CLASSES, REPLICAS = 3796, Replicas()


def assembled(spec: ModelInfo, folder: Path | None = None) -> keras.Model:
    config = TrainConfig(
        data="-", run_dir="-", optimizer="sgd", learning_rate=1e-5, weight_decay=5e-4,
        init_from=folder, freeze_batch_norm=bool(folder),
    )  # fmt: skip
    return assemble(config, functools.partial(new_backbone, spec, folder), CLASSES, 1000, REPLICAS)


def model_step(model: keras.Model, size: int, batch: int) -> Callable[[], object]:
    """The function that `fit` calls."""
    labels = tf.random.uniform([batch], maxval=CLASSES, dtype=tf.int32)
    data = (tf.random.uniform([batch, size, size, 3], maxval=255), labels)
    model.make_train_function()
    return lambda: float(model.train_function([data])["loss"])


def operations(backbone: keras.Model) -> int:
    """An image's floating-point operations in a step, as plain convolutions need them."""
    return 6 * sum(
        math.prod(layer.kernel.shape) * math.prod(layer.output.shape[1:-1])
        for layer in nested_layers(backbone)
        if isinstance(getattr(layer, "kernel", None), keras.Variable)
    )


def network(spec: ModelInfo, batch: int, *turns: int, folder: Path | None = None) -> None:
    import torch
    import torch_reference

    torch.set_flush_denormal(True)  # As TensorFlow does.
    model, size, embedding = assembled(spec, folder), spec.image_size, spec.embedding_size
    if folder:
        theirs = torch_reference.Imported(open_origin(folder).network).eval()
    else:
        theirs = torch_reference.network(spec.backbone, size, embedding)
    ours = sum(math.prod(weight.shape) for weight in model.embedder.trainable_weights)
    assert ours == sum(weight.numel() for weight in theirs.parameters())
    pixels = (255 * torch.rand(batch, 3, size, size)).contiguous(memory_format=torch.channels_last)
    steps = {
        "lface": model_step(model, size, batch),
        "PyTorch": torch_reference.step_for(theirs, pixels, CLASSES, embedding),
    }
    if "direct" in sys.argv:
        with mock.patch("lface_tf.training.kernels.use_matrix_products"):
            steps["direct"] = model_step(assembled(spec, folder), size, batch)
    if "compiled" in sys.argv:
        compiled = torch.compile(theirs)
        steps["torch.compile"] = torch_reference.step_for(compiled, pixels, CLASSES, embedding)
    seconds, square = interleaved(steps, *turns), tf.random.normal((2048, 2048))
    report(f"{folder or spec.backbone}, {size} px, batch {batch}", seconds, batch)
    peak = 2 * 2048**3 / min(timeit.repeat(lambda: square @ square, number=1))
    share = operations(model.embedder) * batch / statistics.median(seconds["lface"]) / peak
    print(f"  {share:.0%} of the matrix product's {peak / 1e9:.0f} GFLOP/s")
    print_profile(steps["lface"])


def head_step(classes: int, sample_rate: float = 1.0) -> Callable[[], object]:
    head = FairClassMargin(classes, sample_rate=sample_rate)
    head.build((None, 512))
    fuse(head)
    optimizer = MomentumSGD(1e-3, 0.9, 5e-4)
    optimizer.build(head.trainable_weights)
    embeddings = tf.random.normal([256, 512])
    labels = tf.random.uniform([256], maxval=classes, dtype=tf.int32)

    @tf.function
    def step(embeddings: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(embeddings)
            loss = tf.reduce_mean(head.training_loss(embeddings, labels)[0])
        to_backbone, to_weights = tape.gradient(loss, [embeddings, head.class_weights.value])
        optimizer.apply([to_weights], [head.class_weights])
        return to_backbone

    return lambda: step(embeddings, labels).numpy()


def head() -> None:
    import torch
    import torch_reference

    embeddings = torch.randn(256, 512, requires_grad=True)
    theirs = functools.partial(torch_reference.step_for, torch.nn.Identity(), embeddings, 28_000)
    steps = {"lface": head_step(28_000), "PyTorch": theirs(512)}
    if "compiled" in sys.argv:
        steps["torch.compile"] = theirs(512, compile_head=True)
    report("head, 28,000 classes", interleaved(steps, 12, 2), 256)


def favoritism() -> None:
    """Epochs of 440 steps, the CelebA set's, in alternating slices, and the update."""
    spec, steps = ModelInfo("small", 64, 128), 440
    fair, backbone = assembled(spec), assembled(spec).embedder
    with REPLICAS.strategy.scope():
        plain = FaceModel(backbone, ArcFace(CLASSES))
        fuse(plain)
        plain.compile(MomentumSGD(1e-5, 0.9, 5e-4), jit_compile=False)
    contenders = {"ArcFace": model_step(plain, 64, 128), "LabellessFace": model_step(fair, 64, 128)}
    seconds = interleaved(contenders, steps // 2, 2)
    totals = {name: 2 * sum(times) for name, times in seconds.items()}
    totals["LabellessFace"] += timeit.timeit(fair.head.end_epoch, number=1)
    report("steps", seconds, 128)
    extra = totals["LabellessFace"] / totals["ArcFace"] - 1
    print(f"  seconds for an epoch with its update: {totals}, {extra:+.2%}")


def million() -> None:
    """Run it alone, since it reports the process's peak memory."""
    sampled = head_step(1_000_000, 0.1)
    interleaved({"sampled": sampled}, 1)
    print(f"1,000,000 classes, a tenth sampled: peak memory {peak_gb():.1f} GB")
    report("1,000,000 classes", interleaved({"sampled": sampled, "full": head_step(10**6)}, 3), 256)


if __name__ == "__main__":
    jobs: dict[str, Callable[[], None]] = {
        "small": lambda: network(ModelInfo("small", 64, 128), 128, 12, 4),
        "iresnet34": lambda: network(ModelInfo("iresnet34", 112, 512), 16, 5, 1),
        **dict.fromkeys(("compiled", "direct"), lambda: None),
        "head": head,
        "favoritism": favoritism,
        "million": million,
    }
    for job in sys.argv[1:] or sys.exit(__doc__):
        if job in jobs:
            jobs[job]()
        else:
            network(open_origin(Path(job)).spec, 32, 8, 1, folder=Path(job))
