"""Opens the network that a run starts from, and aligns the training photos as that network expects.

The network comes from `init_from`, or is the user's own untrained `backbone`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import logging
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
from PIL import Image

from lface_tf.data.pipeline import parse
from lface_tf.data.prepare import DEMO, open_data, open_originals
from lface_tf.data.prepared import PreparedData, is_prepared
from lface_tf.errors import LfaceError
from lface_tf.faces.crops import Cropper, attempt
from lface_tf.formats import images
from lface_tf.formats.folders import list_folder
from lface_tf.formats.images import Failure
from lface_tf.models.import_keras import (
    convert_keras,
    has_graph,
    open_embedder,
    save_embedder,
    scales_itself,
)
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

_log = logging.getLogger(__name__)
# Whether data is aligned is judged on this many of its images.
_SAMPLE = 25
# A face is in place if its box in an image, and its box in that image's aligned crop, have at
# least this intersection over union.
_IN_PLACE = 0.7


@dataclasses.dataclass(frozen=True)
class InitialNetwork:
    """The network that a run starts from.

    Attributes:
        network: if it is not built in, the file with its layers and weights. The run keeps a copy.
        detector: the file that finds its faces, if it has one.
        checkpoint: if it is one of our own runs, its weights.
        untrained: whether it is to be trained from scratch, and not fine-tuned.
    """

    spec: ModelInfo
    network: Path | None = None
    detector: Path | None = None
    checkpoint: Path | None = None
    untrained: bool = False


def open_init_from(path: Path) -> InitialNetwork:
    """Opens `init_from`: a run folder, an imported model, or a `.keras` file."""
    if path.suffix.lower() == ".keras" and path.is_file():
        model = open_embedder(path)
        return open_own_backbone(model) if _is_untrained(model) else _converted(path)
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
    detector = path / DETECTOR_FILE if (path / DETECTOR_FILE).is_file() else None
    is_keras_import = spec.backbone == "keras" and not checkpoint
    untrained = is_keras_import and _is_untrained(open_embedder(network_file(spec, path)))
    return InitialNetwork(spec, network, detector, checkpoint, untrained)


def open_own_backbone(model: keras.Model, image_size: int | None = None) -> InitialNetwork:
    """Takes a network to train from scratch. It keeps the weights that it has as its first ones.

    An untrained network cannot show which scaling of the pixels it wants. So if it does not scale
    them itself, it gets them from -1 to 1, as the built-in networks do.
    """
    convention = Convention(image_size=image_size)
    if has_graph(model) and [tensor.shape[3:] for tensor in model.inputs] == [(3,)]:
        shape = model.inputs[0].shape[1:]
        if shape[0] == shape[1] and not scales_itself(model, convention.side(shape[0])):
            _log.info("The network does not scale its pixels, so it gets them from −1 to 1.")
            pixels = keras.Input(shape)
            model = keras.Model(pixels, model(keras.layers.Rescaling(1 / 127.5, -1)(pixels)))
    with tempfile.TemporaryDirectory() as scratch:
        save_embedder(model, Path(scratch, "backbone.keras"))
        return _converted(Path(scratch, "backbone.keras"), image_size, untrained=True)


def architecture_of(model: keras.Model) -> str:
    """A digest of the shapes of the weights, by which a run knows its own network again."""
    shapes = sorted(tuple(weight.shape) for weight in model.weights)
    return hashlib.sha256(repr(shapes).encode()).hexdigest()[:8]


def _is_untrained(model: keras.Model) -> bool:
    """Biases and normalisations start at one value for all channels, and any training ends that.

    The mean and the variance of a `Normalization` layer are given, and not learnt.
    """
    vectors = [w for w in model.weights if w.ndim == 1 and w.name not in ("mean", "variance")]
    return bool(vectors) and not any(np.ptp(vector.numpy()) for vector in vectors)


def _converted(
    path: Path, image_size: int | None = None, *, untrained: bool = False
) -> InitialNetwork:
    """Writes the file's embedder, with its scaling, to a file that lasts as long as the result."""
    content, record = convert_keras(path, Convention(image_size=image_size), assume_raw=True)
    network = Path(tempfile.mkdtemp(), NETWORK_FILES["keras"])
    initial = InitialNetwork(record.spec, network, untrained=untrained)
    weakref.finalize(initial, shutil.rmtree, network.parent, ignore_errors=True)
    network.write_bytes(content)
    return initial


# Aligning the photos for that network


@dataclasses.dataclass(frozen=True)
class TrainingAligner:
    """Gives training the same aligned faces that the model will get when it is served.

    Attributes:
        detector: YuNet's graph. Without it, faces are found by MTCNN.
    """

    size: int
    detector: bytes | None

    def open(self, data: str, cache: Path, *, may_write: bool) -> PreparedData:
        """Opens the data as it is if it has aligned crops, and otherwise aligns it into `cache`.

        `may_write` is false with several workers, since all of them would write at once.
        """
        if data != DEMO and is_prepared(Path(data)):
            prepared = PreparedData(Path(data))
            if not self._are_photos(prepared):
                return prepared
            if not may_write or not prepared.has_originals():
                raise _not_aligned("data", prepared)
            _log.info("%s is not aligned, so its faces are found in the original photos.", data)
            return open_originals(prepared, cache, Cropper(self.size, "detect", self.detector))
        if data == DEMO or not Path(data).is_dir():
            return open_data(data, cache, self.size)
        files = [Path(data, path) for path in list_folder(Path(data)).paths]
        if self._need_aligning(list(_read_some(files))):
            return open_data(data, cache, self.size, "detect", self.detector)
        return open_data(data, cache, self.size)

    def check(self, setting: str, prepared: PreparedData) -> None:
        """Refuses prepared data that holds whole photos."""
        if self._are_photos(prepared):
            raise _not_aligned(setting, prepared)

    def _are_photos(self, prepared: PreparedData) -> bool:
        if prepared.manifest.alignment != "none":
            return False
        if prepared.has_originals():
            folder, names = prepared.originals()
            return self._need_aligning(list(_read_some([folder / name for name in names])))
        rows = np.arange(min(_SAMPLE, len(prepared.index)))  # The records are shuffled.
        return self._need_aligning(list(parse(prepared.read(rows))[0].numpy()), by_size=False)

    def _need_aligning(self, files: list[bytes], *, by_size: bool = True) -> bool:
        """Whether most are larger than the network's input, or have their face out of place."""
        decoded = [attempt(images.decode, file) for file in files]
        photos = [photo.image for photo in decoded if not isinstance(photo, Failure)]
        if by_size and 2 * sum(max(photo.size) > self.size for photo in photos) > len(photos):
            return True
        if not self.detector:
            return False
        cropper = Cropper(self.size, "detect", self.detector)
        stretched = (images.resize(photo, self.size) for photo in photos)
        return 2 * sum(_is_out_of_place(cropper, image) for image in stretched) > len(photos)


def _read_some(files: list[Path]) -> Iterator[bytes]:
    for file in files[:: len(files) // _SAMPLE + 1]:
        with contextlib.suppress(images.BadImage, OSError):  # Preparing them reports these.
            yield images.read_file(file)


def _is_out_of_place(cropper: Cropper, image: Image.Image) -> bool:
    """Whether aligning moves the face. One that cannot be found, as in a poor crop, is in place."""
    try:
        found = cropper.crop(image)
        aligned = cropper.crop(Image.fromarray(found.pixels))
    except images.BadImage:
        return False
    corners, sides = np.hsplit(np.array([found.box, aligned.box]), 2)
    shared = ((corners + sides).min(axis=0) - corners.max(axis=0)).clip(0).prod()
    return bool(shared < _IN_PLACE * (sides.prod(axis=1).sum() - shared))


def _not_aligned(setting: str, prepared: PreparedData) -> LfaceError:
    return LfaceError(
        f"`{setting}`: the faces in {prepared.folder} are not aligned, and the model of "
        "`init_from` aligns the faces that it is sent. Prepare them again with `detector=yunet`."
    )
