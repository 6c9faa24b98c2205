"""The description of an embedder that runs, imported models and exports all store."""

import dataclasses

# A backbone from outside the registry is a file in the model's folder.
NETWORK_FILES = {"onnx": "embedder.onnx", "keras": "embedder.keras"}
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
