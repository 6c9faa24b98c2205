import pytest
from training import tiny

from lface_tf.models.record import BACKBONES


@pytest.fixture
def flags(prepared, tmp_path, monkeypatch):
    """The command line of a quick run in a folder of this name."""
    monkeypatch.setitem(BACKBONES, "tiny", tiny.ENTRY)
    data = f"--data={prepared}"
    return lambda name="run": ("train", data, f"--run_dir={tmp_path / name}", *tiny.FLAGS)
