"""Enrolling, identifying and erasing people."""

import contextlib
import json
import shutil
import sqlite3
import stat
import threading

import numpy as np
import pytest
from graphs import write_embedder
from samples import finish, start, write

import lface_tf as lf
from lface_tf.gallery.index import Index
from lface_tf.gallery.store import Store
from lface_tf.gallery.threshold import find_limits
from lface_tf.metrics.templates import Templates, unit


@pytest.fixture(scope="module")
def model(imported):
    return lf.load_model(imported)


@pytest.fixture
def own(photos):
    return lambda person: sorted(photos.glob(f"p{person:03d}/*"))


@pytest.fixture
def gallery(model, own, tmp_path):
    with lf.Gallery(tmp_path / "desk.db", model, align="none") as opened:
        opened.enroll_all({f"p{person:03d}": own(person)[:3] for person in range(10)})
        yield opened


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.glob("desk.db*"))


def test_members_are_named_and_strangers_are_not(gallery, own, caplog, tmp_path):
    found = [gallery.identify(own(person)[5]) for person in range(16)]
    assert [one.name for one in found] == [*gallery.names, *[None] * 6]
    assert found[0].score > found[0].threshold > found[0].runner_up_score
    assert found[0].runner_up not in (None, "p000")
    assert caplog.text.count("10 enrolled people are too few to support an FPIR of 0.01") == 1
    assert (gallery.identify(b"junk").name, gallery.identify(b"junk").status) == (
        None,
        "unreadable",
    )
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("desk.db*")} == {0o600}


def test_enrolling_reports_bad_odd_repeated_and_known_photos(gallery, own):
    found = gallery.enroll("new", [own(11)[0], b"junk", own(12)[0], own(11)[1], own(11)[1]])
    assert (found.added, sorted(found.left_out), found.matches) == (2, [1, 2], None)
    assert "unlike" in found.left_out[2]
    assert gallery.enroll("new", own(11)[:3]).added == 1
    assert "no two of their photos" in gallery.enroll("two", [own(13)[0], own(14)[0]]).warnings[0]
    assert gallery.enroll("again", own(3)[4]).matches == "p003"
    assert gallery.identify(own(4)[5]).name == "p004"  # The repeat does not raise the threshold.
    with pytest.raises(lf.LfaceError, match="Nobody was enrolled"):
        gallery.enroll("nobody", [b"junk"])
    assert len(gallery) == 13


def test_a_failure_part_way_enrols_nobody(gallery, own, monkeypatch):
    add = Store.add

    def failing(store, name, templates):
        add(store, name, templates)
        if name == "b":
            raise sqlite3.OperationalError("database or disk is full")

    monkeypatch.setattr(Store, "add", failing)
    with pytest.raises(lf.LfaceError, match="disk is full"):
        gallery.enroll_all({"a": own(11), "b": own(12)})
    assert len(gallery) == len(gallery.names) == 10


@pytest.mark.parametrize("name", ["Robert'); DROP TABLE templates;--", "\x1b[2J\n\0é\udcff %_"])
def test_names_are_data_and_erasing_leaves_no_byte(gallery, own, model, name, tmp_path):
    gallery.enroll(name, own(11)[:3])
    gallery.enroll("later", own(12))
    names, templates = gallery.templates()
    secrets = [name.encode(errors="surrogatepass"), templates.vectors[names.index(name)].tobytes()]
    with lf.Gallery(tmp_path / "desk.db", model, align="none") as other:
        assert other.identify(own(11)[5]).name == name
        assert all(secret in on_disk(tmp_path) for secret in secrets)
        with pytest.raises(lf.LfaceError, match="nobody named 'p0%'"):
            gallery.unenroll(name, "p0%")
        assert name in gallery.names
        gallery.unenroll(name)
        assert not any(secret in on_disk(tmp_path) for secret in secrets)
        assert other.identify(own(11)[5]).name is None
        assert other.identify(own(12)[5]).name == "later"


def test_readers_and_writers_work_at_once(gallery, model, own, tmp_path):
    def enrol(person):
        with lf.Gallery(tmp_path / "desk.db", model, align="none") as writer:
            writer.enroll(f"p{person:03d}", own(person)[:2])

    with contextlib.closing(sqlite3.connect(tmp_path / "desk.db")) as slow_reader:
        slow_reader.execute("BEGIN").execute("SELECT * FROM templates").fetchone()
        writers = [threading.Thread(target=enrol, args=(person,)) for person in range(10, 14)]
        for writer in writers:
            writer.start()
        while any(writer.is_alive() for writer in writers):
            assert gallery.identify(own(2)[5]).name == "p002"
    assert gallery.identify(own(13)[5]).name == "p013" and len(gallery) == 14


def test_a_kill_loses_nobody_and_an_erasure_that_it_cuts_short_is_finished(gallery, tmp_path):
    gallery.close()
    program = f"""
import os, pathlib, numpy as np
from lface_tf.gallery.store import Store, Templates
store = Store(pathlib.Path({str(tmp_path / "desk.db")!r}), None)
one = Templates.of(np.ones((1, 64)))
store.add("kept", one)
store._erase = lambda: True
store.remove(["p004"])
with store.transaction():
    store.add("half", one)
    os.kill(os.getpid(), 9)
"""
    finish(start("-c", program), -9)
    assert b"p004" in on_disk(tmp_path)
    with lf.Gallery(tmp_path / "desk.db") as opened:
        assert len(opened) == 10 and "kept" in opened.names
        assert b"p004" not in on_disk(tmp_path)


def test_another_model_calibration_or_file_is_refused(gallery, model, photos, tmp_path):
    file = write_embedder(tmp_path / "b.onnx", seed=1)
    faces = model.embed_photos(sorted(photos.glob("*/*")), "none")
    calibration = lf.Calibration.fit(
        faces.embeddings, np.arange(96) // 6, fmr=0.05, method="offset"
    )
    for other, said in (
        (lf.import_model(file, scaling="raw", output=tmp_path / "b"), "another model"),
        (model.deciding_by(calibration), "no calibration"),
    ):
        with pytest.raises(lf.LfaceError, match=f"enrolled with {said}"):
            lf.Gallery(tmp_path / "desk.db", other)
    with contextlib.closing(sqlite3.connect(tmp_path / "theirs.db")) as theirs:
        theirs.execute("CREATE TABLE members (name)")
    for path in (tmp_path / "theirs.db", write(tmp_path / "notes.txt", "x" * 500)):
        before = path.read_bytes(), path.stat().st_mode
        with pytest.raises(lf.LfaceError, match=r"not an lface gallery|not a database"):
            lf.Gallery(path, model)
        assert (path.read_bytes(), path.stat().st_mode) == before
    with contextlib.closing(sqlite3.connect(tmp_path / "desk.db")) as later:
        later.execute("PRAGMA user_version = 99")
    with pytest.raises(lf.LfaceError, match="Upgrade"):
        lf.Gallery(tmp_path / "desk.db", model)


def test_the_commands(imported, photos, own, lface, refused, tmp_path):
    flags = (f"--gallery={tmp_path}/desk.db", f"--model={imported}")
    assert "does not exist" in refused("identify", *flags, own(0)[0])
    assert "Nobody was" in refused("enroll", *flags, "--name=a", write(tmp_path / "a.jpg", b"junk"))
    assert not list(tmp_path.glob("desk.db*"))
    members = shutil.copytree(
        photos, tmp_path / "members", ignore=shutil.ignore_patterns("p01*", "*[3-6].jpg")
    )
    assert "20 new photos of 10 people" in lface("enroll", *flags, f"--images={members}")
    asked = (own(3)[5], own(12)[5], tmp_path / "a.jpg")
    lines = lface("identify", *flags, "--json", *asked).splitlines()[:3]
    found = [tuple(map(json.loads(line).get, ("photo", "status", "name"))) for line in lines]
    assert found == [
        *zip(map(str, asked), ("ok", "ok", "unreadable"), ("p003", None, None), strict=True)
    ]
    assert "9 people left" in lface("unenroll", flags[0], "p003")
    assert ": stranger (score" in lface("identify", *flags, asked[0])


def random_index(generator, people, each, size=32):
    index, vectors = Index(), unit(generator.normal(size=(people * each, size)))
    names = [str(row % people) for row in range(len(vectors))]
    index.extend(names, Templates(vectors, generator.uniform(0, 0.1, len(vectors))))
    return index, names


def test_search_is_exact():
    generator = np.random.default_rng(0)
    index, names = random_index(generator, 30, 3)
    for vector in unit(generator.normal(size=(20, 32))):
        best = {}
        for name, other, offset in zip(names, *index.templates, strict=True):
            best[name] = max(best.get(name, -9), vector @ other - (offset + 0.2) / 2)
        expected = sorted(best.items(), key=lambda item: -item[1])[:2]
        found = index.nearest(Templates(vector[None], np.array([0.2])))
        assert found == [(name, pytest.approx(score, abs=1e-5)) for name, score in expected]


@pytest.mark.parametrize(("people", "most"), [(15, 0.05), (600, 0.07)])
def test_the_threshold_admits_its_share_of_strangers(people, most):
    generator, rates = np.random.default_rng(0), []
    for _ in range(8):
        index, _ = random_index(generator, people, 2)
        limits, strangers = find_limits(index, 0.05, None), random_index(generator, 500, 1)[0]
        rates.append(np.mean(index.scores(strangers.templates).max(axis=1) > limits.threshold))
        assert bool(limits.warning) == (people < 60)
    assert (0.035 if people > 20 else 0.001) < np.mean(rates) < most
