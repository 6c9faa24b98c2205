"""The settings of `compare`."""

import dataclasses

from lface_tf.config.options import Options, PathLike, option, writes
from lface_tf.errors import LfaceError

OUTPUT = "runs/comparison"


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompareConfig(Options):
    """Compare evaluations made on the same pairs. The first is the baseline."""

    tolerance: float | None = option(
        None,
        "Require that no overall or group rate rises by more than this; 0.01 is one point. "
        "The exit status is then 0 for meets, 3 for fails and 4 for undecided.",
        at_least=0,
        below=1,
    )
    fmr_tolerance: float | None = option(
        None, "The same for the groups' FMRs alone. Default: `tolerance`.", at_least=0, below=1
    )
    output: PathLike = writes(
        "The folder for the table, the plot and the JSON.", default=OUTPUT, kind="comparison"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fmr_tolerance is not None and self.tolerance is None:
            raise LfaceError("`fmr_tolerance` has no effect without `tolerance`.")
