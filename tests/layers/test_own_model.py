"""The layer in other people's models: replicas, other back ends, and the example."""

import importlib.util
import runpy
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from graphs import write_detector
from samples import ROOT, python, read_rows

from lface_tf import hub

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


def test_the_example_goes_from_photos_to_an_audit_and_an_export(photos, tmp_path, monkeypatch):
    example, detector = ROOT / "examples/own_model.py", write_detector(tmp_path / "d.onnx")
    assert len(example.read_text().splitlines()) < 40
    monkeypatch.setattr(hub, "locate", lambda name, _: detector if name == "yunet" else Path(name))
    layers = [keras.layers.AveragePooling2D(16), keras.layers.Conv2D(4, 1)]
    keras.Sequential([keras.Input((64, 64, 3)), *layers]).save(tmp_path / "backbone.keras")
    arguments = (example, photos, tmp_path / "backbone.keras", tmp_path, 1)
    monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
    names = runpy.run_path(str(example))
    assert np.ptp(names["model"].head.d_c.numpy()) > 0
    audited = {row["person"] for row in read_rows(tmp_path / "audit/people.csv")}
    assert len(audited) == 3 and not audited & set(names["crops"].class_names)
    assert b"embed_photos" in (tmp_path / "export/1/saved_model.pb").read_bytes()
