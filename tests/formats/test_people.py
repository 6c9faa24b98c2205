"""Whose image is whose, from the folders."""

import re

import pytest

from lface_tf.errors import LfaceError
from lface_tf.formats.folders import people_of


def layout(template, people=12, parts="ab"):
    """Paths, and the number of each one's person."""
    rows = [(p, part, n) for p in range(people) for part in parts for n in (1, 2)]
    paths = [
        f"{template.format(p=f's{p:02d}', i=p, part=part)}/{part}{n}.jpg" for p, part, n in rows
    ]
    return paths, [p for p, *_ in rows]


def assert_same_people(found, numbers):
    assert len(set(found)) == len(set(numbers)) == len(set(zip(found, numbers, strict=True)))


@pytest.mark.parametrize("template", ["{p}", "home/me/lfw/{p}", "{p}/photos", "{p}/only{i}"])
def test_a_flat_folder_needs_no_flag(template, caplog):
    paths, numbers = layout(template)
    assert_same_people(people_of(paths, 0, "root"), numbers)
    assert not caplog.text


@pytest.mark.parametrize("depth", [0, 3])
@pytest.mark.parametrize("races", [("African", "Asian"), ("asian_females", "white_males")])
def test_race_folders_need_no_flag_though_an_id_recurs(races, depth, caplog):
    folders = [f"data/{race}/m.{i + 2 * n}" for n, race in enumerate(races) for i in range(3)]
    assert people_of([f"{folder}/1.jpg" for folder in folders], depth, "root") == folders
    assert "different people: m.2" in caplog.text


@pytest.mark.parametrize(
    ("template", "parts", "people", "depth", "counts"),
    [
        ("{p}/{part}", ["frontal", "profile"], 12, 1, (12, 24)),
        ("{p}/{part}", "ab", 2, 1, (2, 4)),
        ("{p}/x{i}{part}", "abc", 12, 1, (12, 36)),
        (
            "{p}/2024-0{i}-{part}",
            ["01", "02", "03", "04", "05", "06", "07", "08", "09"],
            2,
            1,
            (2, 18),
        ),
        ("{p}/{part}/frames", "ab", 12, 1, (12, 24)),
        ("all/Asian/{p}/{part}", "ab", 12, 3, (12, 24)),
        ("{p}/{part}", ["frontal", "profile"], 1, 1, (1, 2)),
        ("{part}/{p}", ["train", "test"], 12, 2, (2, 24)),
        ("{part}/{p}", ["monday", "friday"], 12, 2, (2, 24)),
    ],
)
def test_two_readings_are_refused_until_one_is_chosen(template, parts, people, depth, counts):
    paths, numbers = layout(template, people, parts)
    with pytest.raises(LfaceError, match=f"`person_depth={depth}` reads") as refusal:
        people_of(paths, 0, "root")
    assert tuple(map(int, re.findall(r"reads (\d+)", str(refusal.value)))) == counts
    assert_same_people(people_of(paths, depth, "root"), numbers)


def test_a_few_full_folders_may_be_people_or_groups_so_they_are_refused():
    paths = [f"site{i % 2}/p{i}/1.jpg" for i in range(20)]
    with pytest.raises(LfaceError, match="`person_depth=2` reads 20"):
        people_of(paths, 0, "root")
    assert len(set(people_of(paths, 2, "root"))) == 20


@pytest.mark.parametrize("deeper", [["ann/old/1.jpg"], ["cy/x/1.jpg", "cy/y/1.jpg"]])
def test_one_person_with_folders_of_their_own_is_noticed(deeper):
    paths = ["ann/1.jpg", "bo/1.jpg", *deeper]
    with pytest.raises(LfaceError, match="`person_depth=1`"):
        people_of(paths, 0, "root")
    assert people_of(paths, 1, "root") == [path.split("/")[0] for path in paths]


def test_an_image_above_the_people_is_nobodys():
    assert people_of(["1.jpg", "a/1.jpg"], 0, "root") == ["", "a"]
    assert people_of(["a/1.jpg", "a/b/1.jpg"], 2, "root") == ["", "a/b"]
    with pytest.raises(LfaceError, match="that many folders down"):
        people_of(["a/1.jpg"], 2, "root")
