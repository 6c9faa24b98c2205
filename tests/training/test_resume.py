"""Real processes: stopping, resuming, replicas, workers and sharded classes."""

import json
import signal
import socket
import time

import numpy as np
import pytest
from samples import ROOT, finish, last_checkpoint, read_rows, start

from lface_tf.training.run import RunFolder, class_blocks

pytestmark = pytest.mark.slow
# SGD, because Adam turns rounding noise in a gradient that should be zero into full steps.
STEADY = (
    "--optimizer=sgd", "--learning_rate=0.002", "--sync_batch_norm", "--epochs=3",
    "--rebalance=0.8",
)  # fmt: skip
# One step short of the end, which spares the export.
NEARLY = (*STEADY, "--stop_at_step=11")
SAMPLED = ("--sample_rate=0.5", "--batch_size=4")
SHARDED = ("--shard_classes", "--xla", *SAMPLED)


def trainings(*commands, **environment):
    return start(ROOT / "tests/programs/trainings.py", json.dumps(commands), **environment)


def wait_for_checkpoint(run, process):
    deadline = time.monotonic() + 300
    while not list(run.glob("checkpoints/step-*.npz")):
        assert process.poll() is None and time.monotonic() < deadline, finish(process)
        time.sleep(0.01)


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
        elif value.shape == second[name].shape and not name.startswith("optimizer/velocity"):
            np.testing.assert_allclose(value, second[name], tolerance, tolerance, err_msg=name)


def test_a_stopped_and_resumed_run_equals_an_uninterrupted_one(flags, lface, tmp_path):
    own = ("--deterministic", "--xla", "--epochs=5", "--checkpoint_steps=1", "--rebalance=0.8")
    process = trainings([*flags("parts"), *own, "--stop_at_step=7"])
    wait_for_checkpoint(tmp_path / "parts", process)
    process.send_signal(signal.SIGTERM)
    assert "Saved at step" in finish(process, 128 + signal.SIGTERM)
    assert "Resuming" in lface(*flags("parts"), *own, "--stop_at_step=14")
    assert "Resuming at step 14" in lface(*flags("parts"), *own, "--stop_at_step=16")
    lface(*flags("whole"), *own, "--stop_at_step=16")
    assert_equal_runs(tmp_path / "whole", tmp_path / "parts")
    runs = [tmp_path / name for name in ("whole", "parts")]
    assert len({(run / "favoritism.csv").read_text() for run in runs}) == 1
    rates = [[row["learning_rate"] for row in read_rows(run / "history.csv")] for run in runs]
    assert rates[0] == rates[1]


def test_every_head_with_a_state_saves_and_resumes_within_an_epoch_on_two_replicas(flags, tmp_path):
    heads = {
        "sampled": ["--head=noisy", "--optimizer=sgd", *SAMPLED],
        "lookalike": ["--lookalike=0.2", "--batch_size=36"],  # Its first epoch ends at step 2.
        "sharded": [*SHARDED, "--head=noisy", "--precision=mixed_float16"],
        "mixfairface": ["--head=mixfairface", *SAMPLED],
    }
    shared = ("--cpu_replicas=2", "--deterministic", "--checkpoint_steps=2", "--stop_at_step=3")
    commands = []
    for name, own in heads.items():
        rewind = {"rewind": [str(tmp_path / name), str(tmp_path / f"{name}_resumed")]}
        commands += [
            [*flags(name), *shared, *own],
            rewind,
            [*flags(f"{name}_resumed"), *shared, *own],
        ]
    assert finish(trainings(*commands)).count("Resuming at step 2") == len(heads)
    assert last_checkpoint(tmp_path / "lookalike_resumed")["head/isolation"].any()
    for name in heads:
        assert_equal_runs(tmp_path / name, tmp_path / f"{name}_resumed")


def test_the_manuals_head_trains_alike_sharded_or_not_and_resumes_after_a_kill(flags, tmp_path):
    whole = ("--head=distant", "--head_options=rate=0.75", "--cpu_replicas=2", *NEARLY)
    sharded = (*whole, "--shard_classes", "--deterministic", "--checkpoint_steps=1")
    process = trainings([*flags("whole"), *whole], [*flags("killed"), *sharded])
    try:
        wait_for_checkpoint(tmp_path / "killed", process)
    finally:
        process.kill()
        process.communicate()
    assert RunFolder(tmp_path / "killed").latest_checkpoint().name < "step-0000000011"
    said = finish(trainings([*flags("killed"), *sharded], [*flags("sharded"), *sharded]))
    assert said.count("Resuming") == 1
    assert_equal_runs(tmp_path / "sharded", tmp_path / "killed")
    assert_equal_runs(tmp_path / "sharded", tmp_path / "whole", 1e-5)
    distance = last_checkpoint(tmp_path / "whole")["head/distance"]
    assert np.ptp(distance) > 0.05
    for run in (tmp_path / "whole", tmp_path / "killed"):
        rows = read_rows(run / "class_state.csv")
        assert [float(row["distance"]) for row in rows] == pytest.approx(distance, abs=1e-5)
        assert sum(float(row["photos"]) for row in rows) == 64
        logged = read_rows(run / "history.csv")[-1]["distance_mean"]
        assert float(logged) == pytest.approx(distance.mean(), abs=1e-5)


def workers(*commands):
    with socket.socket() as first, socket.socket() as second:
        for listener in (first, second):
            listener.bind(("127.0.0.1", 0))
        cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in (first, second)]}
    tasks = [{"cluster": cluster, "task": {"type": "worker", "index": index}} for index in (0, 1)]
    return [trainings(*commands, TF_CONFIG=json.dumps(task)) for task in tasks]


def test_replicas_and_workers_match_one_process_whether_or_not_sharded(flags, lface, tmp_path):
    lface(*flags("one"), *NEARLY)
    assert np.ptp(last_checkpoint(tmp_path / "one")["sampling_weights"]) > 1
    assert np.ptp(last_checkpoint(tmp_path / "one")["head/d_c"]) > 0.05

    halves = {"two": (), "two_shards": ("--shard_classes",)}
    begun = [
        [*flags(n), *STEADY, *own, "--cpu_replicas=2", "--stop_at_step=6"]
        for n, own in halves.items()
    ]
    said = finish(trainings(*begun, [*flags(), "--cpu_replicas=2", "--batch_size=15"]), 1)
    assert said.strip().endswith("divisible by the 2 replicas, with at least 2 images for each.")
    for name, own in halves.items():  # One replica resumes what two began.
        lface(*flags(name), *NEARLY, *own)
        assert_equal_runs(tmp_path / "one", tmp_path / name, 1e-5)

    sharded = (*NEARLY, "--shard_classes", "--deterministic", "--checkpoint_steps=1")
    processes = workers(
        [*flags("workers"), *STEADY, "--stop_at_step=6"],
        [*flags("sampled"), *STEADY, *SHARDED, "--nosync_batch_norm", "--stop_at_step=2"],
        [*flags("unharmed"), *sharded],
        [*flags("killed"), *sharded],
    )
    try:
        wait_for_checkpoint(tmp_path / "killed", processes[0])
    finally:
        for process in processes[::-1]:
            process.kill()
            process.communicate()
    processes = workers(
        [*flags("killed"), *sharded], [*flags("workers"), *STEADY, "--checkpoint_steps=1"]
    )
    try:
        assert [finish(process).count("Resuming") for process in processes] == [2, 2]
    finally:
        processes[1].kill()
    velocity = variables(tmp_path / "sampled")["optimizer/velocity/head/class_weights"]
    assert velocity[:6].any(axis=1).sum() >= 4 and velocity[6:].any(axis=1).sum() >= 4
    assert_equal_runs(tmp_path / "unharmed", tmp_path / "killed")
    assert_equal_runs(tmp_path / "one", tmp_path / "killed", 1e-5)
    assert len(list(tmp_path.glob("killed/checkpoints/classes-*"))) == 2 * 2

    assert [path.name for path in (tmp_path / "workers/export").iterdir()] == ["1"]
    RunFolder(tmp_path / "workers").latest_checkpoint().unlink()
    assert_equal_runs(tmp_path / "one", tmp_path / "workers", 1e-5)
    seen = [
        [row["images_seen"] for row in read_rows(tmp_path / name / "favoritism.csv")][:24]
        for name in ("one", "workers", "killed")
    ]
    assert seen[0] == seen[1] == seen[2]
