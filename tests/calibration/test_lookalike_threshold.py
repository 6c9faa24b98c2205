"""A threshold that holds groups that nobody labelled."""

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


@pytest.fixture(scope="module")
def both():
    return fit("everyone"), fit("lookalikes")


def test_it_holds_a_small_group_of_other_people_where_a_tenth_of_the_target_does_not(both):
    faces = unit(visitors(2000, most_photos=1, crowding=5, seed=1)[0][::10])
    scores = (faces @ faces.T)[np.triu_indices(len(faces), 1)]
    everyone, lookalikes = both
    assert np.mean(scores > everyone.threshold_at(FMR / 10)) > 2 * FMR
    assert FMR / 10 < np.mean(scores > lookalikes.threshold) <= FMR


def test_the_choice_is_stored_and_carried_to_any_fmr_and_changes_no_template(both, tmp_path):
    everyone, lookalikes = both
    lookalikes.save(tmp_path / "c.npz")
    loaded = Calibration.load(tmp_path / "c.npz")
    assert (loaded.threshold_for, everyone.threshold_for) == ("lookalikes", "everyone")
    assert loaded.summary() == lookalikes.summary()
    assert loaded.summary()["method"] == everyone.summary()["method"]
    assert loaded.threshold_at(FMR) == pytest.approx(loaded.threshold, abs=1e-4)
    assert loaded.threshold_at(1e-3, "everyone") == everyone.threshold_at(1e-3)
    assert loaded.threshold_at(1e-3) == everyone.threshold_at(1e-3) + loaded.headroom
    assert not loaded.threshold_warning(loaded.threshold)
    assert "look-alikes" in loaded.threshold_warning(everyone.threshold)
    with pytest.raises(LfaceError, match="`threshold_for"):
        everyone.threshold_at(FMR, "lookalikes")


def test_without_looks_it_says_so_and_falls_back_on_a_rule_of_thumb(caplog):
    calibration = fit("lookalikes", None, visitors(400, most_photos=2)[0])
    assert "no features" in caplog.text
    assert calibration.fmr_at(calibration.threshold, "everyone") == pytest.approx(FMR / 30)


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
