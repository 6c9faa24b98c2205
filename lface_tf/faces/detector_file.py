"""What a detector's ONNX file must be."""

from pathlib import Path

from lface_tf.errors import LfaceError, some_of
from lface_tf.formats.onnx_file import read_onnx

STRIDES = (8, 16, 32)
OUTPUTS = ("cls", "obj", "bbox", "kps")


def check_detector(path: Path) -> bytes:
    """The graph, with its weights inside it, if it has YuNet's outputs."""
    model = read_onnx(path)
    found = [output.name for output in model.graph.output]
    if missing := [f"{o}_{s}" for o in OUTPUTS for s in STRIDES if f"{o}_{s}" not in found]:
        raise LfaceError(
            f"`detector`: {path} is not a YuNet. It lacks the outputs {some_of(missing)}."
        )
    return bytes(model.SerializeToString())
