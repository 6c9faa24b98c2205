"""Some of the faces that a run was trained on, which its quality gate must let through."""

import contextlib
from pathlib import Path

import numpy as np

from lface_tf.data.pipeline import parse
from lface_tf.data.prepared import PreparedData
from lface_tf.errors import LfaceError
from lface_tf.flags import read_flagfile
from lface_tf.formats import images
from lface_tf.training.run import RunFolder

_FACES = 200


def read_own_crops(run: RunFolder) -> np.ndarray | None:
    """None if the run's prepared data is gone."""
    record = run.read_record()
    for folder in _likely_folders(run):
        with contextlib.suppress(LfaceError, OSError):
            data = PreparedData(folder)
            if data.manifest.digest.startswith(record.data["content"]):
                return _sample(data, record.spec.image_size)
    return None


def _likely_folders(run: RunFolder) -> list[Path]:
    """The run holds `data` as it was typed, and not the folder that it was typed in."""
    settings = read_flagfile(run.flags) if run.flags.is_file() else []
    typed = [setting.value for setting in settings if setting.name == "data" and setting.value]
    starts = (Path(), *run.path.absolute().parents)
    return [run.records, *(start / path for path in typed for start in starts)]


def _sample(data: PreparedData, size: int) -> np.ndarray:
    rows = np.random.default_rng(0).permutation(len(data.index))[:_FACES]
    files = parse(data.read(rows))[0].numpy()
    return np.array([images.resize(images.decode(file).image, size) for file in files])
