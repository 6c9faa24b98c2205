"""The folder of an imported model: its graph, perhaps a detector, and what is known of them."""

import dataclasses
import functools
import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from lface_tf.errors import LfaceError, some_of
from lface_tf.recognition.engine import Described
from lface_tf.runs.spec import NETWORK_FILES, EmbedderSpec
from lface_tf.runtime import start_tensorflow
from lface_tf.storage import read_stamped, stamp

MANIFEST = "model.json"


@dataclasses.dataclass(frozen=True)
class Imported:
    """
    Attributes:
        name: the source file's, without its extension.
        fingerprint: the same for every import of one file with one scaling and channel order.
        source_sha256, network_sha256: of the file that was imported, and of the one stored.
        batched: whether the graph takes more than one image at once.
        obstacles: what keeps it from becoming Keras layers. Empty if nothing does.
    """

    spec: EmbedderSpec
    name: str
    fingerprint: str
    source_sha256: str
    network_sha256: str
    scaling: str
    channels: str
    batched: bool
    obstacles: list[str]

    def text(self) -> str:
        return stamp("model", dataclasses.asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "Imported":
        stored = read_stamped("model", folder / MANIFEST)
        try:
            return cls(**{**stored, "spec": EmbedderSpec(**stored["spec"])})
        except (TypeError, KeyError):
            raise LfaceError(f"{folder / MANIFEST} is damaged. Import the model again.") from None

    def read_network(self, folder: Path) -> bytes:
        file = folder / NETWORK_FILES[self.spec.backbone]
        graph = file.read_bytes()
        if hashlib.sha256(graph).hexdigest() != self.network_sha256:
            raise LfaceError(f"{file} is damaged. Import the model again.")
        return graph

    def check_translated(self, folder: Path) -> None:
        if self.obstacles:
            raise LfaceError(
                f"{folder} runs on ONNX Runtime alone, so it cannot be trained or exported. "
                f"In the way: {some_of(self.obstacles, 12)}."
            )


def is_imported(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


class OnnxEngine:
    """Embeds on ONNX Runtime. The Keras layers are made when something first needs them."""

    def __init__(self, folder: Path, record: Imported) -> None:
        from lface_tf.recognition.onnx_embedder import OnnxEmbedder

        self._folder, self._record = folder.resolve(), record
        self._runtime = OnnxEmbedder(record.read_network(folder), record.batched)

    def describe(self, pixels: np.ndarray) -> Described:
        return self._runtime.describe(pixels)

    @property
    def backbone(self) -> Any:
        return None if self._record.obstacles else self._translated.backbone

    @property
    def graph(self) -> Any:
        return self._translated.graph

    @functools.cached_property
    def _translated(self) -> Any:
        self._record.check_translated(self._folder)
        start_tensorflow()
        from lface_tf.recognition.embedder import KerasEngine, new_backbone

        return KerasEngine(new_backbone(self._record.spec, self._folder), self._record.spec)
