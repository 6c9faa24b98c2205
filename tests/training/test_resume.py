"""Stopping and resuming, on one replica, on two, and on two workers, with or without shards.

Tracing a step takes seconds and starting a process takes more. So one run is the reference for
nearly all the others, and one process does everything that needs two replicas.
"""

import json
import runpy
import shutil
import signal
import socket

import numpy as np
import pytest
from samples import ROOT, finish, last_checkpoint, read_rows, start
from training import tiny

from lface_tf.cli import main
from lface_tf.heads.registry import HEADS
from lface_tf.training.callbacks import Rebalancer
from lface_tf.training.run import RunFolder, class_blocks

pytestmark = pytest.mark.slow
# It has SGD, because Adam turns rounding noise in a gradient that should be zero into full steps.
# An epoch is four steps and two updates, so a run that stops at an odd step holds half an update.
RECIPE = (
    "--optimizer=sgd", "--learning_rate=0.002", "--sync_batch_norm", "--epochs=3",
    "--rebalance=0.8", "--clip_norm=5", "--accumulate_steps=2", "--deterministic",
)  # fmt: skip
NEARLY = (*RECIPE, "--stop_at_step=11")
DISTANT = (*NEARLY, "--head=distant", "--head_options=rate=0.75")
# Each of these has every kind of state that its head can have. Its first epoch ends at step 18.
STATEFUL = {
    "mixed": ("--head=mixfairface", "--lookalike=0.2", "--dropout=0.3", "--optimizer=sgd"),
    "float16": ("--head=noisy", "--shard_classes", "--xla", "--precision=mixed_float16"),
}
SAMPLED = (
    "--sample_rate=0.5", "--batch_size=4", "--accumulate_steps=2", "--deterministic",
    "--checkpoint_steps=21", "--stop_at_step=25",
)  # fmt: skip


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        tiny.install(patch)
        yield tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def command(prepared, runs):
    shared = ("train", f"--data={prepared}", *tiny.FLAGS)
    return lambda name, *flags: [*shared, f"--run_dir={runs / name}", *flags]


@pytest.fixture(scope="module")
def one(command, runs):
    """The reference: one replica, with no interruption."""
    assert main(command("one", *NEARLY)) == 0
    saved = last_checkpoint(runs / "one")
    assert np.ptp(saved["sampling_weights"]) > 1 and np.ptp(saved["head/d_c"]) > 0.05
    assert saved["optimizer/gradient_sum/head/class_weights"].any()
    return runs / "one"


@pytest.fixture(scope="module")
def terminated(command, runs):
    """The reference's recipe, paused by a SIGTERM that came during its fifth step."""

    def terminate(_, batch, logs):
        if batch == 0 and (runs / "terminated/history.csv").exists():
            signal.raise_signal(signal.SIGTERM)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Rebalancer, "on_train_batch_begin", terminate)
        assert main(command("terminated", *NEARLY)) == 128 + signal.SIGTERM
    return runs / "terminated"


@pytest.fixture(scope="module")
def two_replicas(command, runs):
    """What the process with two replicas printed."""

    def on_two(name, *flags):
        return command(name, *flags, "--cpu_replicas=2")

    entries = [
        {"overflow": []},
        {"dropout_masks": []},
        on_two("two", *NEARLY),
        on_two("shards", *RECIPE, "--shard_classes", "--stop_at_step=3"),
        on_two("distant_shards", *DISTANT, "--shard_classes"),
    ]
    for name, flags in STATEFUL.items():
        entries += [
            on_two(name, *SAMPLED, *flags),
            {"rewind": [str(runs / name), str(runs / f"{name}_resumed")]},
            on_two(f"{name}_resumed", *SAMPLED, *flags),
        ]
    return finish(trainings(*entries, on_two("uneven", "--batch_size=15")), 1)


def trainings(*entries, **environment):
    return start(ROOT / "tests/programs/trainings.py", json.dumps(entries), **environment)


def variables(run):
    """The last checkpoint's, with the blocks of sharded classes joined."""
    blocks = [dict(np.load(path)) for *_, path in class_blocks(RunFolder(run).latest_checkpoint())]
    joined = {name: np.concatenate([b[name] for b in blocks]) for b in blocks[:1] for name in b}
    return {n: v for n, v in last_checkpoint(run).items() if n != "class_blocks"} | joined


def assert_equal_runs(a, b, tolerance=0):
    first, second = variables(a), variables(b)
    assert first.keys() == second.keys()
    for name, value in first.items():
        if not tolerance:
            np.testing.assert_array_equal(value, second[name], err_msg=name)
        elif name.startswith("optimizer/"):  # A wrong clipping shows here first.
            scale = max(1, np.abs(value).max())
            np.testing.assert_allclose(value, second[name], 0, 1e-3 * scale, err_msg=name)
        elif value.shape == second[name].shape:  # A sum has a row for each replica.
            np.testing.assert_allclose(value, second[name], tolerance, tolerance, err_msg=name)


def test_a_terminated_and_resumed_run_equals_an_uninterrupted_one(
    one, terminated, command, runs, lface
):
    resumed = shutil.copytree(terminated, runs / "resumed")
    assert "Resuming at step 5" in lface(*command("resumed", *NEARLY))
    assert_equal_runs(one, resumed)
    assert len({(run / "favoritism.csv").read_text() for run in (one, resumed)}) == 1
    histories = [read_rows(run / "history.csv") for run in (one, resumed)]
    assert len({tuple(row["learning_rate"] for row in rows) for rows in histories}) == 1


def test_two_replicas_clip_and_accumulate_to_the_weights_of_one(one, two_replicas, runs):
    assert_equal_runs(one, runs / "two", 1e-5)
    assert two_replicas.strip().endswith("by the 2 replicas, with at least 2 images for each.")


def test_an_overflow_on_one_replica_skips_the_step_on_all(two_replicas):
    after = [line for line in two_replicas.splitlines() if line.startswith("after")]
    assert after == ["after 1.0 4.0", "after 0.5 4.0"]


def test_no_dropout_mask_repeats_across_replicas_or_steps(two_replicas):
    assert "masks 4" in two_replicas.splitlines()


def test_every_kind_of_state_resumes_exactly_within_an_update(two_replicas, runs):
    assert two_replicas.count("Resuming at step 21") == len(STATEFUL)
    for name in STATEFUL:
        assert_equal_runs(runs / name, runs / f"{name}_resumed")
    mixed = variables(runs / "mixed")
    assert mixed["head/isolation"].any()
    assert mixed["backbone/seed_generator/seed_generator_state"][1] >= 25
    velocity = variables(runs / "float16")["optimizer/velocity/head/class_weights"]
    assert velocity[:6].any(axis=1).sum() >= 4 and velocity[6:].any(axis=1).sum() >= 4


def test_the_manuals_head_trains_alike_sharded_or_not(two_replicas, command, runs, lface):
    runpy.run_path(str(ROOT / "examples/own_head.py"))
    try:
        lface(*command("distant", *DISTANT))
    finally:
        del HEADS["distant"]
    assert_equal_runs(runs / "distant", runs / "distant_shards", 1e-5)
    distance = last_checkpoint(runs / "distant")["head/distance"]
    assert np.ptp(distance) > 0.05
    for run in (runs / "distant", runs / "distant_shards"):
        rows = read_rows(run / "class_state.csv")
        assert [float(row["distance"]) for row in rows] == pytest.approx(distance, abs=1e-5)
        assert sum(float(row["photos"]) for row in rows) == 64
        logged = read_rows(run / "history.csv")[-1]["distance_mean"]
        assert float(logged) == pytest.approx(distance.mean(), abs=1e-5)


def test_two_workers_resume_what_others_began_and_survive_a_kill(
    one, terminated, two_replicas, command, runs, lface, no_export
):
    whole, sharded = shutil.copytree(terminated, runs / "workers"), runs / "shards"
    sampled = (*SAMPLED, "--shard_classes", "--optimizer=sgd", "--xla")
    entries = (
        command("workers", *RECIPE, "--checkpoint_steps=1"),
        command("sampled", *sampled),
        {"rewind": [str(runs / "sampled"), str(runs / "sampled_resumed")]},
        command("sampled_resumed", *sampled),
        {"die_while_saving": [10]},
        command("shards", *NEARLY, "--shard_classes", "--checkpoint_steps=1"),
    )
    with socket.socket() as first, socket.socket() as second:
        for listener in (first, second):
            listener.bind(("127.0.0.1", 0))
        cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in (first, second)]}
    tasks = [{"cluster": cluster, "task": {"type": "worker", "index": index}} for index in (0, 1)]
    chief, other = (trainings(*entries, TF_CONFIG=json.dumps(task)) for task in tasks)
    try:
        said = finish(chief, -signal.SIGKILL)
    finally:
        other.kill()
    assert said.count("Resuming") == 3 and said.count("exporting") == 1
    assert "Saved at step 25" in said and "Resuming at step 21" in said
    assert "exporting" not in other.communicate()[0]

    # Workers resume bit for bit, and each of them trains the classes that it samples.
    assert_equal_runs(runs / "sampled", runs / "sampled_resumed")
    velocity = variables(runs / "sampled")["optimizer/velocity/head/class_weights"]
    assert velocity[:6].any(axis=1).sum() >= 4 and velocity[6:].any(axis=1).sum() >= 4

    # One replica ends an epoch from the sums that two have gathered.
    halved = shutil.copytree(runs / "two", runs / "halved")
    assert "Resuming at step 11" in lface(*command("halved", *RECIPE))
    assert_equal_runs(halved, whole, 2e-5)
    RunFolder(whole).latest_checkpoint().unlink()
    assert_equal_runs(one, whole, 1e-5)

    assert "Resuming at step 9" in lface(*command("shards", *NEARLY, "--shard_classes"))
    assert_equal_runs(one, sharded, 1e-5)
    # Step 9 has a block from each worker, step 11 has one, and those of step 10 are gone.
    assert len(list(sharded.glob("checkpoints/classes-*"))) == 3
    seen = [
        tuple(row["images_seen"] for row in read_rows(run / "favoritism.csv"))[:24]
        for run in (one, whole, sharded)
    ]
    assert len(set(seen)) == 1
