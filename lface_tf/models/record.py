"""The one record of a model, and the files that store it. Reading it loads no framework."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import re
from pathlib import Path
from typing import Any

from lface_tf.errors import LfaceError, some_of
from lface_tf.storage import read_stamped, stamp, write_text

# The files of an imported model. A run has some of them too. Without a detector's file, MTCNN
# finds the faces.
MANIFEST, DETECTOR_FILE, GATE_FILE = "model.json", "detector.onnx", "gate.npz"
NETWORK_FILES = {"onnx": "embedder.onnx", "keras": "embedder.keras"}
# A fine-tuned run keeps the file that it began from under another name, since it is not the result.
# Keras loads only a file whose name ends in .keras.
UNTUNED_FILES = {"onnx": "untuned_network.bin", "keras": "untuned_network.keras"}

# The files of an export, beside its SavedModel.
METADATA = Path("assets.extra/lface.json")
CALIBRATION = Path("assets.extra/calibration.npz")
DETECTOR = Path("assets.extra", DETECTOR_FILE)
GATE = Path("assets.extra", GATE_FILE)
# Our ONNX export stores its alignment under this key, which tells an import how to feed it.
ONNX_ALIGNMENT_KEY = "lface_alignment"
# A trained model's method: its head, and a hash of its recipe and data.
RECIPE = re.compile(r".+-[0-9a-f]{6}(\+calibration)?")


@dataclasses.dataclass(frozen=True)
class ModelInfo:
    """What is known of a model: its network, its threshold, and where it came from.

    Attributes:
        backbone: a name in `BACKBONES`, or "onnx" or "keras" for a network in a file.
        mirror: whether the embeddings of an image and of its mirror image are added.
        alignment: how its faces are framed: "none", "landmarks" or "detect".
        fingerprint: identifies the weights.
        method: names the training recipe, and is the same for runs that differ in seed alone.
        threshold: a pair matches above it. None if none has been set.
        fmr: the false match rate that the threshold was set for, if it was set for one.
        calibration: the summary of the calibration that the threshold belongs to.
        threshold_people, threshold_pairs: the people and the impostor pairs that it was set on.
        quality_gate: whether a face that is found, but is too poor to trust, is refused.
        appearance: the image size and the fingerprint of a second network in an export.
        name, source_sha256: of the file that it was imported from.
        network_sha256: of the file that the import stored.
        scaling, channels: how the imported file wanted its pixels. The stored one takes raw RGB.
        batched: whether the stored network takes more than one image at once.
        obstacles: what keeps an imported ONNX graph from becoming Keras layers.
    """

    backbone: str
    image_size: int
    embedding_size: int
    mirror: bool = False
    alignment: str = "none"
    _: dataclasses.KW_ONLY
    fingerprint: str = ""
    method: str = ""
    threshold: float | None = None
    fmr: float | None = None
    calibration: dict[str, Any] | None = None
    threshold_people: int | None = dataclasses.field(default=None, compare=False)
    threshold_pairs: int | None = dataclasses.field(default=None, compare=False)
    quality_gate: bool = True
    appearance: dict[str, Any] | None = None
    name: str = dataclasses.field(default="", repr=False, compare=False)
    source_sha256: str = dataclasses.field(default="", repr=False, compare=False)
    network_sha256: str = dataclasses.field(default="", repr=False, compare=False)
    scaling: str = dataclasses.field(default="", repr=False, compare=False)
    channels: str = dataclasses.field(default="", repr=False, compare=False)
    batched: bool = dataclasses.field(default=True, repr=False, compare=False)
    obstacles: list[str] = dataclasses.field(default_factory=list, repr=False, compare=False)

    @property
    def spec(self) -> ModelInfo:
        """A record of the network alone, which is all that is needed to rebuild and feed it."""
        return ModelInfo(**self.network_fields())

    def network_fields(self) -> dict[str, Any]:
        """What `run.json` and `model.json` store under "spec"."""
        return {name: getattr(self, name) for name in _NETWORK_FIELDS}


_NETWORK_FIELDS = ("backbone", "image_size", "embedding_size", "mirror", "alignment")
_IMPORT_FIELDS = (
    "name", "fingerprint", "source_sha256", "network_sha256", "scaling", "channels", "batched",
    "obstacles",
)  # fmt: skip
_EXPORT_FIELDS = (
    *_NETWORK_FIELDS, "fingerprint", "method", "threshold", "fmr", "calibration",
    "threshold_people", "threshold_pairs", "quality_gate", "appearance",
)  # fmt: skip


def is_imported(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def read_manifest(folder: Path) -> ModelInfo:
    """The record of an imported model. The folder's name stands for its method."""
    stored = read_stamped("model", folder / MANIFEST)
    try:
        fields = {name: stored[name] for name in _IMPORT_FIELDS}
        return ModelInfo(**stored["spec"], **fields, method=folder.resolve().name)
    except (TypeError, KeyError):
        raise LfaceError(f"{folder / MANIFEST} is damaged. Import the model again.") from None


def write_manifest(folder: Path, info: ModelInfo) -> None:
    fields = {name: getattr(info, name) for name in _IMPORT_FIELDS}
    write_text(folder / MANIFEST, stamp("model", {"spec": info.network_fields(), **fields}))


def read_network(folder: Path, info: ModelInfo) -> bytes:
    """The network file of an imported model, checked against its record."""
    file = folder / NETWORK_FILES[info.backbone]
    content = file.read_bytes()
    if hashlib.sha256(content).hexdigest() != info.network_sha256:
        raise LfaceError(f"{file} is damaged. Import the model again.")
    return content


def check_translated(folder: Path, info: ModelInfo) -> None:
    if info.obstacles:
        raise LfaceError(
            f"{folder} runs on ONNX Runtime alone, so it cannot be trained or exported. "
            f"In the way: {some_of(info.obstacles, 12)}."
        )


def network_file(info: ModelInfo, folder: Path) -> Path:
    """The file of a network that is not built in, in a run or in an imported model."""
    untuned = folder / UNTUNED_FILES[info.backbone]
    return untuned if untuned.is_file() else folder / NETWORK_FILES[info.backbone]


def read_info(version: Path) -> ModelInfo:
    """The record of one version of an export."""
    return ModelInfo(**read_stamped("export", version / METADATA))


def write_info(version: Path, info: ModelInfo) -> None:
    fields = {name: getattr(info, name) for name in _EXPORT_FIELDS}
    write_text(version / METADATA, stamp("export", fields))


def versions(base: Path) -> list[Path]:
    """The numbered folders of an export, lowest first. TF Serving loads the last."""
    found = [path for path in base.iterdir() if path.name.isdecimal()] if base.is_dir() else []
    return sorted(found, key=lambda path: int(path.name))


# The one false match rate that a run sets a threshold for.
RUN_FMR = 1e-3


def people_needed(fmr: float) -> int:
    """How many people a threshold for `fmr` must be set on.

    It counts pairs of people, since two people's many photos match or fail together.
    """
    from lface_tf.metrics.rates import MIN_ERRORS  # Loading a model seldom needs the metrics.

    return math.ceil(0.5 + math.sqrt(0.25 + 2 * MIN_ERRORS / fmr))


def supports_threshold(people: int) -> bool:
    """Whether a run that held out this many people may set a threshold for `RUN_FMR` on them."""
    return people >= people_needed(RUN_FMR)


@dataclasses.dataclass(frozen=True)
class Backbone:
    """A built-in network.

    Attributes:
        family: names its trunk and its neck in `backbones.py`.
        image_size, embedding_size: the defaults.
        arguments: what its trunk is built with.
    """

    family: str
    image_size: int = 112
    embedding_size: int = 512
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)


BACKBONES = {
    "small": Backbone("small", image_size=64, embedding_size=128),
    "mobilefacenet": Backbone("mobilefacenet", embedding_size=128),
    "iresnet18": Backbone("iresnet", arguments={"blocks": (2, 2, 2, 2)}),
    "iresnet34": Backbone("iresnet", arguments={"blocks": (3, 4, 6, 3)}),
    "iresnet50": Backbone("iresnet", arguments={"blocks": (3, 4, 14, 3)}),
    "iresnet100": Backbone("iresnet", arguments={"blocks": (3, 13, 30, 3)}),
}
