"""A threshold that holds groups that nobody labelled."""

import itertools
import json

import numpy as np
import pytest
from samples import visitors

from lface_tf import Calibration, LfaceError
from lface_tf.metrics.templates import unit

FMR = 0.01
FACES, PEOPLE, FEATURES = visitors(400, most_photos=2, crowding=5)


def fit(threshold_for, features=FEATURES, faces=FACES):
    asked = {"fmr": FMR, "method": "none", "threshold_for": threshold_for}
    return Calibration.fit(faces, PEOPLE, features=features, **asked)


def fmr_of(strangers, threshold):
    scores = unit(strangers) @ unit(strangers).T
    return np.mean(scores[np.triu_indices(len(scores), 1)] > threshold)


@pytest.fixture(scope="module")
def both():
    return fit("everyone"), fit("lookalikes")


def test_it_holds_a_small_group_of_other_people_where_a_tenth_of_the_target_does_not(both):
    group = visitors(2000, most_photos=1, crowding=5, seed=1)[0][::10]
    everyone, lookalikes = both
    assert fmr_of(group, everyone.threshold_at(FMR / 10)) > 2 * FMR
    assert FMR / 10 < fmr_of(group, lookalikes.threshold) <= FMR


def test_the_choice_is_stored_and_carried_to_any_fmr_and_changes_no_template(both, tmp_path):
    everyone, lookalikes = both
    lookalikes.save(tmp_path / "c.npz")
    loaded = Calibration.load(tmp_path / "c.npz")
    assert (loaded.threshold_for, everyone.threshold_for) == ("lookalikes", "everyone")
    assert loaded.summary() == lookalikes.summary()
    assert loaded.summary()["method"] == everyone.summary()["method"]
    assert loaded.threshold_at(FMR) == pytest.approx(loaded.threshold, abs=1e-4)
    assert loaded.threshold_at(1e-3) == everyone.threshold_at(1e-3) + loaded.headroom
    assert not loaded.threshold_warning(loaded.threshold)
    assert "look-alikes" in loaded.threshold_warning(everyone.threshold)


def test_without_looks_it_says_so_and_falls_back_on_a_rule_of_thumb(caplog):
    calibration = fit("lookalikes", None, visitors(400, most_photos=2)[0])
    assert "no features" in caplog.text
    others = visitors(2000, most_photos=1, seed=1)[0]
    assert FMR / 60 < fmr_of(others, calibration.threshold) < FMR / 20


def test_with_no_choice_made_it_aims_at_the_lookalikes():
    calibration = Calibration.fit(FACES, PEOPLE, features=FEATURES, fmr=FMR)
    assert (calibration.name, calibration.threshold_for) == ("auto", "lookalikes")
    assert calibration.headroom > 0 and calibration.margin == 0


def test_a_small_cohort_holds_the_group_in_most_draws_only_by_its_margin():
    group, rates = visitors(4000, most_photos=1, crowding=5, seed=99)[0][::10], []
    for seed in range(8):
        faces, people, features = visitors(100, most_photos=2, crowding=5, seed=seed)
        small = Calibration.fit(faces, people, features=features, method="none")
        rates.append([fmr_of(group, small.threshold - less) for less in (0, small.margin)])
        cosines = [a @ b for a, b in itertools.combinations(unit(faces)[people % 2 == 1], 2)]
        assert small.margin == pytest.approx(0.45 * np.std(cosines) * (10**0.5 - 1), rel=0.1)
    held, bare = np.median(rates, axis=0) / 1e-3
    assert held <= 1 and bare > 5


@pytest.mark.parametrize("photos", [1, 2])
def test_the_command_prints_both_thresholds_and_what_each_refuses(photos, lface, tmp_path):
    faces, people, features = visitors(200, most_photos=photos, noise=1.2, crowding=5)
    paths = [f"p{person}/{row}.jpg" for row, person in enumerate(people)]
    np.savez(tmp_path / "e.npz", paths=paths, embeddings=faces, features=features)
    files = f"--embeddings={tmp_path}/e.npz", f"--output={tmp_path}/c.npz"
    said = lface("calibrate", *files, f"--fmr={FMR}", "--method=none")
    stored, faces = Calibration.load(tmp_path / "c.npz"), unit(faces)
    genuine = np.array(
        [faces[row] @ faces[row + 1] for row in np.flatnonzero(np.diff(people) == 0)]
    )
    for threshold in (stored.threshold, stored.threshold - stored.headroom):
        line = next(line for line in said.splitlines() if f"{threshold:.4f}" in line)
        assert (f"refuses {np.sum(genuine <= threshold)} of 100 " in line) == (photos == 2)
    assert ("cannot show how many genuine pairs" in said) == (photos == 1)
    assert "About 316 people would need none" in said


def test_another_choice_is_refused_when_asked_for_and_in_a_file(both, tmp_path):
    with pytest.raises(LfaceError, match="`threshold_for`"):
        fit("groups")
    both[1].save(tmp_path / "c.npz")
    arrays = dict(np.load(tmp_path / "c.npz"))
    header = json.loads(arrays["header"].tobytes()) | {"threshold_for": "groups"}
    np.savez(
        tmp_path / "c.npz", **arrays | {"header": np.frombuffer(json.dumps(header).encode(), "u1")}
    )
    with pytest.raises(LfaceError, match="damaged"):
        Calibration.load(tmp_path / "c.npz")
