"""`lface monitor`."""

import dataclasses
import html
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from samples import visitors

import lface_tf as lf
from lface_tf.calibration.monitor import LinkedRate, measure_novelty
from lface_tf.cli import main
from lface_tf.metrics.templates import unit

FMR = 0.004
DARK = {"failed_paths": ["dark.jpg"], "failed_reasons": ["no face found"]}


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


def monitor(faces, whom="lookalikes", **arrays):
    np.savez(
        "week.npz", embeddings=faces, paths=[f"Ann{n}.jpg" for n in range(len(faces))], **arrays
    )
    return lf.monitor(calibration=f"{whom}.npz", embeddings="week.npz", output="out")


def stored():
    return json.loads(Path("out/metrics.json").read_text())


@pytest.mark.parametrize(("crowding", "verdict"), [(0, "meets"), (8, "fails")])
def test_its_estimate_is_what_true_names_give(crowding, verdict):
    faces, people, _ = visitors(600, most_photos=3, crowding=crowding, seed=1)
    result = monitor(faces, "everyone")
    true = np.mean((unit(faces) @ unit(faces).T)[people[:, None] < people] > result.threshold)
    assert result.verdict == verdict and not result.cannot_tell
    assert result.fmr == pytest.approx(true, rel=0.1)
    assert result.interval[0] < true < result.interval[1]
    assert ("unlike_cohort" in result.problems) == bool(crowding)
    assert "Nothing" not in result.advice and result.calibrate_command in result.advice


@pytest.mark.parametrize(("seed", "has_features"), [(1, True), (2, True), (3, False)])
def test_it_is_quiet_on_people_like_the_cohorts_and_claims_no_proof(seed, has_features):
    faces, _, features = visitors(400, most_photos=4, seed=seed)
    result = monitor(faces, **{"features": features} if has_features else {})
    assert result.verdict == "meets" and result.finding == "Nothing points to a problem."
    assert result.advice.startswith("Nothing") and len(result.summary().splitlines()) <= 10
    if has_features:
        low, high = stored()["lookalikes"]["interval"]
        assert low <= stored()["lookalikes"]["fmr"] == stored()["fmr"] <= high


@pytest.mark.parametrize(("whom", "crowding"), [("lookalikes", 6), ("everyone", 4)])
def test_a_crowded_group_fails_while_everyones_rate_is_within_the_limit(whom, crowding):
    faces, _, features = visitors(800, most_photos=2, crowding=crowding, seed=1)
    result = monitor(faces, whom, features=features)
    assert result.verdict == "fails" and result.everyones_fmr < result.limit
    assert result.finding.startswith("The look-alikes' FMR is over")
    first_screen = Path("out/report.html").read_text().partition("<table")[0]
    assert f"(look-alikes), at {result.figures()[0][1]}." in first_screen


def test_without_looks_everyones_rate_stands_in_for_the_look_alikes():
    result = monitor(visitors(800, most_photos=2, crowding=6, seed=1)[0])
    assert result.everyones_fmr < result.limit and "maybe_over_limit" in result.problems


def test_people_unlike_the_cohorts_never_meet_though_no_stranger_matches():
    faces, _, features = visitors(300, most_photos=1, seed=1)
    features[:60, 4:8] += 9
    cohort, people, looks = visitors(400, most_photos=2)
    asked = {"fmr": FMR, "method": "appearance", "features": looks}
    lf.Calibration.fit(cohort, people, **asked).save("looks.npz")
    result = monitor(faces, "looks", features=features)
    assert result.problems == ["unlike_cohort"] and result.verdict == "undecided"
    assert "unlike the cohort's" in result.advice


@pytest.mark.parametrize(("count", "verdict"), [(4, "meets"), (100, "fails")])
def test_a_camera_that_gives_many_photos_with_no_face_fails(count, verdict):
    failed = [f"dark{n}.jpg" for n in range(count)]
    faces = visitors(150, most_photos=1, seed=1)[0]
    result = monitor(faces, failed_paths=failed, failed_reasons=["no face found"] * count)
    assert result.verdict == verdict and stored()["failures"] == {"no_face": count}
    assert ("camera" in result.advice) == (verdict == "fails")


def test_a_camera_that_gives_no_face_at_all_fails():
    np.savez("dark.npz", embeddings=np.ones((1, 128)), paths=["a.jpg"], **DARK)
    Path("dark.txt").write_text("dark.jpg")
    result = lf.monitor(calibration="everyone.npz", embeddings="dark.npz", subset="dark.txt")
    assert result.verdict == "fails" and "camera" in result.advice


@pytest.mark.parametrize("people", [0, 200])
def test_a_camera_that_is_stuck_on_one_frame_fails(people):
    faces = visitors(200, most_photos=1, seed=1)[0][:people]
    result = monitor(np.concatenate([faces, np.ones((100, 128))]))
    assert result.verdict == "fails" and "camera" in result.advice
    assert stored()["failures"] == {"frozen": 100}


@pytest.mark.parametrize("subset", ["", "blank.txt"])
def test_blank_photos_fail_even_where_no_detector_looks_for_a_face(imported, photos, subset):
    settings = {"model": imported, "align": "none"}
    lf.calibrate(**settings, images=photos, fmr=0.1, method="none", output="own.npz")
    blank = [f"blank{n}.png" for n in range(30)]
    Path("blank.txt").write_text("\n".join(blank))
    week = shutil.copytree(photos, Path("week"))
    for grey, name in enumerate(blank):
        Image.new("RGB", (32, 32), (8 * grey, 9, 9)).save(week / name)
    result = lf.monitor(**settings, images=week, calibration="own.npz", subset=subset)
    assert result.problems[0] == "camera" and result.failures == {"low_quality": 30}


def test_another_models_embeddings_fail_with_no_fingerprint():
    spreads = np.repeat([1, 0.1], [40, 88])
    faces, people, _ = visitors(300, most_photos=2)
    lf.Calibration.fit(faces * spreads, people, fmr=FMR, method="none").save("narrow.npz")
    week = visitors(200, most_photos=2, seed=1)[0]
    assert monitor(week * spreads, "narrow").verdict == "meets"
    result = monitor(week * spreads[::-1], "narrow")
    assert result.verdict == "fails" and result.other_model and "model" in result.advice


def test_the_command_fails_stores_no_name_and_advises_a_cure_that_runs_anywhere(
    tmp_path, monkeypatch
):
    faces, _, features = visitors(400, most_photos=2, crowding=8, seed=1)
    (home := tmp_path / "Ann").mkdir()
    monkeypatch.setenv("HOME", str(home))
    paths = [f"Ann{n}.jpg" for n in range(len(faces))]
    np.savez(week := home / "a week.npz", embeddings=faces, features=features, paths=paths, **DARK)
    Path("recalibrated.npz").write_text("taken")
    given = "monitor", f"--embeddings={week}", "--output=out"
    assert main([*given, "--calibration=everyone.npz"]) == 3
    files = {path.name: path.read_text() for path in Path("out").iterdir()}
    assert files.keys() == {"report.html", "metrics.json"} and "Ann" not in str(files)
    command = stored()["calibrate_command"]
    assert stored()["photos"] == len(faces) + 1 and command in html.unescape(files["report.html"])
    monkeypatch.chdir(tmp_path / "out")
    assert main(shlex.split(command)[1:]) == 0
    monkeypatch.chdir(tmp_path)
    assert main([*given, "--calibration=recalibrated_2.npz"]) == 0


@pytest.mark.parametrize(
    "faces",
    [
        visitors(1, most_photos=1)[0],
        visitors(1, most_photos=200)[0],
        visitors(3, most_photos=100)[0],
    ],
    ids=["one photo", "one person", "three people"],
)
def test_it_says_when_it_cannot_tell(faces):
    result = monitor(faces)
    assert result.verdict == "undecided" and result.cannot_tell in result.finding
    assert stored()["fmr"] is None and "lface calibrate" not in result.advice


def test_a_few_people_cannot_show_a_problem():
    assert monitor(visitors(20, most_photos=2, seed=1)[0]).problems == ["few_people"]


def test_repeat_visitors_whom_a_weak_model_cannot_link_are_no_failure():
    asked = {"fmr": FMR, "method": "none", "threshold_for": "everyone"}
    lf.Calibration.fit(*visitors(300, 2, noise=1.8)[:2], **asked).save("weak.npz")
    result = monitor(visitors(25, most_photos=30, noise=1.8, seed=1)[0], "weak")
    assert result.fmr > result.limit and result.cannot_tell and result.verdict == "undecided"


def test_a_frequent_visitor_meets_but_a_crowd_that_passes_for_one_does_not():
    often = np.random.default_rng(9).normal(size=(151, 128))
    result = monitor(np.concatenate([visitors(200, 2, seed=1)[0], often[0] + 0.6 * often[1:]]))
    assert result.most_photos == 150 and result.verdict == "meets"
    result = monitor(visitors(300, most_photos=2, crowding=14, seed=1)[0])
    assert "crowd" in result.problems and "60 photos" in result.summary()


def test_a_high_rate_is_written_with_no_exponent():
    result = monitor(visitors(100, most_photos=1, seed=1)[0])
    high = dataclasses.replace(result, lookalikes=LinkedRate(113 * FMR, (1e-7, 0.5)))
    assert "0.00001% to 50.00%; 113× the target" in high.summary()


def test_much_traffic_is_sampled_and_another_model_refused(monkeypatch):
    monkeypatch.setattr("lface_tf.calibration.monitor.MAX_SAMPLED_PHOTOS", 100)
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
