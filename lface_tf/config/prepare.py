"""The settings of `prepare`."""

import dataclasses

from lface_tf.config.options import Options, PathLike, option, reads, writes
from lface_tf.config.photos import DETECTOR, LANDMARKS, PERSON_DEPTH, SUBSET
from lface_tf.errors import LfaceError


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrepareConfig(Options):
    """Check, align and pack face images into shuffled TFRecord shards."""

    source: PathLike = reads(
        "An image folder, a .rec file, TFRecords, a CSV of path and person, or CelebA's download.",
        required=True,
    )
    images: PathLike = reads(
        "For a list as `source`, its images' folder. Default: beside the list."
    )
    person_depth: int = option(0, PERSON_DEPTH, at_least=0)
    output: PathLike = writes("The folder to create.", required=True, kind="prepared data")
    image_size: int = option(112, "The side of the stored images.", at_least=16, at_most=512)
    align: str = option(
        "none", "detect finds and aligns the face in each photo.", choices=("none", "detect")
    )
    landmarks: PathLike = reads(LANDMARKS)
    detector: PathLike = reads(f"{DETECTOR} It implies `align=detect`.", names=("yunet",))
    subset: PathLike = reads(SUBSET)
    calibration_share: float = option(
        0.0, "The share of people set aside in calibration.txt.", at_least=0, below=1
    )
    test_share: float = option(
        0.0, "The share of people set aside in test.txt.", at_least=0, below=1
    )
    min_images: int = option(1, "Leave out training people with fewer usable images.", at_least=1)
    seed: int = option(0, "Fixes the split and the shuffle.", at_least=0)
    write_crops: bool = option(False, "Also write the aligned faces as crops/<person>/<photo>.png.")
    overwrite: bool = option(False, "Replace prepared data that is already at `output`.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.landmarks and (self.align == "detect" or self.detector):
            raise LfaceError("Give `landmarks`, or `align=detect` or `detector`, not both.")
        if self.calibration_share + self.test_share >= 1:
            raise LfaceError("`calibration_share` and `test_share` leave nobody to train on.")

    @property
    def alignment(self) -> str:
        return "landmarks" if self.landmarks else "detect" if self.detector else self.align
