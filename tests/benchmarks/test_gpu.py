"""The GPU benchmark, in miniature on a CPU."""

import importlib.util
import re

import pytest
from samples import ROOT, python


@pytest.mark.slow
def test_the_miniature_checks_the_head_and_times_both_steps_without_tensorflow(tmp_path):
    if not importlib.util.find_spec("jax"):
        pytest.skip("JAX is not installed")
    (tmp_path / "tensorflow.py").write_text("raise ImportError('TensorFlow is not installed.')")
    printed = python(
        ROOT / "benchmarks/gpu.py",
        "--miniature",
        "--no_compile",
        PYTHONPATH=f"{tmp_path}:{ROOT}",
        JAX_DISABLE_MOST_OPTIMIZATIONS="1",
    )
    assert "The head's errors against tests/naive.py" in printed
    contenders = ["FaceModel", "PyTorch"] if importlib.util.find_spec("torch") else ["FaceModel"]
    assert re.findall(r"^  (\S+) +[\d,]+ \(", printed, re.MULTILINE) == 2 * contenders
