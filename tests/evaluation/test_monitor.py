"""`lface monitor`."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from samples import visitors

import lface_tf as lf
from lface_tf.calibration.linked_rates import lookalikes_fmr
from lface_tf.calibration.novelty import measure_novelty
from lface_tf.cli import main
from lface_tf.evaluation import traffic
from lface_tf.metrics.neighbourhoods import draw
from lface_tf.metrics.templates import Templates, unit

FMR = 0.004


@pytest.fixture(scope="module")
def calibrations():
    faces, people, features = visitors(500, most_photos=2)
    asked = {"fmr": FMR, "method": "none", "features": features}
    return {
        whom: lf.Calibration.fit(faces, people, threshold_for=whom, **asked)
        for whom in ("everyone", "lookalikes")
    }


@pytest.fixture(autouse=True)
def folder(calibrations, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for whom, calibration in calibrations.items():
        calibration.save(f"{whom}.npz")


def monitor(faces, whom="everyone", **arrays):
    np.savez(
        "week.npz", embeddings=faces, paths=[f"Ann{n}.jpg" for n in range(len(faces))], **arrays
    )
    return lf.monitor(calibration=f"{whom}.npz", embeddings="week.npz", output="out")


@pytest.mark.parametrize(("crowding", "verdict"), [(0, "meets"), (8, "fails")])
def test_its_estimate_is_what_true_names_give(crowding, verdict):
    faces, people, _ = visitors(600, most_photos=3, crowding=crowding, seed=1)
    result = monitor(faces)
    true = np.mean((unit(faces) @ unit(faces).T)[people[:, None] < people] > result.threshold)
    assert result.verdict == verdict and not result.cannot_tell
    assert result.fmr == pytest.approx(true, rel=0.1)
    assert result.interval[0] < true < result.interval[1]
    assert (result.unlike_cohort.share > 0.05) == bool(crowding)


@pytest.mark.parametrize(("crowding", "verdict"), [(0, "meets"), (6, "fails")])
def test_a_threshold_for_look_alikes_is_judged_on_them(crowding, verdict):
    faces, _, features = visitors(800, most_photos=2, crowding=crowding, seed=1)
    result = monitor(faces, "lookalikes", features=features)
    assert result.verdict == verdict and result.everyones_fmr < result.limit


def test_the_command_fails_stores_no_name_and_advises_a_command_that_cures_it():
    failed = {"failed_paths": ["Ann.jpg"], "failed_reasons": ["no face found"]}
    faces = visitors(400, most_photos=2, crowding=8, seed=1)[0]
    monitor(faces, **failed)
    given = "monitor", "--embeddings=week.npz", "--output=out"
    assert main([*given, "--calibration=everyone.npz"]) == 3
    files = {path.name: path.read_text() for path in Path("out").iterdir()}
    assert files.keys() == {"report.html", "metrics.json"} and "Ann" not in str(files)
    metrics = json.loads(files["metrics.json"])
    assert metrics["failures"] == {"no_face": 1} and metrics["photos"] == len(faces) + 1
    assert metrics["calibrate_command"] in files["report.html"]
    assert main(shlex.split(metrics["calibrate_command"])[1:]) == 0
    assert lf.monitor(calibration="recalibrated.npz", embeddings="week.npz").over_target < 1.5


@pytest.mark.parametrize(
    ("faces", "whom"),
    [
        (visitors(1, most_photos=1)[0], "everyone"),
        (np.ones((40, 128)), "everyone"),
        (visitors(1, most_photos=200)[0], "everyone"),
        (visitors(3, most_photos=100)[0], "everyone"),
        (visitors(100, most_photos=2)[0], "lookalikes"),
    ],
    ids=["one photo", "a frozen camera", "one person", "three people", "no features"],
)
def test_it_says_when_it_cannot_tell(faces, whom):
    result = monitor(faces, whom)
    assert result.verdict == "undecided" and result.cannot_tell in result.cautions[0]
    assert json.loads(Path("out/metrics.json").read_text())["fmr"] is None


def test_repeat_visitors_whom_a_weak_model_cannot_link_are_no_failure():
    weak = lf.Calibration.fit(*visitors(300, 2, noise=1.8)[:2], fmr=FMR, method="none")
    weak.save("weak.npz")
    result = monitor(visitors(25, most_photos=30, noise=1.8, seed=1)[0], "weak")
    assert result.fmr > result.limit and result.cannot_tell and result.verdict == "undecided"


def test_a_group_so_crowded_that_it_passes_for_one_visitor_is_pointed_out():
    result = monitor(visitors(300, most_photos=2, crowding=14, seed=1)[0])
    assert result.most_photos == 60 and any("60 photos" in text for text in result.cautions)


def test_the_printed_command_has_the_path_as_given_and_the_stored_one_no_absolute_path(tmp_path):
    monitor(visitors(200, most_photos=2, crowding=8, seed=1)[0])
    result = lf.monitor(calibration="everyone.npz", embeddings=tmp_path / "week.npz")
    assert f"--embeddings={tmp_path}/week.npz" in result.summary()
    assert str(tmp_path) not in str(result.to_dict())


def test_a_group_that_fills_just_the_top_neighbourhoods_makes_their_rate_unsteady():
    generator, people = np.random.default_rng(0), np.arange(400)
    faces, looks = generator.normal(size=(2, 400, 32))
    drawn = draw(unit(looks), np.random.default_rng(0))
    plain = lookalikes_fmr(Templates.of(faces), people, unit(looks), 0.2)
    for number in range(6):
        faces[drawn[number], number] += 12
    crowded = lookalikes_fmr(Templates.of(faces), people, unit(looks), 0.6)
    assert crowded.unsteady and not plain.unsteady and crowded.high > 1.5 * crowded.value


def test_much_traffic_is_sampled_and_another_model_refused(monkeypatch):
    monkeypatch.setattr(traffic, "MAX_PHOTOS", 100)
    faces = visitors(150, most_photos=1)[0]
    result = monitor(faces)
    assert (result.photos, result.sampled) == (150, 100)
    with pytest.raises(lf.LfaceError, match="another model"):
        monitor(faces[:, :64])


@pytest.mark.parametrize("size", [300, 1000, 3000])
def test_people_like_the_cohorts_are_unlike_it_only_by_chance(size):
    faces = unit(np.random.default_rng(0).normal(size=(1000 + size, 8)))
    novelty = measure_novelty(faces[1000:], faces[:1000])
    assert novelty.by_chance <= 0.01 and novelty.share == pytest.approx(novelty.by_chance, abs=0.01)
