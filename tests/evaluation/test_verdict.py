"""A requirement's verdict: its exit status, its caution, and how often it passes a bad model."""

import runpy

import numpy as np
import pytest
from audits import crowd
from samples import ROOT, read_metrics, save_embeddings, synthetic_faces, write
from scipy import stats

import lface_tf as lf
from lface_tf.cli import main
from lface_tf.metrics.bounds import Evidence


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
    said = " ".join(capfd.readouterr().out.split())
    assert read_metrics(tmp_path / "o")["verdict"] == verdict
    assert f"Verdict: {verdict}." in said
    assert f'class="box {verdict}"' in (tmp_path / "o/report.html").read_text()
    assert ("more people of that group would decide it" in said) == (verdict == "undecided")


def test_it_is_judged_at_the_calibrations_own_threshold():
    vectors, people, groups = crowd()
    lax = lf.Calibration.fit(vectors, people, fmr=0.4, method="none")
    options = {"fmr": 0.01, "max_group_fmr": 0.2, "bootstrap": 0}
    assert lf.audit(vectors, people, groups, **options).verdict == "meets"
    result = lf.audit(vectors, people, groups, calibration=lax, **options)
    assert result.verdict == "fails"
    assert result.to_dict()["requirement"]["threshold"] == lax.threshold
    assert "verdict" not in lf.audit(vectors, people, groups, bootstrap=0).to_dict()


def test_no_errors_among_a_few_people_is_not_a_pass_however_many_their_pairs():
    vectors, people, _ = crowd(people=10, images=40, noise=0.01)
    result = lf.audit(vectors, people, fmr=0.05, max_fnmr=0.05, bootstrap=0)
    (check,) = result.to_dict()["requirement"]["checks"]
    assert (result.verdict, check["errors"], check["pairs"]) == ("undecided", 0, 7800)
    assert check["interval"] == pytest.approx([0, 1 - 0.025 ** (1 / 10)])
    assert check["people_needed"] == pytest.approx(np.log(0.025) / np.log(0.95) - 10, rel=0.1)
    enough = crowd(people=10 + check["people_needed"], images=2, noise=0.01)[:2]
    assert lf.audit(*enough, fmr=0.05, max_fnmr=0.05, bootstrap=0).verdict == "meets"


def test_a_group_with_no_false_match_or_no_pairs_cannot_pass():
    vectors, people, _ = crowd(images=10, noise=0.1, size=64)
    groups = {"few": people >= 55, "one": people == 0}
    result = lf.audit(vectors, people, groups, fmr=0.01, max_group_fmr=0.1, bootstrap=0)
    everyone, few, one = result.to_dict()["requirement"]["checks"]
    assert [check["verdict"] for check in (everyone, few, one)] == ["meets", *["undecided"] * 2]
    assert (few["errors"], few["interval"][1]) == (0, pytest.approx(1 - 0.025 ** (1 / 5)))
    assert "“one” cannot be measured" in " ".join(repr(result).split())


def test_embeddings_that_are_all_the_same_never_pass():
    vectors, people, groups = crowd()
    options = {"fmr": 0.05, "max_group_fmr": 0.5, "bootstrap": 0}
    assert lf.audit(np.ones_like(vectors), people, groups, **options).verdict == "undecided"


def test_independent_pairs_get_clopper_and_pearsons_interval():
    errors = np.arange(4000) < 200
    exact = stats.binomtest(200, 4000).proportion_ci()
    found = Evidence.of(200, 4000, errors, np.ones(4000)).interval()
    assert found == pytest.approx(tuple(exact), rel=0.01)


@pytest.mark.parametrize(
    ("rate", "people", "limit", "share"),
    [
        ("fnmr", 80, 0.2, 0.95),
        ("fnmr", 400, 0.05, 0.5),
        ("fmr", 60, 0.1, 0),
        ("fmr", 60, 0.08, 0.8),
    ],
)
def test_a_model_just_outside_is_passed_at_most_one_time_in_twenty(rate, people, limit, share):
    how_often = runpy.run_path(ROOT / "benchmarks/verdict_rates.py")["how_often"]
    assert how_often("meets", rate, people, limit, share, 1.001, 200) <= 0.05
    assert how_often("fails", rate, people, limit, share, 0.999, 100) <= 0.05
    assert how_often("meets", rate, people, limit, share, 0.02, 20) > 0.5
