"""The public data sets' own files, as they come and as people save them again."""

import numpy as np
import pytest
from benchmark_sets import write_ijb
from formats import public_files as public
from samples import read_metrics, save_embeddings, write

from lface_tf.errors import LfaceError
from lface_tf.formats.attributes import read_attributes
from lface_tf.formats.image_lists import read_identities, read_landmarks
from lface_tf.formats.protocols import read_ijb, read_pairs, read_scores

CELEBA = ["2880/000001.jpg", "2937/000002.jpg", "2880/000003.jpg"]


def separated(mark, quote=""):
    def save(text):
        rows = [line.split("," if "," in text else None) for line in text.splitlines()]
        width = max(map(len, rows))
        cells = ([quote + cell + quote for cell in row] + [""] * (width - len(row)) for row in rows)
        return "".join(mark.join(row) + "\n" for row in cells)

    return save


SAVED = {
    "as it comes": str,
    "on Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "by hand": lambda text: "My own copy\n\n# A note\n" + text.replace("\n", " \n\n").rstrip(),
    "with tabs": separated("\t"),
    "with semicolons": separated(";"),
    "quoted": separated(",", '"'),
}


@pytest.fixture(params=SAVED)
def saved(request, tmp_path):
    return lambda text, name="file.txt": write(tmp_path / name, SAVED[request.param](text))


def members(attributes):
    return {name: np.flatnonzero(mask).tolist() for name, mask in attributes.groups.items()}


def test_cplfw_and_calfw(saved):
    pairs = read_pairs(saved(public.CPLFW))
    assert list(zip(pairs.first, pairs.second, pairs.same, strict=True)) == [
        ("Ann_Lee_1.jpg", "Ann_Lee_2.jpg", True),
        ("Bo_1.jpg", "Bo_2.jpg", True),
        ("Ann_Lee_1.jpg", "Bo_1.jpg", False),
    ]


@pytest.mark.parametrize("point", ".,")
def test_bobs_scores(saved, point, tmp_path):
    text = public.BOB.replace(".", point)
    pairs, scores = read_scores(saved(text) if point == "." else write(tmp_path / "s", text))
    assert (pairs.same.tolist(), len(pairs.unscored)) == ([False, True, False, True], 1)
    assert pairs.unscored_genuine == 1
    assert scores.tolist() == [0.13, 0.87, -0.25, 1.125]


@pytest.mark.parametrize("folder", ["val/", "", "fairface/val/"])
def test_fairface(saved, folder):
    images = [f"{folder}{n}.jpg" for n in (1, 2, 3)]
    assert members(read_attributes(saved(public.FAIRFACE), images)) == {
        "3-9": [0, 2], "more than 70": [1], "Female": [1, 2], "Male": [0],
        "East Asian": [0, 2], "Latino_Hispanic": [1], "service_test": [1, 2],
    }  # fmt: skip


def test_celebas_attributes(saved):
    found = members(read_attributes(saved(public.CELEBA_ATTRIBUTES), CELEBA))
    assert found == {"5_o_Clock_Shadow": [1], "Male": [0, 2], "Young": [0, 1]}


@pytest.mark.parametrize("header", ["", "img label\n"])
def test_celebas_identities(saved, header, tmp_path):
    for name in ("000001.jpg", "000002.jpg"):
        write(tmp_path / "img_align_celeba" / name, "")
    assert read_identities(saved(header + public.CELEBA_PEOPLE)) == (
        tmp_path / "img_align_celeba",
        {"000001.jpg": "2880", "000002.jpg": "2937"},
        {"000003.jpg": "listed, but not in the folder"},
    )


def test_cfp(saved, tmp_path):
    for path in sorted(public.write_cfp(tmp_path).rglob("*.txt")):
        saved(path.read_text(), path)
    both, profile = read_pairs(tmp_path), read_pairs(tmp_path / "Protocol/Split/FP")
    assert list(zip(profile.first, profile.second, profile.same, profile.folds, strict=True)) == [
        ("001/frontal/02.jpg", "001/profile/01.jpg", True, 0),
        ("001/frontal/01.jpg", "002/profile/01.jpg", False, 0),
        ("003/frontal/01.jpg", "003/profile/01.jpg", True, 1),
        ("003/frontal/02.jpg", "001/profile/01.jpg", False, 1),
    ]
    assert (both.second[0], both.second[4:]) == ("001/frontal/02.jpg", profile.second)
    assert both.groups["FP"].tolist() == [False] * 4 + [True] * 4
    assert not profile.groups


@pytest.mark.parametrize("start", ["/", "", "{}/"])
def test_rfws_landmarks_keep_an_id_under_two_races_apart(saved, start, tmp_path):
    races = ["African", "Asian", "Caucasian", "Indian"]
    for number, race in enumerate(races):
        line = f"{start.format(race)}m.01/m.01_0001.jpg\t7" + f"\t{number}.5" * 10
        saved(line, f"txts/{race}/{race}_lmk.txt")
    points = read_landmarks(tmp_path, [f"{race}/m.01/m.01_0001.jpg" for race in races])
    assert points.mean(axis=(1, 2)).tolist() == [0.5, 1.5, 2.5, 3.5]


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_pairs, "a_1.jpg 1\na_2.jpg 1\nb_1.jpg 0\n", "line 3: a pair takes two lines"),
        (read_pairs, "a_1.jpg 1\nb_1.jpg 0\n", "line 2: .* different labels"),
        (read_pairs, "a_1.jpg 1\na_2.jpg\n", "line 2: expected image, label"),
        (read_scores, "NA 0.5\n1 0.9\n-1 0.2\n", "line 1: expected same, score"),
        (read_scores, "0.87 1\n0.13 -1\n", "line 1: 'same' must be"),
        (read_scores, "1 1\n0 0\n", "Add a header row"),
        (read_scores, "1 high\n-1 0.2\n", "line 1: 'score' must be"),
        (read_identities, "file,race\n1.jpg,3\n", "no header row with"),
        (read_identities, "1.jpg 1\n1.jpg 2\n", "line 2: 1.jpg is already on line 1"),
        (read_identities, "1.jpg 1\n", "`images`"),
        (lambda path: read_attributes(path, CELEBA), public.CELEBA_ATTRIBUTES[:-20], "promises 3"),
    ],
)
def test_a_damaged_or_unclear_file_names_its_cause(read, text, message, tmp_path):
    with pytest.raises(LfaceError, match=message):
        read(write(tmp_path / "file.txt", text))


def test_cfp_and_cplfw_are_evaluated_with_no_other_flag(lface, tmp_path):
    poses = ("frontal/01", "frontal/02", "profile/01")
    sets = {
        public.write_cfp(tmp_path / "cfp"): {
            f"Data/Images/00{p + 1}/{pose}.jpg": p for p in range(3) for pose in poses
        },
        write(tmp_path / "cplfw.txt", public.CPLFW): {
            f"{name}_{n}.jpg": p for p, name in enumerate(["Ann_Lee", "Bo"]) for n in (1, 2)
        },
    }
    for (pairs, people), counts in zip(sets.items(), [(4, 4), (2, 1)], strict=True):
        file = save_embeddings(tmp_path / "e.npz", list(people), np.eye(3)[list(people.values())])
        lface(
            "evaluate",
            f"--embeddings={file}",
            f"--pairs={pairs}",
            "--bootstrap=0",
            f"--output={tmp_path}/out",
        )
        figures = read_metrics(tmp_path / "out")
        assert (figures["genuine"], figures["impostor"], figures["eer"]) == (*counts, 0)


@pytest.mark.parametrize("cell", ["#DIV/0!", "#N/A", "#NAME?"])
@pytest.mark.parametrize("line", [1, 2])
def test_a_spreadsheets_error_is_no_comment(tmp_path, cell, line):
    rows = public.BOB.splitlines()
    rows[line - 1] = f"{cell} 0.5"
    with pytest.raises(LfaceError, match=f"line {line}: expected same, score"):
        read_scores(write(tmp_path / "scores", "\n".join(rows)))


def test_a_missing_fold_is_no_fold_of_its_own(tmp_path):
    with pytest.raises(LfaceError, match="line 3: the fold is missing"):
        read_pairs(write(tmp_path / "a.csv", "fold,p1,p2,label\n1,a/1,a/2,1\nNA,a/1,b/1,0\n"))


def test_a_list_from_macos_finds_its_accented_files(tmp_path):
    photo = write(tmp_path / "Jos\u00e9/1.jpg", "")
    found = read_identities(write(tmp_path / "a.csv", "path,person\nJose\u0301/1.jpg,J\n"))
    assert [(tmp_path / name).samefile(photo) for name in found.people] == [True]


def test_the_hidden_files_that_macos_leaves_beside_rfws_and_ijbs_lists_are_passed_over(tmp_path):
    write(tmp_path / "rfw/txts/Asian/Asian_pairs.txt", "a 1 2\na 1 b 1\n")
    write(tmp_path / "rfw/txts/Asian/Asian_lmk.txt", "a/a_0001.jpg 7" + " 9.5" * 10)
    write_ijb(tmp_path / "ijb", photos=False)
    for path in list(tmp_path.rglob("*.txt")):
        write(path.with_name(f"._{path.name}"), b"\0\5\26\7")
    assert read_pairs(tmp_path / "rfw").same.tolist() == [True, False]
    assert read_landmarks(tmp_path / "rfw", ["Asian/a/a_0001.jpg"]).mean() == 9.5
    assert read_ijb(tmp_path / "ijb").names[0] == "1.jpg"
