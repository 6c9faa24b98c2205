"""The one path from a photo to a network's input, for training, evaluation and verification."""

import dataclasses
import importlib.util
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from lface_tf.errors import missing_extra
from lface_tf.faces.alignment import align
from lface_tf.faces.crop import Crop
from lface_tf.faces.photo import Held, Photo, decoded, hold, read
from lface_tf.formats import images
from lface_tf.formats.status import Failure
from lface_tf.runtime import start_tensorflow
from lface_tf.threads import map_ahead

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Cropper:
    """
    Attributes:
        alignment: "none" (stretch to a square), "landmarks" or "detect".
        detector: YuNet's graph. Without it, "detect" uses MTCNN.
    """

    size: int
    alignment: str = "none"
    detector: bytes | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.uses_mtcnn and not importlib.util.find_spec("mtcnn"):
            raise missing_extra(
                "Finding faces with MTCNN (or pass `detector=yunet`, or `align=none` if yours are "
                "aligned)",
                "detect",
            )

    @property
    def uses_mtcnn(self) -> bool:
        return self.alignment == "detect" and not self.detector

    def crop(self, photo: Held, landmarks: np.ndarray | None = None) -> Crop:
        """The main face. Whatever is wrong with the photo is a `BadImage`."""
        if self.alignment == "detect" and self.detector:
            from lface_tf.faces.yunet import crop_main_face

            return crop_main_face(self.detector, self.size, read(photo))
        image = decoded(photo)
        box: tuple[float, ...] = (0, 0, *image.size)
        several_faces = False
        if self.uses_mtcnn:
            start_tensorflow()
            from lface_tf.faces.mtcnn import find_face

            (landmarks, box), several_faces = find_face(image)
        if landmarks is None:
            return Crop(np.asarray(images.resize(image, self.size)), box)
        return Crop(np.asarray(align(image, landmarks, self.size)), box, several_faces)

    def crop_each(self, photos: Iterable[Photo]) -> Iterator[Crop | Failure]:
        """The main face of each, in order, or why it has none."""

        def finish(photo: Held | Failure) -> Crop | Failure:
            return photo if isinstance(photo, Failure) else attempt(self.crop, photo)

        held = (attempt(hold, photo) for photo in photos)
        return map(finish, held) if self.uses_mtcnn else map_ahead(finish, held)

    def crop_every_face(self, photo: Photo) -> list[Crop]:
        """The largest first. Whatever is wrong with the photo is a `BadImage`."""
        image = decoded(hold(photo))
        if self.detector:
            from lface_tf.faces.yunet import crop_every_face

            return crop_every_face(self.detector, self.size, image)
        start_tensorflow()
        from lface_tf.faces.mtcnn import find_faces

        tried = [
            (attempt(align, image, points, self.size), box) for points, box in find_faces(image)
        ]
        return [Crop(np.asarray(crop), box) for crop, box in tried if not isinstance(crop, Failure)]


def attempt(work: Callable[..., Result], *arguments: Any) -> Result | Failure:
    try:
        return work(*arguments)
    except images.BadImage as error:
        return error.failure
