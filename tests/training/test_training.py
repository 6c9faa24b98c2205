"""`lface train` in one process: its outputs, its refusals, and each head."""

import json
import os
import re
import signal

import filelock
import numpy as np
import pytest
import tensorflow as tf
from benchmark_sets import write_bin, write_ijb
from samples import ROOT, last_checkpoint, read_metrics, read_rows, write_people
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lface_tf as lf
from lface_tf import load_model
from lface_tf.audit import benchmarks
from lface_tf.cli import main
from lface_tf.models import record
from lface_tf.training.callbacks import HistoryWriter
from lface_tf.training.run import RunFolder

pytestmark = pytest.mark.slow


def test_a_run_learns_and_leaves_its_records(trained):
    history, rows = read_rows(trained / "history.csv"), read_rows(trained / "favoritism.csv")
    assert float(history[-1]["loss"]) < float(history[0]["loss"]) / 2
    assert float(history[-1]["accuracy"]) > 0.8
    classes = (trained / "classes.txt").read_text().split()
    assert [row["class_name"] for row in rows] == classes * 4 and len(classes) == 12
    assert sum(int(row["images_seen"]) for row in rows) == 4 * 64
    confidence, d_c = (
        np.array([float(r[name]) for r in rows[-12:]]) for name in ("confidence", "d_c")
    )
    np.testing.assert_allclose(
        d_c, 2 / (1 + np.exp(10 * (confidence - confidence.mean()))), atol=1e-6
    )
    np.testing.assert_allclose(d_c, last_checkpoint(trained)["head/d_c"], atol=1e-6)

    assert (history[-1]["val_people"], history[-1]["val_impostors"]) == ("4", str(6 * 6 * 6))
    held_out = {row["person"] for row in read_rows(trained / "validation/people.csv")}
    assert len(held_out) == 4 and not held_out & set(classes)
    assert read_metrics(trained / "validation")["eer"] == float(history[-1]["val_eer"])
    page = (trained / "validation/report.html").read_text("utf-8")
    first_screen, _, folded = page.partition("<details")
    assert all(part in first_screen for part in ("Threshold", "Not known", "lface evaluate"))
    assert "Favoritism during training" in folded
    board = EventAccumulator(str(trained / "logs")).Reload()
    assert {"d_c", "loss", "val_eer"} <= set(board.Tags()["tensors"])
    assert board.SummaryMetadata("d_c").plugin_data.plugin_name == "histograms"


def test_the_resolved_flags_run_again_and_change_nothing(trained, trained_copy, lface):
    said = lface("train", f"--flagfile={trained}/resolved.flags", f"--run_dir={trained_copy}")
    assert "already finished" in said
    assert [path.name for path in (trained_copy / "export").iterdir()] == ["1"]


def test_changed_flags_or_data_are_refused_by_name(trained, trained_copy, refused, tmp_path):
    again = ("train", f"--flagfile={trained}/resolved.flags", f"--run_dir={trained_copy}")
    assert "--gamma was 10.0 and is now 5.0" in refused(*again, "--gamma=5")
    assert "--margin was not given and is now 0.2" in refused(*again, "--margin=0.2")
    assert "--epochs was 4 and is now 2" in refused(*again, "--epochs=2")
    other = write_people(tmp_path / "other", people=16, images=5)
    assert "images changed from 96 to 80" in refused(*again, f"--data={other}")


def test_mistakes_are_refused_before_training(flags, refused, prepared, tmp_path):
    (tmp_path / "empty").mkdir()
    write_people(tmp_path / "one", people=1)
    for flag, message in (
        (f"--data={tmp_path}/absent", "does not exist"),
        (f"--data={tmp_path}/empty", "holds no images"),
        (f"--data={tmp_path}/one", "only one identity"),
        ("--batch_size=80", "larger than the 72 training images"),
        ("--accumulate_steps=5", "times --accumulate_steps=5 is larger"),
        ("--validation_data=agedb_30.bin", "--benchmarks=agedb_30.bin"),
        (f"--benchmarks={tmp_path}/absent.bin", "absent.bin"),
        ("--backbone=resnet", "or a .keras file"),
        (f"--backbone={tmp_path}/absent.keras", "there is no file"),
        ("--validation_people=15", "too many"),
        ("--freeze_trunk=0.5", "need --init_from"),
        ("--cpu_replicas=3", "cannot change that once it has started"),
        ("--strategy=multi_worker", "TF_CONFIG"),
        (f"--init_from={tmp_path}/empty", "not a run folder"),
    ):
        assert message in refused(*flags(), flag)
        assert not (tmp_path / "run").exists()
    for flag in ("--head=cifp", "--lookalike=0.1", "--validation_photos=1"):
        assert "needs every class in one place" in refused(*flags(), "--shard_classes", flag)
    overlap = refused(*flags(), "--validation_people=0", f"--validation_data={prepared}")
    assert "people who are in --data" in overlap


def test_a_second_writer_is_refused(flags, refused, tmp_path):
    with filelock.FileLock(tmp_path / "run/.lock"):
        assert "already training" in refused(*flags())


def test_arcface_is_labellessface_without_the_update(flags, lface, tmp_path):
    for name, flag in (("a", "--head=arcface"), ("b", "--gamma=0")):
        said = lface(*flags(name), flag, "--h=0.5", "--stop_at_step=6")
        assert ("--h has no effect" in said) == (name == "a")
    a, b = last_checkpoint(tmp_path / "a"), last_checkpoint(tmp_path / "b")
    assert (a["head/d_c"] == 1).all()
    assert "--gamma=0" in (tmp_path / "a/resolved.flags").read_text()
    np.testing.assert_array_equal(a["head/class_weights"], b["head/class_weights"])


@pytest.mark.parametrize("precision", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_learns_and_loads_as_float32(precision, flags, lface, tmp_path):
    lface(*flags(), f"--precision={precision}", "--xla", "--stop_at_step=20")
    losses = [float(row["loss"]) for row in read_rows(tmp_path / "run/history.csv")]
    assert losses[-1] < losses[0] / 1.5
    model = load_model(tmp_path / "run")
    assert {layer.compute_dtype for layer in model.backbone.get_layer("trunk").layers} == {
        "float32"
    }


def test_divergence_and_a_full_disk_keep_the_last_checkpoint(
    flags, lface, refused, tmp_path, monkeypatch
):
    run = (*flags(), "--epochs=3")
    lface(*run, "--stop_at_step=4")
    [saved] = (tmp_path / "run/checkpoints").iterdir()
    content, favoritism = saved.read_bytes(), (tmp_path / "run/favoritism.csv").read_text()

    def full_disk(file, **_):
        file.write(b"part")
        raise OSError(28, os.strerror(28))

    with monkeypatch.context() as patched:
        patched.setattr(np, "savez", full_disk)
        assert "No space left" in refused(*run)
    with monkeypatch.context() as patched:
        patched.setattr("lface_tf.heads.cosines.ops.softplus", lambda x: x * np.nan)
        assert f"the loss is nan at step 5. The last good checkpoint is {saved}" in refused(*run)
    assert list(saved.parent.iterdir()) == [saved] and saved.read_bytes() == content
    assert (tmp_path / "run/favoritism.csv").read_text() == favoritism


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_damaged_last_checkpoint_gives_way_to_the_one_before(
    damage, trained, trained_copy, lface, refused
):
    before, last = sorted((trained_copy / "checkpoints").iterdir())
    content = bytearray(last.read_bytes())
    content[len(content) // 2] ^= 1
    last.write_bytes(content[:1000] if damage == "cut" else content)
    again = ("train", f"--flagfile={trained}/resolved.flags", f"--run_dir={trained_copy}")
    if damage == "cut":
        with pytest.raises(lf.LfaceError, match=f"Delete it to use {before}"):
            load_model(trained_copy)
        before.write_bytes(b"")
        assert "no good checkpoint before it" in refused(*again)
    else:
        said = lface(*again, "--stop_at_step=13")
        assert f"Going on from {before}" in said and "Resuming at step 12" in said
        assert last.with_suffix(".damaged").read_bytes() == content and not last.exists()


def test_a_truncated_export_is_made_again(trained, trained_copy, lface):
    weights = max((trained_copy / "export/1/variables").iterdir(), key=os.path.getsize)
    os.truncate(weights, 1000)
    said = lface("train", f"--flagfile={trained}/resolved.flags", f"--run_dir={trained_copy}")
    assert "export/1 is damaged" in said and f"SavedModel:  {trained_copy}/export/2" in said


def test_new_weights_are_not_published_over_a_calibrated_export(trained, trained_copy, refused):
    file = trained_copy / "export/1" / record.METADATA
    earlier = {"fingerprint": "earlier weights", "calibration": {"threshold": 0.5}}
    file.write_text(json.dumps(json.loads(file.read_text()) | earlier))
    said = refused("train", f"--flagfile={trained}/resolved.flags", f"--run_dir={trained_copy}")
    assert "holds a calibrated model" in said and not (trained_copy / "export/2").exists()


def test_held_out_photos_and_benchmarks_are_measured_each_epoch(
    flags, lface, tmp_path, no_export, monkeypatch
):
    write_bin(tmp_path / "lfw.bin")
    write_ijb(tmp_path / "IJBC")
    run, decoded, crop = tmp_path / "run", [], benchmarks.aligned_crop
    monkeypatch.setattr(benchmarks, "aligned_crop", lambda *a: decoded.append(a[0]) or crop(*a))
    sets = f"--benchmarks={tmp_path}/lfw.bin,{tmp_path}/IJBC"
    said = lface(*flags(), "--validation_photos=2", "--epochs=3", sets)
    history, rows = read_rows(run / "history.csv"), read_rows(run / "benchmarks.csv")
    assert [bool(epoch["lfw_accuracy"]) for epoch in history] == [True] * 3
    assert float(history[-1]["lfw_accuracy"]) == pytest.approx(float(rows[0]["accuracy"]))
    assert [bool(epoch["IJBC_tar_at_1e-04"]) for epoch in history] == [False, False, True]
    # Each image is decoded once, apart from one of IJB's, which is also tried before training.
    assert len(decoded) == len(set(map(id, decoded))) + 1
    board = EventAccumulator(str(run / "logs")).Reload()
    assert {"lfw_accuracy", "IJBC_tar_at_1e-04"} <= set(board.Tags()["tensors"])
    assert "benchmarks" not in RunFolder(run).read_record().recipe

    assert "on 48 images of 12 people (4 others and 24 photos held out)" in said
    assert "held-out photos of 12 people who were trained on" in said
    table, favoritism = read_rows(run / "classes.csv"), read_rows(run / "favoritism.csv")[-12:]
    assert {(row["photos"], row["held_out_photos"]) for row in table} == {("4", "2")}
    for row, logged in zip(table, favoritism, strict=True):
        assert row["class_name"] == logged["class_name"]
        assert float(row["d_c"]) == pytest.approx(float(logged["d_c"]), abs=1e-5)
    accuracy = np.mean([float(row["held_out_accuracy"]) for row in table])
    assert accuracy > 0.5  # Wrongly matched labels would give a twelfth.
    assert float(read_rows(run / "history.csv")[-1]["known_accuracy"]) == pytest.approx(accuracy)
    assert read_metrics(run / "validation_known")["genuine"] == 12


def test_from_python_it_prints_nothing_and_passes_ctrl_c_on(
    flags, prepared, tmp_path, capfd, monkeypatch
):
    settings = {"data": prepared, "run_dir": tmp_path / "run", "backbone": "tiny", "xla": False}
    with pytest.raises(lf.LfaceError, match=r"`batch_size=128`.* 84 "):
        lf.train(**settings)
    monkeypatch.setattr(HistoryWriter, "record", lambda *_: signal.raise_signal(signal.SIGINT))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell ignores it.
    with pytest.raises(KeyboardInterrupt):
        lf.train(**settings, batch_size=32, deterministic=True)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == [
        "step-0000000002.npz"
    ]
    assert capfd.readouterr().out == ""
    tf.random.set_seed(None)
    tf.random.normal([])  # It would raise if the kernels were still deterministic.


def test_the_demo_draws_no_warning_and_ends_with_three_lines(tmp_path, capfd, no_export):
    assert main(["train", f"--flagfile={ROOT}/configs/demo.flags", f"--run_dir={tmp_path}"]) == 0
    out, err = capfd.readouterr()
    assert "Warning" not in out + err
    found, report, following = out.splitlines()[-3:]
    assert re.fullmatch(r"Found:  an EER of \S+ \(\S+ to \S+\) on 10 new people.", found)
    assert following.startswith("Next:   lface import")
    assert report == f"Open:   {tmp_path}/validation/report.html"
    assert read_metrics(tmp_path / "validation")["eer"] < 0.2


def test_a_run_whose_embeddings_collapse_stops_and_exports_nothing(flags, refused, tmp_path):
    # Each step's decay takes all of each weight away.
    decay = ("--learning_rate=1", "--weight_decay=1", "--schedule=constant", "--warmup_epochs=0")
    said = refused(
        *flags(), *decay, "--momentum=0", "--optimizer=sgd", "--scale=0.01", "--epochs=1"
    )
    assert "collapsed" in said and "--weight_decay (1)" in said
    assert not (tmp_path / "run/export").exists()


def test_a_run_that_ends_at_chance_says_so_in_its_last_line(flags, capfd, tmp_path, no_export):
    photos = write_people(tmp_path / "photos", people=64, images=1)
    for number, file in enumerate(sorted(photos.glob("*/*"))):
        (tmp_path / f"mixed/{number // 4}").mkdir(parents=True, exist_ok=True)
        file.rename(tmp_path / f"mixed/{number // 4}/{file.name}")
    assert main([*flags(), f"--data={tmp_path}/mixed", "--image_size=32", "--epochs=1"]) == 0
    said = capfd.readouterr().out
    assert "NO BETTER THAN CHANCE" in said.splitlines()[-1] and "Threshold:   none" in said
