import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
from graphs import write_detector, write_embedder
from samples import TINY, write_people

from lface_tf.cli import main
from lface_tf.heads.registry import HEADS
from lface_tf.runtime import start_tensorflow

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # For the workers, which have a core each.
start_tensorflow()


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["LFACE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _own_heads():
    """A head that one test registers is no choice of `--head` in the next."""
    with mock.patch.dict(HEADS):
        yield


@pytest.fixture
def lface(capfd):
    """Runs a command in this process, and returns what it printed."""

    def run(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        assert status == 0, err
        return out + err

    return run


@pytest.fixture
def refused(capfd):
    """Runs a command that must fail, and returns its one message."""

    def run(*arguments):
        capfd.readouterr()
        assert main([str(argument) for argument in arguments]) == 1
        errors = [line for line in capfd.readouterr().err.splitlines() if line.startswith("Error")]
        assert len(errors) == 1
        return errors[0]

    return run


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_people(tmp_path_factory.mktemp("photos"), people=16, images=6)


@pytest.fixture(scope="session")
def prepared(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared") / "records"
    assert main(["prepare", f"--source={photos}", f"--output={folder}", "--image_size=32"]) == 0
    return folder


@pytest.fixture(scope="session")
def trained(prepared, tmp_path_factory):
    """A finished run. Tests that change it use `trained_copy`."""
    run = tmp_path_factory.mktemp("trained") / "run"
    assert main(["train", f"--data={prepared}", f"--run_dir={run}", *TINY, "--epochs=4"]) == 0
    return run


@pytest.fixture
def trained_copy(trained, tmp_path):
    return Path(shutil.copytree(trained, tmp_path / "copy"))


@pytest.fixture(scope="session")
def imported(tmp_path_factory):
    """A tiny imported model with a detector. Tests that change it copy it first."""
    folder = tmp_path_factory.mktemp("imported")
    files = write_embedder(folder / "e.onnx"), write_detector(folder / "d.onnx")
    flags = ["--scaling=raw", f"--detector={files[1]}", f"--output={folder}/model"]
    assert main(["import", str(files[0]), *flags]) == 0
    return folder / "model"


@pytest.fixture(scope="session")
def reference():
    """Real data that may not be redistributed. Tests that need it skip without it."""
    if not os.environ.get("LFACE_REFERENCE_DATA"):
        pytest.skip("LFACE_REFERENCE_DATA is not set")
    return Path(os.environ["LFACE_REFERENCE_DATA"])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that needs real data is slow.

    The long tests of real processes go first, so that no worker is left alone with them.
    """
    for item in items:
        if "reference" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: item.path.name != "test_resume.py")
