"""A requirement's verdict: its exit status, its caution, and how often it passes a bad model."""

import itertools
import re
import runpy

import naive
import numpy as np
import pytest
from audits import crowd, save_missing
from PIL import Image
from samples import ROOT, read_metrics, save_embeddings, synthetic_faces, write, write_people
from scipy import stats

import lface_tf as lf
from lface_tf.audit.duplicates import find_copies, read_thumbnails
from lface_tf.cli import main
from lface_tf.metrics.intervals import RateEvidence, RatioEvidence
from lface_tf.models.embed import ImageSet

QUICK = {"fmr": 0.05, "bootstrap": 0}
BENCHMARK = runpy.run_path(ROOT / "benchmarks/verdict_rates.py")


def checks(result):
    return {(check.rate, check.group): check for check in result.requirement.checks}


def said(result):
    return " ".join(repr(result).split())


@pytest.mark.parametrize(
    ("limit", "verdict", "status"), [(0.5, "meets", 0), (0.06, "fails", 3), (0.2, "undecided", 4)]
)
def test_each_verdict_has_its_status_and_its_report(tmp_path, capfd, limit, verdict, status):
    faces = save_embeddings(tmp_path / "e.npz", *synthetic_faces(60))
    kinds = write(
        tmp_path / "a.csv", "person,close\n" + "".join(f"p{n:03d},1\n" for n in range(30))
    )
    flags = [f"--embeddings={faces}", f"--attributes={kinds}", "--fmr=.05", "--bootstrap=0"]
    assert (
        main(["evaluate", *flags, f"--max_group_fmr={limit}", f"--output={tmp_path}/o"]) == status
    )
    printed, figures = capfd.readouterr().out, read_metrics(tmp_path / "o")
    assert figures["verdict"] == verdict and f"Verdict: {verdict}." in printed
    assert f'class="box {verdict}"' in (tmp_path / "o/report.html").read_text()
    close = figures["requirement"]["checks"][1]
    assert (close["group"], bool(close["people_needed"])) == ("close", verdict == "undecided")
    assert "--threshold=" in printed or verdict != "fails"


def test_the_threshold_is_the_given_one_else_that_for_fmr_else_the_calibrations_own():
    vectors, people, groups = crowd()
    lax = lf.Calibration.fit(*crowd(seed=1)[:2], fmr=0.4, method="none", threshold_for="everyone")

    def audit(**options):
        return lf.audit(vectors, people + 100, groups, bootstrap=0, max_group_fmr=0.2, **options)

    default, stored = audit(), audit(calibration=lax)
    for_fmr, given = audit(calibration=lax, fmr=0.01), audit(fmr=0.01, threshold=0.85)
    assert (default.fmr, for_fmr.fmr) == pytest.approx((0.001, 0.01), rel=0.02)
    assert (stored.threshold, stored.target_fmr, given.threshold) == (lax.threshold, 0.4, 0.85)
    assert [own.verdict for own in (stored, for_fmr, given)] == ["fails", "meets", "meets"]
    assert for_fmr.stored_threshold.fmr == stored.fmr
    assert "verdict" not in lf.audit(vectors, people, groups, bootstrap=0).to_dict()


def test_a_threshold_that_was_set_on_the_test_people_cannot_pass_on_them():
    vectors, people, _ = crowd()
    calibration = lf.Calibration.fit(vectors, people, fmr=0.05, method="none")
    result = lf.audit(vectors, people, calibration=calibration, max_fmr=0.5, bootstrap=0)
    assert result.verdict == "undecided" and "set on these same people" in said(result)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_vendors_threshold_is_in_the_vendors_own_units(tmp_path, sign):
    rows = [f"{sign * score},{same}" for score, same in [(70, 1)] * 90 + [(50, 1), (65, 0)] * 10]
    scores = write(tmp_path / "s.csv", "\n".join(["score,same", *rows]))
    options = {"distances": sign < 0, "max_fnmr": 0.5, "output": tmp_path / "o", **QUICK}
    result = lf.evaluate(scores=scores, threshold=sign * 60, **options)
    assert (result.given_threshold.fmr, checks(result)["fnmr", None].value) == (1, 0.1)


def test_no_errors_among_a_few_people_is_not_a_pass_however_many_their_pairs(caplog):
    options = {"threshold": 0.5, "max_fnmr": 0.05, **QUICK}
    vectors, people, _ = crowd(people=10, images=40, noise=0.35, size=128)
    (check,) = lf.audit(vectors, people, **options).requirement.checks
    assert (check.verdict, check.errors, check.pairs) == ("undecided", 0, 7800)
    assert check.interval == pytest.approx((0, 1 - 0.025 ** (1 / 10)))
    assert check.people_needed == pytest.approx(np.log(0.025) / np.log(0.95) - 10, rel=0.1)
    assert "has 10 and needs 72" in caplog.text
    caplog.clear()
    enough = crowd(people=72, images=2, noise=0.35, size=128)[:2]
    assert lf.audit(*enough, **options).verdict == "meets" and not caplog.text


def test_too_few_people_are_reported_before_a_photo_is_embedded(tmp_path, caplog, monkeypatch):
    def embed(_):
        raise KeyboardInterrupt

    faces = ImageSet(tmp_path, synthetic_faces(40)[0], embed)
    monkeypatch.setattr(f"{ImageSet.__module__}.stored_set", lambda _: faces)
    kinds = write(tmp_path / "a.csv", "person,rare\np000,1\np001,1\np002,1\n")
    with pytest.raises(KeyboardInterrupt):
        lf.evaluate(embeddings="e.npz", attributes=kinds, max_group_fmr=0.05, output=tmp_path / "o")
    assert "“rare” has 3 and needs" in caplog.text


def test_a_group_with_no_false_match_or_no_pairs_cannot_pass():
    vectors, people, _ = crowd(images=10, noise=0.5, size=64)
    groups = {"few": people >= 55, "one": people == 0}
    result = lf.audit(vectors, people, groups, fmr=0.01, max_group_fmr=0.1, bootstrap=0)
    everyone, few, one = (checks(result)["fmr", group] for group in (None, "few", "one"))
    assert [check.verdict for check in (everyone, few, one)] == ["meets", *["undecided"] * 2]
    assert (few.errors, few.interval[1]) == (0, pytest.approx(1 - 0.025 ** (1 / 5)))
    assert result.groups["few"].fmr.interval == few.interval
    assert "“one” cannot be measured" in result._repr_html_().replace("</bdi>", "").replace(
        "<bdi>", ""
    )


def test_embeddings_that_are_all_the_same_never_pass():
    vectors, people, groups = crowd()
    result = lf.audit(np.ones_like(vectors), people, groups, max_group_fmr=0.5, **QUICK)
    assert result.verdict == "undecided"


def test_the_noes_of_a_column_are_a_row_too():
    vectors, people, groups = crowd()
    result = lf.audit(vectors, people, {"male": groups["sparse"]}, max_group_fmr=0.1, **QUICK)
    both = lf.audit(vectors, people, groups, max_group_fmr=0.1, **QUICK)
    assert (result.verdict, list(result.groups)) == ("fails", ["male"])
    assert result.worst_group["fmr"] == "not male"
    assert checks(result)["fmr", "not male"].value == both.groups["crowded"].fmr
    assert [group for _, group in checks(both)] == [None, "crowded", "sparse"]


@pytest.mark.parametrize("reason", ["no face found", "more than 65,500 pixels on a side"])
@pytest.mark.slow
def test_a_groups_refusals_count_its_missed_faces(tmp_path, reason):
    paths, vectors = synthetic_faces(200, noise=0.5, size=64)
    rows = "".join(f"p{n:03d},{'ab'[n % 2]}\n" for n in range(200))
    options = {"attributes": write(tmp_path / "a.csv", f"person,kind\n{rows}"), **QUICK}
    options |= {"max_group_fnmr": 0.3, "output": tmp_path / "o"}
    file = save_missing(tmp_path / "e.npz", paths, vectors, paths[::8], reason)
    result = lf.evaluate(embeddings=file, **options)
    found = [checks(result)["fnmr", group] for group in ("a", "b")]
    assert [(own.value, own.verdict) for own in found] == [(0.5, "fails"), (0, "meets")]
    assert (result.groups["a"].fnmr, result.groups["a"].no_face) == (0.5, 100)


def test_a_ratio_is_over_everyones_fnmr_and_over_the_fmr_of_those_who_share_a_value():
    vectors, people, _ = crowd(30, noise=1.2)
    kinds = np.array(["a", "b", "c", None])[np.minimum(people // 9, 3)]
    found = checks(lf.audit(vectors, people, kinds, threshold=0.4, max_group_ratio=1.25, **QUICK))
    cosines, pairs = naive.cosines(vectors, vectors), [*itertools.combinations(range(120), 2)]

    def rates(belongs):
        own = [(people[i] == people[j], cosines[i, j]) for i, j in pairs if belongs(i, j)]
        return naive.rates(*([s for same, s in own if same == k] for k in (True, False)), 0.4)

    alike, everyone = rates(lambda i, j: kinds[i] and kinds[i] == kinds[j]), rates(lambda *_: True)
    for kind in "abc":
        fmr, fnmr = rates(lambda i, j, kind=kind: kinds[i] == kinds[j] == kind)
        assert found["fmr_ratio", kind].value == pytest.approx(fmr / alike[0])
        assert found["fnmr_ratio", kind].value == pytest.approx(fnmr / everyone[1])


@pytest.mark.slow
def test_two_equal_groups_that_never_match_across_meet_a_ratio_and_unequal_ones_fail():
    generator, people = np.random.default_rng(0), np.arange(1200) // 3
    vectors = generator.normal(size=(400, 48))[people] + generator.normal(0, 1.3, (1200, 48))
    side = people % 2 == 0
    vectors[:, 0] = np.where(side, 8, -8)
    options = {"threshold": 0.6, "max_group_ratio": 1.25, **QUICK}
    fair = lf.audit(vectors, people, {"left": side}, **options)
    assert fair.verdict == "meets" and fair.groups["left"].fmr_ratio > 1.8
    vectors[side, 0] = 10
    unfair = lf.audit(vectors, people, {"left": side}, **options)
    assert checks(unfair)["fmr_ratio", "left"].verdict == "fails"
    alone = lf.audit(vectors[side], people[side], {"left": side[side]}, **options)
    assert alone.verdict == "undecided"


def test_the_range_of_thresholds_is_exact_or_two_limits_collide():
    vectors, people, groups = crowd()

    def judged(max_fnmr, threshold=0.3):
        limits = {"max_group_fmr": 0.1, "max_fnmr": max_fnmr, "threshold": threshold}
        return lf.audit(vectors, people, groups, **limits, **QUICK).requirement

    found = judged(0.6).meeting_range
    for threshold, within in ((found.low - 1e-4, False), (found.low, True), (found.high, True)):
        assert all(own.value <= own.limit for own in judged(0.6, threshold).checks) == within
    assert judged(0.6, found.high + 1e-4).checks[0].value > 0.6
    assert judged(0.6, found.example.threshold).checks[0].value == found.example.fnmr
    none = judged(0.02).meeting_range
    strict, lenient = none.colliding
    assert (none.example, strict.group, lenient.rate) == (None, "crowded", "fnmr")
    assert lenient.high < strict.low == found.low


@pytest.mark.parametrize("noise", [0, 0.1])
def test_copies_are_counted_and_are_no_evidence(noise):
    generator = np.random.default_rng(0)
    vectors, people = generator.normal(size=(300, 64)).repeat(2, 0), np.arange(600) // 2
    result = lf.audit(
        vectors + generator.normal(0, noise, (600, 64)), people, max_fnmr=0.1, **QUICK
    )
    assert (result.fnmr, result.genuine, result.duplicates.copies) == (0, 300, 300)
    assert result.verdict == "undecided" and checks(result)["fnmr", None].rests_on_duplicates
    assert "300 photos are copies" in result._repr_html_()


def test_a_shrunk_copy_is_told_by_its_pixels_when_its_embedding_has_drifted(tmp_path):
    write_people(tmp_path, people=10, size=64)
    for first in tmp_path.glob("p00[0-3]/*1.jpg"):
        Image.open(first).resize((40, 40)).save(str(first).replace("1.jpg", "2.jpg"))
    paths, vectors = synthetic_faces(10, images=2, noise=0.5, size=64)
    people = np.arange(20) // 2
    copies = find_copies(vectors, people, read_thumbnails(tmp_path, paths))
    assert people[copies.of_own].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("copied", [True, False])
def test_more_names_for_the_same_people_are_no_evidence(copied):
    photos = synthetic_faces(40, images=8, noise=0.5, size=128)[1].reshape(40, 4, 2, 128)
    photos = photos[:, [0, 0]] if copied else photos[:, :2]
    options = {"threshold": 0.5, "max_fnmr": 0.06, **QUICK}
    result = lf.audit(photos.reshape(160, 128), np.arange(160) // 2, **options)
    assert (result.people, result.fnmr.high < 0.06) == (80, True)
    assert result.verdict == "undecided" and "thanks to copied photos" in said(result)


def test_a_list_keeps_its_pairs_but_cannot_pass_on_copies(tmp_path):
    paths, vectors = synthetic_faces(100, images=2, noise=0.5, size=64)
    rows = [f"{paths[i]},{paths[i + step]}" for i in range(0, 198, 2) for step in (1, 2)]
    options = {"pairs": write(tmp_path / "p.csv", "\n".join(["path_a,path_b", *rows])), **QUICK}
    options |= {"max_fnmr": 0.1, "output": tmp_path / "o"}
    for copied, verdict in ((5, "meets"), (90, "undecided")):
        vectors[1 : 2 * copied : 2] = vectors[: 2 * copied : 2]
        file = save_embeddings(tmp_path / "e.npz", paths, vectors)
        result = lf.evaluate(embeddings=file, **options)
        assert (result.genuine, result.duplicates.copies) == (99, copied)
        assert result.verdict == verdict


def test_two_names_and_a_face_in_the_cohort_are_pointed_out_and_the_page_names_nobody():
    faces = BENCHMARK["faces"](np.random.default_rng(0), 120, 4)
    faces[[0, 1]] = faces[[0, 1]].mean(axis=1, keepdims=True) + faces[[0, 1]]
    names = [f"name{n:02d}" for n in range(60) for _ in range(4)]
    names[2:4] = ["alias"] * 2
    cohort = np.vstack([faces[60:, 0], faces[1, :1]])
    calibration = lf.Calibration.fit(cohort, np.arange(61), fmr=0.05, method="offset")
    result = lf.audit(faces[:60].reshape(240, -1), names, calibration=calibration, **QUICK)
    assert result.duplicates.same_people == [["alias", "name00"]]
    assert result.calibration.people_in_cohort == result.calibration.faces_in_cohort == ["name01"]
    assert "alias" in said(result) and "name01" in said(result)
    page = result._repr_html_()
    assert "more than one name" in page and "alias" not in page and "name0" not in page


@pytest.mark.parametrize(
    ("standard", "limits"),
    [
        ("63a", {("fmr", 1e-4), ("fnmr", 0.01), ("fmr_ratio", 1.25), ("fnmr_ratio", 1.25)}),
        ("63b", {("fmr", 1e-4), ("fnmr", 0.05)}),
    ],
)
def test_a_standards_flagfile_has_its_limits_and_certifies_nothing(tmp_path, standard, limits):
    file = ROOT / f"configs/nist_800_{standard}.flags"
    scores = write(tmp_path / "s.csv", "score,same,group\n" + ".9,0,a\n.1,0,b\n" * 9)
    flags = f"--scores={scores}", "--threshold=.5", f"--output={tmp_path}/o"
    assert main(["evaluate", f"--flagfile={file}", *flags]) == 3
    found = read_metrics(tmp_path / "o")["requirement"]["checks"]
    assert {(check["rate"], check["limit"]) for check in found} == limits
    assert ("a" in [own["group"] for own in found if own["rate"] == "fmr"]) == (standard == "63b")
    assert not re.search("certif|complian", (tmp_path / "o/report.html").read_text())
    assert "second-hand" in file.read_text() and "liveness" in file.read_text()


def test_independent_pairs_get_the_textbooks_intervals():
    def independent(errors):
        return RateEvidence.of(errors, 4000, np.arange(4000) < errors, np.ones(4000))

    exact = stats.binomtest(200, 4000).proportion_ci()
    assert independent(200).interval() == pytest.approx(tuple(exact), rel=0.01)
    risk = np.array(stats.contingency.relative_risk(300, 4000, 200, 4000).confidence_interval())
    found = RatioEvidence(independent(300), independent(200)).interval()
    assert found == pytest.approx(2 * risk / (risk + 1), rel=0.01)


@pytest.mark.parametrize(
    ("case", "people", "level", "share"),
    [
        ("fnmr", 80, 0.2, 0.95),
        ("fmr", 60, 0.08, 0.8),
        ("group_fnmr", 200, 0.1, 0.5),
        ("fnmr_ratio", 100, 0.2, 0.5),
        ("fmr_ratio", 40, 0.2, 0),
    ],
)
@pytest.mark.slow
def test_a_model_just_outside_is_passed_at_most_one_time_in_twenty(case, people, level, share):
    how_often = BENCHMARK["how_often"]
    assert how_often("meets", case, people, level, share, 1.001, 60) <= 0.05
    assert how_often("fails", case, people, level, share, 0.999, 20) <= 0.05
    assert how_often("meets", case, people, level, share, 0.02, 10) > 0.5


def test_two_tight_groups_of_distinct_people_are_not_taken_for_two_people():
    generator, people = np.random.default_rng(0), np.arange(2400) // 2
    own = generator.normal(size=(1200, 32))[people] + generator.normal(0, 0.4, (2400, 32))
    own[:, 0] += 6
    left = people[:, None] < 600
    vectors = np.hstack([own * left, own * ~left])
    result = lf.audit(vectors, people, {"left": left[:, 0]}, max_group_fmr=0.2, **QUICK)
    assert (result.duplicates.same_people, result.verdict) == ([], "meets")
