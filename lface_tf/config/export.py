"""The settings of `export`."""

import dataclasses

from lface_tf.config.options import PathLike, option, writes
from lface_tf.config.photos import (
    DecisionOptions,
)
from lface_tf.errors import LfaceError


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
