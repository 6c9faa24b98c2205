"""`lf.load_model`."""

from pathlib import Path

from lface_tf.recognition.model import LoadedModel, model_of
from lface_tf.recognition.parts import read_parts


def load_model(path: str | Path) -> LoadedModel:
    """An imported model, a run's latest checkpoint, an export, or the highest of several exports.

    >>> lf.load_model("run/export").info.spec.embedding_size
    16
    """
    return model_of(read_parts(Path(path)))
