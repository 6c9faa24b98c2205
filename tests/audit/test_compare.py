"""`lface compare`: entries, paired differences, missed faces and the tolerance."""

import json
import shutil
import tarfile

import numpy as np
import pytest
from audits import crowd, lookalike_faces, save_missing
from samples import ROOT, synthetic_faces, write

import lface_tf as lf
from lface_tf.audit import page
from lface_tf.cli import main
from lface_tf.migrations import upgrade_evaluation

PATHS, VECTORS = synthetic_faces(60)
_, PEOPLE, GROUPS = crowd()


@pytest.fixture(autouse=True)
def undrawn(tmp_path, monkeypatch):
    """Works in an empty folder, and saves the time of drawing."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(page, "comparison_plot", lambda *_: '<g id="figure_1">')


def audited(folder, vectors=VECTORS, people=PEOPLE, groups=GROUPS, **options):
    result = lf.audit(vectors, people, groups, **{"fmr": 0.05, "bootstrap": 40, **options})
    result.save(folder)
    return result


def noisy(noise, seed=0, people=60):
    return crowd(people, noise=noise, seed=seed)


@pytest.mark.slow
def test_seeds_are_pooled_and_differences_judged(lface, tmp_path):
    runs = [("base", 1.0), ("twin", 1.0), ("good", 0.5)] * 3
    eers = [
        audited(f"{n}", *noisy(noise, n), name=name).eer for n, (name, noise) in enumerate(runs)
    ]
    said = " ".join(lface("compare", *range(9), "--output=c").split())
    assert said.startswith("Deploy “good”.") and "No rate differs beyond chance with “twin”" in said
    comparison = json.loads((tmp_path / "c/comparison.json").read_text())
    spread = comparison["entries"]["base"]["metrics"]["eer"]["seed_std"]
    assert spread == pytest.approx(np.std(eers[::3], ddof=1))
    changes = comparison["differences"]["good"]
    assert changes["eer"]["estimate"] == pytest.approx(np.mean(eers[2::3]) - np.mean(eers[::3]))
    assert [changes[name]["verdict"] for name in ("safe_fnmr", "worst_tenth")] == ["better"] * 2
    assert "verdict" not in comparison


def test_one_evaluation_twice_is_one_seed(lface, refused):
    audited("a", name="old"), audited("b", *noisy(1), name="new")
    shutil.copytree("a", "copy")
    for given in (["a", "./a", "b"], ["a", "copy", "b"], ["old=a,copy", "b"]):
        assert lf.compare(*given).to_dict()["entries"]["old"]["folders"] == ["a"]
    assert "counts once" in lface("compare", "a", "a", "b")
    assert "two or more" in refused("compare", "a")
    assert list(lf.compare("a", "a").entries) == ["old"]
    assert "nothing to judge" in refused("compare", "a", "a", "--tolerance=0.1")


def test_two_calibrations_of_one_model_are_two_entries(refused):
    for folder, method, size in (("a", "offset", 80), ("b", "local", 80), ("c", "offset", 90)):
        calibration = lf.Calibration.fit(*crowd(size)[:2], fmr=0.05, method=method)
        audited(folder, calibration=calibration, name="mine")
    audited("raw")
    assert list(lf.compare("raw", "a", "b", "c").entries) == ["raw", "a", "c", "b"]
    assert "same model twice" in refused("compare", "raw", "mine=a,c")


def test_a_model_is_named_by_its_folder(trained_copy, photos):
    options = {"images": photos, "fmr": 0.05, "bootstrap": 20}
    model = lf.evaluate(model=trained_copy, output="e1", **options)
    shutil.copytree(trained_copy / "export", "served")
    lf.evaluate(model="served/1", output="e2", **options)
    assert model.name == "copy"
    assert list(lf.compare("e1", "e2").entries) == ["copy", "served"]


def test_a_refusal_names_the_first_difference():
    first = audited("first", paths=PATHS)
    swapped = {"crowded": np.roll(GROUPS["crowded"], 4), "sparse": GROUPS["sparse"]}
    fewer = VECTORS[1:], PEOPLE[1:], {name: mask[1:] for name, mask in GROUPS.items()}
    for arrays, options, message in (
        ((VECTORS, PEOPLE, swapped), {"paths": PATHS}, "“crowded” has other members"),
        ((VECTORS, PEOPLE, swapped), {}, "“crowded” has other members"),
        ((VECTORS, PEOPLE, {"crowded": GROUPS["crowded"]}), {}, "first has the group “sparse”"),
        (fewer, {"paths": PATHS[1:]}, "different pairs: only the first has p000/p000_0001.jpg"),
        (fewer, {}, "they have 4 and 3 images of 0"),
        ((VECTORS, PEOPLE // 2, GROUPS), {"paths": PATHS}, "p001_0001.jpg of 1 in the first"),
        ((), {"seed": 1}, "different `seed`: 0 and 1"),
    ):
        with pytest.raises(lf.LfaceError, match=message):
            lf.compare(first, audited("second", *arrays, bootstrap=0, **options))


def test_lists_are_compared_in_any_order_and_told_apart_by_a_pair(tmp_path):
    rows = [f"{PATHS[i]},{PATHS[i + step]}" for i in range(0, 200, 4) for step in (1, 4)]
    faces = save_missing(tmp_path / "e.npz", PATHS, VECTORS, [])
    for name, own in (("a", rows), ("b", rows[::-1]), ("c", [*rows, f"{PATHS[1]},{PATHS[4]}"])):
        pairs = write(tmp_path / f"{name}.csv", "\n".join(["path_a,path_b", *own]))
        lf.evaluate(embeddings=faces, pairs=pairs, bootstrap=20, output=name)
    assert lf.compare("a", "b").to_dict()["differences"]["b"]["eer"]["estimate"] == 0
    with pytest.raises(lf.LfaceError, match=f"second has the impostor pair {PATHS[1]} and"):
        lf.compare("a", "c")


def test_missed_faces_count_against_the_model_that_missed_them(tmp_path):
    hardest = [*PATHS[:4], *PATHS[8:240:12]]  # All of one person, and one each of twenty.
    kinds = write(
        tmp_path / "a.csv", "person,close\n" + "".join(f"p{n:03d},1\n" for n in range(30))
    )
    results = [
        lf.evaluate(
            embeddings=save_missing(tmp_path / f"{name}.npz", PATHS, VECTORS, missed),
            attributes=kinds, fmr=0.05, bootstrap=40, output=name,
        )
        for name, missed in (("all", []), ("some", hardest))
    ]  # fmt: skip
    comparison = lf.compare("all", "some", tolerance=0.05)
    refused = results[1].to_dict()["false_non_matches"]
    assert comparison.entries["some"]["fnmr"] == pytest.approx((refused + 6 + 20 * 3) / 360)
    assert comparison.entries["all"]["fnmr"] == results[0].fnmr
    assert (comparison.verdict, comparison.to_dict()["paired"]) == ("fails", True)
    assert "different photos (“all” 0, “some” 24)" in " ".join(repr(comparison).split())
    assert comparison.entries["some"]["eer"] == results[1].eer


@pytest.mark.parametrize(
    ("people", "noise", "verdict", "status"),
    [(300, 0.29, "meets", 0), (300, 1, "fails", 3), (10, 0.3, "undecided", 4)],
)
@pytest.mark.slow
def test_a_tolerance_gives_a_verdict_and_its_status(tmp_path, people, noise, verdict, status):
    audited("old", *noisy(0.3, people=people)), audited("new", *noisy(noise, people=people))
    assert main(["compare", "old", "new", "--tolerance=.05", "--output=c"]) == status
    assert json.loads((tmp_path / "c/comparison.json").read_text())["verdict"] == verdict
    assert f'class="box {verdict}"' in (tmp_path / "c/comparison.html").read_text()


def test_one_group_that_is_worse_fails_and_no_replicates_decide_nothing():
    vectors, people, _ = noisy(0.3, people=200)
    groups, closer = {"few": people >= 160}, vectors.copy()
    closer[people >= 160, 1] += 5
    old, new = (lf.audit(v, people, groups, fmr=0.05, bootstrap=40) for v in (vectors, closer))
    found = lf.compare({"old": old, "new": new}, tolerance=0.6, fmr_tolerance=0.02).to_dict()
    failing = [c for c in found["requirement"]["checks"]["new"] if c["verdict"] == "fails"]
    assert [(c["group"], c["rate"]) for c in failing] == [("few", "fmr")]
    bare = lf.audit(vectors, people, groups, fmr=0.05, bootstrap=0)
    assert lf.compare(old, bare, tolerance=0.5).verdict == "undecided"


def test_a_released_evaluation_is_gated_against_a_new_one_that_missed_a_face(tmp_path):
    with tarfile.open(ROOT / "tests/stored/766a317.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    with np.load("embeddings.npz") as arrays:
        paths, vectors = arrays["paths"].tolist(), arrays["embeddings"]
    faces = save_missing(tmp_path / "missed.npz", paths, vectors, paths[:1])
    options = {"embeddings": faces, "attributes": "groups.csv", "fmr": 0.05, "bootstrap": 20}
    lf.evaluate(output="new", **options)
    found = lf.compare("raw", "new", tolerance=0.01)
    assert found.entries["new"]["fnmr"] > found.entries["raw"]["fnmr"]
    assert found.verdict == "undecided" and "safe_fnmr" not in found.entries["new"]
    lf.evaluate(output="fewer", max_per_person=3, **options)
    with pytest.raises(lf.LfaceError, match="different pairs"):
        lf.compare("raw", "fewer")


def test_each_model_is_taken_at_its_audits_threshold_and_a_looser_one_does_not_win():
    strict, loose = audited("strict", fmr=0.01), audited("loose", fmr=None, threshold=0.2)
    found = lf.compare("strict", "loose")
    assert [own["fnmr"] for own in found.entries.values()] == [strict.fnmr, loose.fnmr]
    assert found.deploy is None and "--tolerance=" in repr(found)
    assert lf.compare("strict", "loose", tolerance=0.02).deploy == "strict"


def test_without_labels_a_group_that_either_audit_found_is_measured_with_both():
    for name, crowding in (("fair", 0), ("unfair", 5)):
        vectors, people, features = lookalike_faces(crowding)
        last = audited(name, vectors, people, None, features=features, fmr=None, threshold=0.5)
    worse, better = (
        lf.compare(*pair, tolerance=0.03).to_dict()
        for pair in (("fair", "unfair"), ("unfair", "fair"))
    )
    assert (worse["verdict"], worse["deploy"]) == ("fails", "fair")
    assert worse["entries"]["unfair"]["lookalikes"]["fmr"] == last.lookalikes.fmr
    for found, name, verdict, side in (
        (worse, "unfair", "worse", "after"),
        (better, "fair", "better", "before"),
    ):
        changes = {
            own["group"]: own for own in found["group_changes"][name] if own["rate"] == "fmr"
        }
        assert [own["verdict"] for own in changes.values()][:2] == [verdict] * 2
        assert changes["found group 1 of unfair"][side] == last.lookalikes.groups[0].fmr
    assert changes["found group 1 of unfair"]["after"] < 0.01
    flags = [
        own["enough_data"] for own in better["group_changes"]["fair"] if own["kind"] == "found"
    ]
    row = next(own for own in last.by_group if own["group"] == "found group 1")
    assert flags[:2] == [row["fmr_enough_data"], row["fnmr_enough_data"]]
    assert better["entries"]["unfair"]["metrics"]["eer"]["mean"] == last.eer


def test_it_keeps_an_audits_warning_and_does_not_approve_on_the_cohort():
    calibration = lf.Calibration.fit(VECTORS, PEOPLE, fmr=0.05, method="none")
    audited("raw"), audited("fitted", calibration=calibration, fmr=None)
    found = lf.compare("raw", "fitted", tolerance=0.9)
    assert found.verdict == "undecided" and "60 test people are in the cohort" in repr(found)


def test_it_names_the_entry_that_refuses_fewer_once_the_groups_are_held_to_the_target():
    people, generator = np.arange(480) // 4, np.random.default_rng(0)
    vectors = generator.normal(size=(120, 16))[people] + generator.normal(0, 0.7, (480, 16))
    crowded = vectors + 5 * np.eye(16)[0] * (people < 30)[:, None]
    plain, fitted = (
        audited(name, own, people, {"crowded": people < 30})
        for name, own in (("plain", crowded), ("fitted", vectors))
    )
    assert fitted.safe.fnmr < plain.safe.fnmr
    for order in (("plain", "fitted"), ("fitted", "plain")):
        found = lf.compare(*order)
        assert (
            found.deploy == "fitted" and f"{plain.safe.fnmr:.2%}" in found.to_dict()["reasons"][0]
        )


def test_of_two_thresholds_it_prefers_the_one_that_meets_the_audits_limits():
    audited("loose", fmr=0.3, max_fmr=0.1), audited("strict", fmr=0.01, max_fmr=0.1)
    assert repr(lf.compare("loose", "strict")).startswith("Deploy “strict”. “loose” fails")


def test_the_missed_faces_of_format_1_still_count():
    content = {"fnmr": 0.1, "groups": {"a": {"fnmr": 0.2}}, "intervals": {"counting_missed": {}}}
    content["counting_missed"] = {"fnmr": 0.3, "eer": 0.5, "groups": {"a": {"fnmr": 0.4}}}
    keys = ("fnmr",), ("eer",), ("groups", "a", "fnmr")
    replicates = {("counting_missed", *key): [place] for place, key in enumerate(keys)}
    upgrade_evaluation(content, replicates)
    assert (content["fnmr"], content["groups"]["a"]["fnmr"], "eer" in content) == (0.3, 0.4, False)
    assert [replicates.get(key) for key in keys] == [[0], None, [2]]


def test_a_threshold_on_distances_is_shown_as_its_audit_shows_it(tmp_path):
    for name, threshold in (("near", 0.4), ("far", 0.6)):
        rows = "".join(f"{n / 100},{int(n < 50)}\n" for n in range(100))
        scores = write(tmp_path / f"{name}.csv", f"score,same\n{rows}")
        lf.evaluate(scores=scores, distances=True, threshold=threshold, bootstrap=20, output=name)
    said = " ".join(repr(lf.compare("near", "far")).split())
    assert "a distance of 0.4000 for “near” and a distance of 0.6000 for “far”" in said
