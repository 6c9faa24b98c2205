"""The settings of every command but `train`."""

import dataclasses

from lface_tf.config.options import Options, option
from lface_tf.errors import LfaceError

_SUBSET = "Use only these images: a list of paths, or an LFW people file."
_LANDMARKS = "Align by this file: a path and five points on each line."
_MODEL = "A run folder or an export."
_ALIGN = "auto aligns as the model's training images were aligned."
_ALIGNS = ("auto", "none", "detect")
_CALIBRATION = "A file from `lface calibrate`."


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrepareConfig(Options):
    """Check, align and pack face images into shuffled TFRecord shards."""

    source: str = option(
        "", "An image folder, a .rec file, TFRecords, or a CSV of path and person.", required=True
    )
    output: str = option("", "The folder to create.", required=True)
    image_size: int = option(112, "The side of the stored images.", at_least=16, at_most=512)
    align: str = option(
        "none", "detect finds and aligns the face in each photo.", choices=("none", "detect")
    )
    landmarks: str = option("", _LANDMARKS)
    subset: str = option("", _SUBSET)
    calibration_share: float = option(
        0.0, "The share of people set aside in calibration.txt.", at_least=0, below=1
    )
    test_share: float = option(
        0.0, "The share of people set aside in test.txt.", at_least=0, below=1
    )
    min_images: int = option(1, "Leave out training people with fewer usable images.", at_least=1)
    seed: int = option(0, "Fixes the split and the shuffle.", at_least=0)
    overwrite: bool = option(False, "Replace prepared data that is already at --output.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.landmarks and self.align == "detect":
            raise LfaceError("Give --landmarks or --align=detect, not both.")
        if self.calibration_share + self.test_share >= 1:
            raise LfaceError("--calibration_share and --test_share leave nobody to train on.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PhotoOptions(Options):
    """A model, and a folder of photos for it to embed."""

    model: str = option("", _MODEL)
    images: str = option("", "A folder of <person>/<photo>, for --model.")
    align: str = option("auto", _ALIGN, choices=_ALIGNS)
    landmarks: str = option("", _LANDMARKS)
    subset: str = option("", _SUBSET)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._only_with("model", "images", "align", "landmarks")
        if self.landmarks and self.align != "auto":
            raise LfaceError("Give --landmarks or --align, not both.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EmbedConfig(PhotoOptions):
    """Write the embeddings of a folder of photos."""

    model: str = option("", _MODEL, required=True)
    images: str = option("", "A folder of photos.", required=True)
    output: str = option("", "The .npz file to write.", required=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FaceOptions(PhotoOptions):
    """Faces, as photos or as stored embeddings."""

    embeddings: str = option("", "An .npz file with paths and embeddings, from any model.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateConfig(FaceOptions):
    """Measure a model's verification accuracy and fairness."""

    scores: str = option("", "A CSV of score and same; path_a, path_b and group are optional.")
    score_column: str = option("score", "The column of --scores to use, as BFW has several.")
    pairs: str = option(
        "", "LFW pairs, RFW's folder, BFW's table, a .bin or a CSV. Default: all pairs."
    )
    max_per_person: int = option(0, "With all pairs, cap each person's images.", at_least=0)
    attributes: str = option("", "lfw_attributes.txt, or a CSV by path or by person.")
    groups: str = option("", "The attribute columns to use, separated by commas. Default: all.")
    fmr: float = option(1e-3, "The overall FMR that sets the threshold.", above=0, below=1)
    calibration: str = option("", _CALIBRATION)
    bootstrap: int = option(
        200, "Replicates for the intervals: 0 for none, else 20 or more.", at_least=0, at_most=10000
    )
    seed: int = option(0, "Fixes the resampling, the cap and the clusters.", at_least=0)
    skip_missing: bool = option(
        False, "List pairs whose image is missing or unreadable, and go on without them."
    )
    name: str = option("", "The model's name. `compare` takes equal names as seeds of one method.")
    output: str = option("runs/evaluation", "The folder for report.html and metrics.json.")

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompareConfig(Options):
    """Compare evaluations made on the same pairs. The first is the baseline."""

    output: str = option("runs/comparison", "The folder for the table, the plot and the JSON.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CalibrateConfig(FaceOptions):
    """Fit a score calibration and a threshold on a cohort of faces, with no attributes."""

    method: str = option(
        "isolation",
        "isolation narrows the false-match gap most; none only sets a threshold.",
        choices=("isolation", "local", "offset", "none"),
    )
    fmr: float = option(1e-3, "The FMR that the threshold is set for.", above=0, below=1)
    output: str = option("", "The file to write.", required=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._exactly_one("model", "embeddings")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecisionOptions(Options):
    """A model, and how its scores become decisions."""

    model: str = option("", _MODEL, required=True)
    calibration: str = option("", _CALIBRATION)
    threshold: float | None = option(
        None, "Default: the calibration's, else the one set on the run's held-out people."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportConfig(DecisionOptions):
    """Publish a model for TF Serving, ONNX Runtime or LiteRT."""

    output: str = option(
        "", "The folder of numbered versions, or the .onnx or .tflite file.", required=True
    )
    format: str = option("savedmodel", "What to write.", choices=("savedmodel", "onnx", "litert"))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.format != "savedmodel" and (self.calibration or self.threshold is not None):
            raise LfaceError(
                f"--format={self.format} holds the embedder alone; "
                "--calibration and --threshold need --format=savedmodel."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class VerifyConfig(DecisionOptions):
    """Say whether two photos show the same person."""

    align: str = option("auto", _ALIGN, choices=_ALIGNS)
