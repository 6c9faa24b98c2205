"""The quality gate asks the model where it puts what it cannot recognise."""

import dataclasses
import itertools
import shutil

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageFilter
from samples import pattern

import lface_tf as lf
from lface_tf.calibration.formulas import NUMPY
from lface_tf.faces import degradations, pixel_checks
from lface_tf.faces.orl import PEOPLE, bundled_faces, resized
from lface_tf.metrics.templates import unit
from lface_tf.models import quality_gate
from lface_tf.models.model import training_crops
from lface_tf.models.quality_gate import Gate, Region, load_or_make_gate, make_gate
from lface_tf.models.record import GATE_FILE, ModelInfo
from lface_tf.serving import signatures
from lface_tf.training.run import RunFolder

SIZE = 56
INFO = ModelInfo("made up", SIZE, 128, fingerprint="made-up")
CLEAN = resized(bundled_faces(), SIZE)


class Memory:
    """It knows the bundled people by their pixels. The further a picture is from all of them, the
    further its embedding moves towards one place, which is `reach` grey levels away."""

    def __init__(self, reach=4):
        self.known = CLEAN.reshape(len(CLEAN), -1).astype("f4")
        people, photos = np.random.default_rng(0).normal(size=(2, len(CLEAN), 128))
        self.faces = unit(np.tile(people[:PEOPLE], (2, 1)) + photos / 3)
        self.reach, self.asked = reach, 0

    def embed(self, pixels):
        return self.describe(pixels)[0]

    def describe(self, pixels):
        self.asked += len(pixels)
        rows = pixels.reshape(len(pixels), -1).astype("f4")
        squares = (rows**2).sum(1)[:, None] + (self.known**2).sum(1) - 2 * rows @ self.known.T
        away = np.sqrt(squares.min(axis=1, keepdims=True).clip(0) / rows.shape[1]) / self.reach
        return unit(self.faces[squares.argmin(axis=1)] + away * np.eye(128)[0]).astype("f4"), None


def spoiled(crops, change):
    return np.array([change(Image.fromarray(crop)) for crop in crops])


BLURRED = spoiled(CLEAN[:12], lambda crop: crop.filter(ImageFilter.GaussianBlur(2)))
UPSIDE_DOWN = CLEAN[:12, ::-1]


@pytest.mark.slow
def test_what_a_model_cannot_recognise_is_refused_and_matches_nothing():
    model = lf.LoadedModel(INFO, Memory())
    assert model.embed_photos(CLEAN).ok.mean() > 0.95
    # The gate has no degradation like the second.
    for photos in (BLURRED, UPSIDE_DOWN, [pattern(seed) for seed in range(2)]):
        faces = model.embed_photos(photos)
        assert set(faces.status) == {"low_quality"} and "unrecognisable" in faces.reasons[0]
        assert not model.with_settings(threshold=0.4).verify(*photos[:2])
        assert model.with_settings(threshold=0.4, quality_gate=False).verify(*photos[:2])


def test_nearness_is_the_mean_of_the_highest_products():
    faces, directions, (centre,) = np.split(np.random.default_rng(0).normal(size=(21, 8)), [6, 20])
    expected = [np.mean(sorted((face - centre) @ one for one in directions)[-3:]) for face in faces]
    assert Region(directions, centre, 3).nearness(NUMPY, faces) == pytest.approx(expected)


@pytest.mark.slow
def test_a_model_that_cannot_tell_has_no_places(imported):
    """One does not recognise the bundled people, and one embeds degradations like any face."""
    assert lf.load_model(imported).gate == Gate()
    assert lf.LoadedModel(INFO, Memory(reach=1e6)).gate == Gate()


@pytest.mark.slow
def test_a_model_keeps_photos_like_those_that_it_was_trained_on():
    poor = spoiled(CLEAN, lambda crop: crop.resize((16, 16)).resize((SIZE, SIZE), Image.BILINEAR))
    engine = Memory(reach=12)
    found = quality_gate.ProbeEmbeddings.of(engine.embed, SIZE)

    def passing(gate, crops, defects=()):
        faults = gate.faults(engine.describe(crops)[0], [defects] * len(crops))
        return np.mean([not own for own in faults])

    usual, unknown = quality_gate.fit_gate(found), quality_gate.fit_lenient_gate(found)
    tuned = make_gate(engine.embed, SIZE, lambda: poor[:PEOPLE])
    assert passing(usual, poor) < 0.5 and passing(usual, CLEAN, ["blurred"]) == 0
    assert passing(tuned, poor[PEOPLE:], ["too small", "blurred"]) > 0.95 < passing(unknown, poor)
    assert passing(tuned, 255 - CLEAN) == passing(tuned, CLEAN, ["too dark"]) == 0


@pytest.mark.slow
def test_a_run_finds_the_faces_that_it_was_trained_on_and_no_others(
    trained_copy, prepared, tmp_path
):
    run = RunFolder(trained_copy)
    assert training_crops(run).shape == (96, 32, 32, 3)
    run.flags.write_text("--data=moved/records\n")
    assert training_crops(run) is None
    shutil.copytree(prepared, tmp_path / "moved/records")
    assert len(training_crops(run)) == 96
    record = run.read_record()
    run.write_record(dataclasses.replace(record, data={**record.data, "content": "other"}))
    assert training_crops(run) is None


@pytest.mark.slow
def test_a_gate_is_found_once_and_a_damaged_or_foreign_file_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("LFACE_CACHE", str(tmp_path / "cache"))
    stored, engine = tmp_path / GATE_FILE, Memory()
    Gate().save(stored, "another model")
    first = load_or_make_gate(engine.embed, INFO, [stored])
    (cached,), asked = tmp_path.glob("cache/**/*.npz"), engine.asked
    again = load_or_make_gate(engine.embed, INFO, [stored])
    assert engine.asked == asked and again.regions.keys() == {"unrecognisable", "covered"}
    np.testing.assert_equal(again.regions, first.regions)
    cached.write_bytes(cached.read_bytes()[:100])
    monkeypatch.setattr(quality_gate, "make_gate", lambda *_: Gate(waived=("blurred",)))
    assert load_or_make_gate(engine.embed, INFO, [stored]).waived
    monkeypatch.setenv("LFACE_CACHE", str(stored))  # No folder can be made there.
    assert load_or_make_gate(engine.embed, INFO, [stored]).waived


def test_a_degradation_changes_a_crop_and_is_the_same_in_every_run():
    for degradation in (degradations.blocky, degradations.masked):
        crops, sources = quality_gate._degraded_crops(degradation)
        clean = bundled_faces().reshape(-1, 112, 112, 3)[sources]
        assert (crops != clean).mean(axis=(1, 2, 3)).min() > 0.1
        assert np.array_equal(crops, quality_gate._degraded_crops.__wrapped__(degradation)[0])


@pytest.fixture
def gated(imported, photos, tmp_path):
    """A model that cannot recognise the first person, and that was trained for blur."""
    folder = shutil.copytree(imported, tmp_path / "model")
    model = lf.load_model(folder)
    first = model.embed_photos(sorted(photos.glob("p000/*"))).embeddings
    place = Region(first, np.zeros(64, "f4"), 2, 0.9)
    Gate({"unrecognisable": place}, ("blurred",)).save(folder / GATE_FILE, model.info.fingerprint)
    return folder


def test_a_data_set_is_gated_unless_it_comes_aligned(gated, photos, tmp_path):
    two = shutil.copytree(
        photos, tmp_path / "two", ignore=shutil.ignore_patterns("p01*", "p00[2-9]")
    )
    found = lf.embed(model=gated, images=two, output=tmp_path / "e.npz")
    assert {path[:4]: why.status for path, why in found.failures.items()} == {"p000": "low_quality"}
    assert not lf.embed(model=gated, images=two, align="none", output=tmp_path / "e.npz").failures


def test_aligned_images_are_gated_on_request_and_when_they_get_templates(gated, photos, tmp_path):
    settings = {"model": gated, "images": photos, "align": "none", "output": tmp_path / "e.npz"}
    faces = lf.embed(**settings).vectors
    place = Region(faces[:1], np.zeros(64, "f4"), 1, 0.99999)
    Gate({"unrecognisable": place}).save(gated / GATE_FILE, lf.load_model(gated).info.fingerprint)
    calibration = tmp_path / "c.npz"
    lf.Calibration.fit(faces, np.arange(96) // 6, fmr=0.1, method="none").save(calibration)
    for asked in ({"quality_gate": True}, {"calibration": calibration}):
        assert lf.embed(**settings, **asked).failures["p000/p000_0001.jpg"].status == "low_quality"


def test_the_served_graph_refuses_the_same_faces():
    generator = np.random.default_rng(0)
    faces, directions = generator.normal(size=(2, 50, 8)).astype("f4")
    places = {
        "a": Region(directions, faces[0], 3, 9.0),
        "b": Region(directions[:2], faces[1], 1, 5.0),
    }
    gate, short = Gate(places, ("blurred",)), generator.random((50, 3)) < 0.2
    offline = gate.faults(faces, [np.compress(row, list(pixel_checks.LEAST)) for row in short])
    read = {"status": ["ok"] * 50, "defects": short}
    read |= dict.fromkeys(("empty", "several_faces"), np.zeros(50, bool))
    read = {name: tf.constant(values) for name, values in read.items()}
    served = signatures._judge(gate)(read, tf.constant(faces)) != "ok"
    assert served.numpy().tolist() == list(map(bool, offline))
    assert {*itertools.chain(*offline)} == {"a", "b", "too small", "too dark"} and not all(offline)
