"""Starting from a network that somebody else trained."""

import contextlib
import math
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from PIL import Image
from samples import last_checkpoint, read_rows, write_people

import lface_tf as lf
from lface_tf.cli import main
from lface_tf.data.prepared import PreparedData
from lface_tf.faces.crops import Crop, Cropper
from lface_tf.flags import read_flagfile
from lface_tf.metrics.intervals import Difference
from lface_tf.models.backbones import build_backbone
from lface_tf.models.record import ModelInfo
from lface_tf.runtime import nested_layers
from lface_tf.training.fine_tuning import (
    freeze_early_layers,
    freeze_statistics,
    measure_changes,
    save_start,
)
from lface_tf.training.init_from import TrainingAligner, open_own_backbone
from lface_tf.training.outcome import Change, Outcome, summary
from lface_tf.training.plan import make_plan
from lface_tf.training.run import RunFolder
from lface_tf.training.settings import TrainConfig
from lface_tf.training.validation import Subset, audit_held_out


@pytest.fixture
def embedder(tmp_path):
    """A user's own, which tells the sample people apart by their coarse colours."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential([
        keras.Input((32, 32, 3)),
        keras.layers.Rescaling(1 / 127.5, -1),
        keras.layers.AveragePooling2D(4),
        keras.layers.Conv2D(6, 1),
        keras.layers.BatchNormalization(),
        keras.layers.Flatten(),
        keras.layers.Dense(16, activation="tanh"),
    ])  # fmt: skip
    model.save(tmp_path / "untrained.keras")
    model.layers[-1].bias.assign(np.linspace(-0.01, 0.01, 16))
    model.save(tmp_path / "mine.keras")
    return model


@pytest.fixture
def tune(embedder, prepared, tmp_path):
    places = (
        f"--data={prepared}",
        f"--run_dir={tmp_path}/run",
        f"--init_from={tmp_path}/mine.keras",
    )
    return ("train", *places, "--batch_size=16", "--validation_people=8", "--noxla")


def resolved(run):
    return {setting.name: setting.value for setting in read_flagfile(run / "resolved.flags")}


@pytest.mark.slow
def test_an_outside_network_starts_gently_and_resumes_without_its_file(
    embedder, tune, photos, lface, tmp_path, no_export
):
    run = tmp_path / "run"
    assert "Before the first step: held-out EER" in lface(*tune, "--epochs=2", "--stop_at_step=1")
    settings, after = resolved(run), last_checkpoint(run)
    assert (settings["freeze_batch_norm"], settings["class_weights"]) == ("true", "means")
    assert [file.name for file in run.glob("*.keras")] == ["untuned_network.keras"]
    people = [
        sorted((photos / name).iterdir()) for name in (run / "classes.txt").read_text().split()
    ]
    for paths, weights in zip(people, after["head/class_weights"], strict=True):
        embeddings = embedder(np.stack([Image.open(path) for path in paths]).astype("f4"))
        mean = keras.utils.normalize(keras.utils.normalize(embeddings.numpy()).mean(0))
        np.testing.assert_allclose(weights, mean, atol=5e-3)
    # Adam's first step moves each weight by the rate: here a third of the peak, and relative.
    for place, variable in enumerate(embedder.variables):
        start = variable.numpy()
        moved = np.abs(after[f"backbone/{place}/{variable.name}"] - start).max()
        if variable.name == "kernel":
            expected = float(settings["learning_rate"]) / 3 * np.sqrt(np.mean(start**2))
            assert moved == pytest.approx(expected, rel=0.15)
        elif variable.name.startswith("moving"):
            assert moved == 0

    (tmp_path / "mine.keras").unlink()
    said = lface(*tune, "--epochs=2")
    assert "the held-out EER went from" in said and "WORSE" not in said
    assert read_rows(run / "change.csv")[0]["verdict"] == "undecided"
    assert "FMR cannot be measured, as it takes 200 distinct photos of 50 people" in said


def test_an_untrained_network_in_init_from_gets_the_defaults_for_scratch(
    embedder, prepared, tmp_path, caplog
):
    places = {"data": prepared, "run_dir": tmp_path, "init_from": tmp_path / "untrained.keras"}
    config = make_plan(TrainConfig(**places, batch_size=16), RunFolder(tmp_path)).config
    assert (config.learning_rate, config.class_weights) == (0.004, "random")
    assert not (config.freeze_batch_norm or config.relative_rate)
    assert "has never been trained" in caplog.text
    with pytest.raises(lf.LfaceError, match="`dropout` is for the built-in"):
        make_plan(TrainConfig(**places, dropout=0.1), RunFolder(tmp_path))


@pytest.mark.parametrize("setting", ["init_from", "backbone"])
def test_a_keras_file_trains_in_the_precision_that_was_asked_for(setting, prepared, tmp_path):
    layers, file = keras.layers, tmp_path / "mine.keras"
    parts = [layers.Rescaling(1 / 255), layers.Conv2D(4, 8, 8), layers.Flatten()]
    keras.Sequential(
        [keras.Input((32, 32, 3)), *parts, layers.Dense(8, bias_initializer="random_normal")]
    ).save(file)
    types = set()

    class Watcher(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            inside = nested_layers(self.model.embedder)
            types.update(layer.compute_dtype for layer in inside if hasattr(layer, "kernel"))

    settings = {"data": prepared, "batch_size": 16, "validation_people": 0, "xla": False}
    settings |= {setting: file, "precision": "mixed_bfloat16", "stop_at_step": 1}
    lf.train(**settings, run_dir=tmp_path / "run", callbacks=[Watcher()])
    assert types == {"bfloat16"}


@pytest.mark.slow
def test_a_users_backbone_learns_from_scratch_and_resumes_only_as_itself(prepared, tmp_path):
    def network(width):
        """It does not scale its pixels, and on raw ones its tanh would pass no gradient."""
        layers = keras.layers
        return keras.Sequential([
            keras.Input((32, 32, 3)), layers.Conv2D(width, 8, 8, activation="tanh"),
            layers.Flatten(), layers.Dropout(0.1), layers.Dense(16),
        ])  # fmt: skip

    keras.utils.set_random_seed(0)
    mine, run = network(4), tmp_path / "run"
    before = mine.get_weights()[0]
    settings = {"data": prepared, "run_dir": run, "batch_size": 16, "scale": 16, "xla": False}
    settings |= {"precision": "mixed_bfloat16"}
    history = lf.train(**settings, backbone=mine, stop_at_step=25).history
    assert history[-1]["accuracy"] > 0.8 and resolved(run)["learning_rate"] == "0.004"
    np.testing.assert_array_equal(mine.get_weights()[0], before)
    pixels = np.random.default_rng(0).uniform(0, 255, (2, 32, 32, 3)).astype("f4")
    first = keras.saving.load_model(run / "untuned_network.keras")
    np.testing.assert_allclose(first(pixels), mine(pixels / 127.5 - 1), atol=1e-5)

    with pytest.raises(lf.LfaceError, match="the layers of `backbone` have changed"):
        lf.train(**settings, backbone=network(5))
    assert main(["train", f"--flagfile={run}/resolved.flags", "--stop_at_step=26"]) == 0
    assert lf.load_model(run).embed(pixels.astype(np.uint8)).shape == (2, 16)


def test_a_change_with_no_interval_is_not_called_unchanged(tmp_path):
    jump = Change(0.0, 0.46, Difference(0.46, math.nan, math.nan, math.nan), "worst_tenth")
    outcome = Outcome(tmp_path, 1, True, [], fairness={"worst_tenth": jump})
    printed = summary(outcome, TrainConfig(data="demo", run_dir=tmp_path))
    assert "46.00% (+46.00 points; too few people to judge)" in printed
    assert "no clear change" not in printed


def test_a_run_says_that_it_scales_the_pixels_of_a_backbone_that_does_not(caplog):
    caplog.set_level("INFO", "lface_tf")
    layers = [keras.layers.Conv2D(2, 8, 8), keras.layers.Flatten(), keras.layers.Dense(4)]
    open_own_backbone(keras.Sequential([keras.Input((16, 16, 3)), *layers]))
    assert "from −1 to 1" in caplog.text and "scales its own" not in caplog.text


@pytest.mark.slow
def test_a_change_in_fairness_is_judged_or_the_people_that_it_needs_are_counted(tmp_path):
    labels, generator = np.arange(400) // 4, np.random.default_rng(0)
    manifest = SimpleNamespace(classes=[f"p{n:03d}" for n in range(100)], digest="")
    held_out = Subset(SimpleNamespace(index={"label": labels}, manifest=manifest), np.arange(400))
    run, info = RunFolder(tmp_path), ModelInfo("small", 16, 32)
    centres, noise = generator.normal(size=(100, 32))[labels], generator.normal(size=(400, 32))

    features = (generator.normal(size=(100, 8))[labels] + 0.3 * noise[:, :8]).astype("f4")

    def embedded(noise_of_a_tenth):
        spread = np.where(labels < 10, noise_of_a_tenth, 0.8)[:, None]
        return keras.utils.normalize(centres + spread * noise).astype("f4")

    save_start(run, held_out, embedded(1.0), features)
    end = embedded(3.0)
    changes = measure_changes(
        run, info, held_out, end, audit_held_out(run, info, held_out, end, features)
    )
    worse, unclear = changes["worst_tenth"], changes["lookalike_fmr"]
    assert worse.verdict == "worse" and worse.end > 2 * worse.start and not worse.people_needed
    assert unclear.verdict == "undecided" and unclear.people_needed > 100
    assert f"about {unclear.people_needed:,} held-out people to tell" in str(unclear)
    assert [row["figure"] for row in read_rows(run.change)] == [
        "eer",
        "lookalike_fmr",
        "worst_tenth",
    ]


@pytest.mark.slow
def test_a_run_that_wrecks_the_model_fails_and_publishes_nothing(tune, capfd, tmp_path):
    wreck = ("--epochs=1", "--learning_rate=1000", "--norelative_rate", "--weight_decay=0")
    assert main([*tune, *wreck]) == 3
    assert "THE MODEL GOT WORSE" in capfd.readouterr().out
    assert not (tmp_path / "run/export").exists()
    row = read_rows(tmp_path / "run/change.csv")[0]
    assert 0 < float(row["low"]) < float(row["end"]) - float(row["start"]) < float(row["high"])
    assert row["end"] == read_rows(tmp_path / "run/history.csv")[-1]["val_eer"]


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [(0.01, 0.2, "worse"), (-0.2, -0.01, "better"), (-0.1, 0.1, "undecided"), (0, 0, "undecided")],
)
def test_a_verdict_needs_the_whole_interval(low, high, verdict):
    assert Change(0.3, 0.3, Difference(0, low, high, 1)).verdict == verdict


def test_a_change_with_no_interval_says_that_the_people_are_too_few():
    change = Change(0.3, 0.3, Difference(0, np.nan, np.nan, np.nan))
    assert change.verdict == "undecided"
    assert "too few people" in str(change) and "nan" not in str(change)


@pytest.mark.slow
def test_our_own_run_keeps_its_defaults_and_gives_its_weights(trained, lface, refused, tmp_path):
    others = write_people(tmp_path / "others", people=4, images=4, size=48, first=50)
    earlier = (trained / "classes.txt").read_text().split()
    (others / "p051").rename(others / earlier[5])
    tune = ("train", f"--data={others}", f"--run_dir={tmp_path}/run", f"--init_from={trained}")
    assert "does not fit" in refused(*tune, "--backbone=iresnet18")
    said = lface(*tune, "--batch_size=8", "--freeze_trunk=0.5", "--noxla", "--stop_at_step=1")
    assert "1 of the 4 people" in said
    settings = resolved(tmp_path / "run")
    names = ("learning_rate", "freeze_batch_norm", "class_weights", "relative_rate")
    assert [settings[name] for name in names] == ["0.004", "false", "random", "false"]
    before, after = last_checkpoint(trained), last_checkpoint(tmp_path / "run")
    assert after["head/class_weights"].shape == (4, 16)
    np.testing.assert_allclose(
        after["head/class_weights"][0], before["head/class_weights"][5], atol=3e-3
    )
    assert after["head/d_c"].tolist() == [before["head/d_c"][5], 1, 1, 1] != [1] * 4
    assert after["head/images_seen"].sum() == 8
    for name in ("stem/kernel", "stage2_down/kernel", "stage2_down_norm/moving_mean"):
        np.testing.assert_array_equal(after[f"backbone/{name}"], before[f"backbone/{name}"])
    moved = np.abs(after["backbone/stage2_conv/kernel"] - before["backbone/stage2_conv/kernel"])
    assert 0 < moved.max() < 0.003


def test_frozen_statistics_give_the_same_embeddings_in_training_as_in_use():
    backbone, pixels = (
        build_backbone("small", 16, 4),
        np.random.default_rng(0).random((4, 16, 16, 3)),
    )
    trainable = len(backbone.trainable_weights)
    freeze_statistics(backbone)
    freeze_early_layers(backbone.get_layer("trunk"), 0)
    np.testing.assert_array_equal(backbone(pixels, training=True), backbone(pixels))
    assert len(backbone.trainable_weights) == trainable
    freeze_early_layers(backbone.get_layer("trunk"), 1)
    assert len(backbone.trainable_weights) == len(backbone.get_layer("neck").trainable_weights)


def test_photos_prepared_as_they_are_get_aligned_as_the_export_will_align_them(imported, tmp_path):
    photos = write_people(tmp_path / "photos", people=3)
    for file in photos.glob("*/*"):
        photo = Image.new("RGB", (300, 200))
        photo.paste(Image.open(file).resize((90, 90)), (30, 40))
        photo.save(file)
    model = lf.load_model(imported)
    size = model.info.spec.image_size
    lf.prepare(source=photos, output=tmp_path / "raw", image_size=size)
    detector = imported / "detector.onnx"
    lf.prepare(source=photos, output=tmp_path / "aligned", image_size=size, detector=detector)

    def planned(data, run="run"):
        config = TrainConfig(data=data, run_dir=tmp_path / run, init_from=imported, batch_size=2)
        return make_plan(config, RunFolder(tmp_path / run))

    plan = planned(tmp_path / "raw")
    assert plan.record.spec.alignment == "detect"
    assert plan.training.data.manifest.digest == PreparedData(tmp_path / "aligned").manifest.digest


@pytest.mark.parametrize(("box", "aligned"), [((20, 8, 72, 96), True), ((35, 30, 42, 54), False)])
def test_crops_whose_photos_are_gone_are_refused_if_aligning_moves_the_face(
    box, aligned, prepared, monkeypatch
):
    def crop(self, image):
        """It blanks what it aligns, and finds the face of a blank image in the usual place."""
        pixels = np.asarray(image)
        return Crop(0 * pixels, box if pixels.any() else (21, 9, 70, 94))

    monkeypatch.setattr(Cropper, "crop", crop)
    with contextlib.nullcontext() if aligned else pytest.raises(lf.LfaceError, match="`detector"):
        TrainingAligner(112, b"YuNet").check("data", PreparedData(prepared))


@pytest.mark.slow
def test_a_run_holds_no_onnx_embedder_even_if_it_was_paused_with_one(imported, prepared, tmp_path):
    run = tmp_path / "run"
    settings = {"data": prepared, "run_dir": run, "init_from": imported, "batch_size": 16}
    lf.train(**settings, xla=False, stop_at_step=1)
    assert [file.name for file in run.glob("*.onnx")] == ["detector.onnx"]
    (run / "untuned_network.bin").rename(run / "embedder.onnx")  # As format 1 had it.
    assert lf.load_model(run).info.fingerprint
    assert lf.train(**settings, xla=False, stop_at_step=2).step == 2
    assert [file.name for file in run.glob("*.onnx")] == ["detector.onnx"]
