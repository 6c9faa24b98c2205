"""Label-free calibration."""

import dataclasses
import json

import naive
import numpy as np
import pytest
from samples import ROOT, finish, read_metrics, save_embeddings, start, synthetic_faces, visitors

import lface_tf as lf
from lface_tf import Calibration, LfaceError
from lface_tf.calibration.calibration import shared_shape
from lface_tf.calibration.formulas import CohortSample, NeighbourSettings
from lface_tf.calibration.methods import METHODS
from lface_tf.metrics.pairs import AllPairs
from lface_tf.metrics.templates import Templates, unit

PATHS, VECTORS = synthetic_faces(people=800, images=2, size=32, noise=0.5)
PEOPLE = np.repeat(range(800), 2)
COHORT = PEOPLE % 2 == 0
QUICK = {"fmr": 0.01, "bootstrap": 0}
ISOLATION = {"fmr": 0.01, "method": "isolation", "threshold_for": "everyone"}


@pytest.fixture(scope="module")
def calibration():
    return Calibration.fit(VECTORS[COHORT], [f"p{n:03d}" for n in PEOPLE[COHORT]], **ISOLATION)


@pytest.mark.parametrize("isolation", [0, 0.6])
def test_templates_match_naive_loops(isolation):
    def unit(vector):
        return vector / np.sqrt(vector @ vector)

    def recentre(face, others):
        *near, edge = sorted(others, key=lambda other: -face @ other)[:6]
        weights = [face @ other - face @ edge for other in near]
        return unit(
            face - 0.7 * sum(w * o for w, o in zip(weights, near, strict=True)) / sum(weights)
        )

    cohort, people = np.array([unit(vector) for vector in VECTORS[:30]]), PEOPLE[:30]
    recentred = [
        recentre(face, cohort[people != p]) for face, p in zip(cohort, people, strict=True)
    ]
    settings = NeighbourSettings(0.7, 5, 1.5, 3, isolation, 8)
    found = settings.fit(CohortSample(VECTORS[:30], people)).templates(VECTORS[30:40])
    for face, vector, offset in zip(VECTORS[30:40], *found, strict=True):
        expected = recentre(unit(face), cohort)
        nearest = sorted(naive.cosine(expected, other) for other in recentred)[-3:]
        np.testing.assert_allclose(vector, expected, atol=1e-5)
        raw = sorted(naive.cosine(face, other) for other in cohort)
        apart = np.mean(raw[-3:]) - np.mean(raw[-8:])
        assert offset == pytest.approx(1.5 * np.mean(nearest) + isolation * apart, abs=1e-5)


def test_it_narrows_the_gap_and_its_threshold_holds_on_other_people(calibration):
    people, faces = PEOPLE[~COHORT], VECTORS[~COHORT]
    groups, gaps = {"crowded": people < 400, "sparse": people >= 400}, []
    for own in (None, calibration):
        gaps.append(
            lf.audit(faces, people, groups, calibration=own, **QUICK).fairness["fmr_max_min"]
        )
    assert gaps[0] > 20 and gaps[1] < 3
    pairs = AllPairs(calibration.templates(faces), people, 800)
    matches = sum((block.scores > calibration.threshold).sum() for block in pairs.impostors())
    assert matches / (pairs.impostors_per_person().sum() / 2) == pytest.approx(0.01, rel=0.3)


def test_isolation_helps_a_small_group_that_the_offset_alone_leaves_behind():
    generator = np.random.default_rng(0)
    faces, people = generator.normal(size=(2400, 32)), np.arange(1200)
    minority = np.arange(2400) % 12 == 0
    faces[minority, 0] += 5
    groups, gaps = {"few": minority[1200:], "many": ~minority[1200:]}, {}
    for name in ("offset", "isolation"):
        fitted = Calibration.fit(faces[:1200], people, **ISOLATION | {"method": name})
        found = lf.audit(faces[1200:], people, groups, calibration=fitted, **QUICK)
        gaps[name] = found.fairness["fmr_max_min"]
    assert gaps["isolation"] < gaps["offset"] / 2


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("images", [[1] * 10, [40] + [1] * 9, [2] * 11])
def test_the_smallest_cohorts_fit(method, images):
    people = np.repeat([f"p{n}" for n in range(len(images))], images)
    faces = VECTORS[::2][: len(people)]
    fitted = Calibration.fit(faces, people, fmr=0.4, method=method, features=faces)
    assert np.isfinite(
        [fitted.threshold, *fitted.templates(VECTORS[-3:], VECTORS[-3:]).offsets]
    ).all()


def test_a_person_with_many_photos_in_the_cohort_still_matches():
    paths, faces = synthetic_faces(people=100, images=12, size=64, noise=0.5)
    fitted = Calibration.fit(faces, [path[:4] for path in paths], **ISOLATION)
    first_two = faces.reshape(100, 12, 64)[:, :2].reshape(200, 64)
    np.testing.assert_allclose(fitted.cohort.embeddings, Templates.of(first_two).vectors, atol=1e-6)
    rows = np.arange(len(faces))
    scores = fitted.templates(faces).pair_scores(rows, rows ^ 1)
    assert np.mean(scores > fitted.threshold) > 0.95


def test_a_version_1_file_scores_as_it_did():
    """The file holds synthetic vectors. It and these figures come from the code that wrote it."""
    stored = Calibration.load(ROOT / "tests/stored/calibration-1.npz")
    scores = stored.templates(np.eye(8)[:3] + 0.25).pair_scores(*np.triu_indices(3, 1))
    np.testing.assert_allclose(scores, [0.5351485, 0.46104282, 0.62257844], atol=1e-6)
    assert (stored.threshold, stored.threshold_for) == (0.31660908460617065, "everyone")
    assert stored.overlap(["p003", "p024"]) == ["p003"]


def test_a_template_needs_its_own_image_alone_and_survives_saving(calibration, tmp_path):
    calibration.save(tmp_path / "c.npz")
    loaded = Calibration.load(tmp_path / "c.npz")
    assert loaded.summary() == calibration.summary()
    for alone, together in zip(
        loaded.templates(VECTORS[7:8]), calibration.templates(VECTORS), strict=True
    ):
        np.testing.assert_allclose(alone[0], together[7], atol=1e-12)
    assert b"p002" not in np.load(tmp_path / "c.npz")["header"].tobytes()


def test_a_copy_without_names_holds_no_name_or_path_and_makes_the_same_templates(tmp_path):
    names = [f"p{person}" for person in PEOPLE[:200]]
    faces = np.concatenate([VECTORS[:200], VECTORS[:2]])
    second = {"features": faces, "features_path": "/home/ann/y1", "method": "appearance"}
    named = Calibration.fit(faces, [*names, "alias", "alias"], fmr=0.1, **second)
    named = dataclasses.replace(named, other_names=[*named.other_names, "0123456789abcdef"])
    named.without_names().save(tmp_path / "c.npz")
    header = np.load(tmp_path / "c.npz")["header"].tobytes().decode()
    assert not [text for text in (*named.people, *named.other_names, "/ann") if text in header]
    copy = Calibration.load(tmp_path / "c.npz")
    assert named.overlap(["p7"]) and not copy.overlap(names)
    assert (copy.fingerprint, len(copy.people)) == (named.fingerprint, len(named.people))
    assert np.array_equal(*(own.templates(faces, faces).offsets for own in (copy, named)))


def test_a_calibration_is_replaced_only_when_that_is_asked(calibration, tmp_path):
    calibration.save(output := tmp_path / "c.npz")
    before = output.read_bytes()
    with pytest.raises(LfaceError, match="`overwrite`"):
        calibration.without_names().save(output)
    # The refusal comes before the faces are read.
    with pytest.raises(LfaceError, match="`overwrite`"):
        lf.calibrate(embeddings=tmp_path / "absent.npz", output=output)
    assert output.read_bytes() == before
    faces = save_embeddings(tmp_path / "e.npz", PATHS[:100], VECTORS[:100])
    lf.calibrate(embeddings=faces, fmr=0.1, output=output, overwrite=True)
    assert Calibration.load(output).fingerprint != calibration.fingerprint


def test_another_model_is_noticed(calibration):
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(32, 32)))[0]
    assert calibration.looks_foreign(VECTORS[~COHORT] @ rotation)
    assert not calibration.looks_foreign(VECTORS[~COHORT])
    with pytest.raises(LfaceError, match="another model"):
        calibration.check_model("", 64)


def test_the_shared_shape_is_a_ratio_of_mean_squared_cosines():
    spreads = np.linspace(1, 0.4, 32)
    cohort, week = map(unit, np.random.default_rng(0).normal(size=(2, 400, 32)) * spreads)
    own, theirs = (unit(rows - rows.mean(axis=0)) for rows in (cohort, week))
    within = np.mean((own @ own.T)[~np.eye(400, dtype=bool)] ** 2)
    expected = (np.mean((theirs @ own.T) ** 2) - 1 / 32) / (within - 1 / 32)
    assert shared_shape(week, cohort)[0] == pytest.approx(expected)


def test_a_model_whose_embeddings_are_nearly_round_is_noticed_too():
    """Good models' are, so their cosines to each other's cohorts are much like their own."""
    spreads = np.linspace(1, 0.5, 128)
    faces, people, _ = visitors(400, most_photos=2)
    fitted = Calibration.fit(faces * spreads, people, **ISOLATION | {"method": "none"})
    others = visitors(200, most_photos=5, seed=1)[0]
    assert fitted.looks_foreign(others * spreads[::-1])
    assert not fitted.looks_foreign(others * spreads)


def test_loading_a_calibration_imports_nothing_that_only_fitting_needs():
    program = f"""
import sys
from lface_tf.calibration.calibration import Calibration
Calibration.load({str(ROOT / "tests/stored/calibration-1.npz")!r})
assert not {{"scipy", "jinja2", "sqlite3"}} & set(sys.modules)
"""
    finish(start("-c", program))


def test_cohort_people_in_the_test_set_are_reported(calibration, lface, tmp_path):
    calibration.save(tmp_path / "c.npz")
    faces = save_embeddings(tmp_path / "e.npz", PATHS[:8], VECTORS[:8])
    said = lface(
        "evaluate",
        f"--embeddings={faces}",
        f"--calibration={tmp_path}/c.npz",
        f"--output={tmp_path}/out",
    )
    assert read_metrics(tmp_path / "out")["calibration"]["people_in_cohort"] == ["p000", "p002"]
    assert "2 test people are in the calibration" in said


def test_a_cohort_too_small_for_the_fmr_is_refused():
    with pytest.raises(LfaceError, match="too few for an FMR"):
        Calibration.fit(VECTORS[:40], PEOPLE[:40], fmr=1e-4)
    with pytest.raises(LfaceError, match="at least 10 people"):
        Calibration.fit(VECTORS[:8], PEOPLE[:8])


def test_paths_may_be_strings_and_people_numbers(calibration, tmp_path):
    numbered = Calibration.fit(VECTORS[COHORT].tolist(), PEOPLE[COHORT].tolist(), **ISOLATION)
    numbered.save(f"{tmp_path}/c.npz")
    loaded = Calibration.load(f"{tmp_path}/c.npz")
    assert loaded.threshold == calibration.threshold
    assert loaded.overlap(["2", "3"]) == ["2"]


def spoiled(value):
    return np.where(np.arange(100)[:, None] == 7, value, VECTORS[:100])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"embeddings": spoiled(np.nan)}, "embeddings: row 7 holds NaN"),
        ({"embeddings": spoiled(0)}, "row 7 is all zeros"),
        ({"features": spoiled(np.inf)}, "features: row 7 holds NaN or infinity"),
        ({"features": VECTORS[:99]}, "features must have 100 rows"),
        ({"people": [*PEOPLE[:99], np.nan]}, "people: row 99"),
        ({"method": "appearance"}, "needs each image's features"),
        ({"method": "appearance", "features": np.ones((100, 4097))}, "limit of 4,096"),
        ({"method": "best"}, "must be one of auto"),
        ({"fmr": np.nan}, "`fmr` must be"),
    ],
)
def test_bad_arrays_are_refused(given, message):
    with pytest.raises(LfaceError, match=message):
        Calibration.fit(**{"embeddings": VECTORS[:100], "people": PEOPLE[:100], "fmr": 0.1} | given)


@pytest.mark.parametrize("photos", [1, 2, 8])
def test_a_small_cohorts_own_model_is_not_foreign(photos):
    """A person's own photos are a large share of a small cohort's cosines."""
    generator, people = np.random.default_rng(0), np.arange(60 * photos) // photos
    faces = generator.normal(size=(60, 128))[people] + generator.normal(0, 0.3, (len(people), 128))
    fitted = Calibration.fit(faces[people < 20], people[people < 20], fmr=0.1)
    assert not fitted.looks_foreign(faces[people >= 20])


def test_a_threshold_for_another_scale_is_doubted(calibration):
    plain = Calibration.fit(VECTORS[COHORT], PEOPLE[COHORT], **ISOLATION | {"method": "none"})
    assert "set for another" in calibration.threshold_warning(plain.threshold)
    assert "set for another" in plain.threshold_warning(calibration.threshold)
    assert not calibration.threshold_warning(calibration.threshold + 0.005)
    test = Templates.of(VECTORS[~COHORT][::2])
    scores = test.against(test)[np.triu_indices(400, 1)]
    assert np.mean(scores > plain.threshold_at(0.2)) == pytest.approx(0.2, rel=0.1)
    assert plain.fmr_at(np.quantile(scores, 0.9)) == pytest.approx(0.1, rel=0.2)


@pytest.mark.parametrize(
    "damage",
    [
        {"embeddings": np.full((800, 32), np.nan)},
        {"embeddings": np.ones(32)},
        {"recentred": np.ones((800, 5))},
        {"curve": np.ones(3)},
        {"header": np.frombuffer(b'{"format": "lface calibration", "format_version": 3}', "u1")},
    ],
)
def test_a_damaged_file_is_named(calibration, damage, tmp_path):
    calibration.save(tmp_path / "c.npz")
    with np.load(tmp_path / "c.npz") as arrays:
        np.savez(tmp_path / "damaged.npz", **dict(arrays) | damage)
    with pytest.raises(LfaceError, match=r"damaged\.npz is damaged"):
        Calibration.load(tmp_path / "damaged.npz")


def test_a_later_format_is_refused(tmp_path):
    header = json.dumps({"format": "lface calibration", "format_version": 99}).encode()
    np.savez(tmp_path / "c.npz", header=np.frombuffer(header, np.uint8))
    with pytest.raises(LfaceError, match="Upgrade"):
        Calibration.load(tmp_path / "c.npz")


def test_a_folder_name_that_many_people_share_is_no_overlap():
    paths, vectors = synthetic_faces(40)
    people = [f"family {row // 4}/{'ann' if row < 4 else 'mother'}" for row in range(len(paths))]
    calibration = Calibration.fit(vectors, people, fmr=0.1, method="none")
    assert calibration.overlap(["a/mother", "b/mother", "b/ann"]) == ["b/ann"]


@pytest.mark.parametrize("days", [7, 50])
def test_a_log_filed_by_day_calibrates_as_it_does_with_names(days, tmp_path, caplog):
    faces, people, _ = visitors(300, most_photos=4)
    day = np.random.default_rng(0).integers(days, size=len(people))
    paths = [f"day{own}/{row}.jpg" for row, own in enumerate(day)]
    log = save_embeddings(tmp_path / "e.npz", paths, faces)
    by_day = lf.calibrate(embeddings=log, fmr=0.01, output=tmp_path / "c.npz")
    assert len(by_day.people) == pytest.approx(300, abs=4) and "'day0'" in caplog.text
    assert by_day.threshold == pytest.approx(
        Calibration.fit(faces, people, fmr=0.01).threshold, abs=0.02
    )
