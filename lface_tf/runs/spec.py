"""The description of an embedder that runs, imported models and exports all store."""

import dataclasses
from pathlib import Path

# A backbone from outside the registry is a file in the model's folder.
NETWORK_FILES = {"onnx": "embedder.onnx", "keras": "embedder.keras"}
# A fine-tuned run keeps the file that it began from under another name, since it is not the result.
# Keras loads only a file whose name ends in .keras.
UNTUNED_FILES = {"onnx": "untuned_network.bin", "keras": "untuned_network.keras"}
# Faces are found by this file, in a model's folder or in prepared data. Without it, by MTCNN.
DETECTOR_FILE = "detector.onnx"


@dataclasses.dataclass(frozen=True)
class EmbedderSpec:
    """All that is needed to rebuild an embedder and to feed it as it was trained."""

    backbone: str
    image_size: int
    embedding_size: int
    mirror: bool = False
    alignment: str = "none"


def network_file(spec: EmbedderSpec, folder: Path) -> Path:
    """The file of an outside network. Runs of format 1 name it as an imported model does."""
    untuned = folder / UNTUNED_FILES[spec.backbone]
    return untuned if untuned.is_file() else folder / NETWORK_FILES[spec.backbone]
