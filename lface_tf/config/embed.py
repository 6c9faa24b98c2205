"""The settings of `embed`."""

import dataclasses

from lface_tf.config.options import PathLike, reads, writes
from lface_tf.config.photos import CALIBRATION, MODEL, PhotoOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class EmbedConfig(PhotoOptions):
    """Write the embeddings of a folder of photos. Run again after a kill, it resumes."""

    model: PathLike = reads(MODEL, required=True)
    images: PathLike = reads("A folder of photos.", required=True)
    output: PathLike = writes("The .npz file to write.", required=True, kind="embeddings")
    calibration: PathLike = reads(
        f"{CALIBRATION} Its templates are written too, as vectors and offsets. "
        "Default: an export's own."
    )
