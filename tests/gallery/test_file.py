"""The one file is the whole gallery, whatever is done to it."""

import contextlib
import dataclasses
import functools
import json
import os
import shutil
import sqlite3
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from graphs import write_embedder
from samples import finish, start, write

import lface_tf as lf
from lface_tf.gallery import gallery as module
from lface_tf.gallery.store import Draft

Plain = functools.partial(lf.Gallery, uncalibrated=True)


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.glob("*desk.db*"))


@contextlib.contextmanager
def format_1(path, model, people):
    """A gallery as 0.2 has it open, with its people in the log."""
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.executescript(f"""
            CREATE TABLE gallery (model TEXT, calibration TEXT, removals INTEGER, erased INTEGER);
            CREATE TABLE templates (id INTEGER PRIMARY KEY, name BLOB, vector BLOB, shift REAL);
            INSERT INTO gallery VALUES ('{model.info.fingerprint}', '', 0, 0);
            PRAGMA application_id = {int.from_bytes(b"lfce")};
            PRAGMA user_version = 1;
            PRAGMA journal_mode = WAL;
        """)
        for name, photos in people.items():
            for vector in model.embed_photos(photos, "none").embeddings:
                row = name.encode(), vector.astype("<f4").tobytes()
                db.execute("INSERT INTO templates VALUES (NULL, ?, ?, 0)", row)
        yield db


def killed_in_format_1(path, model, people):
    with format_1(path.with_name("live.db"), model, people):
        for suffix in ("", "-wal"):
            shutil.copy(path.with_name(f"live.db{suffix}"), f"{path}{suffix}")


def test_a_copy_of_an_open_gallery_is_whole_and_restores_it(gallery, own, desk, tmp_path):
    assert [path.name for path in tmp_path.iterdir()] == ["desk.db"]
    assert stat.S_IMODE(desk.stat().st_mode) == 0o600
    backup = shutil.copy(desk, tmp_path / "backup.db")
    assert Plain(backup).names == gallery.names
    gallery.enroll("here", own(11)[:2])
    assert gallery.identify(own(11)[5]).name == "here"
    # The same size, ids and inode, with another person.
    Plain(backup, gallery._model, align="none").enroll("away", own(12)[:2])
    shutil.copyfile(backup, desk)
    assert [gallery.identify(own(person)[5]).name for person in (11, 12)] == [None, "away"]


def test_a_deleted_gallery_has_nobody_and_is_made_anew(gallery, own, desk):
    client, probe = Plain(desk), gallery.templates()[1].take([0])
    desk.unlink()
    assert not gallery.identify(own(0)[5]) and not client.search(probe) and not desk.exists()
    gallery.enroll("new", own(11)[:2])
    assert gallery.names == client.names == ["new"]


def test_a_gallery_of_another_model_put_in_its_place_is_refused(gallery, own, desk, tmp_path):
    file = write_embedder(tmp_path / "b.onnx", seed=1)
    other = lf.import_model(file, scaling="raw", detector="none", output=tmp_path / "b")
    with pytest.raises(lf.LfaceError, match="another model"):
        Plain(desk, other)
    Plain(tmp_path / "other.db", other)
    (tmp_path / "other.db").replace(desk)
    for use in (gallery.identify, lambda photo: gallery.enroll("a", photo)):
        with pytest.raises(lf.LfaceError, match="another model"):
            use(own(0)[5])


def test_another_calibration_alignment_or_file_is_refused(gallery, model, photos, desk, tmp_path):
    faces = model.embed_photos(sorted(photos.glob("*/*")), "none")
    calibration = lf.Calibration.fit(faces.embeddings, np.arange(96) // 6, fmr=0.05, method="none")
    with pytest.raises(lf.LfaceError, match="no calibration"):
        Plain(desk, model.with_settings(calibration), align="none")
    with pytest.raises(lf.LfaceError, match="align=none"):
        Plain(desk, model, align="detect")
    with contextlib.closing(sqlite3.connect(tmp_path / "theirs.db")) as theirs:
        theirs.execute("CREATE TABLE members (name)")
    for path in (tmp_path / "theirs.db", write(tmp_path / "notes.txt", "x" * 500)):
        before = path.read_bytes(), path.stat().st_mode
        with pytest.raises(lf.LfaceError, match=r"not an lface gallery|not a database"):
            Plain(path, model)
        assert (path.read_bytes(), path.stat().st_mode) == before
    for change, said in (
        ("UPDATE templates SET vector = x'00' WHERE id = 2", "damaged"),
        ("UPDATE gallery SET evidence = '{}'", "damaged"),
        ("PRAGMA user_version = 99", "99"),
    ):
        changed = shutil.copy(desk, tmp_path / "changed.db")
        with contextlib.closing(sqlite3.connect(changed, isolation_level=None)) as db:
            db.execute(change)
        with pytest.raises(lf.LfaceError, match=said):
            Plain(changed)


def as_format_2(path):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.executescript("""
            ALTER TABLE gallery DROP COLUMN checksum;
            ALTER TABLE gallery DROP COLUMN fpir;
            PRAGMA user_version = 2;
        """)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_file_that_is_cut_or_blanked_is_damaged(gallery, model, own, desk, tmp_path, version):
    if version == 1:
        desk = tmp_path / "old.db"
        with format_1(desk, model, {"p000": own(0)}):
            pass
    elif version == 2:
        as_format_2(desk)
    whole, vector = desk.read_bytes(), Plain(desk).templates()[1].vectors[0].tobytes()
    blanked = whole.replace(vector, vector[:-100] + bytes(100))
    for broken in (*(whole[:-cut] for cut in (1, 100, 4096, 5000)), whole[:200], blanked):
        with pytest.raises(lf.LfaceError, match="is damaged"):
            Plain(write(tmp_path / "broken.db", broken))


def test_one_changed_bit_is_damage_and_is_never_saved(gallery, own, desk):
    whole, vector = desk.read_bytes(), gallery.templates()[1].vectors[7].tobytes()
    for found in (vector, b"p002" + vector, b'"headroom": 0.0'):
        broken = bytearray(whole)
        broken[whole.index(found) + (3 if found.startswith(b"p002") else len(found) - 1)] ^= 1
        desk.write_bytes(broken)
        for use in (lambda: Plain(desk), lambda: gallery.enroll("new", own(11))):
            with pytest.raises(lf.LfaceError, match="checksum"):
                use()
        assert desk.read_bytes() == broken


def test_format_2_opens_unchanged_and_is_whole_after_a_write(gallery, model, own, desk):
    names, templates = gallery.templates()
    as_format_2(desk)
    before, old = desk.read_bytes(), Plain(desk, model, align="none")
    assert old.identify(own(3)[5]).name == "p003" and desk.read_bytes() == before
    old.enroll("new", own(11)[0])
    now_names, now = Plain(desk).templates()
    assert now_names == [*names, "new"] and (now.vectors[:-1] == templates.vectors).all()


def test_format_2_with_a_calibration_for_everyone_gains_headroom(
    model, calibration, own, desk, caplog
):
    loose = model.with_settings(
        dataclasses.replace(calibration, threshold_for="everyone", headroom=0.0)
    )
    lf.Gallery(desk, loose, align="none").enroll("a", own(0)[0])
    as_format_2(desk)
    with contextlib.closing(sqlite3.connect(desk, isolation_level=None)) as db:
        (stored,) = db.execute("SELECT evidence FROM gallery").fetchone()
        older = json.loads(stored) | {"threshold_for": "everyone", "headroom": 0.0}
        db.execute("UPDATE gallery SET evidence = ?", [json.dumps(older)])
    with pytest.raises(lf.LfaceError, match="with its model"):
        _ = lf.Gallery(desk).threshold
    opened = lf.Gallery(desk, loose, align="none")
    as_before = pytest.approx(calibration.threshold - calibration.headroom, abs=1e-4)
    assert lf.Gallery(desk).threshold == opened.threshold > Plain(desk).threshold == as_before
    assert opened.identify(own(0)[5]).name == "a" and "raised its own" in caplog.text


@pytest.mark.parametrize("name", ["Robert'); DROP TABLE templates;--", "\x1b[2J\n\0é\udcff %_"])
def test_names_are_data_and_erasing_leaves_no_byte(gallery, own, model, name, desk, tmp_path):
    gallery.enroll(name, own(11)[:3])
    gallery.enroll("later", own(12))
    names, templates = gallery.templates()
    secrets = [name.encode(errors="surrogatepass"), templates.vectors[names.index(name)].tobytes()]
    other = Plain(desk, model, align="none")
    assert other.identify(own(11)[5]).name == name
    assert all(secret in on_disk(tmp_path) for secret in secrets)
    with pytest.raises(lf.LfaceError, match="'p0%'"):
        gallery.unenroll(name, "p0%")
    assert name in gallery.names
    gallery.unenroll(name)
    assert not any(secret in on_disk(tmp_path) for secret in secrets)
    assert [other.identify(own(person)[5]).name for person in (11, 12)] == [None, "later"]


def test_first_writers_at_once_lose_nobody(model, own, desk):
    def enrol(person):
        photos = own(person)[:2] if person % 3 else [b"junk"]
        with contextlib.suppress(lf.LfaceError):
            Plain(desk, model, align="none", create=person % 2).enroll(str(person), photos)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(enrol, range(6)))
    assert Plain(desk).names == ["1", "2", "4", "5"]


def test_identify_answers_in_the_midst_of_a_write(gallery, own, monkeypatch):
    judge, answers = module.judge, []

    def asked_meanwhile(*arguments):
        reader = threading.Thread(target=lambda: answers.append(gallery.identify(own(2)[5]).name))
        reader.start(), reader.join(30)
        assert answers == ["p002"]
        return judge(*arguments)

    monkeypatch.setattr(module, "judge", asked_meanwhile)
    assert gallery.enroll("new", own(11)).added == 6


def test_a_failure_part_way_changes_nothing(gallery, own, desk, tmp_path, monkeypatch):
    def failing(draft):
        raise sqlite3.OperationalError("database or disk is full")

    before = desk.read_bytes()
    monkeypatch.setattr(Draft, "finish", failing)
    with pytest.raises(lf.LfaceError, match="disk is full"):
        gallery.enroll_all({"a": own(11), "b": own(12)})
    assert on_disk(tmp_path) == before and len(gallery) == 10


@pytest.mark.slow
def test_a_full_disk_and_a_kill_change_nothing(gallery, desk, tmp_path):
    before = desk.read_bytes()
    program = f"""
import os, resource, lface_tf as lf
from lface_tf.gallery.store import Draft
gallery = lf.Gallery({str(desk)!r})
resource.setrlimit(resource.RLIMIT_FSIZE, ({len(before) // 2}, -1))
try:
    gallery.unenroll("p004")
except lf.LfaceError as error:
    print(error, len(gallery), flush=True)
resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
Draft.finish = lambda draft: os.kill(os.getpid(), 9)
gallery.unenroll("p004")
"""
    assert "too large. 10" in finish(start("-c", program), -9)
    assert desk.read_bytes() == before and on_disk(tmp_path) != before
    gallery.unenroll("p004")
    assert b"p004" not in on_disk(tmp_path)


def test_a_write_keeps_the_mode_and_a_link(gallery, own, model, desk, tmp_path):
    desk.chmod(0o640)
    (tmp_path / "link.db").symlink_to(desk)
    Plain(tmp_path / "link.db", model, align="none").enroll("new", own(11))
    assert "new" in gallery.names and stat.S_IMODE(desk.stat().st_mode) == 0o640


def test_format_1_opens_whole_and_gains_what_a_search_needs(model, own, desk, tmp_path):
    killed_in_format_1(desk, model, {f"p{n}": own(n)[:2] for n in range(5)})
    client, probe = Plain(desk), model.embed_photos(own(3)[5], "none").templates
    assert len(client) == 5 and [path.name for path in tmp_path.glob("desk.db*")] == ["desk.db"]
    with pytest.raises(lf.LfaceError, match="with its model"):
        client.search(probe)
    assert Plain(desk, model, align="none").search(probe) == client.search(probe)
    assert client.search(probe).name == "p3"
    with pytest.raises(lf.LfaceError, match="align=none"):
        Plain(desk, model, align="detect")


def test_a_log_that_another_gallery_left_is_ignored(gallery, model, own, desk, tmp_path):
    killed_in_format_1(tmp_path / "old.db", model, {"old": own(11)})
    shutil.copyfile(desk, tmp_path / "old.db")
    replaced = Plain(tmp_path / "old.db")
    assert replaced.names == gallery.names
    replaced.unenroll("p001")
    assert len(replaced) == 9 and not (tmp_path / "old.db-wal").exists()


def test_a_format_1_file_that_cannot_be_written_is_still_searched(model, own, desk, monkeypatch):
    with format_1(desk, model, {f"p{n}": own(n)[:2] for n in range(5)}) as db:
        monkeypatch.setattr(os, "access", lambda *_: False)
        gallery = Plain(desk, model, align="none")
        assert gallery.identify(own(3)[5]).name == "p3"
        with pytest.raises(lf.LfaceError, match="read-only"):
            gallery.unenroll("p3")
        monkeypatch.undo()
        with pytest.raises(lf.LfaceError, match="another program has it open"):
            gallery.unenroll("p3")
        db.execute("DELETE FROM templates WHERE name = ?", [b"p3"])
        assert not gallery.identify(own(3)[5])


def test_a_log_in_a_read_only_folder_says_what_to_do(model, own, desk, monkeypatch):
    killed_in_format_1(desk, model, {"a": own(0)})
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(lf.LfaceError, match=r"desk\.db-wal.*read-only folder"):
        Plain(desk)


def test_two_stored_forms_of_a_name_are_kept_and_erased_together(model, own, desk, caplog):
    killed_in_format_1(desk, model, {"Zo\xeb": own(0), "Zoe\u0308": own(1), "Al": own(2)})
    gallery = Plain(desk)
    assert len(gallery) == 3 and r"'Zo\xeb' and 'Zoe\u0308'" in caplog.text
    gallery.unenroll("Zo\xeb")
    assert gallery.names == ["Al"]
