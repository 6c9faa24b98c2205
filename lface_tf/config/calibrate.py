"""The settings of `calibrate`."""

import dataclasses

from lface_tf.config.options import PathLike, option, writes
from lface_tf.config.photos import (
    FaceOptions,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CalibrateConfig(FaceOptions):
    """Fit a score calibration and a threshold on a cohort of faces, with no attributes."""

    method: str = option(
        "isolation",
        "isolation narrows the false-match gap most; none only sets a threshold.",
        choices=("isolation", "local", "offset", "none"),
    )
    fmr: float = option(1e-3, "The FMR that the threshold is set for.", above=0, below=1)
    output: PathLike = writes("The file to write.", required=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._exactly_one("model", "embeddings")
