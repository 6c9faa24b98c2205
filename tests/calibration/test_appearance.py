"""The appearance method, and how auto chooses."""

import keras
import numpy as np
import pytest
from samples import synthetic_faces, visitors

import lface_tf as lf
from lface_tf import Calibration, LfaceError
from lface_tf.calibration.formulas import (
    MOST_FACES,
    AppearanceSettings,
    CohortSample,
    discriminants,
)
from lface_tf.calibration.methods import METHODS, refusals
from lface_tf.metrics.templates import unit


def modern(people, seed=0):
    """Two photos each. The embeddings hardly show a tenth who are packed closer; the features do.

    The features also hold two large groups, and a lighting that is stronger than any of it.
    """
    generator, who = np.random.default_rng(seed), np.arange(2 * people) // 2
    small, half = who % 10 == 0, who % 4 < 2
    embeddings, features = (
        generator.normal(size=(people, size))[who] + generator.normal(0, noise, (len(who), size))
        for size, noise in ((64, 0.9), (48, 0.4))
    )
    embeddings[:, 0] += 3 * small
    embeddings[:, 1] += 1.5 * (2 * half - 1) * ~small
    features[:, :8] += 4 * small[:, None]
    features[:, 8:16] += (2 * half - 1)[:, None] * ~small[:, None]
    features += generator.normal(0, 3, (len(who), 1))
    return embeddings, who, features


EMBEDDINGS, PEOPLE, FEATURES = modern(600)


def fit(method="auto", features=FEATURES, rows=slice(None), fmr=0.01):
    features = None if features is None else features[rows]
    asked = {"fmr": fmr, "method": method, "threshold_for": "everyone"}
    return Calibration.fit(EMBEDDINGS[rows], PEOPLE[rows], features=features, **asked)


def chosen(calibration):
    return calibration.summary()["method"]["chosen"]


@pytest.fixture(scope="module")
def auto():
    return fit()


def test_offsets_match_naive_loops():
    cohort, people, features = unit(EMBEDDINGS[:120]), PEOPLE[:120], FEATURES[:120]
    standard = (features - features.mean(0)) / features.std(0)
    means = [standard[people == person].mean(0) for person in range(60)]
    within = sum(
        np.outer(f - means[p], f - means[p]) for f, p in zip(standard, people, strict=True)
    )
    within = within / 60 + 0.2 * np.mean(np.diag(within / 60)) * np.eye(48)
    whiten = np.linalg.inv(np.linalg.cholesky(within))
    between = sum(np.outer(whiten @ mean, whiten @ mean) for mean in means)
    project = np.linalg.eigh(between)[1][:, -32:].T @ whiten

    def look(feature):
        found = project @ ((feature - features.mean(0)) / features.std(0))
        return found / np.linalg.norm(found)

    looks = np.array([look(feature) for feature in features])

    def terms(embedding, feature, others):
        alike = sorted(look(feature) @ other for other in looks[others])
        near = sorted(embedding @ other for other in cohort[others])
        return np.mean(alike[-2:]) - np.mean(alike[-36:]), np.mean(near[-4:])

    own = np.array([terms(cohort[i], features[i], people != people[i]) for i in range(120)])
    sigma = np.std([cohort[i] @ cohort[j] for i in range(120) for j in range(i - i % 2)])
    formula = AppearanceSettings(0.4, 0.3).fit(CohortSample(cohort, people, features))
    faces, theirs = unit(EMBEDDINGS[120:130]), FEATURES[120:130]
    found = formula.templates(faces, theirs)
    apart, near = (
        np.array([terms(*face, people >= 0) for face in zip(faces, theirs, strict=True)])
        - own.mean(0)
    ).T
    expected = sigma * (0.4 * apart / own[:, 0].std() + 0.3 * near / own[:, 1].std())
    np.testing.assert_allclose(found.offsets, expected, atol=1e-5)
    np.testing.assert_allclose(found.vectors, faces)


def test_auto_finds_a_group_in_the_features_and_its_threshold_holds(auto):
    embeddings, people, features = modern(800, seed=1)
    asked = {"groups": {"small": people % 10 == 0}, "fmr": 0.01, "bootstrap": 0}
    raw = lf.audit(embeddings, people, **asked)
    after = lf.audit(embeddings, people, calibration=auto, features=features, **asked)
    assert auto.reason.startswith("Chose appearance") and auto.needs_features
    assert after.safe.worst_over_target < raw.safe.worst_over_target / 2
    assert after.safe.fnmr < 0.75 * raw.safe.fnmr
    assert after.to_dict()["stored_threshold"]["fmr"] == pytest.approx(0.01, rel=0.15)


@pytest.mark.parametrize(
    ("features", "why"),
    [
        (None, "no features"),
        (EMBEDDINGS, "in the features (0.25 needed)."),
        (np.ones_like(FEATURES), "0.00 in the features"),
        (np.roll(FEATURES, 2 * 303, axis=0)[np.argsort(np.arange(1200) // 2 % 7, kind="stable")],
         "hardly match more"),
    ],
)  # fmt: skip
def test_without_evidence_auto_only_sets_the_threshold(features, why):
    calibration = fit(features=features)
    assert chosen(calibration) == "none" and why in calibration.reason
    assert not calibration.needs_features
    assert not calibration.templates(EMBEDDINGS).offsets.any()
    assert calibration.threshold == fit("none").threshold


def test_a_few_unusable_photos_are_no_evidence():
    generator = np.random.default_rng(0)
    faces = generator.normal(size=(600, 128))[PEOPLE] + generator.normal(0, 0.6, (1200, 128))
    faces[::30] += 3
    assert chosen(Calibration.fit(faces, PEOPLE)) == "none"


def test_a_small_cohort_is_no_evidence():
    assert "59 people are too few" in fit(rows=slice(118), fmr=0.1).reason


@pytest.mark.parametrize("people", [300, 1000])
def test_auto_takes_isolation_where_the_embeddings_show_the_groups(people):
    """With enough people it is that method exactly."""
    _, who, faces = modern(people)
    auto, named = (Calibration.fit(faces, who, method=name) for name in ("auto", "isolation"))
    assert chosen(auto) == "isolation"
    same = np.array_equal(auto.templates(faces[:9]).offsets, named.templates(faces[:9]).offsets)
    assert same == (auto.threshold == named.threshold) == (people == 1000)


def test_combined_adds_what_a_faces_nearest_are_above_the_knee():
    cohort, people = unit(EMBEDDINGS[:200]), PEOPLE[:200]
    sample, faces = CohortSample(cohort, people, FEATURES[:200]), unit(EMBEDDINGS[200:240])

    def near(face, others):
        return np.mean(sorted(face @ other for other in others)[-4:])

    own = [near(face, cohort[people != p]) for face, p in zip(cohort, people, strict=True)]
    knee = np.median(own) + (np.median(own) - np.percentile(own, 15.87))
    both, plain = (
        METHODS[name].fit(sample).templates(faces, FEATURES[200:240])
        for name in ("combined", "appearance")
    )
    expected = [max(near(face, cohort) - knee, 0) for face in faces]
    assert 0 < np.count_nonzero(expected) < 20
    np.testing.assert_allclose(both.offsets - plain.offsets, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("refused", "choice"),
    [([0.2, 0.1], "combined"), ([0.1, 0.1], "isolation"), (None, "isolation")],
)
def test_where_both_show_groups_auto_takes_what_refuses_fewer(
    refused, choice, monkeypatch, tmp_path
):
    _, who, faces = modern(300)
    monkeypatch.setattr("lface_tf.calibration.methods.refusals", lambda *_: refused)
    Calibration.fit(faces, who, features=faces, method="auto").save(tmp_path / "c.npz")
    assert chosen(Calibration.load(tmp_path / "c.npz")) == choice


def test_a_trial_prefers_the_method_that_corrects_the_group():
    embeddings, people, features = visitors(400, most_photos=2, noise=1.1, crowding=7)
    faces = CohortSample(unit(embeddings), people, features)
    plain, corrected = refusals([METHODS["none"].fit, METHODS["combined"].fit], faces)
    assert 0 < corrected < 0.9 * plain
    assert refusals([METHODS["none"].fit], faces.take(slice(300))) is None


def test_a_large_cohort_is_sampled_by_person():
    people = np.arange(15_000) // 3
    kept = CohortSample(np.arange(15_000)[:, None], people).sample(MOST_FACES)
    assert len(kept) == MOST_FACES and (kept.embeddings % 3 < 2).all()
    assert set(np.bincount(kept.people)) == {0, 2} and 2300 < kept.people.mean() < 2700


@pytest.mark.parametrize("method", ["auto", "appearance", "combined"])
def test_it_survives_saving_and_needs_its_own_features(method, tmp_path):
    calibration = fit(method)
    calibration.save(tmp_path / "c.npz")
    loaded = Calibration.load(tmp_path / "c.npz")
    assert (loaded.summary(), loaded.reason) == (calibration.summary(), calibration.reason)
    alone = loaded.templates(EMBEDDINGS[7:8], FEATURES[7:8]).offsets[0]
    assert alone == pytest.approx(calibration.templates(EMBEDDINGS, FEATURES).offsets[7], abs=1e-12)
    with pytest.raises(LfaceError, match="there are none"):
        loaded.templates(EMBEDDINGS)
    with pytest.raises(LfaceError, match="64 channels, not 48"):
        loaded.templates(EMBEDDINGS, EMBEDDINGS)


@pytest.mark.parametrize("method", ["appearance", "combined"])
@pytest.mark.parametrize("faces", [20, 32, 400])
def test_float32_agrees_on_a_tiny_cohort_and_with_dead_channels(faces, method):
    features = FEATURES.copy()
    features[:, -2:] = [0, 5] + 1e-7 * EMBEDDINGS[:, :2]
    formula = fit(method, features, slice(faces), fmr=0.2).cohort
    probes = unit(EMBEDDINGS[-50:]), features[-50:] + 1e-6
    arrays = {name: keras.ops.array(values) for name, values in formula.arrays().items()}
    served = formula.apply(keras.ops, arrays, *(keras.ops.array(x, "float32") for x in probes))[1]
    np.testing.assert_allclose(
        served, formula.templates(probes[0], features[-50:]).offsets, atol=1e-5
    )


def test_the_discriminants_drop_what_varies_within_a_person():
    projection = discriminants(CohortSample(EMBEDDINGS, PEOPLE, FEATURES))[1]
    lighting, group = np.ones(48) / 48**0.5, np.eye(48)[:8].sum(0) / 8**0.5
    assert np.linalg.norm(lighting @ projection) < np.linalg.norm(group @ projection) / 10


def test_the_command_defaults_to_auto_and_says_why(lface, tmp_path):
    paths, _ = synthetic_faces(people=600, images=2)
    np.savez(tmp_path / "e.npz", paths=paths, embeddings=EMBEDDINGS, features=FEATURES)
    said = lface("calibrate", f"--embeddings={tmp_path}/e.npz", f"--output={tmp_path}/c.npz")
    assert Calibration.load(tmp_path / "c.npz").reason in said and "Chose appearance" in said


@pytest.mark.slow
def test_a_second_model_is_remembered(imported, trained, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(trained.parent)
    faces = {"model": imported, "images": photos, "align": "none", "appearance_from": trained.name}
    lf.embed(output=tmp_path / "e.npz", **faces)
    asked = {"method": "appearance", "fmr": 0.1, "output": tmp_path / "c.npz", "overwrite": True}
    stored, direct = (
        lf.calibrate(embeddings=tmp_path / "e.npz", **asked),
        lf.calibrate(**faces, **asked),
    )
    assert stored.threshold == direct.threshold
    with pytest.raises(LfaceError, match="`method=local`"):
        lf.calibrate(**faces, **asked | {"method": "local", "threshold_for": "everyone"})
    monkeypatch.chdir(tmp_path)
    model = lf.load_model(imported)
    assert model.with_settings("c.npz").features_model == lf.load_model(trained).info.fingerprint
    with pytest.raises(LfaceError, match="`appearance_from`"):
        model.with_settings(stored)
