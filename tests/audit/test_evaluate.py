"""`lface evaluate` on embeddings and scores."""

import re
import shlex

import naive
import numpy as np
import pytest
from audits import save_missing
from samples import read_metrics, read_rows, save_embeddings, synthetic_faces, write

import lface_tf as lf
from lface_tf.audit.provenance import portable_path
from lface_tf.formats.image_lists import read_landmarks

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
    assert [row["fmr_enough_data"] for row in result["by_group"]] == [True, False]
    assert "falsely matched: “crowded”" in evaluate.said
    assert "4 images have no attributes" in evaluate.said


def test_the_page_names_the_worst_served_only_when_asked(evaluate, tmp_path):
    file = save_missing(tmp_path / "e.npz", PATHS, VECTORS, [PATHS[1]])
    flags = f"--embeddings={file}", "--fmr=.05", "--max_per_person=3", "--bootstrap=0"
    result, page = evaluate(*flags), tmp_path / "out/report.html"
    worst = result["per_person"]["fmr"]["worst"][0]
    assert worst["person"] < "p020"
    assert worst["rate"] == max(float(row["fmr"]) for row in read_rows(tmp_path / "out/people.csv"))
    assert not re.search(r"p0\d\d\b", re.sub(r"(?s)<svg.*?</svg>", "", page.read_text()))
    evaluate(*flags, "--show_names")
    assert f">{worst['person']}<" in page.read_text()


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
        (["--fpir=.1"], "no effect without --enrolled"),
        (["--distances"], "no effect without --scores"),
        (["--max_group_ratio=2"], "give --attributes"),
        (["--enrolled=e.txt", "--pairs=p.txt"], "applies to all pairs"),
        (["--fmr=1"], "above 0 and below 1"),
        (["--pairs=absent.txt"], "absent.txt: No such file"),
    ],
)
def test_mistakes_get_one_message(refused, faces, flags, message):
    assert message in refused("evaluate", faces, *flags)


def test_distances_are_noticed_and_can_be_declared(evaluate, tmp_path):
    scores = np.random.default_rng(0).normal(np.arange(400) % 2 * 2).round(3)
    files = {
        sign: write(
            tmp_path / f"{sign}.csv",
            "score,same\n" + "".join(f"{sign * s},{n % 2}\n" for n, s in enumerate(scores)),
        )
        for sign in (1, -1)
    }
    plain = evaluate(f"--scores={files[1]}", "--fmr=.1", "--bootstrap=0")
    assert "--distances" not in evaluate.said
    evaluate(f"--scores={files[-1]}", "--fmr=.1", "--bootstrap=0")
    assert "seem to be distances" in evaluate.said and "--distances=true" in evaluate.said
    turned = evaluate(f"--scores={files[-1]}", "--fmr=.1", "--bootstrap=0", "--distances")
    assert (turned["eer"], turned["fnmr"]) == (plain["eer"], plain["fnmr"])


def test_failures_to_acquire_are_counted_and_cannot_pass_a_requirement(tmp_path):
    rows = ["1 0.9", "-1 0.1"] * 200 + ["1 nan"] * 200 + ["-1 nan"]
    scores = write(tmp_path / "bob.txt", "\n".join(rows))
    result = lf.evaluate(scores=scores, fmr=0.1, max_fnmr=0.2, output=tmp_path / "out")
    figures = result.to_dict()
    assert (result.fnmr, figures["pairs_left_out"], figures["unscored_lines"][0]) == (0.5, 201, 401)
    assert (result.verdict, result.false_non_matches) == ("fails", 0)
    assert any("201 pairs have no score" in text for text in result.cautions)


def test_a_lists_own_groups_survive_an_image_with_no_face(evaluate, tmp_path):
    rows = [
        f"{PATHS[i]},{PATHS[j]},{'ab'[i >= 80]}" for i in range(0, 152, 4) for j in (i + 1, i + 4)
    ]
    pairs = write(tmp_path / "pairs.csv", "\n".join(["path_a,path_b,group", *rows]))
    file = save_missing(tmp_path / "e.npz", PATHS, VECTORS, [PATHS[1]])
    result = evaluate(f"--embeddings={file}", f"--pairs={pairs}", "--fmr=.3", "--bootstrap=20")
    assert [result["groups"][name]["genuine"] for name in "ab"] == [19, 18]
    assert (result["no_face"], result["pairs_left_out"]) == (1, 1)
    refused = result["groups"]["a"]["false_non_matches"]
    assert result["groups"]["a"]["fnmr"] == pytest.approx((refused + 1) / 20)


def test_person_depth_gives_the_flat_folders_figures(evaluate, refused, faces, tmp_path):
    nested = [p.replace("/", f"/{('frontal', 'profile')[n % 2]}/") for n, p in enumerate(PATHS)]
    deep = f"--embeddings={save_embeddings(tmp_path / 'deep.npz', nested, VECTORS)}"
    assert "--person_depth=1" in refused("evaluate", deep, f"--output={tmp_path}/out")
    options = kinds(tmp_path), "--fmr=.05", "--bootstrap=20"
    flat, found = evaluate(faces, *options), evaluate(deep, "--person_depth=1", *options)
    for key in ("eer", "people", "groups", "safe", "individuals", "intervals"):
        assert found[key] == flat[key]


def test_missing_values_are_counted(evaluate, faces, tmp_path):
    result = evaluate(faces, kinds(tmp_path, second="N/A"), "--bootstrap=0")
    assert (list(result["groups"]), result["missing_values"]) == (["crowded"], {"kind": 76})
    assert "no group of that column: “kind” 76" in evaluate.said


def test_enrolled_images_must_be_evaluated_and_a_failed_enrolment_is_named(
    evaluate, refused, tmp_path
):
    file = save_missing(tmp_path / "e.npz", PATHS, VECTORS, [PATHS[0]])
    flags = (
        f"--embeddings={file}",
        f"--enrolled={write(tmp_path / 'g.txt', chr(10).join(PATHS[::8]))}",
    )
    found = evaluate(*flags, "--fpir=.2", "--bootstrap=0")["identification"]
    assert [found[key] for key in ("enrolled", "probes", "strangers")] == [19, 57, 80]
    assert found["not_enrolled"] == ["p000"] and "1 person could not be enrolled" in evaluate.said
    subset = f"--subset={write(tmp_path / 's.txt', chr(10).join(PATHS[4:]))}"
    assert PATHS[0] in refused("evaluate", *flags, subset, f"--output={tmp_path}/out")


def test_the_command_and_the_function_keep_a_users_file(faces, refused, tmp_path, capfd):
    labels = write(tmp_path / "out/people.csv", "person,kind\np000,a\n")
    assert "people.csv" in refused("evaluate", faces, f"--output={labels.parent}")
    with pytest.raises(lf.LfaceError, match="lface did not write it"):
        lf.audit(VECTORS, np.arange(160) // 4, bootstrap=0).save(labels.parent)
    assert labels.read_text() == "person,kind\np000,a\n"
    assert capfd.readouterr() == ("", "")


def test_an_evaluation_whose_figures_were_deleted_is_written_again(evaluate, faces, tmp_path):
    first = evaluate(faces, "--bootstrap=0")
    (tmp_path / "out/metrics.json").unlink()
    assert evaluate(faces, "--bootstrap=0") == first


def test_provenance_repeats_the_audit_and_tells_inputs_apart(lface, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = save_embeddings(tmp_path / "my faces.npz", PATHS, VECTORS)
    lf.Calibration.fit(VECTORS[::-1] + 1, np.arange(160) // 4, fmr=0.05).save("c.npz")
    flags = ["--fmr=.05", "--bootstrap=0", "--calibration=c.npz", f"--output={tmp_path}/out"]
    lface("evaluate", f"--embeddings={file}", kinds(tmp_path), *flags)
    first, page = read_metrics(tmp_path / "out"), (tmp_path / "out/report.html").read_text()
    made = first["provenance"]
    assert (made["version"], made["settings"]["embeddings"]) == (lf.__version__, "my faces.npz")
    assert all(made[key] in page for key in ("date", "calibration", "photos", "labels"))
    assert str(tmp_path) not in page + str(first)
    lface(*shlex.split(made["command"])[1:])
    assert read_metrics(tmp_path / "out") == first

    people = np.arange(160) // 4
    plain, moved, grouped = (
        lf.audit(*arrays, bootstrap=0).provenance
        for arrays in ((VECTORS, people), (VECTORS + 1e-6, people), (VECTORS, people, people < 9))
    )
    assert made["photos"] == plain.photos == grouped.photos != moved.photos
    assert plain.labels == moved.labels != grouped.labels


def test_a_path_holds_no_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path), monkeypatch.setenv("HOME", f"{tmp_path}/home/ann")
    paths = "home/ann/a/e.npz", "home/ann", "../x/e.npz", tmp_path / "data/e.npz"
    assert [*map(portable_path, paths)] == ["~/a/e.npz", "~", "../x/e.npz", "data/e.npz"]


def test_rfws_label_is_not_taken_for_a_coordinate(tmp_path):
    nine = "\t".join(f"{100.5 + n}" for n in range(9))
    file = write(tmp_path / "l.txt", "".join(f"{path}\t7\t{nine}\t\n" for path in PATHS[:3]))
    with pytest.raises(lf.LfaceError, match="only nine coordinates"):
        read_landmarks(file, PATHS)
