"""What a model says of photos."""

import dataclasses

import numpy as np

from lface_tf.formats.status import OK
from lface_tf.metrics.templates import Templates


@dataclasses.dataclass(frozen=True)
class EmbeddedPhotos:
    """One row for each photo, in order. A photo that is not ok has zeros, and matches nothing.

    Attributes:
        status: "ok", "no_face", "unreadable", "too_large", "low_quality" or "several_faces".
        reasons: what was wrong, or "".
        embeddings: unit length, and not calibrated.
        templates: `vectors` and `offsets`. A pair scores its dot product less its mean offset.
        boxes: each face's x, y, width and height in the upright photo.
        features: what an appearance calibration needs, if the model gives them.
        several_faces: true where the photo's largest face is not the one in the middle.
    """

    status: list[str]
    reasons: list[str]
    embeddings: np.ndarray = dataclasses.field(repr=False)
    templates: Templates = dataclasses.field(repr=False)
    boxes: np.ndarray = dataclasses.field(repr=False)
    features: np.ndarray | None = dataclasses.field(repr=False)
    several_faces: np.ndarray = dataclasses.field(repr=False)

    @property
    def ok(self) -> np.ndarray:
        return np.array([status == OK for status in self.status], bool)

    def __len__(self) -> int:
        return len(self.status)


@dataclasses.dataclass(frozen=True, eq=False)
class Detection:
    """One face of a photo. Unless it is ok, its embedding is zeros and it matches nothing.

    Attributes:
        box: its x, y, width and height in the upright photo.
        status: "ok" or "low_quality".
        reason: what was wrong, or "".
        embedding: unit length, and not calibrated.
        template: its one row of `vectors` and `offsets`.
    """

    box: tuple[float, ...]
    status: str
    reason: str
    embedding: np.ndarray = dataclasses.field(repr=False)
    template: Templates = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Verification:
    """`match` is None where both photos are ok and the model has no threshold to decide by."""

    match: bool | None
    score: float
    threshold: float | None
    status_a: str
    status_b: str
    reasons: tuple[str, ...] = ("", "")

    def __bool__(self) -> bool:
        return bool(self.match)
