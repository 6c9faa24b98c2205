"""The registry of networks. Reading it loads no framework."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Backbone:
    """
    Attributes:
        module: defines `trunk(x, **arguments)` and `neck(features, embedding_size)`.
        image_size, embedding_size: the defaults.
    """

    module: str
    image_size: int = 112
    embedding_size: int = 512
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)


def _iresnet(*blocks: int) -> Backbone:
    return Backbone("lface_tf.backbones.iresnet", arguments={"blocks": blocks})


BACKBONES = {
    "small": Backbone("lface_tf.backbones.small", image_size=64, embedding_size=128),
    "mobilefacenet": Backbone("lface_tf.backbones.mobilefacenet", embedding_size=128),
    "iresnet18": _iresnet(2, 2, 2, 2),
    "iresnet34": _iresnet(3, 4, 6, 3),
    "iresnet50": _iresnet(3, 4, 14, 3),
    "iresnet100": _iresnet(3, 13, 30, 3),
}
