"""The settings that the commands over a model and photos share."""

import dataclasses
from typing import Any

from lface_tf.errors import LfaceError
from lface_tf.options import Options, PathLike, option, reads

FACES = "Finding and embedding faces"
SUBSET = "Use only these images: a list of paths, or an LFW people file."
LANDMARKS = "Align by this file: a path and five points on each line."
MODEL = "An imported model, a run folder or an export."
DETECTOR = "Find faces with YuNet: yunet, which is downloaded, or its .onnx file."
OTHER_DETECTOR = f"{DETECTOR} Default: the model's own detector."
APPEARANCE = (
    "Take the features for an appearance calibration from this second model. "
    "Default: the one that the calibration was made with."
)
ALIGN = "auto aligns as the model's training images were aligned."
ALIGNS = ("auto", "none", "detect")
PERSON_DEPTH = (
    "The person is the Nth folder under the root. 0 takes the one that holds the photo, unless "
    "that is ambiguous."
)
CALIBRATION = "A file from `lface calibrate`."
QUALITY_GATE = "Refuse a face that is too poor to recognise. Default: as the model has it."


class _ModelChoices(Options):
    """The base of the settings that change what a model does with a photo."""

    def decisions(self) -> dict[str, Any]:
        """The arguments of `LoadedModel.with_settings`."""
        names = ("calibration", "threshold", "detector", "appearance_from", "quality_gate")
        return {name: value for name, value in vars(self).items() if name in names}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PhotoOptions(_ModelChoices):
    """A model, and a folder of photos for it to embed."""

    model: PathLike = reads(MODEL)
    images: PathLike = reads("A folder of <person>/<photo>, for `model`.")
    align: str = option("auto", ALIGN, choices=ALIGNS, group=FACES)
    landmarks: PathLike = reads(LANDMARKS, group=FACES)
    detector: PathLike = reads(OTHER_DETECTOR, names=("yunet",), group=FACES)
    appearance_from: PathLike = reads(APPEARANCE, group=FACES)
    quality_gate: bool | None = option(None, QUALITY_GATE, group=FACES)
    subset: PathLike = reads(SUBSET)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_images()
        self._only_with(
            "model", "align", "landmarks", "detector", "appearance_from", "quality_gate"
        )
        if self.detector and (self.landmarks or self.align == "none"):
            raise LfaceError("`detector` has no effect with `landmarks` or `align=none`.")
        if self.landmarks and self.align != "auto":
            raise LfaceError("Give `landmarks` or `align`, not both.")

    def _check_images(self) -> None:
        self._only_with("model", "images")


@dataclasses.dataclass(frozen=True, kw_only=True)
class FaceOptions(PhotoOptions):
    """Faces, as photos or as stored embeddings."""

    embeddings: PathLike = reads("An .npz file with paths and embeddings, from any model.")
    person_depth: int = option(0, PERSON_DEPTH, at_least=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOptions(_ModelChoices):
    """A model, and how it makes templates of photos."""

    model: PathLike = reads(MODEL, required=True)
    calibration: PathLike = reads(CALIBRATION)
    detector: PathLike = reads(OTHER_DETECTOR, names=("yunet",), group=FACES)
    appearance_from: PathLike = reads(APPEARANCE, group=FACES)
    quality_gate: bool | None = option(None, QUALITY_GATE, group=FACES)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecisionOptions(ModelOptions):
    """A model, and how its scores become decisions."""

    threshold: float | None = option(
        None, "Default: the calibration's, else the one set on the run's held-out people."
    )
