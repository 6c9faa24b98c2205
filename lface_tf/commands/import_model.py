"""`lf.import_model`."""

import functools
import logging
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lface_tf import hub
from lface_tf.commands.running import command
from lface_tf.config.import_model import SOURCE, ImportConfig
from lface_tf.errors import LfaceError, some_of
from lface_tf.formats.keras_archive import is_keras_archive
from lface_tf.importing.convention import SCALINGS, Convention, Scaling
from lface_tf.recognition.gate import GATE_FILE
from lface_tf.recognition.imported import MANIFEST, Imported, is_imported
from lface_tf.recognition.loading import load_model
from lface_tf.recognition.model import LoadedModel
from lface_tf.runs.spec import DETECTOR_FILE, NETWORK_FILES
from lface_tf.runtime import start_tensorflow
from lface_tf.storage import replacing_files

_log = logging.getLogger(__name__)


def _from_memory_too(from_file: Callable[..., LoadedModel]) -> Callable[..., LoadedModel]:
    """A Keras model in memory goes by way of a file, since a file is what the folder keeps."""

    @functools.wraps(from_file)
    def run(source: Any = "", **settings: Any) -> LoadedModel:
        keras = sys.modules.get("keras")
        if not (keras and isinstance(source, keras.Model)):
            return from_file(source, **settings)
        from lface_tf.importing.keras_model import save_embedder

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
    >>> model.info.spec.image_size, model.backbone.name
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
    if not finder and record.spec.alignment != "none":
        detector = _read_detector("yunet")
    with replacing_files(output, "model", replace=config.overwrite) as draft:
        (draft / NETWORK_FILES[record.spec.backbone]).write_bytes(network)
        if detector:
            (draft / DETECTOR_FILE).write_bytes(detector)
        (draft / MANIFEST).write_text(record.text(), encoding="utf-8")
        load_model(draft).gate.save(draft / GATE_FILE, record.fingerprint)
    if record.obstacles:
        _log.warning(
            "It runs on ONNX Runtime alone: it can embed, be audited and be calibrated, but not "
            "trained or exported. In the way: %s.",
            some_of(record.obstacles, 12),
        )
    return load_model(output)


def _read_detector(source: str) -> bytes:
    from lface_tf.importing.detector import check_translation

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
) -> tuple[bytes, Imported]:
    """`aligns` says whether a detector finds the faces, and is None if the user did not say."""
    if path.suffix.lower() == ".keras" or is_keras_archive(path):
        start_tensorflow()
        from lface_tf.importing.keras_model import convert_keras

        return convert_keras(path, convention, aligns is not False)
    from lface_tf.formats.onnx_file import read_onnx
    from lface_tf.importing.onnx_model import convert_onnx

    return convert_onnx(read_onnx(path, hub.beside(source, path)), path, convention, aligns)
