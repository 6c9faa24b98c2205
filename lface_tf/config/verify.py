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
    """Say whether two photos show one person: status 0 if so, 3 if not, 4 for no decision."""

    align: str = option("auto", ALIGN, choices=ALIGNS)
