"""The settings of `calibrate`, and the registry of its methods."""

import dataclasses
from typing import NamedTuple

from lface_tf.errors import LfaceError
from lface_tf.models.settings import FaceOptions
from lface_tf.options import PathLike, option, writes


class Registered(NamedTuple):
    """A method's module, which has `fit` and `load`, and what the method does, for the help."""

    module: str
    does: str


METHODS = {
    name: Registered(f"lface_tf.calibration.methods.{name}", does)
    for name, does in {
        "auto": "chooses from the cohort alone, and says what it chose",
        "appearance": "finds small groups in the network's last feature map",
        "combined": "adds an offset for one kind of face that a good model crowds, such as infants",
        "isolation": "suits models whose embeddings still show broad appearance, such as dlib's",
        "local": "recentres each embedding on its neighbours",
        "offset": "evens out how often each face matches",
        "none": "only sets a threshold",
    }.items()
}
WITH_FEATURES = ("appearance", "combined")
THRESHOLD_FOR = ("everyone", "lookalikes")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CalibrateConfig(FaceOptions):
    """Fit a score calibration and a threshold on a cohort of faces, with no attributes."""

    method: str = option(
        "auto",
        "; ".join(f"{name} {method.does}" for name, method in METHODS.items()) + ".",
        choices=METHODS,
    )
    fmr: float = option(1e-3, "The FMR that the threshold is set for.", above=0, below=1)
    threshold_for: str = option(
        "lookalikes",
        "Whose FMR the threshold holds to the target. lookalikes is meant to hold every sizeable "
        "group. everyone refuses fewer genuine pairs, but leaves some groups far over the target.",
        choices=THRESHOLD_FOR,
    )
    nameless: bool = option(
        False,
        "The folders are not people, as in a log with one for each day: find who is who from the "
        "faces. Photos that are in no folder are always taken so.",
    )
    output: PathLike = writes("The file to write.", required=True, kind="calibration")
    overwrite: bool = option(
        False,
        "Replace a calibration that is already at `output`. A gallery that was made with the old "
        "one does not open without it.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._exactly_one("model", "embeddings")
        if self.nameless and self.person_depth:
            raise LfaceError("`person_depth` has no effect with `nameless`.")
        uses_looks = self.method in ("auto", *WITH_FEATURES)
        if self.appearance_from and not uses_looks and self.threshold_for == "everyone":
            raise LfaceError(f"`appearance_from` has no effect with `method={self.method}`.")
