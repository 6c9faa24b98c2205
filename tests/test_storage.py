"""An output is the old one or the new one, whole, and only ours is replaced."""

import errno
import os
import shutil
import signal
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
from samples import finish, start, write

from lface_tf import storage
from lface_tf import storage as swapping
from lface_tf.errors import LfaceError


def tree(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def content(tag):
    return {
        "manifest.json": storage.stamp("prepared data", {"tag": tag}).encode(),
        "left_out.csv": b"path,reason\n%d" % tag,
        f"set_aside/p{tag}/00000000.jpg": b"x",
        "test.txt": b"./p%d/00000000.jpg\n" % tag,
    }


def publish(folder, tag):
    with storage.replacing_files(folder, "prepared data") as draft:
        for name, data in content(tag).items():
            write(draft / name, data)


def test_an_output_that_is_written_again_keeps_its_mode(tmp_path):
    storage.write_text(tmp_path / "a.txt", "1"), publish(tmp_path / "data", 1)
    modes = {tmp_path / "a.txt": 0o600, tmp_path / "data/test.txt": 0o640, tmp_path / "data": 0o700}
    for path, mode in modes.items():
        path.chmod(mode)
    storage.write_text(tmp_path / "a.txt", "2"), publish(tmp_path / "data", 2)
    assert {path: path.stat().st_mode & 0o777 for path in modes} == modes


def test_an_output_that_anyone_could_read_is_closed_to_them_when_written_again(tmp_path):
    write(tmp_path / "a.txt", "1").chmod(0o644)
    storage.write_text(tmp_path / "a.txt", "2")
    assert (tmp_path / "a.txt").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("mine", [{}, {"notes.txt": b"1"}, {"set_aside/p1/mine.jpg": b"1"}])
def test_all_our_files_are_replaced_and_the_others_stay(tmp_path, mine):
    publish(tmp_path / "out", 1)
    for name, data in mine.items():
        write(tmp_path / "out" / name, data)
    (tmp_path / "out").chmod(0o700)
    publish(tmp_path / "out", 2)
    assert tree(tmp_path / "out") == content(2) | mine
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o700
    assert [*tmp_path.iterdir()] == [tmp_path / "out"]


def test_the_working_folder_and_a_mounted_one_stay_in_place(tmp_path, monkeypatch):
    publish(tmp_path / "out", 1)
    monkeypatch.chdir(tmp_path / "out")
    publish(Path(), 2)
    assert tree(Path()) == content(2)
    monkeypatch.setattr(os.path, "ismount", lambda _: True)
    publish(Path(), 3)
    assert tree(Path()) == content(3)


@pytest.mark.parametrize("earlier", [False, True])
@pytest.mark.parametrize("name", ["manifest.json", "left_out.csv", "index.npz", "crops/a/1.png"])
def test_a_users_file_with_one_of_our_names_is_refused(tmp_path, name, earlier):
    if earlier:
        publish(tmp_path, 1)
    write(tmp_path / name, "mine")
    before = tree(tmp_path)
    with pytest.raises(LfaceError, match="lface did not write it"):
        publish(tmp_path, 2)
    assert tree(tmp_path) == before


def test_a_swap_that_fails_or_is_killed_at_any_step_gives_the_old_files(tmp_path, monkeypatch):
    """A copy taken at the failing step is what a kill there would leave."""
    rename, steps = Path.rename, []

    def failing(source, target):
        steps.append(source)
        if len(steps) == fail_at:
            shutil.copytree(home, killed)
            raise OSError(errno.ENOSPC, "No space left on device")
        return rename(source, target)

    for fail_at in range(1, 10):
        home, killed = tmp_path / f"home{fail_at}", tmp_path / f"killed{fail_at}"
        publish(home / "out", 1)
        write(home / "out/notes.txt", "mine")
        before = tree(home)
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(Path, "rename", failing)
            steps.clear()
            publish(home / "out", 2)
        assert tree(home) == before
        assert (killed / "out/manifest.json").exists() == (fail_at <= 2)
        storage.recover_interrupted_write(killed / "out")
        assert tree(killed / "out") == tree(home / "out")
        publish(killed / "out", 2)
        assert [*killed.iterdir()] == [killed / "out"]


def test_a_folder_of_ours_alone_changes_in_one_step(tmp_path, monkeypatch):
    (tmp_path / "a").mkdir(), (tmp_path / "b").mkdir()
    if not swapping._exchange(tmp_path / "a", tmp_path / "b"):
        pytest.skip("this file system cannot exchange folders")
    publish(tmp_path / "out", 1)
    monkeypatch.delattr(Path, "rename")
    publish(tmp_path / "out", 2)
    assert tree(tmp_path / "out") == content(2)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_leaves_nothing_and_the_next_writer_clears_after_a_kill(tmp_path, number):
    program = f"""
import pathlib, signal
from lface_tf import storage
signal.signal(signal.SIGHUP, signal.SIG_DFL)
with storage.atomic_file(pathlib.Path({str(tmp_path / "new/out")!r})) as file:
    signal.raise_signal({number})
"""
    finish(start("-c", program), -number)
    assert any(tmp_path.iterdir()) == (number == signal.SIGKILL)
    storage.write_text(tmp_path / "new/out", "new")
    assert tree(tmp_path) == {"new/out": b"new"}


def test_writers_at_once_take_turns(tmp_path):
    def work(tag):
        with storage.next_version(tmp_path / "versions") as (draft, version):
            write(draft / "name", version.name)
        publish(tmp_path / "out", tag)

    threads = [threading.Thread(target=work, args=(tag,)) for tag in range(6)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert tree(tmp_path / "versions") == {f"{n}/name": b"%d" % n for n in range(1, 7)}
    assert tree(tmp_path / "out") in [content(tag) for tag in range(6)]


def test_clearing_spares_a_live_writer(tmp_path):
    write(tmp_path / ".dead.partial-0123abcd/file", "x")
    with storage.atomic_file(tmp_path / "live") as file:
        storage.clear_partials(tmp_path)
        file.write(b"whole")
    assert tree(tmp_path) == {"live": b"whole"}


def test_an_array_that_lies_about_its_size_is_refused_unread(tmp_path):
    for name, shape, body in (("false", (10**6, 10**6), b"1234"), ("bomb", (2**27,), bytes(2**27))):
        with (
            zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
            archive.open("a.npy", "w") as file,
        ):
            header = {"descr": "|u1", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            file.write(body)
        with (
            storage.open_arrays(tmp_path / name) as arrays,
            pytest.raises(LfaceError, match=r"too short for its shape|past the limit"),
        ):
            arrays["a"]
