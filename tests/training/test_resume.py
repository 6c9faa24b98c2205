"""Real processes: stopping, resuming, replicas and workers."""

import json
import signal
import socket
import time

import numpy as np
import pytest
from samples import ROOT, TINY, finish, last_checkpoint, python, read_rows, start

# SGD, because Adam turns rounding noise in a gradient that should be zero into full steps.
STEADY = ("--optimizer=sgd", "--learning_rate=0.002", "--sync_batch_norm", "--epochs=3")


@pytest.fixture
def command(prepared, tmp_path):
    return lambda name: (
        ROOT / "tests/programs/quick_train.py",
        f"--data={prepared}",
        f"--run_dir={tmp_path / name}",
        *TINY,
    )


def wait_for_checkpoint(run, process):
    deadline = time.monotonic() + 300
    while not list(run.glob("checkpoints/step-*.npz")):
        assert process.poll() is None and time.monotonic() < deadline, finish(process)
        time.sleep(0.01)


def assert_equal_runs(a, b, tolerance=0):
    first, second = last_checkpoint(a), last_checkpoint(b)
    assert first.keys() == second.keys()
    for name, value in first.items():
        if not tolerance:
            np.testing.assert_array_equal(value, second[name], err_msg=name)
        elif value.shape == second[name].shape and not name.startswith("optimizer/velocity"):
            np.testing.assert_allclose(value, second[name], tolerance, tolerance, err_msg=name)


def test_a_stopped_and_resumed_run_equals_an_uninterrupted_one(command, tmp_path):
    flags = ("--deterministic", "--xla", "--epochs=4", "--checkpoint_steps=1")
    python(*command("whole"), *flags)
    process = start(*command("parts"), *flags, "--stop_at_step=7")
    wait_for_checkpoint(tmp_path / "parts", process)
    process.send_signal(signal.SIGTERM)
    assert "Saved at step" in finish(process, 128 + signal.SIGTERM)
    assert "Resuming" in python(*command("parts"), *flags, "--stop_at_step=8")
    assert "Resuming at step 8" in python(*command("parts"), *flags)
    assert_equal_runs(tmp_path / "whole", tmp_path / "parts")
    runs = [tmp_path / name for name in ("whole", "parts")]
    assert len({(run / "favoritism.csv").read_text() for run in runs}) == 1
    rates = [[row["learning_rate"] for row in read_rows(run / "history.csv")] for run in runs]
    assert rates[0] == rates[1]


@pytest.mark.parametrize("replicas", [1, 2])
def test_every_head_trains_saves_and_resumes_within_an_epoch(replicas, prepared, tmp_path):
    python(ROOT / "tests/programs/every_head.py", prepared, tmp_path, replicas, *TINY)
    heads = [path.name for path in (tmp_path / "whole").iterdir()]
    assert len(heads) == 8
    assert last_checkpoint(tmp_path / "parts/lookalike")["head/isolation"].any()
    for head in heads:
        assert_equal_runs(tmp_path / "whole" / head, tmp_path / "parts" / head)


def workers(arguments):
    with socket.socket() as first, socket.socket() as second:
        for listener in (first, second):
            listener.bind(("127.0.0.1", 0))
        cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in (first, second)]}
    tasks = [{"cluster": cluster, "task": {"type": "worker", "index": index}} for index in (0, 1)]
    return [start(*arguments, TF_CONFIG=json.dumps(task)) for task in tasks]


def test_two_replicas_and_two_workers_match_one_process(command, tmp_path):
    python(*command("one"), *STEADY)
    assert np.ptp(last_checkpoint(tmp_path / "one")["head/d_c"]) > 0.05

    refusal = finish(start(*command("two"), "--cpu_replicas=2", "--batch_size=15"), 1)
    assert refusal.strip().endswith("divisible by the 2 replicas, with at least 2 images for each.")
    assert len(refusal.splitlines()) == 1
    # The second half resumes on one replica what two began.
    python(*command("two"), *STEADY, "--cpu_replicas=2", "--stop_at_step=10")
    python(*command("two"), *STEADY)
    assert_equal_runs(tmp_path / "one", tmp_path / "two", 1e-5)

    arguments = (*command("workers"), *STEADY, "--checkpoint_steps=1")
    processes = workers(arguments)
    try:
        wait_for_checkpoint(tmp_path / "workers", processes[0])
    finally:
        for process in processes[::-1]:
            process.kill()
            process.communicate()
    processes = workers(arguments)
    try:
        assert ["Resuming" in finish(process) for process in processes] == [True, True]
    finally:
        processes[1].kill()
    assert_equal_runs(tmp_path / "one", tmp_path / "workers", 1e-5)
    assert [path.name for path in (tmp_path / "workers/export").iterdir()] == ["1"]
    seen = [
        [row["images_seen"] for row in read_rows(tmp_path / name / "favoritism.csv")]
        for name in ("one", "workers")
    ]
    assert seen[0] == seen[1]
