"""The manual's links lead somewhere, and its commands and programs run as they are written."""

import base64
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import tensorflow as tf
from graphs import write_detector, write_embedder
from samples import ROOT, write_people

import lface_tf
from lface_tf.cli import COMMANDS, main
from lface_tf.flags import parse
from lface_tf.models import hub

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
each_page = pytest.mark.parametrize(
    "page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix()
)


def blocks(page, kind):
    return [code for own, code in FENCED.findall(page.read_text(encoding="utf-8")) if own == kind]


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def as_lface(words):
    """The arguments of `lface`, or None for another program."""
    if words[:2] in (["python", "train.py"], ["python", "evaluate.py"]):
        return [words[1].removesuffix(".py"), *words[2:]]
    return words[1:] if words[0] == "lface" else None


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\(docs/([\w-]+\.md)\)", prose(PAGES[0]).partition("## Manual")[2])
    assert sorted([*listed, "index.md"]) == [page.name for page in PAGES[1:]]


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: lface_tf\.(\w+)", prose(ROOT / "docs/reference.md"), re.MULTILINE)
    assert sorted(listed) == sorted(lface_tf.__all__)


@each_page
def test_every_command_has_flags_and_scripts_that_exist(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for words in commands(page):
        for word in words:
            if re.fullmatch(r"(benchmarks|examples|configs)/\S+", word):
                assert Path(word).exists(), words
        if (arguments := as_lface(words)) and arguments[0] in COMMANDS:
            command = COMMANDS[arguments[0]]
            parse(command.settings, arguments[1:], takes_arguments=bool(command.takes))
        else:
            assert not arguments, words


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """What the pages take for granted: photos, and a hub, which here gives tiny models."""
    monkeypatch.chdir(tmp_path)
    files = {"sface": write_embedder(Path("face.onnx")), "yunet": write_detector(Path("d.onnx"))}
    monkeypatch.setattr(hub, "locate", lambda source, _: files.get(source, Path(source)))
    write_people(Path("photos"), people=12)
    write_people(Path("members"), people=12, first=100)
    shutil.copytree("members", "this_week")
    write_people(Path("cohort"), people=120, images=1, first=200)
    others = write_people(Path("others"), people=2, images=3, first=900)
    names = ("a.jpg", "b.jpg", "visitor.jpg", "stranger.jpg")
    for photo, name in zip(sorted(others.glob("*/*")), names, strict=False):
        shutil.copy(photo, name)


def follow(page, lface):
    """What each command printed. The export stands in for TF Serving."""
    printed, served = {}, None
    for words in commands(page):
        if words[:2] == ["lface", "monitor"]:
            assert main(words[1:]) == 4  # So few people leave it undecided.
        elif arguments := as_lface(words):
            printed[arguments[0]] = lface(*arguments)
        elif "docker" in words:
            folder = Path(words[0].removeprefix("EXPORT=$PWD/"))
            served = tf.saved_model.load(str(max(folder.iterdir())))
        elif words[:2] == ["python", "examples/rest_client.py"]:
            photos = [Path(word) for word in words[2:] if word != "--find"]
            body = runpy.run_path(str(ROOT / words[1]))["request_for"](photos, "--find" in words)
            files = {k: [base64.b64decode(v["b64"])] for k, v in body["instances"][0].items()}
            signature = served.signatures[body["signature_name"]]
            printed["served"] = signature(**{k: tf.constant(v) for k, v in files.items()})
        else:
            pytest.fail(f"Teach this test to run {words}")
    return printed


def test_the_readmes_commands_are_among_those_that_the_guide_runs():
    guide = commands(ROOT / "docs/deploy.md")
    for words in commands(PAGES[0]):
        if words[0] == "lface" or "docker" in words:
            assert words in guide


@pytest.mark.slow
def test_the_guide_goes_from_unlabelled_photos_to_a_monitored_server(desk, lface):
    printed = follow(ROOT / "docs/deploy.md", lface)
    assert (
        "the calibration's own" in printed["evaluate"]
        and "among look-alikes" in printed["calibrate"]
    )
    assert printed["served"]["status"].numpy().tolist() == [b"ok"]
    assert Path("runs/monitor/report.html").is_file()


@pytest.mark.slow
def test_the_guide_goes_from_a_users_network_to_an_export(desk):
    names = {}
    exec("\n".join(blocks(ROOT / "docs/layer.md", "python")), names)
    assert names["model"].head.d_c.numpy().std() > 0
    assert names["audit"].people + len(names["people"]) == 12
    assert b"embed_photos" in Path("models/served/1/saved_model.pb").read_bytes()


@pytest.mark.slow
def test_the_gallerys_walk_through(desk, lface):
    printed = follow(ROOT / "docs/gallery.md", lface)
    assert 'visitor.jpg: "s01"' in printed["identify"]
    assert "stranger.jpg: stranger" in printed["identify"]
    assert printed["served"]["status"].numpy().tolist() == [b"ok"]
    assert "12 people left" in printed["unenroll"] and b"s01" not in Path("desk.db").read_bytes()


@pytest.mark.slow
def test_the_python_pages_programs(desk):
    names = {}
    exec("\n".join(blocks(ROOT / "docs/python.md", "python")), names)
    assert names["faces"].status == ["ok", "unreadable"] and names["found"].match
    assert Path("runs/audit/report.html").is_file()
