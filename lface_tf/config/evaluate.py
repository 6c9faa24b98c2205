"""The settings of `evaluate`."""

import dataclasses

from lface_tf.config.options import PathLike, option, reads, writes
from lface_tf.config.photos import (
    CALIBRATION,
    FaceOptions,
)
from lface_tf.errors import LfaceError


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateConfig(FaceOptions):
    """Measure a model's verification accuracy and fairness."""

    scores: PathLike = reads("A CSV of score and same; path_a, path_b and group are optional.")
    score_column: str = option("score", "The column of --scores to use, as BFW has several.")
    pairs: PathLike = reads(
        "LFW pairs, RFW's folder, BFW's table, a .bin or a CSV. Default: all pairs."
    )
    max_per_person: int = option(0, "With all pairs, cap each person's images.", at_least=0)
    attributes: PathLike = reads("lfw_attributes.txt, or a CSV by path or by person.")
    groups: str = option("", "The attribute columns to use, separated by commas. Default: all.")
    fmr: float = option(1e-3, "The overall FMR that sets the threshold.", above=0, below=1)
    calibration: PathLike = reads(CALIBRATION)
    bootstrap: int = option(
        200, "Replicates for the intervals: 0 for none, else 20 or more.", at_least=0, at_most=10000
    )
    seed: int = option(0, "Fixes the resampling, the cap and the clusters.", at_least=0)
    skip_missing: bool = option(
        False, "List pairs whose image is missing or unreadable, and go on without them."
    )
    name: str = option("", "The model's name. `compare` takes equal names as seeds of one method.")
    output: PathLike = writes(
        "The folder for report.html and metrics.json.", default="runs/evaluation"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._exactly_one("model", "embeddings", "scores")
        self._only_with("scores", "score_column")
        if 0 < self.bootstrap < 20:
            raise LfaceError(f"--bootstrap must be 0, or at least 20; got {self.bootstrap}.")
        if self.pairs and self.max_per_person:
            raise LfaceError("--max_per_person applies to all pairs; drop it, or --pairs.")
        for name in ("pairs", "calibration", "max_per_person"):
            if self.scores and getattr(self, name):
                raise LfaceError(f"--{name} needs --model or --embeddings, not --scores.")
