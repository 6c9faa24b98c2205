import pytest
from training import tiny


@pytest.fixture
def flags(prepared, tmp_path, monkeypatch):
    """The command line of a quick run in a folder of this name."""
    tiny.install(monkeypatch)
    data = f"--data={prepared}"
    return lambda name="run": ("train", data, f"--run_dir={tmp_path / name}", *tiny.FLAGS)


@pytest.fixture
def no_export(monkeypatch):
    """Spares a finished run its export, which takes longer than its training."""
    monkeypatch.setattr("lface_tf.training.train._export", lambda model, run: run.exports)
