"""`lface doctor`, and the warning about a GPU that TensorFlow cannot see."""

import os
from importlib import metadata

import pytest
import tensorflow as tf
from samples import write

from lface_tf.cli import main
from lface_tf.training.distributed import unseen_gpu


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """A stand-in for NVIDIA's tool, which lists one card."""
    write(tmp_path / "bin/nvidia-smi", "#!/bin/sh\necho 'Card 9000'\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")


def verdicts(said):
    return [tuple(line.split()[:2]) for line in said.splitlines() if line[0] != " "]


@pytest.mark.slow
def test_a_sound_machine_passes_every_check(lface):
    said = lface("doctor", "--noxla")
    names = ("Versions", "ONNX", "TensorFlow", "Devices", "Training", "Export")
    assert verdicts(said) == [("ok", name) for name in names]
    assert f"tensorflow {tf.__version__}" in said and "1 CPU replica" in said
    assert "CPUExecutionProvider" in said


def test_each_failure_has_its_cause_and_a_remedy(driver, monkeypatch, capsys):
    def crash(**_):
        raise tf.errors.InternalError(None, None, "stack\n" * 500 + "libdevice not found")

    monkeypatch.setattr(metadata, "requires", lambda _: ["keras>=99", 'absent; extra == "x"'])
    monkeypatch.setattr("lface_tf.doctor.train", crash)
    monkeypatch.setattr("lface_tf.onnx_session.gpu_provider", lambda: "CUDAExecutionProvider")
    assert main(["doctor"]) == 1
    said = capsys.readouterr().out
    assert verdicts(said) == [
        ("FAILED", "Versions"), ("FAILED", "ONNX"), ("ok", "TensorFlow"), ("FAILED", "Devices"),
        ("FAILED", "Training"),
    ]  # fmt: skip
    for words in ("must be >=99", "(Card 9000)", "'.[gpu]'", "libdevice not found", "--noxla"):
        assert words in said
    assert said.count("Remedy") == 4 and len(said) < 1800


@pytest.mark.slow
def test_train_warns_of_an_unseen_gpu_unless_it_was_hidden(
    driver, prepared, tmp_path, capsys, monkeypatch
):
    assert (
        main(["train", f"--data={prepared}", f"--run_dir={tmp_path}/run", "--batch_size=1000"]) == 1
    )
    assert "Warning: This machine has an NVIDIA GPU (Card 9000)" in capsys.readouterr().err
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert not unseen_gpu()
