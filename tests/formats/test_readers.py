"""Pairs, attributes, scores, subsets, landmarks, embeddings and .bin files."""

import csv
import io
import pickle

import numpy as np
import pytest
from samples import save_embeddings, write

from lface_tf.errors import LfaceError
from lface_tf.formats.archives import read_bin
from lface_tf.formats.attributes import read_attributes
from lface_tf.formats.embeddings import read_embeddings
from lface_tf.formats.folders import PathIndex
from lface_tf.formats.image_lists import read_landmarks, select_subset
from lface_tf.formats.protocols import read_pairs, read_scores
from lface_tf.formats.tables import csv_text

IMAGES = [
    "Ann_Lee/Ann_Lee_0001.jpg",
    "Ann_Lee/Ann_Lee_0002.jpg",
    "Bo/Bo_0001.jpg",
    "Cy/Cy_0001.jpg",
]
A1, A2, B1, C1 = IMAGES


@pytest.fixture
def file(tmp_path):
    return lambda text: write(tmp_path / "file.txt", text)


def members(attributes):
    return {name: np.flatnonzero(mask).tolist() for name, mask in attributes.groups.items()}


@pytest.mark.parametrize(
    "text",
    [
        "1\nAnn_Lee\t1\t2\nAnn_Lee\t1\tBo\t1\n",
        "\ufeff1\t1\t\t\r\nAnn Lee\t1\t2\t\r\n\t\t\t\r\nAnn Lee\t1\tBo\t1",
        "Ann_Lee 1 2\nAnn_Lee  1 Bo 1\n",
        "My pairs\n1;1;;\nAnn_Lee;1;2;\nAnn_Lee;1;Bo;1\n",
        f"path_a,path_b,same\n{A1},{A2},1\n{A1},{B1},0\n",
        f"Title\n\nSame;Path A;PATH_B\nTRUE;{A1};./{A2}\n;;\nno;{A1};Bo\\Bo_0001.jpg\n",
        f"1 {A1} {A2}\n0 {A1} {B1}\n",
        f"img1 img2 label\r\n{A1} {A2} 1\r\n\r\n{A1}  {B1} -1",
        f"2\n{A1},{A2},TRUE\n{A1},{B1},FALSE\n",
        f"path_a\tpath_b\n{A1}\t{A2}\n{A1}\t{B1}\n",
        f"fold,p1,p2,label,id1,id2,att1,att2\n1,{A1},{A2},1,0,0,x,x\n2,{A1},{B1},0,0,1,x,y\n",
    ],
)
def test_pairs_read_the_same_however_they_were_saved(file, text):
    pairs = read_pairs(file(text))
    assert (pairs.first, pairs.second, pairs.same.tolist()) == ([A1, A1], [A2, B1], [True, False])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1\nAnn\t1\t2\nAnn\tone\tBo\t1\n", "line 3: expected"),
        ("Ann\t1\nAnn\t1\t2\n", "line 1: expected"),
        ("10\t300\nAnn\t1\t2\n", "promises 6,000 pairs"),
        ("", "no pairs"),
        ("1 a.jpg b.jpg\n2 a.jpg c.jpg\n", "line 2: expected two images and 1 or 0"),
        ("a.jpg b.jpg\n", "line 1: expected two images and 1 or 0"),
        ("1 11065 1\n1 11066 0\n", "as IJB does.*`benchmarks`"),
        ("path_a,path_b,same\na,b,maybe\n", "line 2: 'same' must be"),
        ("path_a,path_b,same\n\na,b\n", "line 3: expected 3 fields"),
        ("path_a,path_b,same\na,,1\n", "line 2: 'path_b' is empty"),
        ("path_a,path_b\na,b\n", "needs a column 'same'"),
    ],
)
def test_malformed_pairs_name_their_line(file, text, message):
    with pytest.raises(LfaceError, match=message):
        read_pairs(file(text))


def test_rfw_gives_a_group_and_ten_folds_for_each_race(tmp_path):
    for race in ("African", "Asian"):
        write(tmp_path / f"txts/{race}/{race}_pairs.txt", "m.01\t1\t2\nm.01\t1\tm.02\t3\n" * 10)
    pairs = read_pairs(tmp_path)
    assert pairs.second[-1] == "Asian/m.02/m.02_0003.jpg"
    assert {name: mask.sum() for name, mask in pairs.groups.items()} == {"African": 20, "Asian": 20}
    assert pairs.folds.tolist() == np.tile(np.repeat(range(10), 2), 2).tolist()


@pytest.mark.parametrize(
    "text",
    [
        "score,same,group\n1.125,1,a\n-0.25,0,a\n",
        "score,same,group\n1.125E+00,1E+00,a\n-2.5E-01,0.00E+00,a\n",
        "sep=;\nScore;Same;Group\n1,125;yes;a\n-0,25;No;A\n",
        '"score", "same", "group",\n"1,125", 1.0, a,\nscore,same,group,\n"-0,25", 0.0, a,\n',
    ],
)
def test_scores_read_the_same_however_they_were_saved(file, text):
    pairs, scores = read_scores(file(text))
    assert (scores.tolist(), pairs.same.tolist()) == ([1.125, -0.25], [True, False])
    assert pairs.groups["a"].all()


@pytest.mark.parametrize("row", ["nan;1", "inf;1", ";1", "1,234;1", "1_0;1", "0;5;1"])
def test_a_bad_score_names_its_line(file, row):
    with pytest.raises(LfaceError, match=r"file\.txt, line 3"):
        read_scores(file(f"score;same\n0.5;0\n{row}\n"))


@pytest.mark.parametrize(
    "text",
    [
        "# LFW\n#\tperson\timagenum\tMale\nAnn Lee\t1\t-1.2\nAnn Lee\t2\t-.1\nBo\t1\t0.4\n",
        f"path,Male\n{A1},0\n{A2},0\n{B1},1\nother/x.jpg,1\n",
        f"PATH;Male\nlfw/{A1};-1\n{A2.upper()};-1\nBo_0001.png;+1\n",
        "Person\tMale\nann lee\tNo\nBo\tYES\n",
        "person;Male\nAnn_Lee;-0,5\nBo;2,5\n",
        "person,Male\nAnn_Lee,\nBo,TRUE\n",
        "person,Male\nAnn\xa0Lee,0\nBo,1\nDi,1\nTotal,2\n",
    ],
)
def test_attributes_read_the_same_however_they_were_saved(file, text):
    attributes = read_attributes(file(text), IMAGES)
    assert members(attributes) == {"Male": [2]}
    assert attributes.described.tolist() == [True, True, True, False]


def test_categories_become_groups(file):
    path = file(
        "person,race,sex,hair,band\nAnn_Lee,Black,F,Black,1\nBo,asian,M,Red,2\nCy,Asian.,F,,2\n"
    )
    assert members(read_attributes(path, IMAGES)) == {
        "asian": [2, 3], "race=Black": [0, 1], "F": [0, 1, 3], "M": [2],
        "hair=Black": [0, 1], "Red": [2], "band=1": [0, 1], "band=2": [2, 3],
    }  # fmt: skip
    assert list(read_attributes(path, IMAGES, ["RACE"]).groups) == ["asian", "Black"]
    with pytest.raises(LfaceError, match="no column 'age'"):
        read_attributes(path, IMAGES, ["age"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,Male\nx/y.jpg,1\n", "line 2: no row matches an image"),
        (f"path,Male\n{A1},1\n{A1},0\n", "line 3: .* already on line 2"),
        ("person,Male\nAnn_Lee,yes\nBo,no\nCy,yse\n", "line 4: 'Male' must be yes, no"),
        ("person,Male\nAnn_Lee,1\nBo,0\nCy,inf\n", "line 4: 'Male' must be a finite"),
        ("person,Male\nAnn_Lee,0.1\nBo,0.9\n", "unclear who is in the group"),
        ("person,Male\nAnn_Lee,(0.1)\nBo,0.9-\n", "line 2: 'Male' must be a finite"),
        ("person,Male,male\nBo,1,0\n", "appears twice"),
        ("name,Male\nBo,1\n", "no header row"),
    ],
)
def test_bad_attributes_name_their_cause(file, text, message):
    with pytest.raises(LfaceError, match=message):
        read_attributes(file(text), IMAGES)


def test_a_path_never_matches_by_guess():
    index = PathIndex(["Asian/m.1/a.jpg", "Indian/m.1/a.jpg"])
    assert index.find("data\\indian\\m.1\\A.JPG") == 1
    assert index.find("African/m.1/a.jpg") is None
    with pytest.raises(LfaceError, match="could be any of"):
        index.find("m.1/a.jpg")


@pytest.mark.parametrize(
    "text", [f"{B1}\r\n\r\n./{A1}", "2\nAnn_Lee\t1\nBo\t1\n", f"path,note\n{A1},x\n{B1},y\n"]
)
def test_subsets(file, text):
    assert select_subset(file(text), IMAGES) == [0, 2]


@pytest.mark.parametrize("text", [f"{A1}\n{A1}\n", f"{A1}\nnobody/x.jpg\n", "1\nBo\t2\n"])
def test_a_repeated_or_absent_subset_entry_names_its_line(file, text):
    with pytest.raises(LfaceError, match="line 2"):
        select_subset(file(text), IMAGES)


@pytest.mark.parametrize(("separator", "label"), [("\t", []), (" ", []), (",", []), ("\t", ["7"])])
def test_landmarks(file, separator, label):
    line = separator.join(["Ann Lee/Ann_Lee_0002.jpg", *label, *(f"{n}.5" for n in range(10))])
    points = read_landmarks(file(f"path x1 y1\n{line}\n"), IMAGES)
    assert points[1].ravel().tolist() == [n + 0.5 for n in range(10)]
    assert np.isnan(points[[0, 2, 3]]).all()
    with pytest.raises(LfaceError, match="line 2"):
        read_landmarks(file(f"{line}\n{B1} 1 2 3\n"), IMAGES)


def test_ijbs_score_is_not_taken_for_a_coordinate(file):
    points = [[40.5 + row + 5 * n for n in range(10)] for row in range(2)]
    lines = [f"{row + 1}.jpg {' '.join(map(str, own))} 0.99\n" for row, own in enumerate(points)]
    total = f"Total{' 99' * 10} 1.98"
    read = read_landmarks(file("".join([*lines, total])), ["1.jpg", "2.jpg"])
    assert read.reshape(2, 10).tolist() == points
    with pytest.raises(LfaceError, match="like IJB's score"):
        read_landmarks(file(lines[0].replace(" 40.5", "")), ["1.jpg"])


@pytest.mark.parametrize(
    ("paths", "vectors", "message"),
    [
        ([A1, B1], [[1, 0], [np.nan, 1]], "row 1: the embedding of Bo/.* NaN"),
        ([A1, B1], [[0, 0], [0, 1]], "row 0: .* all zeros"),
        ([A1, f"./{A1}"], [[1, 0], [0, 1]], "row 1: .* duplicate of row 0"),
        ([A1], [[1, 0], [0, 1]], "one row of numbers for each"),
        (np.array([A1], object), [[1, 0]], "not a readable array"),
    ],
)
def test_bad_embeddings_name_their_row(tmp_path, paths, vectors, message):
    with pytest.raises(LfaceError, match=message):
        read_embeddings(save_embeddings(tmp_path / "e.npz", paths, vectors))


@pytest.mark.parametrize("protocol", [0, 1, 2, 4, 5])
@pytest.mark.parametrize("wrap", [bytes, lambda data: np.frombuffer(data, "u1").reshape(-1, 1)])
@pytest.mark.parametrize("flags", [[True], np.array([True]), [np.True_]])
def test_bin_files_of_python_3(file, protocol, wrap, flags):
    content = pickle.dumps(([wrap(b"\xff\x00a"), wrap(b"b")], flags), protocol)
    images, same = read_bin(file(content))
    assert (images, same.tolist()) == ([b"\xff\x00a", b"b"], [True])


def test_a_bin_file_of_python_2(file):
    images, same = read_bin(file(b"\x80\x02](U\x02\xff\xd8U\x01be]\x89a\x86."))
    assert (images, same.tolist()) == ([b"\xff\xd8", b"b"], [False])


def test_a_bin_file_with_anything_else_is_refused_unrun(file, tmp_path):
    class Opens:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    objects = np.array([b"a", b"b"], object)
    for content in (([Opens(), b"a"], [1]), (objects, [1]), ([1, 2], [1]), ([b"a", b"b"], ["x"])):
        with pytest.raises(LfaceError, match="images and flags alone"):
            read_bin(file(pickle.dumps(content)))
    assert not (tmp_path / "ran").exists()


def test_a_bin_file_of_python_2_under_protocol_0(file):
    images, same = read_bin(file(b"((lp0\nS'\\xff\\xd8'\np1\nag1\na(lp2\nI01\natp3\n."))
    assert (images, same.tolist()) == ([b"\xff\xd8"] * 2, [True])


def test_a_bin_file_that_repeats_one_image_is_not_multiplied(file):
    image = bytes(100_000)
    images, _ = read_bin(file(pickle.dumps(([image] * 20, [True] * 10), 2)))
    assert len({*map(id, images)}) == 1
    with pytest.raises(LfaceError, match="repeats its images"):
        read_bin(file(pickle.dumps(([image] * 2000, [True] * 1000), 2)))


@pytest.mark.parametrize("mark", ["", "NA", "N/A", "n.a.", "#N/A", "?", "nan", "NULL", "<NA>", "-"])
def test_a_missing_value_is_counted_and_is_no_group(file, mark):
    rows = ["Ann_Lee,Asian,yes,1,-0.5", f"Bo{f',{mark}' * 4}", "Cy,Black,no,2,0.5"]
    found = read_attributes(file("\n".join(["person,race,old,band,smile", *rows])), IMAGES)
    assert members(found) == {
        "Asian": [0, 1], "Black": [3], "old": [0, 1], "band=1": [0, 1], "band=2": [3], "smile": [3]
    }  # fmt: skip
    missing = {name: np.flatnonzero(mask).tolist() for name, mask in found.missing.items()}
    assert missing == {name: [2] for name in ("race", "old", "band", "smile")}


def test_attributes_by_person_follow_the_people_that_are_given(file):
    found = read_attributes(
        file("person,Male\nann,0\nbo,1\n"), ["ann/a/1", "bo/a/1"], people=["ann", "bo"]
    )
    assert members(found) == {"Male": [1]}


def test_a_people_file_that_promises_billions_is_refused_at_once(file):
    with pytest.raises(LfaceError, match="10,000 or more missing"):
        select_subset(file("Bo\t999999999999\n"), IMAGES)


def test_a_carriage_return_in_a_name_stays_in_its_cell():
    rows = [["cr\r=1+1", "x"], ["\r=1", "y"]]
    read = csv.reader(io.StringIO(csv_text(rows), newline=""))
    assert list(read) == [["cr\r=1+1", "x"], ["'\r=1", "y"]]
