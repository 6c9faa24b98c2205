"""`lf.import_model`."""

import logging
from pathlib import Path

from lface_tf import hub
from lface_tf.commands.running import command
from lface_tf.config.import_model import SOURCE, ImportConfig
from lface_tf.errors import LfaceError, some_of
from lface_tf.recognition.imported import MANIFEST, NETWORK, is_imported
from lface_tf.recognition.loading import load_model
from lface_tf.recognition.model import LoadedModel
from lface_tf.runs.spec import DETECTOR_FILE
from lface_tf.storage import replacing_files

_log = logging.getLogger(__name__)


@command(ImportConfig)
def import_model(config: ImportConfig) -> LoadedModel:
    """Makes a model's folder of an ONNX file, and loads it. It takes `lface import`'s flags.

    >>> file = lf.export(model="run", format="onnx", output="face.onnx")
    >>> model = lf.import_model(file, output="models/face")
    >>> model.info.spec.image_size, model.backbone.name
    (32, 'imported')
    """
    from lface_tf.importing.onnx_model import convert

    source, output = str(config.source), Path(config.output)
    if not source:
        raise LfaceError(f"Give the source: {SOURCE}")
    if is_imported(output) and not config.overwrite:
        raise LfaceError(f"{output} already exists. Pass `overwrite` to replace it.")
    path = hub.locate(source, hub.EMBEDDERS)
    finder = str(config.detector) or ("yunet" if hub.is_on_hub(source, hub.EMBEDDERS) else "mtcnn")
    detector = None if finder.lower() == "mtcnn" else hub.read_detector(finder)
    named = hub.EMBEDDERS.get(source.lower())
    scaling = named.scaling if named and config.scaling == "auto" else config.scaling
    graph, record = convert(path, scaling, config.channels, bool(detector))
    with replacing_files(output, "model", replace=config.overwrite) as draft:
        (draft / NETWORK).write_bytes(graph)
        if detector:
            (draft / DETECTOR_FILE).write_bytes(detector)
        (draft / MANIFEST).write_text(record.text(), encoding="utf-8")
    if record.obstacles:
        _log.warning(
            "It runs on ONNX Runtime alone: it can embed, be audited and be calibrated, but not "
            "trained or exported. In the way: %s.",
            some_of(record.obstacles, 12),
        )
    return load_model(output)
