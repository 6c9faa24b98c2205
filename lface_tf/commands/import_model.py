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
            return from_file(file, **settings)

    return run


@_from_memory_too
@command(ImportConfig)
def import_model(config: ImportConfig) -> LoadedModel:
    """Makes a model's folder, and loads it. It takes `lface import`'s flags.

    `source` is an ONNX file, a `.keras` file or a Keras model in memory. Of a `FaceModel`, or of a
    model that takes images and labels, the head is dropped.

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
    finder = str(config.detector) or ("yunet" if hub.is_on_hub(source, hub.EMBEDDERS) else "")
    try:
        path = hub.locate(source, hub.EMBEDDERS)
    except hub.DownloadError as error:
        if config.detector:
            raise
        raise LfaceError(f"{error} A file brings no detector, so add --detector=yunet.") from None
    detector = None if finder.lower() == "mtcnn" else hub.read_detector(finder)
    if detector:
        from lface_tf.importing.detector import check_translation

        check_translation(detector)
    network, record = _convert(source, path, _convention(config), bool(finder))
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


def _convention(config: ImportConfig) -> Convention:
    scaling = SCALINGS.get(config.scaling)
    if numbers := config.mean_and_std():
        scaling = Scaling.of(*numbers)
    if not scaling and (named := hub.EMBEDDERS.get(str(config.source).lower())):
        scaling = SCALINGS[named.scaling]
    return Convention(scaling, config.channels, config.image_size, config.output_name)


def _convert(
    source: str, path: Path, convention: Convention, has_detector: bool
) -> tuple[bytes, Imported]:
    if path.suffix.lower() == ".keras" or is_keras_archive(path):
        start_tensorflow()
        from lface_tf.importing.keras_model import convert_keras

        return convert_keras(path, convention, has_detector)
    from lface_tf.formats.onnx_file import read_onnx
    from lface_tf.importing.onnx_model import convert_onnx

    return convert_onnx(read_onnx(path, hub.beside(source, path)), path, convention, has_detector)
