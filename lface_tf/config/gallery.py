"""The settings of `enroll`, `identify` and `unenroll`."""

import dataclasses

from lface_tf.config.options import Options, PathLike, option, reads, writes
from lface_tf.config.photos import ALIGN, ALIGNS, MODEL, PERSON_DEPTH, SUBSET, ModelOptions
from lface_tf.errors import LfaceError

_GALLERY = "The gallery's file."
_JSON = "Print one JSON object a line."


@dataclasses.dataclass(frozen=True, kw_only=True)
class GalleryOptions(ModelOptions):
    """A model, and how it searches a gallery."""

    align: str = option("auto", ALIGN, choices=ALIGNS)
    fpir: float | None = option(
        None,
        "The share of strangers that may be taken for someone enrolled. Enrolling stores it. "
        "Default: 0.01, or the stored one if that is stricter.",
        above=0,
        below=1,
    )
    uncalibrated: bool = option(
        False,
        "Enrol and name people with no calibration. Strangers whom the model crowds together, "
        "such as small children, are then often taken for members.",
    )
    json: bool = option(False, _JSON)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnrollConfig(GalleryOptions):
    """Add people who have agreed to it to a gallery."""

    gallery: PathLike = writes(f"{_GALLERY} It is made if it is not there.", required=True)
    images: PathLike = reads("A folder of <person>/<photo>.")
    subset: PathLike = reads(SUBSET)
    person_depth: int = option(0, PERSON_DEPTH, at_least=0)
    name: str = option("", "Enrol one person, from the photos that are given as arguments.")
    from_gallery: PathLike = reads(
        "Copy everyone from this uncalibrated gallery to a new, calibrated one, without photos."
    )
    force: bool = option(
        False,
        "Add photos even if they are unlike the others of that name, or show someone who is "
        "there under another name.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._exactly_one("images", "name", "from_gallery")
        self._only_with("images", "subset", "person_depth")


@dataclasses.dataclass(frozen=True, kw_only=True)
class IdentifyConfig(GalleryOptions):
    """Say which enrolled person each photo shows, or that it is a stranger."""

    model: PathLike = reads(MODEL)
    gallery: PathLike = reads(_GALLERY, required=True)
    images: PathLike = reads("Identify every photo under this folder too.")
    all: bool = option(False, "Identify every face in each photo, and give its box.")
    list: bool = option(False, "List the people who are enrolled. It needs no model.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.model or self.list):
            raise LfaceError(f"`model` is required. {MODEL}")
        if self.list and (self.images or self.all):
            raise LfaceError("`list` identifies nothing, so it takes neither `images` nor `all`.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class UnenrollConfig(Options):
    """Erase people from a gallery."""

    gallery: PathLike = writes(_GALLERY, required=True)
    model: PathLike = reads("Accepted so that one flagfile serves; erasing needs no model.")
    json: bool = option(False, _JSON)
