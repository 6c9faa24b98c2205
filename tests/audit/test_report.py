"""The page and the terminal say nothing that metrics.json does not bear out."""

import html
import math
import re
import shlex

import numpy as np
import pandas as pd
import pytest
from audits import crowd, lookalike_faces, save_missing
from samples import read_metrics, save_embeddings, synthetic_faces, write

import lface_tf as lf
from lface_tf.audit.page import prose, short_labels
from lface_tf.audit.report import next_step
from lface_tf.cli import main
from lface_tf.text import one_in, percent, round_percent

VECTORS, PEOPLE, GROUPS = crowd()
QUICK = {"fmr": 0.05, "bootstrap": 0}


def words(page):
    """The text of a page, without the ticks of its plot."""
    page = re.sub(r'</?(bdi|code)\b[^>]*>|<text class="tick.*?</text>', "", page)
    return " ".join(html.unescape(re.sub(r"(?s)<style.*?</style>|<[^>]+>", " ", page)).split())


def unfolded(result):
    return words(result._repr_html_().partition("<details")[0])


def said(result):
    return " ".join(repr(result).split())


def numbers(tree):
    if isinstance(tree, dict | list):
        for part in tree.values() if isinstance(tree, dict) else tree:
            yield from numbers(part)
    elif isinstance(tree, float | int):
        yield tree


def random_audit(seed, folder):
    """It may have missed faces, copies, small groups, look-alikes, a calibration and limits."""
    generator = np.random.default_rng(seed)

    def maybe(**options):
        return {name: own for name, own in options.items() if generator.random() < 0.5}

    if seed % 6 == 5:
        vectors, people, features = lookalike_faces(5, seed)
    else:
        count, images = generator.choice([6, 30, 70]), generator.integers(2, 6)
        vectors, people, _ = crowd(count, images, noise=generator.uniform(0.4, 1.2), seed=seed)
        features = None
    vectors[1], paths = vectors[0], [f"p{own:03d}/{row}.jpg" for row, own in enumerate(people)]
    faces = save_missing(folder / "e.npz", paths, vectors, paths[3 : 3 + seed % 3 * 4 : 2])
    if features is not None:
        np.savez(faces, paths=paths, embeddings=vectors, features=features)
    members = generator.random((people.max() + 1, 3)) < [0.5, 0.3, 0.05]
    rows = "".join(f"p{n:03d},{a:d},{b:d},{c:d}\n" for n, (a, b, c) in enumerate(members.tolist()))
    cohort = crowd(50, size=vectors.shape[1], seed=99)[:2]
    lf.Calibration.fit(*cohort, fmr=0.02, method="offset").save(folder / "c.npz")
    options = maybe(fmr=0.03, threshold=0.45, calibration=folder / "c.npz", max_group_fmr=0.06)
    options |= maybe(max_fnmr=0.2, max_group_fnmr=0.3)
    if seed % 4:
        options |= {"attributes": write(folder / "a.csv", f"person,a,b,c\n{rows}p999,1,1,1")}
        options |= maybe(max_group_ratio=1.5)
    return lf.evaluate(embeddings=faces, bootstrap=20, output=folder / "out", **options)


@pytest.mark.parametrize("seed", range(18))
def test_each_printed_rate_is_stored_and_has_one_value_within_its_interval(seed, tmp_path):
    result, stored = random_audit(seed, tmp_path), read_metrics(tmp_path / "out")
    rows = {row["group"]: row for row in stored["by_group"]}
    rows[None] = {rate: stored[rate] for rate in ("fmr", "fnmr")}
    for rate in ("fmr", "fnmr"):
        rows[None][f"{rate}_low"], rows[None][f"{rate}_high"] = stored["intervals"][rate]

    # What is not folded away has no rate but those at the one threshold, and the limits.
    limits = [own for own in result.settings.limits if own]
    at_threshold = [*numbers([*rows.values()]), *limits, stored["target_fmr"]]
    page = words(result._repr_html_().partition("<summary>Terms")[0])
    for text, known in ((unfolded(result) + said(result), at_threshold), (page, numbers(stored))):
        forms = {
            form(own) for own in known for form in (percent, round_percent, one_in) if own >= 0
        }
        printed = re.findall(r"[\d.]+%(?! interval)|\b1 in [\d,.]*\d", text)
        assert printed and set(printed) <= forms
        assert not re.search(r"\bnan\b|\d\.%|\de[-+]\d", text)

    def has(name, rate, value, interval):
        own = [rows[name][rate + end] for end in ("", "_low", "_high")]
        assert own[0] == value and (value is None or own[1:] == list(interval))

    at = next(own for own in stored["thresholds"] if own["threshold"] == stored["threshold"])
    assert (at["fmr"], at["fnmr"]) == (stored["fmr"], stored["fnmr"])
    for check in stored.get("requirement", {}).get("checks", []):
        if check["rate"] in ("fmr", "fnmr"):
            has(check["group"], check["rate"], check["value"], check["interval"])
    for rate in ("fmr", "fnmr"):
        for name, group in stored["groups"].items():
            has(name, rate, group[rate], result.interval("groups", name, rate))
        for number, group in enumerate(stored["lookalikes"]["groups"], 1):
            has(f"found group {number}", rate, group[rate], group[f"{rate}_interval"])
    if "lookalikes" in rows:
        has("lookalikes", "fmr", result.lookalikes.fmr, result.lookalikes.fmr.interval)

    def check_intervals(intervals, values):
        for key, own in intervals.items():
            if isinstance(own, dict):
                check_intervals(own, values[key])
            elif own:
                assert own[0] <= values[key] <= (math.inf if own[1] is None else own[1]), key

    check_intervals(stored["intervals"], stored)
    for row in rows.values():
        for rate in (rate for rate in ("fmr", "fnmr") if row[rate] is not None):
            assert row[f"{rate}_low"] <= row[rate] <= row[f"{rate}_high"]


def test_26_groups_with_limits_fit_900_words_and_25_lines(tmp_path, capfd):
    vectors, people, features = lookalike_faces(5)
    paths = [f"p{own:03d}/{row}.jpg" for row, own in enumerate(people)]
    vectors[1] = vectors[0]
    np.savez(tmp_path / "e.npz", paths=paths, embeddings=vectors, features=features)
    members = np.random.default_rng(0).random((590, 26)) < np.geomspace(0.01, 0.6, 26)
    table = pd.DataFrame(members, columns=[f"Group number {n}" for n in range(26)]).astype(int)
    table.assign(person=[f"p{n:03d}" for n in range(590)]).to_csv(tmp_path / "a.csv", index=False)
    flags = [f"--embeddings={tmp_path}/e.npz", f"--attributes={tmp_path}/a.csv", "--bootstrap=0"]
    flags += ["--max_group_fmr=.002", "--max_group_fnmr=.1", "--max_group_ratio=2"]
    assert main(["evaluate", *flags, f"--output={tmp_path}/o"]) == 3
    assert len("".join(capfd.readouterr()).splitlines()) <= 25
    page = (tmp_path / "o/report.html").read_text()
    assert len(words(page.partition("<details")[0]).split()) <= 900
    assert all(f">{name}<" in page.partition("<details")[0] for name in table)


@pytest.fixture(scope="module")
def result():
    """The last group is the most falsely matched by far, and is of four people."""
    vectors = VECTORS + 6 * np.eye(16)[1] * (PEOPLE >= 56)[:, None]
    groups = GROUPS | {"alone": PEOPLE == 0, "tiny": PEOPLE >= 56}
    return lf.audit(vectors, PEOPLE, groups, fmr=0.05, bootstrap=20)


def test_a_group_that_is_too_small_never_leads_and_is_never_hidden(result):
    frame = pd.DataFrame(result.by_group).set_index("group")
    assert frame.index[0] == "tiny" and not frame.fmr_enough_data["tiny"]
    assert result.worst_group["fmr"] == "crowded"
    for text in (said(result), unfolded(result)):
        assert f"“crowded”, {one_in(frame.fmr['crowded'])}, against {one_in(result.fmr)}" in text
        assert "Higher, on too little data: “tiny”" in text


def test_nothing_is_advised_from_a_group_of_two_or_from_five_people():
    vectors = VECTORS + 20 * np.eye(16)[1] * (PEOPLE >= 58)[:, None]
    two = lf.audit(vectors, PEOPLE, {"two": PEOPLE >= 58}, max_group_fmr=0.1, **QUICK)
    assert two.verdict != "meets" and two.requirement.meeting_range is None
    five = lf.audit(*crowd(5, noise=0.4), fmr=0.1, bootstrap=20)
    assert "too little data to advise from" in said(five)
    assert five.worst_group == {"fmr": None, "fnmr": None}
    assert not re.search("Gini|other thresholds", five._repr_html_())


def test_a_rate_of_zero_has_the_verdicts_bound():
    vectors, people, groups = crowd(noise=0.4, size=64)
    vectors[people < 30] += np.random.default_rng(1).normal(0, 1.5, (120, 64))
    result = lf.audit(vectors, people, groups, fmr=0.05, bootstrap=20)
    sparse, bound = result.groups["sparse"], 1 - 0.025 ** (1 / 30)
    assert (sparse.fnmr, sparse.fnmr.high) == (0, pytest.approx(bound))
    assert sparse.fnmr_ratio.high == pytest.approx(bound / result.fnmr)
    assert f"0% (0% to {percent(bound)})" in unfolded(result)


@pytest.mark.parametrize(
    ("vectors", "people", "caution"),
    [
        (VECTORS[2:5], PEOPLE[2:5], "With only 1 person with two photos"),
        (np.ones((240, 8)), PEOPLE, "Every pair has the same score"),
        (np.random.default_rng(0).normal(size=(240, 8)), PEOPLE, "no better than chance"),
    ],
)
def test_figures_that_mean_nothing_draw_a_caution_and_no_advice(vectors, people, caution):
    result = lf.audit(vectors, people, **QUICK)
    assert caution in said(result) and caution in unfolded(result)
    assert "other thresholds" not in result._repr_html_()


@pytest.mark.parametrize(
    ("limits", "advised"),
    [
        ({"max_group_fmr": 0.08, "max_fnmr": 0.8}, "--threshold="),
        ({"max_group_fmr": 0.01, "max_fnmr": 0.01}, "lface calibrate"),
        ({"fmr": 0.2}, "lface calibrate"),
        ({"fmr": 0.02}, "--max_group_fmr=0.04"),
    ],
)
def test_the_next_step_runs_for_an_input_outside_the_folder(tmp_path, monkeypatch, limits, advised):
    faces = save_embeddings(tmp_path / "my faces.npz", *synthetic_faces(60))
    rows = "".join(f"p{n:03d},{'ab'[n // 30]}\n" for n in range(60))
    kinds = write(tmp_path / "a.csv", f"person,kind\n{rows}")
    monkeypatch.chdir(write(tmp_path / "work/empty", "").parent)
    result = lf.evaluate(embeddings=faces, attributes=kinds, **QUICK | limits)
    command = next_step(result).command
    assert advised in command and command in unfolded(result) and command in repr(result)
    assert main(shlex.split(command)[1:]) in (0, 3, 4)


def test_with_no_labels_it_says_what_cannot_be_known():
    result = lf.audit(VECTORS, PEOPLE, **QUICK)
    for text in (said(result), unfolded(result)):
        assert "any demographic group fares" in text and "how look-alikes fare" in text


def test_a_name_with_backticks_is_not_taken_for_a_flag(tmp_path):
    faces = save_embeddings(tmp_path / "e.npz", *synthetic_faces(60))
    kinds = write(tmp_path / "a.csv", "person,`fmr`\np000,1\np001,1\n")
    flags = f"--embeddings={faces}", f"--attributes={kinds}", f"--output={tmp_path}/o"
    main(["evaluate", *flags, "--bootstrap=0", "--max_group_fmr=.1"])
    assert "“--fmr”" not in words((tmp_path / "o/report.html").read_text())
    assert prose("“<`fmr`>” needs `fmr=1`") == (
        "“<bdi>&lt;`fmr`&gt;</bdi>” needs <code>--fmr=1</code>"
    )
    assert lf.LfaceError("“`fmr`” has no `groups`.").settings == ["groups"]


def test_long_names_stay_distinct_in_a_plot():
    for names in (["a" * 50 + end for end in "12"], [f"{'a' * 30}{n}{'b' * 30}" for n in "12"]):
        assert len(set(short_labels(names))) == 2


def test_missed_faces_are_shown_by_group_and_identification_is_shown(tmp_path):
    paths, vectors = synthetic_faces(60)
    rows = "".join(f"p{n:03d},{'ab'[n // 30]}\n" for n in range(60))
    result = lf.evaluate(
        embeddings=save_missing(tmp_path / "e.npz", paths, vectors, paths[123::10]),
        attributes=write(tmp_path / "a.csv", f"person,kind\n{rows}"),
        enrolled=write(tmp_path / "g.txt", "\n".join(paths[::8])),
        fpir=0.1, output=tmp_path / "out", **QUICK,
    )  # fmt: skip
    page = words(result._repr_html_())
    assert "12 of the 120 photos of “b”" in page and "with 30 people enrolled" in page
