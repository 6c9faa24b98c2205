"""The settings of `monitor`."""

import dataclasses

from lface_tf.config.options import PathLike, reads, writes
from lface_tf.config.photos import PhotoOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class MonitorConfig(PhotoOptions):
    """Check on a period's nameless traffic whether a calibration's threshold still holds."""

    images: PathLike = reads("A folder of the period's photos, for --model. No name is read.")
    embeddings: PathLike = reads("The period's embeddings, as `lface embed` writes them.")
    calibration: PathLike = reads("The file from `lface calibrate` that is in use.", required=True)
    output: PathLike = writes(
        "The folder for report.html and metrics.json. The exit status is 0 for meets, 3 for fails "
        "and 4 for undecided.",
        default="runs/monitor",
        kind="monitoring",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._exactly_one("model", "embeddings")
