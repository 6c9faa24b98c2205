"""The layer in other people's models: replicas, other back ends, and the example."""

import importlib.util

import numpy as np
import pytest
from samples import ROOT, python

pytestmark = pytest.mark.slow
PROGRAM = ROOT / "tests/programs/own_model.py"


def trained_with(path, *arguments, **environment):
    python(PROGRAM, path, *arguments, **environment)
    return dict(np.load(path))


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return trained_with(tmp_path_factory.mktemp("alone") / "out.npz")


def assert_same(result, alone):
    assert result["images"].tolist() == [6] * 8
    assert np.ptp(result["d_c"]) > 0.5
    assert result["refused"]
    for name, value in result.items():
        np.testing.assert_allclose(value, alone[name], atol=2e-5, err_msg=name)


def test_face_model_trains_as_the_bare_layer_does(alone):
    for name in ("kernel", "w", "held_out"):
        np.testing.assert_allclose(
            alone[f"FaceModel/{name}"], alone[f"FairClassMargin/{name}"], atol=2e-5
        )


def test_two_replicas_with_different_classes_match_one(alone, tmp_path):
    assert_same(trained_with(tmp_path / "out.npz", 2), alone)


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_other_back_ends_give_the_same_numbers(backend, alone, tmp_path):
    if backend == "torch" and not importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is not installed")
    assert_same(trained_with(tmp_path / "out.npz", KERAS_BACKEND=backend), alone)


def test_the_keras_applications_example(photos, tmp_path):
    output = python(ROOT / "examples/own_model.py", photos, tmp_path / "model.keras", 1)
    low, high = map(float, output.split("d_c from ")[1].split()[0:3:2])
    assert low <= 1 <= high
    assert (tmp_path / "model.keras").is_file()
