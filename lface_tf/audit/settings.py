"""The settings of `evaluate`, and those that `lf.audit` shares with it."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from lface_tf.errors import LfaceError
from lface_tf.models.settings import CALIBRATION, FaceOptions
from lface_tf.options import Options, PathLike, option, reads, writes

DEFAULT_FMR = 1e-3
_WITH_BENCHMARKS_ALONE = (
    "model", "embeddings", "benchmarks", "fmr", "output", "name", "bootstrap", "seed",
)  # fmt: skip
_STATUS = "With any limit, the exit status is 0 for meets, 3 for fails and 4 for undecided."


class RateLimits(NamedTuple):
    max_group_fmr: float | None = None
    max_fnmr: float | None = None
    max_group_fnmr: float | None = None
    max_group_ratio: float | None = None
    max_fmr: float | None = None

    def of_everyone(self) -> dict[str, float]:
        """A limit for every group holds for everyone too."""
        both = {
            "fnmr": [*filter(None, (self.max_fnmr, self.max_group_fnmr))],
            "fmr": [*filter(None, (self.max_fmr, self.max_group_fmr))],
        }
        return {rate: min(limits) for rate, limits in both.items() if limits}

    def of_groups(self) -> dict[str, float]:
        limits = {"fmr": self.max_group_fmr, "fnmr": self.max_group_fnmr}
        limits |= dict.fromkeys(("fmr_ratio", "fnmr_ratio"), self.max_group_ratio)
        return {rate: limit for rate, limit in limits.items() if limit}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Criteria(Options):
    """What is asked of some scored pairs, wherever they came from."""

    fmr: float | None = option(
        None,
        "Audit at the threshold for this overall FMR, and not at the model's or the calibration's "
        f"own. With neither, it is {DEFAULT_FMR}.",
        above=0,
        below=1,
    )
    fpir: float = option(
        0.01,
        "With `enrolled`, the FPIR that sets the 1:N threshold.",
        above=0,
        below=1,
        group="Identification",
    )
    threshold: float | None = option(
        None,
        "Audit at this threshold, whatever `fmr` is. With `distances`, it is a distance.",
    )
    max_group_fmr: float | None = option(
        None,
        "Require that no group's FMR is above this: labelled, found, or the look-alikes. "
        + _STATUS,
        above=0,
        below=1,
    )
    max_fmr: float | None = option(
        None,
        "Require that the overall FMR is not above this.",
        above=0,
        below=1,
        group="More limits",
    )
    max_fnmr: float | None = option(
        None, "Require that the overall FNMR is not above this.", above=0, below=1
    )
    max_group_fnmr: float | None = option(
        None, "Require that no group's FNMR is above this.", above=0, below=1, group="More limits"
    )
    max_group_ratio: float | None = option(
        None,
        "Require that no group's FNMR is above this many times everyone's, nor its FMR above this "
        "many times that of all pairs who share a value of its column. 1.25 allows 25% more.",
        above=1,
        group="More limits",
    )
    bootstrap: int = option(
        200,
        "Replicates for the intervals: 0 for none, else 20 or more.",
        at_least=0,
        at_most=10000,
        group="Statistics",
    )
    seed: int = option(
        0, "Fixes the resampling, the cap and the neighbourhoods.", at_least=0, group="Statistics"
    )
    name: str = option(
        "",
        "The model's name. `lface compare` takes equal names as seeds of one method.",
        group="The report",
    )
    show_names: bool = option(
        False,
        "Name people on the page, and list the found groups' photos in found_groups.csv.",
        group="The report",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if 0 < self.bootstrap < 20:
            raise LfaceError(f"`bootstrap` must be 0, or at least 20; got {self.bootstrap}.")

    @property
    def limits(self) -> RateLimits:
        return RateLimits(*(getattr(self, name) for name in RateLimits._fields))


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateConfig(Criteria, FaceOptions):
    """Measure a model's accuracy and fairness, and judge them against a requirement."""

    benchmarks: str = option(
        "",
        "Write benchmarks.csv for these: .bin files, and RFW's and IJB's folders, with commas "
        "between. It needs no other test set.",
    )
    scores: PathLike = reads(
        "A CSV of score and same; path_a, path_b and group are optional.",
        group="Scores from elsewhere",
    )
    score_column: str = option(
        "score", "The column of `scores` to use, as BFW has several.", group="Scores from elsewhere"
    )
    distances: bool = option(
        False, "In `scores`, lower means more alike.", group="Scores from elsewhere"
    )
    pairs: PathLike = reads(
        "LFW's, CPLFW's or CALFW's pairs, RFW's or CFP's folder, BFW's table, a .bin or a CSV. "
        "Default: all pairs.",
        group="Which pairs",
    )
    max_per_person: int = option(
        0, "With all pairs, cap each person's images.", at_least=0, group="Which pairs"
    )
    enrolled: PathLike = reads(
        "Also audit 1:N: a list of the gallery's images. The rest are probes.",
        group="Identification",
    )
    attributes: PathLike = reads("lfw_attributes.txt, or a CSV by path or by person.")
    groups: str = option("", "The attribute columns to use, separated by commas. Default: all.")
    calibration: PathLike = reads(CALIBRATION)
    skip_missing: bool = option(
        False,
        "List pairs whose image is missing or unreadable, and go on without them.",
        group="Which pairs",
    )
    show_faces: bool = option(
        False,
        "Put a sheet of each found group's faces on the page. It needs `images`.",
        group="The report",
    )
    output: PathLike = writes(
        "The folder for report.html and metrics.json.", default="runs/evaluation", kind="evaluation"
    )

    @property
    def has_audit(self) -> bool:
        """False if the benchmarks are all that there is to test on."""
        return bool(self.images or self.pairs or self.scores or not self.benchmarks)

    def _check_images(self) -> None:
        if not self.show_faces:
            super()._check_images()
        elif self.scores or (self.embeddings and not self.images):
            raise LfaceError("`show_faces` needs `images`, with `model` or `embeddings`.")
        elif self.embeddings and not Path(self.images).is_dir():
            raise LfaceError(f"`images`: {self.images} is not a folder.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._exactly_one("model", "embeddings", "scores")
        if not self.has_audit:
            # A limit or a calibration that was ignored would look as if it had been applied.
            others = (name for name in vars(self) if name not in _WITH_BENCHMARKS_ALONE)
            self._only_with("images", *others)
        self._only_with("scores", "score_column", "distances")
        self._only_with("enrolled", "fpir")
        for name in ("max_per_person", "enrolled"):
            if self.pairs and getattr(self, name):
                raise LfaceError(f"`{name}` applies to all pairs; drop it, or `pairs`.")
        if self.enrolled and self.max_per_person:
            raise LfaceError("`max_per_person` could drop enrolled images; use `subset` instead.")
        for name in ("pairs", "calibration", "max_per_person", "enrolled", "benchmarks"):
            if self.scores and getattr(self, name):
                raise LfaceError(f"`{name}` needs `model` or `embeddings`, not `scores`.")
        if self.max_group_ratio and not (self.attributes or self.pairs or self.scores):
            raise LfaceError("`max_group_ratio` needs groups to judge: give `attributes`.")
