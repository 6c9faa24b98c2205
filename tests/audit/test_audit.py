"""`lf.audit`: arrays in, the command's figures out."""

import math
import pickle
import re
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from audits import crowd
from hypothesis import given
from hypothesis import strategies as st
from properties import examples
from samples import python, read_metrics, save_embeddings, synthetic_faces, write

import lface_tf as lf
from lface_tf.metrics import intervals

VECTORS, PEOPLE, GROUPS = crowd()
QUICK = {"fmr": 0.05, "bootstrap": 0}


def without_commands(page):
    return re.sub("<code.*?</code>", "", page.partition("<footer")[0])


def test_it_gives_and_saves_exactly_what_the_command_does(lface, tmp_path, monkeypatch):
    monkeypatch.setattr(intervals, "KEPT", 300)  # So that the replicates are of thinned pairs.
    paths, vectors = synthetic_faces(60)
    table = pd.DataFrame({"path": paths, "person": [path[:4] for path in paths]})
    table["kind"] = np.where(PEOPLE % 7, np.where(PEOPLE < 30, "crowded", "sparse"), None)
    table["hat"] = np.arange(240) % 3 > 0
    table.drop(columns="person").to_csv(tmp_path / "a.csv", index=False)
    lf.Calibration.fit(*crowd(80)[:2], fmr=0.05, method="offset").save(tmp_path / "c.npz")
    options = {"fmr": 0.05, "fpir": 0.2, "bootstrap": 20, "max_fnmr": 0.9, "name": "mine"}
    options["calibration"] = tmp_path / "c.npz"
    lface(
        "evaluate",
        f"--embeddings={save_embeddings(tmp_path / 'e.npz', paths, vectors)}",
        f"--attributes={tmp_path}/a.csv",
        f"--enrolled={write(tmp_path / 'g.txt', chr(10).join(paths[::8]))}",
        f"--output={tmp_path}/command",
        *(f"--{name}={value}" for name, value in options.items()),
    )
    table["vector"], table["enrolled"] = list(vectors), np.arange(240) % 8 == 0
    table = table.sample(frac=1, random_state=0)
    arrays = table.vector, table.person, table[["kind", "hat"]]
    result = lf.audit(*arrays, enrolled=table.enrolled, paths=table.path, **options)
    expected = read_metrics(tmp_path / "command")
    assert result.to_dict() | {"provenance": 0} == expected | {"provenance": 0}
    assert result.save(tmp_path / "saved") == tmp_path / "saved/report.html"
    assert read_metrics(tmp_path / "saved") == result.to_dict()
    for name in ("report.html", "people.csv"):
        saved, written = ((tmp_path / own / name).read_text() for own in ("saved", "command"))
        assert without_commands(saved) == without_commands(written)
    assert result._repr_html_() == (tmp_path / "saved/report.html").read_text()

    bare = lf.audit(*arrays, enrolled=table.enrolled, **options)
    of_paths = dict.fromkeys(("pairs_digest", "provenance"))
    assert bare.to_dict() | of_paths == expected | of_paths
    both = lf.compare({"bare": bare, "named": tmp_path / "command"}, output=tmp_path / "c")
    assert both.entries["bare"] == both.entries["named"]

    assert (result.eer, result.verdict) == (expected["eer"], "meets")
    assert result.groups["hat"].fmr == expected["groups"]["hat"]["fmr"]
    assert result.safe.groups["sparse"].fnmr == expected["safe"]["groups"]["sparse"]["fnmr"]
    assert result.individuals.worst_tenth == expected["individuals"]["worst_tenth"]
    search = expected["identification"]["groups"]["crowded"]
    assert result.identification.groups["crowded"].fpir == search["fpir"]
    assert list(result.interval("safe", "fnmr")) == expected["intervals"]["safe"]["fnmr"]
    assert result.interval("safe", "fnmr") == (result.safe.fnmr.low, result.safe.fnmr.high)
    assert pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()
    assert math.isnan(result.accuracy) and "Verdict: meets" in repr(result)
    with pytest.raises(lf.LfaceError, match="no figure"):
        result.interval("groups", "nobody", "fmr")


def test_the_uncalibrated_figures_are_those_of_a_plain_audit():
    vectors, people, _ = crowd(120)
    vectors[people < 30, 1] += 4
    groups = {"crowded": people < 30, "sparse": people >= 30}
    held = people % 2 == 0
    calibration = lf.Calibration.fit(vectors[~held], people[~held], fmr=0.05, method="local")
    plain, result = (
        lf.audit(vectors, people, groups, fmr=0.05, bootstrap=40, calibration=used)
        for used in (None, calibration)
    )
    before = result.to_dict()["uncalibrated"]
    assert before["safe"]["fnmr"] == plain.safe.fnmr != result.safe.fnmr
    assert before["groups"]["crowded"]["fmr"] == plain.groups["crowded"].fmr
    assert before["change"]["groups"]["crowded"]["fmr"] == "better"


def test_every_spelling_of_the_groups_gives_the_same():
    labels = np.where(GROUPS["crowded"], "crowded", "sparse")
    expected = lf.audit(VECTORS, PEOPLE, GROUPS, **QUICK).groups
    for groups in (
        labels.tolist(),
        pd.Series(labels, dtype="category"),
        {"kind": labels},
        pd.DataFrame(GROUPS).astype("boolean"),
        {name: np.where(mask, 1.0, -1.0) for name, mask in GROUPS.items()},
    ):
        assert lf.audit(VECTORS.tolist(), pd.Series(PEOPLE), groups, **QUICK).groups == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"people": PEOPLE[1:]}, "people must have one value for each of the 240"),
        ({"people": [None, *PEOPLE[1:]]}, "people: row 0 is missing"),
        ({"people": pd.Series([*PEOPLE[1:], pd.NA], dtype="Int64")}, "row 239 is missing"),
        ({"embeddings": VECTORS * np.nan}, "embeddings: row 0 holds NaN"),
        ({"embeddings": VECTORS * (PEOPLE != 1)[:, None]}, "row 4 is all zeros"),
        ({"embeddings": VECTORS[:, 0]}, "embeddings must have one row an image"),
        ({"groups": {"rows": [3, 4]}}, r"groups\['rows'\] must have one value"),
        ({"groups": "Asian"}, "must have one value"),
        ({"enrolled": PEOPLE}, "enrolled must be True"),
        ({"paths": ["a.jpg"] * 240}, "a.jpg is there 240 times"),
        ({"fpir": 0.1}, "without `enrolled`"),
        ({"fmr": 2}, "^`fmr` must be above 0"),
        ({"max_group_ratio": 2}, "^`max_group_ratio` needs groups"),
        ({"calibration": "absent.npz"}, "absent.npz"),
        (
            {"people": pd.Series(PEOPLE), "groups": pd.DataFrame(GROUPS)[::-1]},
            "index in different orders",
        ),
    ],
)
def test_a_mistake_names_its_argument(changes, message):
    with pytest.raises(lf.LfaceError, match=message):
        lf.audit(**{"embeddings": VECTORS, "people": PEOPLE, **changes})


def test_it_loads_no_framework_and_prints_nothing(tmp_path):
    program = (
        "import sys, lface_tf as lf;"
        f"lf.audit([[1, 0], [1, 1], [0, 1]], list('aab')).save({str(tmp_path / 'out')!r});"
        "print({'tensorflow', 'keras', 'jax', 'torch', 'onnxruntime', 'pandas'} & {*sys.modules})"
    )
    assert python("-c", program) == "set()\n"


@st.composite
def small_audits(draw):
    """Few dimensions and whole numbers, so that scores tie."""
    sizes = draw(st.lists(st.integers(1, 5), min_size=2, max_size=16) | st.just([4, 5] * 6))
    generator = np.random.default_rng(draw(st.integers(0, 99)))
    people = np.repeat(range(len(sizes)), sizes)
    vectors = generator.normal(size=(len(sizes), 3))[people] + generator.normal(
        size=(len(people), 3)
    )
    vectors = np.round(vectors, draw(st.sampled_from([0, 6]))) + np.array([0, 0, 0.5])
    group, enrolled = generator.random((2, len(people))) < [[0.6], [0.2]]
    enrolled[0] = True
    names = st.text("aB ,é=9", min_size=1, max_size=4)
    names = draw(st.lists(names, min_size=len(sizes), max_size=len(sizes), unique=True))
    return vectors, people, group, enrolled, names, draw(st.permutations(range(len(people))))


def flat(tree, place=""):
    if not isinstance(tree, dict | list):
        return {place: tree}
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {k: v for key, own in items for k, v in flat(own, f"{place}.{key}").items()}


@examples(12)
@given(small_audits())
@pytest.mark.slow
def test_figures_depend_on_neither_the_order_of_rows_nor_the_names(case):
    vectors, people, group, enrolled, names, order = case

    def figures(rows, who, bootstrap):
        options = {"fmr": 0.3, "fpir": 0.3, "max_fnmr": 0.5, "max_group_fmr": 0.5}
        arrays = vectors[rows], np.array(who)[rows], {"g": group[rows]}
        result = lf.audit(*arrays, enrolled=enrolled[rows], bootstrap=bootstrap, **options)
        assert "nan" not in repr(result)
        return flat(result.to_dict() | {"provenance": None})

    first = figures(slice(None), people, 20)
    assert figures(list(order), people, 20) == pytest.approx(first)
    # The resampling draws people in the order of their names.
    drawn = ("intervals.", "bootstrap.", "digest", ".person", "same_people")
    renamed = figures(list(order), [names[person] for person in people], 0)
    first, renamed = (
        {key: value for key, value in found.items() if not any(part in key for part in drawn)}
        for found in (first, renamed)
    )
    assert renamed == pytest.approx(first)


def test_one_person_with_many_images_takes_little_memory_and_too_many_are_refused():
    vectors, people = np.random.default_rng(0).normal(size=(7000, 4)), np.arange(7000)
    with pytest.raises(lf.LfaceError, match=r"21,121,750 genuine pairs.*max_per_person"):
        lf.audit(vectors, np.maximum(people, 6499))
    tracemalloc.start()
    try:
        result = lf.audit(vectors[:1506], np.maximum(people[:1506], 1499), **QUICK)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.genuine == 1_124_250 and peak < 250 * result.genuine
