"""`lface import`: turns an ONNX or Keras face model into a folder that every command takes."""

import dataclasses
import functools
import logging
import math
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from lface_tf.errors import LfaceError, some_of
from lface_tf.formats.networks import is_keras_archive
from lface_tf.models import hub
from lface_tf.models.model import LoadedModel, load_model
from lface_tf.models.record import (
    DETECTOR_FILE,
    GATE_FILE,
    NETWORK_FILES,
    ModelInfo,
    is_imported,
    write_manifest,
)
from lface_tf.models.scaling import SCALINGS, Convention, Scaling
from lface_tf.options import Options, PathLike, command, option, reads, writes
from lface_tf.runtime import start_tensorflow
from lface_tf.storage import replacing_files

_log = logging.getLogger(__name__)
SOURCE = "sface, which is downloaded; hf://OWNER/REPO[@REVISION]/FILE; or an .onnx or .keras file."
_INPUT = "The network's input and output"


@dataclasses.dataclass(frozen=True)
class ImportConfig(Options):
    """Turn an ONNX or Keras face model into a folder that every `model` and `init_from` takes."""

    source: PathLike = reads(f"{SOURCE} It may be given as the argument.", names=("sface",))
    _: dataclasses.KW_ONLY
    output: PathLike = writes("The folder to create.", required=True, kind="model")
    scaling: str = option(
        "auto",
        "The pixels that it takes: 0 to 255, 0 to 1, −1 to 1, or by ImageNet's mean and deviation. "
        "auto tries each on the bundled faces.",
        choices=("auto", "raw", "unit", "centered", "imagenet"),
        group=_INPUT,
    )
    mean: str = option(
        "",
        "For another scaling, (pixels − mean) / std: one number, or three in the order of "
        "`channels`. Pixels are 0 to 255, or 0 to 1 if the mean is a fraction.",
        group=_INPUT,
    )
    std: str = option("", "The divisor that goes with `mean`. Default: 1.", group=_INPUT)
    channels: str | None = option(
        None,
        "The order of the colours that it takes. Default: rgb.",
        choices=("rgb", "bgr"),
        group=_INPUT,
    )
    image_size: int | None = option(
        None,
        "The side for a network that takes any. Default: 112.",
        at_least=16,
        at_most=512,
        group=_INPUT,
    )
    output_name: str = option(
        "", "The embedding, where the network gives several vectors.", group=_INPUT
    )
    detector: PathLike = reads(
        "What finds its faces: yunet, which is downloaded; YuNet's .onnx file; mtcnn; or none, for "
        "images that are already framed as it was trained. Default: yunet.",
        names=("yunet", "mtcnn", "none"),
    )
    overwrite: bool = option(False, "Replace an imported model that is already at `output`.")

    def __post_init__(self) -> None:
        for name in ("mean", "std"):  # A program gives numbers.
            if not isinstance(value := getattr(self, name), str | None):
                object.__setattr__(self, name, ",".join(map(str, np.ravel(value))))
        super().__post_init__()
        if self.mean_and_std() and self.scaling != "auto":
            raise LfaceError("Give `scaling`, or `mean` and `std`, but not both.")

    def mean_and_std(self) -> tuple[list[float], list[float]] | None:
        """The two in grey levels and in RGB order, or None if neither is given."""
        if not (self.mean or self.std):
            return None
        mean, std = _numbers("mean", self.mean or "0"), _numbers("std", self.std or "1")
        if min(std) <= 0:
            raise LfaceError(f"`std` must be above 0; got {self.std}.")
        fractions = 0 < max(mean) <= 1
        if max(std) > 1 if fractions else min(std) < 1:
            raise LfaceError(
                f"`mean={self.mean or 0}` and `std={self.std}` seem to be in different units. "
                "Give both for pixels from 0 to 255, or both for pixels from 0 to 1."
            )
        levels, order = 255 if fractions else 1, -1 if self.channels == "bgr" else 1
        return [levels * m for m in mean[::order]], [levels * s for s in std[::order]]


def _numbers(name: str, text: str) -> list[float]:
    """Reads numbers as they are pasted from code: with commas or spaces, perhaps in brackets."""
    try:
        values = [float(part) for part in re.split(r"\s*,\s*|\s+", text.strip("[]() "))]
    except ValueError:
        values = []
    if len(values) not in (1, 3) or not all(map(math.isfinite, values)):
        raise LfaceError(f"`{name}` must be one number or three, as in 127.5; got {text!r:.80}.")
    return values


def _from_memory_too(from_file: Callable[..., LoadedModel]) -> Callable[..., LoadedModel]:
    """A Keras model in memory goes by way of a file, since a file is what the folder keeps."""

    @functools.wraps(from_file)
    def run(source: Any = "", **settings: Any) -> LoadedModel:
        keras = sys.modules.get("keras")
        if not (keras and isinstance(source, keras.Model)):
            return from_file(source, **settings)
        from lface_tf.models.import_keras import save_embedder

        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, NETWORK_FILES["keras"])
            save_embedder(source, file)
            return from_file(file, **settings | {"detector": settings.get("detector") or "none"})

    return run


@_from_memory_too
@command(ImportConfig)
def import_model(config: ImportConfig) -> LoadedModel:
    """Makes a model's folder, and loads it. It takes `lface import`'s flags.

    `source` is an ONNX file, a `.keras` file or a Keras model in memory. Of a `FaceModel`, or of a
    model that takes images and labels, the head is dropped. A file gets YuNet unless `detector`
    says otherwise. A model in memory gets none, since the program knows how it framed its images.

    >>> file = lf.export(model="run", format="onnx", output="face.onnx")
    >>> model = lf.import_model(file, output="models/face")
    >>> model.info.image_size, model.backbone.name
    (32, 'imported')
    """
    source, output = str(config.source), Path(config.output)
    if not source:
        raise LfaceError(f"Give the source: {SOURCE}")
    if is_imported(output) and not config.overwrite:
        raise LfaceError(f"{output} already exists. Pass `overwrite` to replace it.")
    path, finder = hub.locate(source, hub.EMBEDDERS), str(config.detector)
    detector = None if finder.lower() in ("", "mtcnn", "none") else _read_detector(finder)
    aligns = finder.lower() != "none" if finder else None
    network, record = _convert(source, path, _convention(config), aligns)
    if not finder and record.alignment != "none":
        detector = _read_detector("yunet")
    with replacing_files(output, "model", replace=config.overwrite) as draft:
        (draft / NETWORK_FILES[record.backbone]).write_bytes(network)
        if detector:
            (draft / DETECTOR_FILE).write_bytes(detector)
        write_manifest(draft, record)
        load_model(draft).gate.save(draft / GATE_FILE, record.fingerprint)
    if record.obstacles:
        _log.warning(
            "It runs on ONNX Runtime alone: it can embed, be audited and be calibrated, but not "
            "trained or exported. In the way: %s.",
            some_of(record.obstacles, 12),
        )
    return load_model(output)


def import_command(config: ImportConfig, *sources: str) -> None:
    if len(sources) + bool(config.source) > 1:
        raise LfaceError("Give one model to import. Write each flag as --name=value.")
    config = dataclasses.replace(config, source="".join(sources) or config.source)
    model = import_model(**vars(config))
    info = model.info
    if info.alignment == "none":
        faces = "It has no detector, so it takes only images that are framed as it was trained."
    elif model.detector:
        faces = "Faces are found by YuNet."
    else:
        faces = "Faces are found by MTCNN (--detector=yunet is faster, and can be served)."
    sizes = f"{info.image_size} px faces to {info.embedding_size} dimensions"
    print(f"Wrote {config.output}: {sizes}. {faces}")
    print(f"Next: lface evaluate --model={config.output} --images=PHOTOS")


def _read_detector(source: str) -> bytes:
    from lface_tf.models.import_onnx import check_translation

    try:
        detector = hub.read_detector(source)
    except hub.DownloadError as error:
        raise LfaceError(
            f"{error} That is a value of `detector`. If your images are already aligned crops, "
            "`detector=none` needs no download."
        ) from None
    assert detector
    check_translation(detector)
    return detector


def _convention(config: ImportConfig) -> Convention:
    scaling = SCALINGS.get(config.scaling)
    if numbers := config.mean_and_std():
        scaling = Scaling.of(*numbers)
    if not scaling and (named := hub.EMBEDDERS.get(str(config.source).lower())):
        scaling = SCALINGS[named.scaling]
    return Convention(scaling, config.channels, config.image_size, config.output_name)


def _convert(
    source: str, path: Path, convention: Convention, aligns: bool | None
) -> tuple[bytes, ModelInfo]:
    """`aligns` says whether a detector finds the faces, and is None if the user did not say."""
    if path.suffix.lower() == ".keras" or is_keras_archive(path):
        start_tensorflow()
        from lface_tf.models.import_keras import convert_keras

        return convert_keras(path, convention, aligns is not False)
    from lface_tf.formats.networks import read_onnx
    from lface_tf.models.import_onnx import convert_onnx

    return convert_onnx(read_onnx(path, hub.beside(source, path)), path, convention, aligns)
