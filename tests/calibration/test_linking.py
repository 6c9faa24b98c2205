"""Cohorts with no names, with several names for one person, and with too few people."""

import numpy as np
import pytest
from samples import visitors

from lface_tf import Calibration, LfaceError
from lface_tf.calibration.linking import LinkSpace, _Clusters, in_mixed_folders, link, merge_names
from lface_tf.metrics.templates import unit

FACES, PEOPLE, _ = visitors(300, most_photos=6)
STRANGERS = unit(visitors(700, most_photos=1, seed=1)[0])
IMPOSTORS = (STRANGERS @ STRANGERS.T)[np.triu_indices(700, 1)]


def fit(faces, people=None, fmr=0.002):
    return Calibration.fit(faces, people, fmr=fmr, method="none", threshold_for="everyone")


def over_target(calibration):
    return np.mean(calibration.threshold < IMPOSTORS) / calibration.fmr


def together(people):
    return people[:, None] == people


def test_a_log_is_linked_into_its_people_and_each_bar_joins_those_of_the_last():
    links = link(FACES)
    wrong = together(links.usual) != together(PEOPLE)
    assert wrong.sum() < 0.01 * together(PEOPLE).sum() and links.are_clear
    assert (together(links.strict) <= together(links.usual)).all()
    assert (together(links.usual) <= together(links.loose)).all()


@pytest.mark.parametrize("seed", range(3))
def test_rescoring_only_who_changed_leaves_nobody_above_the_bar(seed):
    faces = unit(visitors(40, most_photos=8, noise=1.0, seed=seed)[0]).astype("f4")
    vectors, offsets = LinkSpace(STRANGERS[:300].astype("f4")).place(faces)
    clusters = _Clusters(vectors, offsets, np.arange(len(faces)), floor=0.3)
    while clusters.join_above(0.3):
        pass
    own = [clusters.people == person for person in range(clusters.people.max() + 1)]
    means = [(vectors[rows].mean(axis=0), offsets[rows].mean()) for rows in own]
    scores = [
        a @ b / min(np.linalg.norm(a), np.linalg.norm(b)) - (first + second) / 2
        for place, (a, first) in enumerate(means)
        for b, second in means[:place]
    ]
    assert len(own) < len(faces) / 2 and max(scores) <= 0.3


def test_strangers_of_a_crowded_group_stay_apart_where_plain_cosines_would_link_them():
    faces, people, _ = visitors(400, most_photos=2, crowding=9)
    cosines, crowded = unit(faces) @ unit(faces).T, people % 10 == 0
    strangers = ~together(people) & np.outer(crowded, crowded)
    assert np.mean(cosines[strangers] > 5.1 * cosines[~together(people)].std()) > 0.01
    assert np.mean(together(link(faces).usual)[strangers]) < 0.003


@pytest.mark.parametrize(
    ("path", "flags"),
    [("{row}.jpg", []), ("log/{row}.jpg", []), ("d{day}/{row}.jpg", ["--nameless"]), ("", [])],
)
def test_a_nameless_log_gives_what_names_give(path, flags, lface, tmp_path):
    paths = [path.format(row=row, day=row % 3) for row in range(len(FACES))]
    np.savez(tmp_path / "log.npz", embeddings=FACES, **({"paths": paths} if path else {}))
    given = f"--embeddings={tmp_path}/log.npz", f"--output={tmp_path}/c.npz"
    asked = "--fmr=0.002", "--method=none", "--threshold_for=everyone"
    said = lface("calibrate", *given, *asked, *flags)
    stored = Calibration.load(tmp_path / "c.npz")
    assert 0.67 < over_target(stored) < 1.5
    assert len(stored.people) == stored.linking.after == pytest.approx(300, abs=4)
    assert stored.linking.nameless == len(FACES) and not stored.linking.distrust
    assert str(stored.linking) in said


@pytest.mark.parametrize(("his", "others"), [(150, 200), (530, 1000), (400, 60)])
def test_a_very_frequent_visitor_is_one_person(his, others):
    faces = visitors(others, most_photos=2)[0]
    often = np.random.default_rng(9).normal(size=(1 + his, 128))
    often[1:6] *= 1.9  # A few of his photos are poor.
    links = link(np.concatenate([often[0] + 0.8 * often[1:], faces]))
    assert np.bincount(links.strict[:his]).max() == his
    assert len(set(links.usual[his:]) - set(links.usual[:his])) == pytest.approx(others, rel=0.02)


def test_a_crowd_that_passes_for_one_visitor_is_refused_without_names():
    faces, people, _ = visitors(300, most_photos=2, crowding=14)
    with pytest.raises(LfaceError, match="60 photos pass for one visitor"):
        fit(faces)
    assert len(fit(faces, people).people) == 300


@pytest.mark.parametrize(("groups", "size", "shared"), [(2, 64, 4), (2, 32, 8), (3, 42, 5)])
def test_tight_groups_that_never_match_across_stay_distinct_people(groups, size, shared):
    faces = np.zeros((groups, 600 // groups, 128))
    for group, own in enumerate(faces):
        own[:, size * group :][:, :size] = visitors(len(own), 1, seed=group, noise=0)[0][:, :size]
        own[:, size * group] += shared
    faces = faces.reshape(600, 128)
    assert merge_names(faces, np.arange(600)).max() == 599 and link(faces).usual.max() > 0.9 * 600


@pytest.mark.parametrize("days", [3, 100])
def test_a_folder_whose_photos_do_not_match_is_no_person(days):
    filed = np.random.default_rng(0).permutation(len(FACES)) % days
    assert in_mixed_folders(FACES, filed).all() and not in_mixed_folders(FACES, PEOPLE).any()
    unsorted = np.where(PEOPLE < 10, 0, PEOPLE - 9)
    assert (in_mixed_folders(FACES, unsorted) == (PEOPLE < 10)).all()


def test_a_day_that_holds_all_the_photos_of_a_few_visitors_is_no_person():
    assert in_mixed_folders(FACES, PEOPLE // 4).all()


@pytest.mark.parametrize("noise", [2.2, 4])
def test_a_weak_models_people_are_still_people(noise):
    assert not in_mixed_folders(*visitors(100, most_photos=10, noise=noise)[:2]).any()


def test_a_name_for_each_visit_is_linked_like_a_log():
    visits = 10 * PEOPLE + np.arange(len(PEOPLE)) % 3
    calibration = fit(FACES, visits)
    assert len(calibration.people) == pytest.approx(300, abs=4)
    assert 0.67 < over_target(calibration) < 1.5


def test_one_person_under_three_names_is_merged_and_reported(caplog):
    often = FACES[0] + np.random.default_rng(0).normal(0, 0.5, (30, FACES.shape[1]))
    others = [f"p{person:03d}" for person in PEOPLE[PEOPLE > 0]]
    faces = np.concatenate([FACES[PEOPLE > 0], often])
    aliases = ["x1", "x2", "x3"] * 10
    merged, named = fit(faces, others + aliases), fit(faces, others + ["x1"] * 30)
    assert "'x1' = 'x2' = 'x3'" in caplog.text
    assert caplog.text.count(" = ") == 2
    assert merged.people == named.people and named.linking is None
    assert merged.overlap(["x3", "x4"]) == ["x3"] and "x3" not in str(merged.summary())
    assert 0.67 < over_target(merged) < 1.5


def test_a_model_too_weak_to_link_says_so_and_errs_on_the_strict_side(caplog):
    faces, people, _ = visitors(100, most_photos=10, noise=1.8)
    nameless = fit(faces)
    assert nameless.linking.distrust and nameless.linking.distrust in caplog.text
    assert nameless.threshold > fit(faces, people).threshold


@pytest.mark.parametrize("names", [True, False])
def test_many_photos_do_not_make_up_for_few_people(names):
    faces, people, _ = visitors(15, most_photos=60)
    with pytest.raises(LfaceError, match="too few for an FMR") as refusal:
        fit(faces, people if names else None, fmr=1e-3)
    assert refusal.value.settings == ["fmr"]


def test_a_few_more_people_get_a_threshold_that_holds_in_every_draw(caplog):
    draws = [fit(*visitors(30, most_photos=20, seed=seed)[:2], 1e-3) for seed in range(2, 12)]
    assert max(map(over_target, draws)) <= 1 and "30 people are too few" in caplog.text
    assert draws[0].threshold_at(1e-3) == pytest.approx(draws[0].threshold, abs=2e-3)
