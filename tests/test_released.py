"""What a release stored still opens, and what it offered is still offered.

`stored/write_samples.py` wrote the samples with the release that they are named after.
"""

import dataclasses
import functools
import importlib
import json
import shutil
import tarfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from samples import ROOT, read_metrics
from stored.write_samples import HEADS, METHODS, TRAIN, parameters

import lface_tf as lf
from lface_tf.cli import COMMANDS
from lface_tf.recognition.model import LoadedModel

RELEASE = ROOT / "tests/stored/766a317"
INTERFACE = json.loads(RELEASE.with_suffix(".json").read_text())
close = functools.partial(np.testing.assert_allclose, atol=1e-4)


@pytest.fixture
def values(tmp_path, monkeypatch):
    """Unpacks the samples into the working folder, and gives what the release computed."""
    with tarfile.open(RELEASE.with_suffix(".tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    with np.load("values.npz") as arrays:
        return dict(arrays)


def assert_holds(now, was, place=""):
    """Everything in `was` is in `now`, which may have more."""
    if isinstance(was, dict):
        for key, value in was.items():
            assert_holds(now[key], value, f"{place}.{key}")
    elif isinstance(was, list):
        for item, value in zip(now, was, strict=True):
            assert_holds(item, value, place)
    else:
        assert now == (pytest.approx(was, abs=1e-6) if isinstance(was, float) else was), place


@pytest.mark.parametrize(
    ("folder", "key"), [("finished", "finished"), ("paused", "paused"), ("export", "finished")]
)
def test_runs_and_exports_embed_as_they_did(values, folder, key):
    close(lf.load_model(folder).embed(values["pixels"]), values[key])


def test_a_paused_run_resumes_to_the_same_weights(values, lface):
    flags = [flag for flag in TRAIN if flag != "--deterministic"]
    assert "Resuming at step 4" in lface(*flags, "--run_dir=paused", "--lookalike=0.2")
    close(lf.load_model("paused").embed(values["pixels"]), values["resumed"], atol=2e-3)
    assert np.abs(values["resumed"] - values["paused"]).max() > 0.02
    assert "already finished" in lface(*flags, "--run_dir=finished")
    assert [path.name for path in Path("finished/export").iterdir()] == ["1"]


def test_photos_are_prepared_to_the_same_records(values, lface):
    was = {path.name: path.read_bytes() for path in Path("prepared").glob("*.tfrecord")}
    lface("prepare", "--source=photos", "--output=prepared", "--image_size=16", "--overwrite")
    assert was
    assert {name: Path("prepared", name).read_bytes() for name in was} == was


@pytest.mark.parametrize("name", HEADS)
def test_keras_files_give_the_same_logits_and_loss(values, name):
    kind, inputs = getattr(lf, name), (values["x"], values["y"])
    model = keras.saving.load_model(f"{name}.keras")
    assert type(model.get_layer("head")) is kind
    close(model(inputs), values[name])
    close(model.evaluate(inputs, values["y"], verbose=0), values[f"{name}_loss"])


@pytest.mark.parametrize("method", METHODS)
def test_calibrations_open_and_are_fitted_as_they_were(values, lface, method):
    lface(
        "calibrate", "--embeddings=embeddings.npz", "--fmr=.05", f"--method={method}", "--output=c"
    )
    stored, fitted = (lf.Calibration.load(Path(name)) for name in (f"{method}.npz", "c"))
    close(fitted.threshold, stored.threshold)
    for calibration in (stored, fitted):
        templates = calibration.templates(values["finished"])
        close(templates.vectors, values[f"{method}_vectors"])
        close(templates.offsets, values[f"{method}_offsets"])


def test_an_export_is_published_again_with_the_same_signatures(values, lface):
    lface("export", "--model=export", "--output=export")
    old, new = (tf.saved_model.load(f"export/{version}") for version in (1, 2))
    files = tf.constant([path.read_bytes() for path in sorted(Path("photos").glob("*/*1.jpg"))])
    for name, inputs in {
        "serving_default": {"image_bytes": files},
        "embed_pixels": {"pixels": tf.constant(values["pixels"])},
        "template": {"image_bytes": files},
        "verify": {"image_a": files, "image_b": files[::-1]},
    }.items():
        was, now = (loaded.signatures[name](**inputs) for loaded in (old, new))
        assert was.keys() == now.keys()
        for output in was:
            close(np.asarray(now[output], float), np.asarray(was[output], float))


def test_evaluations_keep_their_figures_and_still_compare(values, lface):
    was = json.loads(Path("comparison/comparison.json").read_text())
    lface("compare", "raw", "calibrated", "--output=comparison")
    now = json.loads(Path("comparison/comparison.json").read_text())
    for name, differences in was["differences"].items():
        for metric, found in differences.items():
            del found["robust"]  # It depends on how many figures are compared.
            assert_holds(now["differences"][name][metric], found)
    assert_holds(now["entries"], was["entries"])

    shutil.copytree("raw", "old")
    audit = ("--embeddings=embeddings.npz", "--attributes=groups.csv", "--fmr=.05")
    lface("evaluate", *audit, "--bootstrap=20", "--output=raw")
    figures = read_metrics(Path("old"))
    del figures["format_version"]
    assert_holds(read_metrics(Path("raw")), figures)
    lface("compare", "raw", "calibrated", "--output=mixed")


@pytest.mark.parametrize(("name", "module"), INTERFACE["modules"].items())
def test_names_stay_where_they_were(name, module):
    assert name in lf.__all__
    assert getattr(importlib.import_module(module), name) is getattr(lf, name)


@pytest.mark.parametrize(("name", "was"), INTERFACE["calls"].items())
def test_arguments_keep_their_names_places_and_defaults(name, was):
    owner, *members = name.split(".")
    thing = LoadedModel if owner == "LoadedModel" else getattr(lf, owner)
    now = parameters(functools.reduce(getattr, members, thing))
    required = {entry for entry in was if len(entry.split()) == 2}  # These may gain a default.
    now = [bare if (bare := " ".join(entry.split()[:2])) in required else entry for entry in now]
    positional = [entry for entry in was if entry.startswith("POSITIONAL")]
    assert now[: len(positional)] == positional
    assert set(was) <= set(now)
    assert all(len(added.split()) > 2 for added in set(now) - set(was)), "it needs a default"


@pytest.mark.parametrize(("command", "flags"), INTERFACE["flags"].items())
def test_flags_keep_their_defaults_and_choices(command, flags):
    fields = {field.name: field for field in dataclasses.fields(COMMANDS[command][0])}
    for name, (default, *choices) in flags.items():
        # The default calibration did harm on good models. docs/calibration.md has the upgrade.
        assert fields[name].default == default or (command, name) == ("calibrate", "method"), name
        assert set(choices) <= set(fields[name].metadata["choices"]), name
