"""Four public models on LFW give the figures that an independent implementation gave."""

import runpy

import numpy as np
import pytest
from samples import ROOT, write

import lface_tf as lf
from lface_tf.audit.result import Evaluation

NINE = "Male,Female,Asian,White,Black,Indian,Youth,Middle Aged,Senior"
# The EER on pairs.txt; the FNMR; the worst group; the safe threshold and FNMR; people's Gini;
# rank-1; the FNIR; and the FPIRs of White, Black and Asian.
KNOWN = {
    "dlib": "1.00% 6.40% 78.7 Asian 0.9549 51.45% 0.69 0.9124 0.1911 0.061 0.304 0.486",
    "sface": "0.70% 0.80% 6.5 Black 0.4205 1.42% 0.44 0.9814 0.0242 0.105 0.120 0.036",
    "insightface_y1": "0.73% 1.09% 4.3 Asian 0.3878 2.00% 0.39 0.9814 0.0298 0.113 0.033 0.064",
    "edgeface_xs": "0.57% 0.81% 7.3 Black 0.3286 1.48% 0.38 0.9842 0.0196 0.098 0.076 0.079",
}


@pytest.fixture
def lfw(reference, tmp_path, monkeypatch):
    """Works in a folder with the lists that benchmarks/audit_lists.py makes, and saves nothing."""
    monkeypatch.chdir(tmp_path), monkeypatch.setattr(Evaluation, "save", lambda *_: None)
    with np.load(reference / "lfw/dlib_embeddings.npz") as arrays:
        made = runpy.run_path(ROOT / "benchmarks/audit_lists.py")["lists"](arrays["paths"].tolist())
    for name, paths in made.items():
        write(tmp_path / name, "\n".join(paths))
    return reference / "lfw"


def audit(lfw, model, **more):
    return lf.evaluate(
        embeddings=lfw / f"{model}_embeddings.npz", attributes=lfw / "attributes_26.csv",
        subset="audit_test.txt", groups=NINE, bootstrap=0, **more,
    )  # fmt: skip


def as_written(value, known):
    """To as many places as the known value has."""
    places = len(known.rstrip("%").partition(".")[2])
    return value if isinstance(value, str) else f"{value:.{places}{'%' if '%' in known else 'f'}}"


@pytest.mark.parametrize("model", KNOWN)
def test_a_public_models_figures(lfw, model):
    file = lfw / f"{model}_embeddings.npz"
    listed = lf.evaluate(embeddings=file, pairs=lfw / "pairs.txt", bootstrap=0)
    result = audit(lfw, model, enrolled="audit_enrolled.txt", fpir=0.1)
    safe, search = result.safe, result.identification
    found = [listed.eer, result.fnmr, safe.worst_over_target, safe.worst_group, safe.threshold]
    found += [safe.fnmr, result.to_dict()["per_person"]["fmr"]["gini"], search.rank1, search.fnir]
    found += [search.groups[name].fpir for name in ("White", "Black", "Asian")]
    assert " ".join(map(as_written, found, KNOWN[model].split())) == KNOWN[model]
    assert (result.genuine, result.impostor, safe.left_out) == (7042, 13_557_194, ["Indian"])


def test_lfws_other_lists(lfw):
    file = lfw / "dlib_embeddings.npz"
    for name, genuine in (("pairsDevTest.txt", 500), ("pairsDevTrain.txt", 1100)):
        assert lf.evaluate(embeddings=file, pairs=lfw / name, bootstrap=0).genuine == genuine


def test_dlib_with_the_released_calibrations(lfw):
    def calibrated(method):
        cohort = {"embeddings": lfw / "dlib_embeddings.npz", "subset": "audit_cohort.txt"}
        lf.calibrate(method=method, output=f"{method}.npz", **cohort)
        return audit(lfw, "dlib", calibration=f"{method}.npz", fmr=0.001)

    offset, safe = calibrated("offset"), calibrated("isolation").safe
    found = [offset.fnmr, offset.groups["Black"].fmr, offset.fairness["fmr_max_min"]]
    assert found == pytest.approx([0.0437, 0.0169, 12.8], rel=0.006)
    assert (round(safe.worst_over_target, 1), round(safe.fnmr, 4)) == (2.7, 0.0825)
