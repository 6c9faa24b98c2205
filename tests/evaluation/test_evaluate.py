"""`lface evaluate` and `lface compare` on embeddings and scores."""

import json
import re

import naive
import numpy as np
import pytest
from samples import read_metrics, read_rows, save_embeddings, synthetic_faces, write

NINE = "Male,Female,Asian,White,Black,Indian,Youth,Middle Aged,Senior"
PATHS, VECTORS = synthetic_faces()


@pytest.fixture
def evaluate(lface, tmp_path):
    def run(*flags, name="out"):
        run.said = " ".join(lface("evaluate", *flags, f"--output={tmp_path / name}").split())
        return read_metrics(tmp_path / name)

    return run


@pytest.fixture
def faces(tmp_path):
    return f"--embeddings={save_embeddings(tmp_path / 'faces.npz', PATHS, VECTORS)}"


def kinds(tmp_path, first="crowded", second="sparse"):
    rows = [f"p{n:03d},{first if n < 20 else second}" for n in range(39)]
    return f"--attributes={write(tmp_path / 'kinds.csv', chr(10).join(['person,kind', *rows]))}"


def test_a_crowded_group_is_shown_with_its_interval(evaluate, faces, tmp_path):
    result = evaluate(faces, kinds(tmp_path), "--fmr=.05")
    assert (result["genuine"], result["impostor"], result["fmr"]) == (240, 12_480, 0.05)
    crowded, sparse = result["groups"]["crowded"], result["groups"]["sparse"]
    assert result["fairness"]["fmr_max_min"] == pytest.approx(crowded["fmr"] / sparse["fmr"])
    low, high = result["intervals"]["groups"]["crowded"]["fmr"]
    assert sparse["fmr"] < low < crowded["fmr"] < high
    assert (crowded["marks"], sparse["marks"][0]) == ([], "few people")
    assert "“crowded” is falsely matched" in evaluate.said
    assert "4 images have no attributes" in evaluate.said


def test_without_attributes_people_and_clusters_are_shown(evaluate, faces, tmp_path):
    result = evaluate(faces, "--fmr=.05", "--max_per_person=3", "--bootstrap=0")
    assert (result["genuine"], result["intervals"], len(result["clusters"])) == (120, {}, 2)
    worst = result["per_person"]["fmr"]["worst"][0]
    assert worst["person"] < "p020"
    assert worst["rate"] == max(float(row["fmr"]) for row in read_rows(tmp_path / "out/people.csv"))
    assert worst["person"] in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_pairs_and_their_scores_give_the_same_figures(evaluate, faces, tmp_path):
    rows = [(i, j) for i in range(0, 150, 2) for j in (i + 1, i + 7)]
    same = [int(i // 4 == j // 4) for i, j in rows]
    scores = [naive.cosine(VECTORS[i], VECTORS[j]) for i, j in rows]
    lines = [
        f"{PATHS[i]},{PATHS[j]},{s},{v}" for (i, j), s, v in zip(rows, same, scores, strict=True)
    ]
    table = write(tmp_path / "pairs.csv", "\n".join(["path_a,path_b,same,score", *lines]))
    a = evaluate(faces, f"--pairs={table}", kinds(tmp_path))
    b = evaluate(f"--scores={table}", kinds(tmp_path))
    assert a["eer"] == pytest.approx(naive.eer(scores[::2], scores[1::2]))
    assert 0.7 < a["accuracy"] < 1
    for key in ("eer", "auc", "accuracy", "groups", "pairs_digest"):
        assert a[key] == b[key]
    assert not a["fmr_supported"] and "cannot support an FMR" in evaluate.said


def test_a_missing_image_is_named_or_counted(evaluate, refused, faces, tmp_path):
    pairs = write(tmp_path / "pairs.txt", "p000 1 2\np000 1 p001 1\np000 1 9\n")
    message = refused("evaluate", faces, f"--pairs={pairs}", f"--output={tmp_path}/out")
    assert "pairs.txt, line 3: p000/p000_0009.jpg" in message
    assert not (tmp_path / "out").exists()
    result = evaluate(faces, f"--pairs={pairs}", "--skip_missing")
    assert (result["pairs_left_out"], result["images_left_out"]) == (
        1,
        {"p000/p000_0009.jpg": "missing"},
    )


def test_undefined_figures_are_null_with_a_reason(evaluate, tmp_path):
    text = "score,same,group\n.9,1,a\n.1,0,a\n.8,1,b\n.85,0,b\n.2,0,b\n.7,1,c\n"
    result = evaluate(f"--scores={write(tmp_path / 's.csv', text)}", "--fmr=.4")
    assert result["fairness"]["fmr_max_min"] is None
    assert "FMR of a is zero" in result["reasons"]["fairness.fmr_max_min"]
    assert (
        result["groups"]["c"]["eer"] is None and "0 impostor" in result["reasons"]["groups.c.eer"]
    )
    assert "resample pairs, not people" in evaluate.said


def test_one_kind_of_pair_gives_what_it_can(evaluate, faces, tmp_path):
    result = evaluate(faces, kinds(tmp_path), "--max_per_person=1", "--fmr=.05")
    assert (result["fmr"], result["fnmr"], result["eer"]) == (0.05, None, None)
    assert result["groups"]["crowded"]["fmr"] > 0.1
    pairs = write(tmp_path / "pairs.txt", "p000 1 2\np030 1 2\n")
    result = evaluate(faces, kinds(tmp_path), f"--pairs={pairs}")
    assert [result[key] for key in ("threshold", "fnmr", "accuracy")] == [None] * 3
    assert "0 impostor" in result["reasons"]["eer"] and "needs both kinds" in evaluate.said


def test_users_text_stays_text(evaluate, lface, tmp_path):
    paths = [path.replace("p000/", "=2+2/") for path in PATHS]
    faces = f"--embeddings={save_embeddings(tmp_path / 'e.npz', paths, VECTORS)}"
    for name in ("=1+1", "<script>"):
        evaluate(faces, kinds(tmp_path, "<script>", "$\\bad{$"), f"--name={name}", name=name[1])
    lface("compare", tmp_path / "1", tmp_path / "s", f"--output={tmp_path}/c")
    for page in ("s/report.html", "c/comparison.html"):
        text = (tmp_path / page).read_text(encoding="utf-8")
        assert "&lt;script&gt;" in text
        assert not re.search(r"<script|<img|<image|src=|href=\"[^#]", text)
    assert read_rows(tmp_path / "s/people.csv")[0]["person"] == "'=2+2"
    assert read_rows(tmp_path / "c/comparison.csv")[0]["Method"] == "'=1+1"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--scores=s.csv"], "exactly one of"),
        (["--images=x"], "no effect without --model"),
        (["--groups=Male"], "no effect without --attributes"),
        (["--fmr=1"], "above 0 and below 1"),
        (["--pairs=absent.txt"], "absent.txt: No such file"),
    ],
)
def test_mistakes_get_one_message(refused, faces, flags, message):
    assert message in refused("evaluate", faces, *flags)


def test_compare_groups_seeds_and_judges_differences(evaluate, lface, refused, tmp_path):
    folders = []
    for seed, (name, noise) in enumerate([("base", 1.0), ("twin", 1.0), ("good", 0.5)] * 3):
        file = save_embeddings(tmp_path / "e.npz", *synthetic_faces(seed=seed, noise=noise))
        evaluate(
            f"--embeddings={file}", "--fmr=.05", f"--name={name}", "--bootstrap=50", name=f"{seed}"
        )
        folders.append(tmp_path / f"{seed}")
    said = " ".join(lface("compare", *folders, f"--output={tmp_path}/c").split())
    assert "twin against base: no detectable difference" in said
    assert "good against base: better on EER" in said
    comparison = json.loads((tmp_path / "c/comparison.json").read_text())
    eers = [read_metrics(folder)["eer"] for folder in folders]
    assert comparison["entries"]["base"]["metrics"]["eer"]["seed_std"] == pytest.approx(
        np.std(eers[::3], ddof=1)
    )
    change = comparison["differences"]["good"]["eer"]["estimate"]
    assert change == pytest.approx(np.mean(eers[2::3]) - np.mean(eers[::3]))

    evaluate(f"--embeddings={file}", "--fmr=.05", "--max_per_person=3", name="other")
    assert "different pairs" in refused("compare", folders[0], tmp_path / "other")
    assert "twice" in refused("compare", f"a={folders[0]},{folders[0]}", folders[1])
    assert "two or more" in refused("compare", folders[0])


def test_dlibs_reference_values(evaluate, lface, reference, tmp_path):
    lfw = reference / "lfw"
    dlib = f"--embeddings={lfw / 'dlib_embeddings.npz'}"
    result = evaluate(dlib, f"--pairs={lfw / 'pairs.txt'}", "--bootstrap=0")
    assert (round(result["eer"], 4), round(result["auc"], 5)) == (0.01, 0.99941)
    for name, genuine in (("pairsDevTest.txt", 500), ("pairsDevTrain.txt", 1100)):
        assert evaluate(dlib, f"--pairs={lfw / name}", "--bootstrap=0")["genuine"] == genuine

    def audit(method):
        flags = [f"--attributes={lfw / 'attributes_26.csv'}", f"--groups={NINE}", "--bootstrap=0"]
        if method:
            cohort = (f"--subset={lfw / 'audit_cohort.txt'}", f"--output={tmp_path}/c.npz")
            lface("calibrate", dlib, f"--method={method}", *cohort)
            flags.append(f"--calibration={tmp_path}/c.npz")
        result = evaluate(dlib, f"--subset={lfw / 'audit_test.txt'}", *flags)
        assert (result["genuine"], result["impostor"]) == (7042, 13_557_194)
        return [
            result["fnmr"],
            *(result["groups"][name]["fmr"] for name in ("White", "Black", "Asian")),
            *(result["fairness"][name] for name in ("fmr_max_min", "fmr_gini")),
        ]

    assert audit(None) == pytest.approx([0.0640, 0.00084, 0.0317, 0.0787, 149, 0.835], rel=0.006)
    assert audit("offset") == pytest.approx(
        [0.0437, 0.00131, 0.0169, 0.0110, 12.8, 0.540], rel=0.006
    )
    fnmr, *_, max_min, gini = audit("isolation")
    assert fnmr < 0.064 and max_min < 6 and gini < 0.4
