"""How a network wants its pixels, and where it gives its embedding."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lface_tf.errors import LfaceError, some_of

DEFAULT_SIDE, SIDES = 112, range(16, 513)


class Scaling(NamedTuple):
    """The network takes RGB pixels from 0 to 255, times `factor`, plus `shift`."""

    name: str
    factor: Any
    shift: Any

    @classmethod
    def of(cls, mean: Sequence[float], std: Sequence[float]) -> "Scaling":
        """From one value or three of each, in grey levels and in RGB order."""
        means, deviations = (",".join(f"{value:g}" for value in row) for row in (mean, std))
        factor = 1 / np.array(std, float)
        return cls(f"mean={means} std={deviations}", factor, -np.array(mean) * factor)


_IMAGENET_MEAN, _IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
RAW = Scaling("raw", 1, 0)
SCALINGS = {
    "raw": RAW,
    "unit": Scaling("unit", 1 / 255, 0),
    "centered": Scaling("centered", 1 / 127.5, -1),
    "imagenet": Scaling("imagenet", 1 / 255 / _IMAGENET_STD, -_IMAGENET_MEAN / _IMAGENET_STD),
}


@dataclasses.dataclass(frozen=True)
class Convention:
    """What the user says of a network. What is left out is found out, or assumed."""

    scaling: Scaling | None = None
    channels: str | None = None
    image_size: int | None = None
    output_name: str = ""

    def side(self, declared: int | None) -> int:
        """The height of the input, of which the network has `declared` one or none."""
        if declared and self.image_size not in (None, declared):
            raise LfaceError(f"`image_size={self.image_size}`, but the model takes {declared} px.")
        return declared or self.image_size or DEFAULT_SIDE

    def output(self, vectors: Sequence[str]) -> str:
        """The embedding, among the names of the outputs that are vectors."""
        if self.output_name and self.output_name not in vectors:
            raise LfaceError(
                f"`output_name` must be one of {some_of(vectors, 12)}; got {self.output_name!r}."
            )
        if self.output_name:
            return self.output_name
        likely = [name for name in vectors if "embed" in name.lower()] or vectors
        if len(likely) > 1:
            raise LfaceError(
                f"The model gives several vectors: {some_of(vectors, 12)}. Say which is the "
                "embedding, with `output_name` of `lface import`."
            )
        return likely[0]
