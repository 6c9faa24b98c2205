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

from lface_tf.models import hub

pytestmark = pytest.mark.slow


def test_two_replicas_with_different_classes_match_one():
    assert "done" in python(ROOT / "tests/programs/own_model.py")


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_other_back_ends(backend):
    if not importlib.util.find_spec(backend):
        pytest.skip(f"{backend} is not installed")
    arguments = "-m", "pytest", "-q", "--noconftest", ROOT / f"tests/heads/on_{backend}.py"
    assert " passed" in python(*arguments, KERAS_BACKEND=backend, JAX_NUM_CPU_DEVICES="2")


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
