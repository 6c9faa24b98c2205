"""The settings of `compare`."""

import dataclasses

from lface_tf.config.options import Options, PathLike, writes


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompareConfig(Options):
    """Compare evaluations made on the same pairs. The first is the baseline."""

    output: PathLike = writes(
        "The folder for the table, the plot and the JSON.", default="runs/comparison"
    )
