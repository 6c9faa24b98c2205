"""`lf.export`."""

import logging
from pathlib import Path

from lface_tf.commands.running import command
from lface_tf.config.export import ExportConfig
from lface_tf.recognition.loading import load_model
from lface_tf.recognition.model import LoadedModel
from lface_tf.runtime import start_tensorflow

_log = logging.getLogger(__name__)


@command(ExportConfig)
def export(config: ExportConfig) -> Path:
    """Publishes a model, and returns the new version's folder or the file.

    It takes `lface export`'s flags.

    >>> lf.export(model="run", threshold=0.5, output="models/lface").as_posix()
    'models/lface/1'
    """
    model = load_model(config.model).with_settings(**config.decisions())
    start_tensorflow()
    if config.format != "savedmodel":
        return _export_file(model, config)
    from lface_tf.serving.export import export_saved_model

    version = export_saved_model(model, Path(config.output), replace=config.replace)
    if model.info.threshold is None:
        _log.warning(
            "The model has no threshold, so `verify` gives a score and no decision. "
            "Pass `calibration` or `threshold`."
        )
    if model.info.spec.alignment != "none" and not model.detector:
        _log.info("It takes aligned crops alone. With `detector=yunet` it would take photos.")
    return version


def _export_file(model: LoadedModel, config: ExportConfig) -> Path:
    from lface_tf.serving.portable import export_portable

    file = export_portable(model, config.format, Path(config.output))
    _log.info("The fingerprint of its templates is %s.", model.template_fingerprint)
    if model.calibration:
        _log.info(
            "Two templates match when vector_a · vector_b − (offset_a + offset_b) / 2 is above "
            "%.6f. The file holds the cohort's embeddings, which are biometric data.",
            model.info.threshold,
        )
    return file
