"""The settings of `import`."""

import dataclasses
import math
import re

import numpy as np

from lface_tf.config.options import Options, PathLike, option, reads, writes
from lface_tf.errors import LfaceError

SOURCE = "sface, which is downloaded; hf://OWNER/REPO[@REVISION]/FILE; or an .onnx or .keras file."


@dataclasses.dataclass(frozen=True)
class ImportConfig(Options):
    """Turn an ONNX or Keras face model into a folder that every `model` and `init_from` takes."""

    source: PathLike = reads(f"{SOURCE} It may be given as the argument.", names=("sface",))
    _: dataclasses.KW_ONLY
    output: PathLike = writes("The folder to create.", required=True, kind="model")
    scaling: str = option(
        "auto",
        "The pixels that it takes: 0 to 255, 0 to 1, −1 to 1, or by ImageNet's mean and deviation. "
        "auto tries each on the bundled faces.",
        choices=("auto", "raw", "unit", "centered", "imagenet"),
    )
    mean: str = option(
        "",
        "For another scaling, (pixels − mean) / std: one number, or three in the order of "
        "`channels`. Pixels are 0 to 255, or 0 to 1 if the mean is a fraction.",
    )
    std: str = option("", "The divisor that goes with `mean`. Default: 1.")
    channels: str | None = option(
        None, "The order of the colours that it takes. Default: rgb.", choices=("rgb", "bgr")
    )
    image_size: int | None = option(
        None, "The side for a network that takes any. Default: 112.", at_least=16, at_most=512
    )
    output_name: str = option("", "The embedding, where the network gives several vectors.")
    detector: PathLike = reads(
        "What finds its faces: yunet, which is downloaded; YuNet's .onnx file; mtcnn; or none, for "
        "images that are already framed as it was trained. Default: yunet.",
        names=("yunet", "mtcnn", "none"),
    )
    overwrite: bool = option(False, "Replace an imported model that is already at `output`.")

    def __post_init__(self) -> None:
        for name in ("mean", "std"):  # A program gives numbers.
            if not isinstance(value := getattr(self, name), str | None):
                object.__setattr__(self, name, ",".join(map(str, np.ravel(value))))
        super().__post_init__()
        if self.mean_and_std() and self.scaling != "auto":
            raise LfaceError("Give `scaling`, or `mean` and `std`, but not both.")

    def mean_and_std(self) -> tuple[list[float], list[float]] | None:
        """In grey levels and in RGB order, if either is given."""
        if not (self.mean or self.std):
            return None
        mean, std = _numbers("mean", self.mean or "0"), _numbers("std", self.std or "1")
        if min(std) <= 0:
            raise LfaceError(f"`std` must be above 0; got {self.std}.")
        fractions = 0 < max(mean) <= 1
        if max(std) > 1 if fractions else min(std) < 1:
            raise LfaceError(
                f"`mean={self.mean or 0}` and `std={self.std}` seem to be in different units. "
                "Give both for pixels from 0 to 255, or both for pixels from 0 to 1."
            )
        levels, order = 255 if fractions else 1, -1 if self.channels == "bgr" else 1
        return [levels * m for m in mean[::order]], [levels * s for s in std[::order]]


def _numbers(name: str, text: str) -> list[float]:
    """As they are pasted from code: with commas or spaces between, and perhaps in brackets."""
    try:
        values = [float(part) for part in re.split(r"\s*,\s*|\s+", text.strip("[]() "))]
    except ValueError:
        values = []
    if len(values) not in (1, 3) or not all(map(math.isfinite, values)):
        raise LfaceError(f"`{name}` must be one number or three, as in 127.5; got {text!r:.80}.")
    return values
