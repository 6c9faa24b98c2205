"""What an export says about itself, and where its versions are."""

import dataclasses
import functools
import hashlib
import math
from pathlib import Path
from typing import Any

import numpy as np

from lface_tf.errors import LfaceError, some_of
from lface_tf.metrics.rates import MIN_ERRORS
from lface_tf.models.engines import Described
from lface_tf.models.gate import GATE_FILE
from lface_tf.runtime import start_tensorflow
from lface_tf.storage import read_stamped, stamp, write_text

# MERGED: The description of an embedder that runs, imported models and exports all store.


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


# MERGED: What an export says about itself, and where its versions are.


METADATA = Path("assets.extra/lface.json")
CALIBRATION = Path("assets.extra/calibration.npz")
DETECTOR = Path("assets.extra", DETECTOR_FILE)
GATE = Path("assets.extra", GATE_FILE)


@dataclasses.dataclass(frozen=True)
class ModelInfo:
    """
    Attributes:
        fingerprint: identifies the weights.
        method: names the training recipe, and is the same for runs that differ in seed alone.
        threshold: a pair matches above it. None if none has been set.
        fmr: the false match rate that the threshold was set for, if it was set for one.
        calibration: the summary of the calibration that the threshold belongs to.
        threshold_people, threshold_pairs: the people and the impostor pairs that it was set on.
        quality_gate: whether a face that is found, but too poor to trust, is turned away.
        appearance: the image size and the fingerprint of a second network in an export.
    """

    spec: EmbedderSpec
    fingerprint: str
    method: str
    threshold: float | None = None
    fmr: float | None = None
    calibration: dict[str, Any] | None = None
    threshold_people: int | None = dataclasses.field(default=None, compare=False)
    threshold_pairs: int | None = dataclasses.field(default=None, compare=False)
    quality_gate: bool = True
    appearance: dict[str, Any] | None = None


def write_info(version: Path, info: ModelInfo) -> None:
    fields = dataclasses.asdict(info)
    write_text(version / METADATA, stamp("export", {**fields.pop("spec"), **fields}))


def read_info(version: Path) -> ModelInfo:
    stored = read_stamped("export", version / METADATA)
    spec = {field.name: stored.pop(field.name) for field in dataclasses.fields(EmbedderSpec)}
    return ModelInfo(EmbedderSpec(**spec), **stored)


def versions(base: Path) -> list[Path]:
    """The numbered folders, lowest first. TF Serving loads the last."""
    found = [path for path in base.iterdir() if path.name.isdecimal()] if base.is_dir() else []
    return sorted(found, key=lambda path: int(path.name))


# MERGED: The folder of an imported model: its graph, perhaps a detector, and what is known of them.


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
        from lface_tf.models.engines import OnnxEmbedder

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
        from lface_tf.models.embedder import KerasEngine, new_backbone

        return KerasEngine(new_backbone(self._record.spec, self._folder), self._record.spec)


# MERGED: Whether the people behind a threshold were enough for the rate that it was set for.


# The one FMR that a run sets a threshold for.
RUN_FMR = 1e-3


def people_needed(fmr: float) -> int:
    """It counts pairs of people, since two people's many photos match or fail together."""
    return math.ceil(0.5 + math.sqrt(0.25 + 2 * MIN_ERRORS / fmr))


def supports_threshold(people: int) -> bool:
    """Whether a run that held out this many people may set a threshold for `RUN_FMR` on them."""
    return people >= people_needed(RUN_FMR)


# MERGED: The registry of networks. Reading it loads no framework.


@dataclasses.dataclass(frozen=True)
class Backbone:
    """
    Attributes:
        family: names its trunk and its neck in `backbones.py`.
        image_size, embedding_size: the defaults.
    """

    family: str
    image_size: int = 112
    embedding_size: int = 512
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)


def _iresnet(*blocks: int) -> Backbone:
    return Backbone("iresnet", arguments={"blocks": blocks})


BACKBONES = {
    "small": Backbone("small", image_size=64, embedding_size=128),
    "mobilefacenet": Backbone("mobilefacenet", embedding_size=128),
    "iresnet18": _iresnet(2, 2, 2, 2),
    "iresnet34": _iresnet(3, 4, 6, 3),
    "iresnet50": _iresnet(3, 4, 14, 3),
    "iresnet100": _iresnet(3, 13, 30, 3),
}
