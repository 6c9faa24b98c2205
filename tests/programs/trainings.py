"""Runs a JSON list of `lface train` command lines in one process, until one fails.

An entry may also be {name: arguments}, which calls that function of this file.
"""

import json
import os
import runpy
import shutil
import signal
import sys
from pathlib import Path

import pytest

from lface_tf.cli import main
from lface_tf.runtime import start_tensorflow

start_tensorflow()
sys.path.insert(0, str(Path(__file__).parents[1]))
import keras  # noqa: E402
import tensorflow as tf  # noqa: E402
from training import tiny  # noqa: E402

from lface_tf.heads.registry import register_head  # noqa: E402
from lface_tf.training import checkpoints, train  # noqa: E402
from lface_tf.training.distributed import Replicas, replica_number  # noqa: E402
from lface_tf.training.model import assemble  # noqa: E402
from lface_tf.training.optimizers import AgreedLossScaling, MomentumSGD  # noqa: E402
from lface_tf.training.settings import TrainConfig  # noqa: E402


def rewind(run, copy):
    """Copies a run without its last checkpoint. The other workers wait for the first to do it."""
    replicas = Replicas("auto")
    if replicas.is_chief:
        max(Path(shutil.copytree(run, copy)).glob("checkpoints/step-*")).unlink()
    replicas.wait_for_all()


def die_while_saving(step):
    """Kills this process once the checkpoint's blocks are written, and before it is."""
    write = checkpoints.write_arrays

    def write_or_die(path, arrays):
        if path.name == f"step-{step:010d}.npz":
            os.kill(os.getpid(), signal.SIGKILL)
        write(path, arrays)

    checkpoints.write_arrays = write_or_die


def overflow():
    """Prints a weight and the loss scale after a step in which only one replica overflows."""
    strategy = Replicas("mirrored", 2).strategy
    with strategy.scope():
        weight = keras.Variable([1.0])
        optimizer = AgreedLossScaling(MomentumSGD(0.25, 0.0, 0.0), initial_scale=8.0)
        optimizer.build([weight])

    @tf.function
    def step(gradients):
        strategy.run(lambda: optimizer.apply([gradients[replica_number()]], [weight]))

    for second in (float("inf"), 4.0):
        step(tf.constant([[4.0], [second]]))
        print("after", weight.numpy()[0], optimizer.dynamic_scale.numpy())


def dropout_masks():
    """Prints how many different masks two replicas draw in two steps."""
    replicas = Replicas("mirrored", 2)
    config = TrainConfig(data="-", run_dir="-", learning_rate=0.1, weight_decay=0, xla=False)

    def backbone():
        return keras.Sequential([keras.Input((64,)), keras.layers.Dropout(0.5, name="trunk")])

    embedder = assemble(config, backbone, 2, 2, replicas).embedder
    step = tf.function(
        lambda: replicas.strategy.run(lambda: embedder(tf.ones((1, 64)), training=True))
    )
    print("masks", len({mask.numpy().tobytes() for _ in range(2) for mask in step().values}))


tiny.install(pytest.MonkeyPatch())
train._export = lambda model, run: print("exporting") or run.exports
runpy.run_path(str(Path(__file__).parents[2] / "examples/own_head.py"))
register_head("noisy", tiny.Noisy, shardable=True)
for entry in json.loads(sys.argv[1]):
    if isinstance(entry, dict):
        [(name, arguments)] = entry.items()
        globals()[name](*arguments)
    elif status := main(entry):
        sys.exit(status)
