"""`lf.export`."""

import logging
from pathlib import Path

from lface_tf.commands.running import command
from lface_tf.config.export import ExportConfig
from lface_tf.recognition.loading import load_model
from lface_tf.recognition.support import warn_if_threshold_is_loose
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
    from lface_tf.serving.export import export_saved_model
    from lface_tf.serving.portable import export_portable

    if config.format != "savedmodel":
        if model.calibration:
            _log.warning("That file holds the embedder alone, without the model's calibration.")
        return export_portable(model, config.format, Path(config.output))
    version = export_saved_model(model, Path(config.output))
    if model.info.threshold is None:
        _log.warning(
            "The model has no threshold, so `verify` gives a score and no decision. "
            "Pass `calibration` or `threshold`."
        )
    warn_if_threshold_is_loose(model.info)
    if model.info.spec.alignment != "none" and not model.detector:
        _log.warning("It takes aligned crops alone. With `detector=yunet` it would take photos.")
    return version
