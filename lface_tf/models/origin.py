"""The network that fine-tuning starts from."""

import dataclasses
import shutil
import tempfile
import weakref
from pathlib import Path

import keras

from lface_tf.errors import LfaceError
from lface_tf.models.embedder import load_backbone_weights
from lface_tf.models.import_keras import convert_keras
from lface_tf.models.record import (
    DETECTOR_FILE,
    NETWORK_FILES,
    ModelInfo,
    check_translated,
    is_imported,
    network_file,
    read_manifest,
    read_network,
)
from lface_tf.models.scaling import Convention
from lface_tf.training.run import RunFolder


@dataclasses.dataclass(frozen=True)
class Origin:
    """
    Attributes:
        network: for a backbone from outside the registry, the file that `new_backbone` needs in
            the run folder, as `UNTUNED_FILES[spec.backbone]`. It holds the first weights too.
        detector: the file that finds its faces, if it has one.
        checkpoint: for one of our own runs, its weights.
    """

    spec: ModelInfo
    network: Path | None = None
    detector: Path | None = None
    checkpoint: Path | None = None

    def load_weights(self, backbone: keras.Model) -> None:
        if self.checkpoint:
            load_backbone_weights(backbone, self.checkpoint)


def open_origin(path: Path) -> Origin:
    """A run folder, an imported model, or a `.keras` file."""
    if path.suffix.lower() == ".keras" and path.is_file():
        return _of_keras_file(path)
    run, checkpoint = RunFolder(path), None
    if is_imported(path):
        record = read_manifest(path)
        check_translated(path, record)
        read_network(path, record)
        spec = record.spec
    elif run.exists():
        spec, checkpoint = run.read_record().spec, run.latest_checkpoint()
    else:
        raise LfaceError(
            f"`init_from`: {path} is not a run folder, an imported model or a .keras file. "
            "An .onnx file goes through `lface import` first."
        )
    network = network_file(spec, path) if spec.backbone in NETWORK_FILES else None
    detector = path / DETECTOR_FILE
    return Origin(spec, network, detector if detector.is_file() else None, checkpoint)


def _of_keras_file(path: Path) -> Origin:
    """Its network is the file's embedder with its scaling, kept as long as the origin is."""
    content, record = convert_keras(path, Convention(), assume_raw=True)
    network = Path(tempfile.mkdtemp(), NETWORK_FILES["keras"])
    origin = Origin(record.spec, network)
    weakref.finalize(origin, shutil.rmtree, network.parent, ignore_errors=True)
    network.write_bytes(content)
    return origin
