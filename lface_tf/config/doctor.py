"""The settings of `doctor`."""

import dataclasses

from lface_tf.config.options import Options, option
from lface_tf.config.train import PRECISIONS


@dataclasses.dataclass(frozen=True, kw_only=True)
class DoctorConfig(Options):
    """Check that this machine can train and export, and say how to mend what fails."""

    precision: str = option("float32", "The policy to train with.", choices=PRECISIONS)
    xla: bool = option(True, "Train with the compiled kernels, as train does.")
