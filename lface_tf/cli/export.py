"""`lface export`."""

import logging
from pathlib import Path

from lface_tf.config.export import ExportConfig
from lface_tf.recognition.photos import open_model

_log = logging.getLogger(__name__)

SETTINGS = ExportConfig


def run(config: ExportConfig) -> None:
    model = open_model(config.model).deciding_by(config.calibration, config.threshold)
    from lface_tf.serving.export import export_saved_model
    from lface_tf.serving.portable import export_portable

    if config.format != "savedmodel":
        print(f"Wrote {export_portable(model, config.format, Path(config.output))}.")
        if model.calibration:
            _log.warning("That file holds the embedder alone, without the model's calibration.")
        return
    print(f"Published {export_saved_model(model, Path(config.output))}.")
    if model.info.threshold is None:
        _log.warning(
            "The model has no threshold, so `verify` gives a score and no decision. "
            "Pass --calibration or --threshold."
        )
