"""`lf.export`."""

import dataclasses
import logging
from pathlib import Path

from lface_tf.errors import LfaceError
from lface_tf.models.model import LoadedModel, load_model
from lface_tf.models.settings import DecisionOptions
from lface_tf.options import PathLike, command, option, writes
from lface_tf.runtime import start_tensorflow

# MERGED: The settings of `export`.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportConfig(DecisionOptions):
    """Publish a model for TF Serving, ONNX Runtime or LiteRT."""

    output: PathLike = writes(
        "The folder of numbered versions, or the .onnx or .tflite file.",
        required=True,
        kind="export",
    )
    format: str = option("savedmodel", "What to write.", choices=("savedmodel", "onnx", "litert"))
    replace: bool = option(
        False, "Publish the next version even if the last is another model or calibration."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.format != "savedmodel" and (self.detector or self.threshold is not None):
            raise LfaceError(
                f"`format={self.format}` takes aligned crops, and makes no decision. "
                "`detector` and `threshold` need `format=savedmodel`."
            )
        if self.format != "savedmodel" and self.replace:
            raise LfaceError("`replace` needs `format=savedmodel`. A file is never overwritten.")


# MERGED: `lf.export`.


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


# MERGED: `lface export`.


def export_command(config: ExportConfig) -> None:
    print(f"{'Published' if config.format == 'savedmodel' else 'Wrote'} {export(**vars(config))}.")
