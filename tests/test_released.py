"""What a release stored still opens.

`stored/write_samples.py` wrote the samples with the release that they are named after.
"""

import functools
import json
import os
import shutil
import tarfile
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from samples import ROOT, read_metrics, read_rows, visitors
from stored.write_samples import AUDIT, HEADS, LIMITS, METHODS, SHARDED, STUDY, TRAIN, blocks

import lface_tf as lf
from lface_tf.cli import main

STORED = ROOT / "tests/stored"
RELEASES = ("766a317", "2592580", "b488062")
GONE = {"clusters", "extremes", "marks", "counting_missed"}
close = functools.partial(np.testing.assert_allclose, atol=1e-4)
since_2592580 = pytest.mark.parametrize("values", RELEASES[1:], indirect=True)
only_2592580 = pytest.mark.parametrize("values", ["2592580"], indirect=True)
since_b488062 = pytest.mark.parametrize("values", RELEASES[2:], indirect=True)


@pytest.fixture(params=RELEASES)
def values(request, tmp_path, monkeypatch):
    """Unpacks a release's samples into the working folder, and gives what it computed."""
    with tarfile.open(STORED / f"{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    with np.load("values.npz") as arrays:
        return dict(arrays)


def misses(estimate, low, high):
    """Whether a stored interval does not hold its estimate. Such an interval has been widened."""
    estimate, low, high = (float("nan" if v in (None, "") else v) for v in (estimate, low, high))
    return estimate < low or estimate > high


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "key"), [("finished", "finished"), ("paused", "paused"), ("export", "finished")]
)
def test_runs_and_exports_embed_as_they_did(values, folder, key):
    close(lf.load_model(folder).embed(values["pixels"]), values[key])


@pytest.mark.slow
def test_a_paused_run_resumes_to_the_same_weights(values, lface):
    flags = [flag for flag in TRAIN if flag != "--deterministic"]
    assert "Resuming at step 4" in lface(*flags, "--run_dir=paused", "--lookalike=0.2")
    close(lf.load_model("paused").embed(values["pixels"]), values["resumed"], atol=2e-3)
    assert np.abs(values["resumed"] - values["paused"]).max() > 0.02
    assert "already finished" in lface(*flags, "--run_dir=finished")
    assert [path.name for path in Path("finished/export").iterdir()] == ["1"]


@pytest.mark.slow
@since_2592580
def test_a_paused_sharded_run_resumes_to_the_same_classes(values, lface):
    was = blocks("sharded")
    assert "Resuming at step 4" in lface(*SHARDED, "--run_dir=sharded", "--stop_at_step=5")
    now = blocks("sharded")
    for name in was:
        close(now[name], values[f"sharded/{name}"], rtol=1e-3, atol=1e-3, err_msg=name)
    assert np.abs(now["head/class_weights"] - was["head/class_weights"]).max() > 0.02


@pytest.mark.slow
def test_photos_are_prepared_to_the_same_records(values, lface):
    was = {path.name: path.read_bytes() for path in Path("prepared").glob("*.tfrecord")}
    lface("prepare", "--source=photos", "--output=prepared", "--image_size=16", "--overwrite")
    assert was
    assert {name: Path("prepared", name).read_bytes() for name in was} == was


@pytest.mark.slow
def test_keras_files_give_the_same_variables_logits_and_loss(values):
    inputs = values["x"], values["y"]
    files = sorted(Path().glob("*.keras"))
    assert {path.stem.split("_")[0] for path in files} == set(HEADS)
    for path in files:
        kind = getattr(lf, path.stem.split("_")[0])  # That registers it.
        model = keras.saving.load_model(path)
        head = model.get_layer("head")
        assert type(head) is kind
        variables = {f"{path.stem}/{variable.name}": variable for variable in head.variables}
        for name in (name for name in values if name.startswith(f"{path.stem}/")):
            if "seed_generator" not in name:  # Keras saves no generator's state.
                close(variables[name].numpy(), values[name], err_msg=name)
        logits = model(inputs)
        close(logits, values[path.stem])
        close(model.compute_loss(inputs, values["y"], logits), values[f"{path.stem}_loss"])


@pytest.mark.slow
@since_b488062
def test_face_models_give_the_same_variables_embeddings_and_loss(values):
    files = sorted(Path("face_models").iterdir())
    assert len(files) == len(HEADS) - 1 and lf.FaceModel  # Naming it registers it.
    for path in files:
        model, name = keras.saving.load_model(path), f"face_models/{path.stem}"
        assert type(model.head) is getattr(lf, path.stem)
        weights = {f"{name}/{weight.name}": weight for weight in model.head.weights}
        for key in (key for key in values if key.startswith(f"{name}/")):
            close(weights[key].numpy(), values[key], err_msg=key)
        embeddings = model(values["x"])
        close(embeddings, values[name])
        loss = model.compute_loss(values["x"], values["y"], embeddings, training=False)
        close(loss, values[f"{name}_loss"])


def test_calibrations_open_and_score_as_they_did(values):
    for method in (method for method in METHODS if f"{method}_vectors" in values):
        stored = lf.Calibration.load(Path(f"{method}.npz"))
        templates = stored.templates(values["finished"], values.get("features"))
        close(templates.vectors, values[f"{method}_vectors"])
        close(templates.offsets, values[f"{method}_offsets"])


@since_b488062
def test_a_calibration_for_lookalikes_keeps_its_threshold(values):
    stored = lf.Calibration.load("lookalikes.npz")
    assert (stored.threshold_for, stored.threshold) == ("lookalikes", values["crowd_threshold"])
    templates = stored.templates(values["crowd"], values["crowd_features"])
    close(templates.offsets, values["crowd_offsets"])


@since_b488062
@pytest.mark.parametrize("method", METHODS)
def test_calibrations_for_everyone_are_fitted_as_they_were(values, method):
    settings = {"fmr": 0.05, "method": method, "threshold_for": "everyone"}
    fitted = lf.calibrate(embeddings="embeddings.npz", **settings, output="c")
    close(fitted.threshold, lf.Calibration.load(Path(f"{method}.npz")).threshold)
    templates = fitted.templates(values["finished"], values["features"])
    close(templates.vectors, values[f"{method}_vectors"])
    close(templates.offsets, values[f"{method}_offsets"])


@since_2592580
@pytest.mark.parametrize("folder", ["imported", pytest.param("detecting", marks=pytest.mark.slow)])
def test_an_imported_model_and_its_export_give_the_same_templates(values, folder):
    model = lf.load_model(folder)
    if folder == "imported":
        model = model.with_settings("imported.npz")
    embedded = model.embed_photos(sorted(Path("visitors").glob("*/*3.jpg")), align="none")
    close(embedded.embeddings, values["imported"])
    close(embedded.templates.offsets, values["imported_offsets"])
    assert model.embed_photos(Path("visitors/p000/p000_0001.jpg")).status != ["unreadable"]


@pytest.mark.parametrize(
    ("values", "file"),
    [("2592580", "gallery.db"), ("2592580", "killed.db"), ("b488062", "gallery.db")],
    indirect=["values"],
)
def test_a_gallery_keeps_everyone_even_in_its_write_ahead_log(values, file):
    model = lf.load_model("imported").with_settings("imported.npz")
    with lf.Gallery(file, model, align="none", uncalibrated=True) as gallery:
        assert gallery.names == [f"p{person:03d}" for person in range(10)]
        found = [gallery.identify(path) for path in sorted(Path("visitors").glob("*/*3.jpg"))]
    assert [one.name or "" for one in found] == list(values["identified"])
    close([one.score for one in found], values["identified_scores"])


@since_b488062
def test_an_uncalibrated_gallery_lists_and_erases(values, lface):
    assert "9 people left" in lface("unenroll", "--gallery=uncalibrated.db", "p003")
    with lf.Gallery("uncalibrated.db", lf.load_model("imported"), align="none") as gallery:
        assert gallery.names == [f"p{person:03d}" for person in range(10) if person != 3]


@since_b488062
def test_a_stored_gate_is_used_as_it_is(values):
    with np.load("imported/gate.npz") as stored:
        assert json.loads(stored["header"].tobytes())["format"] == "lface gate"
    with mock.patch.dict(os.environ, LFACE_CACHE="cache"):
        assert lf.load_model("imported").gate is not None
    assert not Path("cache").exists()


@only_2592580
def test_a_photo_that_an_older_finder_cut_is_noticed_when_enrolled_again(values):
    model = lf.load_model("imported").with_settings("imported.npz")
    photo = Image.open("visitors/p011/p011_0001.jpg").resize((160, 160))
    moved = photo.transform(photo.size, Image.Transform.AFFINE, (1, 0, 1, 0, 1, 0))
    assert 0.95 < np.prod(model.embed_photos([photo, moved]).embeddings, axis=0).sum() < 0.9999
    for file, added in (("gallery.db", 0), ("new.db", 1)):
        with lf.Gallery(file, model, align="detect", uncalibrated=True) as gallery:
            gallery.enroll("new", photo)
            assert gallery.enroll("new", moved).added == added


@pytest.mark.slow
def test_an_export_is_published_again_with_the_same_signatures(values, lface):
    lface("export", "--model=export", "--output=export")
    old, new = (tf.saved_model.load(f"export/{version}") for version in (1, 2))
    files = tf.constant([path.read_bytes() for path in sorted(Path("photos").glob("*/*1.jpg"))])
    for name, inputs in {
        "serving_default": {"image_bytes": files},
        # The stored pixels are white noise, which the gate refuses. Sorted, they are stripes.
        "embed_pixels": {"pixels": tf.constant(np.sort(values["pixels"], axis=2))},
        "template": {"image_bytes": files},
        "verify": {"image_a": files, "image_b": files[::-1]},
    }.items():
        was, now = (loaded.signatures[name](**inputs) for loaded in (old, new))
        assert was.keys() - GONE <= now.keys()
        for output in was:
            close(np.asarray(now[output], float), np.asarray(was[output], float))


@pytest.mark.slow
def test_evaluations_keep_their_figures_and_still_compare(values, lface):
    was = json.loads(Path("comparison/comparison.json").read_text())
    lface("compare", "raw", "calibrated", "--output=comparison")
    now = json.loads(Path("comparison/comparison.json").read_text())
    for name, differences in was["differences"].items():
        for metric, found in differences.items():
            del found["robust"]  # It depends on how many figures are compared.
            assert_holds(now["differences"][name][metric], found)
    for entry in was["entries"].values():
        for figure in entry["metrics"].values():
            if misses(figure["mean"], *figure["interval"]):
                del figure["interval"]
    assert_holds(now["entries"], was["entries"])

    shutil.copytree("raw", "old")
    lface(*AUDIT, "--bootstrap=20", "--output=raw")
    figures = read_metrics(Path("old"))
    # docs/upgrading.md lists the keys that are gone, and those whose values have changed.
    for key in (*GONE, "format_version", "thresholds", "provenance", "intervals", "reasons"):
        for part in (figures, *figures["groups"].values()):
            part.pop(key, None)
    assert_holds(read_metrics(Path("raw")), figures)
    lface("compare", "raw", "calibrated", "--output=mixed")


@pytest.mark.slow
@since_2592580
def test_a_verdict_keeps_its_keys_and_its_outcome(values):
    was = read_metrics(Path("judged"))
    main([*AUDIT, *LIMITS, "--output=judged"])
    now = read_metrics(Path("judged"))
    assert was.keys() - GONE <= now.keys()
    assert_holds(now["verdict"], was["verdict"])


@pytest.mark.slow
@since_b488062
def test_a_study_gives_its_table_again_without_training(values, lface):
    table = read_rows(Path("study/table.csv"))
    checkpoints = {path: path.stat().st_mtime for path in Path("study").rglob("step-*")}
    lface(*STUDY, "--output=study")
    for was, now in zip(table, read_rows(Path("study/table.csv")), strict=True):
        for name in ("std", "gini", "ser", "worst_over_target"):
            if misses(was[name], was[f"{name}_low"], was[f"{name}_high"]):
                was |= {key: now[key] for key in (f"{name}_low", f"{name}_high")}
        assert now == was
    assert checkpoints and checkpoints == {path: path.stat().st_mtime for path in checkpoints}


@since_b488062
def test_a_monitoring_is_replaced_by_the_next(values):
    was = read_metrics(Path("watch"))
    embeddings, _, features = visitors(300, 2, seed=2)
    np.savez("week.npz", embeddings=embeddings, features=features)
    lf.monitor(embeddings="week.npz", calibration="lookalikes.npz", output="watch")
    now = read_metrics(Path("watch"))
    assert now != was and now["threshold"] == was["threshold"]
