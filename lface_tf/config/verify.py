"""The settings of `verify`."""

import dataclasses

from lface_tf.config.options import option
from lface_tf.config.photos import (
    ALIGN,
    ALIGNS,
    DecisionOptions,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class VerifyConfig(DecisionOptions):
    """Say whether two photos show the same person."""

    align: str = option("auto", ALIGN, choices=ALIGNS)
