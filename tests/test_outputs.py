"""What the one writer guarantees, for every command of the table."""

import dataclasses
import os
import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import numpy as np
import pytest
from graphs import write_embedder
from samples import (
    TINY,
    finish,
    save_embeddings,
    start,
    synthetic_faces,
    visitors,
    write,
    write_people,
)

import lface_tf as lf
from lface_tf import storage as writing
from lface_tf.audit import page
from lface_tf.cli import COMMANDS, main
from lface_tf.options import PathLike
from lface_tf.storage import PARTIAL

# Each command's inputs, which lie in `in`, and its other arguments.
JOBS = {
    "import": (["--source=in/face.onnx"], ["--scaling=raw", "--detector=none", "--overwrite"]),
    "prepare": (["--source=in/photos"], ["--image_size=32", "--test_share=.4", "--overwrite"]),
    "train": (["--data=in/records"], [*TINY, "--epochs=1"]),
    "evaluate": (["--embeddings=in/faces.npz", "--attributes=in/people.csv"], ["--bootstrap=0"]),
    "compare": (["in/old", "in/new"], []),
    "calibrate": (["--embeddings=in/faces.npz"], ["--fmr=.05", "--overwrite"]),
    "monitor": (["--embeddings=in/week.npz", "--calibration=in/cohort.npz"], []),
    "export": (["--model=in/model"], []),
    "embed": (["--model=in/model", "--images=in/photos"], ["--align=none"]),
    "enroll": (["--model=in/model", "--images=in/photos"], ["--align=none", "--uncalibrated"]),
    "unenroll": (["--model=in/model"], ["p000"]),
}
# A study is made of these commands' outputs. tests/studies has its guards.
OUTPUTS = {
    name: field.name
    for name, settings in ((name, command.settings) for name, command in COMMANDS.items())
    for field in dataclasses.fields(settings)
    if field.metadata.get("role") == "writes" and name != "study"
}
# SQLite's own journal guards a gallery against a kill and a second writer.
DRAFTED = [name for name, flag in OUTPUTS.items() if flag != "gallery"]


def arguments(name, output="out"):
    return [name, *JOBS[name][0], *JOBS[name][1], f"--{OUTPUTS[name]}={output}"]


def tree(folder="."):
    """Each file's content. Nothing hidden is passed over."""
    return {
        path.as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def partials():
    return [*Path().rglob(f"*{PARTIAL}*")]


@pytest.fixture(scope="module", autouse=True)
def undrawn():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("favoritism_bands", "comparison_plot"):
            patch.setattr(page, name, lambda *_: '<g id="figure_1">')
        yield


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, prepared, undrawn):
    folder = tmp_path_factory.mktemp("inputs")
    write_people(folder / "photos", people=5)
    shutil.copytree(prepared, folder / "records")
    lf.import_model(
        write_embedder(folder / "face.onnx"),
        scaling="raw",
        detector="none",
        output=folder / "model",
    )
    write(folder / "people.csv", "person,close\np000,1\np001,1\n")
    for seed, name in enumerate(("old", "new")):
        faces = save_embeddings(folder / "faces.npz", *synthetic_faces(seed=seed))
        lf.evaluate(embeddings=faces, bootstrap=0, output=folder / name)
    np.savez(folder / "week.npz", embeddings=visitors(80, most_photos=2)[0])
    lf.calibrate(embeddings=folder / "week.npz", fmr=0.05, output=folder / "cohort.npz")
    return folder


@pytest.fixture(autouse=True)
def home(inputs, tmp_path, monkeypatch):
    shutil.copytree(inputs, tmp_path / "home/in")
    monkeypatch.chdir(tmp_path / "home")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    umask = os.umask(0o022)
    yield tmp_path_factory.mktemp("made")
    os.umask(umask)


@pytest.fixture
def earlier(name, made):
    """Puts an earlier output at `out`. A run is left unfinished, so that it has work to do."""
    source = made / ("enroll" if name == "unenroll" else name)
    if not source.exists():
        limit = ["--stop_at_step=2"] * (name == "train")
        assert main([*arguments(source.name, source), *limit]) == 0
    (shutil.copytree if source.is_dir() else shutil.copy)(source, "out")
    if name == "enroll":
        write_people(Path("in/photos"), first=5)


def test_every_command_is_covered_and_every_path_is_guarded():
    assert OUTPUTS.keys() == JOBS.keys()
    assert COMMANDS.keys() - JOBS.keys() <= {"verify", "identify", "doctor", "study"}
    for settings in (command.settings for command in COMMANDS.values()):
        paths = [field for field in dataclasses.fields(settings) if field.type == PathLike]
        assert all(field.metadata["role"] in ("reads", "writes") for field in paths)


@pytest.mark.parametrize("name", OUTPUTS)
def test_an_output_that_is_holds_or_lies_in_an_input_is_refused(name, refused):
    before = tree("in")
    for number, given in enumerate(JOBS[name][0]):
        source = Path(given.rpartition("=")[2])
        (link := Path(f"link{number}")).symlink_to(source)
        outputs = [source, source.resolve(), f"in/../in/./{source.name}", link]
        if name != "export":  # It only ever adds a version.
            outputs += ["in", "."]
        if source.is_file():
            outputs.append(hard := Path(f"hard{number}"))
            hard.hardlink_to(source)
        elif source.name != "model":  # Which may take an output beside its own files.
            outputs += [source / "new", link / "new"]
            refused(*arguments(name, max(source.rglob("*.*"))))
        for output in outputs:
            message = refused(*arguments(name, output))
            assert "which is an input" in message or name == "unenroll"  # It reads none.
    assert tree("in") == before


@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.slow
def test_only_its_owner_reads_an_output_unless_a_server_must(name, earlier):
    files = [path for path in (Path("out"), *Path("out").rglob("*")) if path.is_file()]
    readable = {path for path in files if path.stat().st_mode & 0o044}
    if name in ("import", "export"):
        assert readable == set(files)
    else:  # TensorBoard's logs hold only figures.
        assert {path for path in readable if path.parts[1:2] != ("logs",)} <= {Path("out/.lock")}


@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.slow
def test_a_users_file_is_never_replaced(name, earlier, refused):
    """It is at the output, or has the name of a file in it."""
    ours = [path.name for path in Path("out").glob("*") if path.is_file()]
    for output, file in [("mine", "mine"), *((f"with {n}", f"with {n}/{n}") for n in ours)]:
        write(Path(file), "My only copy.")
        if not file.endswith("/.lock"):
            before = tree()
            refused(*arguments(name, output))
            assert tree() == before


@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.slow
def test_a_full_disk_leaves_the_old_output_whole(name, earlier, refused):
    before, limits = tree(), resource.getrlimit(resource.RLIMIT_FSIZE)
    largest = max(len(data) for path, data in before.items() if path.startswith("out"))
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest // 2, limits[1]))
    try:
        message = refused(*arguments(name))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "out" in message
    before.pop("out/resolved.flags", None)  # A run that resumes records its new flags.
    after = tree()
    assert [path for path in before if after.get(path) != before[path]] == []
    assert not partials()


@pytest.mark.parametrize("name", DRAFTED)
@pytest.mark.slow
def test_a_stop_or_a_kill_leaves_the_old_output_and_no_draft(name, earlier, tmp_path, monkeypatch):
    """A copy that is taken while the command writes is what a kill would leave."""
    killed = tmp_path / "killed"

    def interrupt(*_):
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
        with pytest.raises(filelock.Timeout):  # So a second writer would wait.
            filelock.FileLock(min(Path().rglob(f"*{PARTIAL}lock"))).acquire(timeout=0)
        shutil.copytree(".", killed)
        raise KeyboardInterrupt

    notes = [write(Path("out/notes.txt"), "Mine.")] if Path("out").is_dir() else []
    before = tree()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", interrupt), patch.setattr(writing, "swap", interrupt)
        assert main(arguments(name)) == 130
    assert tree() == before and not partials()
    monkeypatch.chdir(killed)
    assert partials() and before.items() <= tree().items()
    assert main(arguments(name)) == 0
    assert not partials() and all(path.read_text() == "Mine." for path in notes)


@pytest.mark.parametrize("name", ["prepare", "calibrate"])
def test_sigterm_removes_a_real_process_drafts(name):
    program = (
        "import os, signal, lface_tf.cli;"
        "os.fsync = lambda _: signal.raise_signal(signal.SIGTERM); lface_tf.cli.main()"
    )
    finish(start("-c", program, *arguments(name)), -signal.SIGTERM)
    assert os.listdir() == ["in"]  # noqa: PTH208


def test_of_two_prepares_at_once_one_is_refused():
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(lf.prepare, source="in/photos", output="out", seed=n) for n in (0, 1)]
    (error,) = [run.exception() for run in runs if run.exception()]
    assert "already exists" in str(error)


def test_a_calibration_may_lie_in_its_models_folder(lface):
    flags = ["--model=in/model", "--images=in/photos", "--align=none", "--fmr=.1", "--overwrite"]
    write_people(Path("in/photos"), people=10, first=5)
    for _ in range(2):
        lface("calibrate", *flags, "--output=in/model/calibration.npz")
    assert lf.Calibration.load("in/model/calibration.npz").images == 30
