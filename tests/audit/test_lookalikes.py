"""The audit of groups that nobody labelled."""

import base64
import io
import re

import numpy as np
import pytest
from audits import lookalike_faces
from PIL import Image
from samples import read_metrics, read_rows, write

import lface_tf as lf
from lface_tf.cli import main

PEOPLE = np.arange(1200) // 2
INSIDE = PEOPLE < 66
PATHS = [f"p{person:03d}/{row}.png" for row, person in enumerate(PEOPLE)]
QUICK = {"fmr": 0.01, "bootstrap": 0}


def faces(crowding):
    """Embeddings and features. The people `INSIDE` look alike, and may be crowded together."""
    vectors, _, features = lookalike_faces(crowding)
    return vectors, features


@pytest.fixture(scope="module")
def found():
    vectors, features = faces(5)
    labels = {"odd": PEOPLE % 2 == 1, "most": PEOPLE < 500}
    return lf.audit(vectors, PEOPLE, labels, features=features, paths=PATHS, fmr=0.01, bootstrap=20)


def test_a_crowded_group_is_found_and_the_threshold_holds_it(found):
    own, vectors = found.lookalikes, faces(5)[0]
    group = own.groups[0]
    assert np.mean([path < "p066" for path in group.paths]) > 0.8
    assert group.over_target.low > 10 and group.over_target == pytest.approx(group.fmr / 0.01)
    assert own.fmr == pytest.approx(np.percentile([n.fmr for n in own.neighbourhoods], 95))
    for estimate in (own.fmr, own.over_target, own.threshold, own.fnmr):
        assert estimate.low < estimate < estimate.high
    assert own.median_over_target < 2

    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    assert own.fnmr == pytest.approx(np.mean(np.sum(units[::2] * units[1::2], 1) <= own.threshold))
    scores = (units[INSIDE] @ units[INSIDE].T)[PEOPLE[INSIDE, None] < PEOPLE[INSIDE]]
    assert np.mean(scores > own.threshold) < 0.03


def test_a_group_that_no_label_covers_is_pointed_out(found):
    group = found.lookalikes.groups[0]
    assert {own.label: own.covers for own in group.labels} == {"odd": False, "most": False}
    assert "No label covers it" in found._repr_html_()
    vectors, features = faces(5)
    labelled = lf.audit(vectors, PEOPLE, {"inside": INSIDE}, features=features, **QUICK)
    assert [(own.label, own.covers) for own in labelled.lookalikes.groups[0].labels] == [
        ("inside", True)
    ]


def test_the_order_of_the_rows_and_copies_change_nothing_that_is_found(found):
    vectors, features = faces(5)
    rows = np.random.default_rng(0).permutation(1200)
    again = lf.audit(vectors[rows], PEOPLE[rows], features=features[rows], **QUICK)
    assert again.lookalikes.fmr == found.lookalikes.fmr
    assert INSIDE[rows][[int(row) for row in again.lookalikes.groups[0].paths]].mean() > 0.8
    rows = np.append(rows, rows[:300])
    copied = lf.audit(vectors[rows], PEOPLE[rows], features=features[rows], **QUICK)
    assert copied.lookalikes.photos == 1200


@pytest.mark.parametrize(("crowding", "verdict"), [(0, "meets"), (5, "fails")])
@pytest.mark.slow
def test_without_attributes_a_limit_on_groups_judges_the_lookalikes(crowding, verdict):
    vectors, features = faces(crowding)
    result = lf.audit(vectors, PEOPLE, features=features, max_group_fmr=0.06, **QUICK)
    assert result.verdict == verdict
    assert bool(result.lookalikes.groups) == bool(crowding)
    check = result.requirement.checks[1]
    assert (check.group, check.value) == ("lookalikes", result.lookalikes.fmr)
    if verdict == "fails":
        advised = {"threshold": result.requirement.meeting_range.low, **QUICK}
        there = lf.audit(vectors, PEOPLE, features=features, **advised)
        assert 0.04 < there.by_group[0]["fmr"] <= 0.07


def test_embeddings_that_show_no_appearance_leave_it_unknown_and_undecided():
    result = lf.audit(faces(0)[0], PEOPLE, max_group_fmr=0.5, **QUICK)
    assert result.verdict == "undecided"
    assert result.to_dict()["lookalikes"]["fmr"] is None
    assert "no features" in result.to_dict()["reasons"]["lookalikes.fmr"]
    assert "no features" in result.summary().partition("Verdict")[2]


@pytest.mark.slow
def test_the_page_holds_faces_only_when_asked(tmp_path, refused):
    vectors, features = faces(5)
    np.savez(tmp_path / "e.npz", paths=PATHS, embeddings=vectors, features=features)
    for path, inside in zip(PATHS, INSIDE, strict=True):
        Image.new("RGB", (4, 4), "red" if inside else "blue").save(write(tmp_path / "p" / path, ""))
    output = tmp_path / "audit"
    flags = ["evaluate", f"--embeddings={tmp_path}/e.npz", "--fmr=.01", "--bootstrap=0"]
    flags.append(f"--output={output}")
    assert "--images" in refused(*flags, "--show_faces")

    assert main([*flags, "--show_faces", f"--images={tmp_path}/p"]) == 0
    sheet, *_ = re.findall(r'image/jpeg;base64,([^"]+)', (output / "report.html").read_text())
    red, _, blue = np.mean(Image.open(io.BytesIO(base64.b64decode(sheet))), axis=(0, 1))
    assert red > 3 * blue

    assert "personal data" in (output / "report.html").read_text()
    rows = [row for row in read_rows(output / "found_groups.csv") if row["group"] == "1"]
    assert main(flags) == 0
    assert not re.search("data:image|personal data", (output / "report.html").read_text())
    assert not (output / "found_groups.csv").exists()
    group = read_metrics(output)["lookalikes"]["groups"][0]
    assert len(rows) == group["photos"]
    assert len({row["path"][:4] for row in rows}) == group["people"]
    assert group["fmr_interval"][0] < group["fmr"] < group["fmr_interval"][1]


@pytest.mark.parametrize("limit", [{"max_group_fmr": 0.06}, {"max_group_ratio": 2}])
def test_a_limit_for_every_group_covers_a_found_group_beside_the_labels(limit):
    vectors, features = faces(5)
    result = lf.audit(vectors, PEOPLE, {"odd": PEOPLE % 2}, features=features, **limit, **QUICK)
    verdicts = {row["group"]: row["verdict"] for row in result.by_group}
    assert (result.verdict, verdicts["found group 1"]) == ("fails", "fails")
    assert verdicts["odd"] != "fails" and result.worst_group["fmr"] == "found group 1"


def test_a_list_gives_no_rate_of_pairs_that_it_does_not_hold(tmp_path):
    vectors, features = faces(5)
    np.savez(tmp_path / "e.npz", paths=PATHS, embeddings=vectors, features=features)
    rows = [
        f"{PATHS[n]},{PATHS[n + 1]},1\n{PATHS[n]},{PATHS[n + 600]},0\n" for n in range(0, 400, 2)
    ]
    pairs = write(tmp_path / "pairs.csv", "path_a,path_b,same\n" + "".join(rows))
    result = lf.evaluate(
        embeddings=tmp_path / "e.npz", pairs=pairs, threshold=0.7, max_group_fmr=0.06, bootstrap=0,
        output=tmp_path / "audit",
    )  # fmt: skip
    assert (result.impostor, result.false_matches, result.by_group) == (200, 0, [])
    assert result.verdict == "undecided" and "audit all pairs" in " ".join(repr(result).split())
