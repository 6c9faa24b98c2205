"""Frames the training faces as the fine-tuned model will frame them when it is served."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from lface_tf.data.cache import DEMO, open_data, open_originals
from lface_tf.data.prepared import PreparedData, is_prepared
from lface_tf.data.records import parse
from lface_tf.errors import LfaceError
from lface_tf.faces.cropping import Cropper, attempt
from lface_tf.formats import images
from lface_tf.formats.folder import list_folder
from lface_tf.formats.status import Failure

_log = logging.getLogger(__name__)
_SAMPLE = 25
# The least intersection over union of a face's box in an image and in that image's own crop.
_IN_PLACE = 0.7


@dataclasses.dataclass(frozen=True)
class Framing:
    """How a network that takes aligned faces gets them.

    Attributes:
        detector: YuNet's graph. Without it, faces are found by MTCNN.
    """

    size: int
    detector: bytes | None

    def open(self, data: str, cache: Path, *, may_write: bool) -> PreparedData:
        """The data as it is if its images are aligned crops, and else their aligned faces.

        Several workers may not write to `cache`, since they would all do so at once.
        """
        if data != DEMO and is_prepared(Path(data)):
            prepared = PreparedData(Path(data))
            if not self._are_photos(prepared):
                return prepared
            if not may_write or not prepared.has_originals():
                raise _not_aligned("data", prepared)
            _log.info("%s is not aligned, so its faces are found in the original photos.", data)
            return open_originals(prepared, cache, Cropper(self.size, "detect", self.detector))
        if data == DEMO or not Path(data).is_dir():
            return open_data(data, cache, self.size)
        files = [Path(data, path) for path in list_folder(Path(data)).paths]
        if self._need_aligning(list(_read_some(files))):
            return open_data(data, cache, self.size, "detect", self.detector)
        return open_data(data, cache, self.size)

    def check(self, setting: str, prepared: PreparedData) -> None:
        """Refuses prepared data that holds whole photos."""
        if self._are_photos(prepared):
            raise _not_aligned(setting, prepared)

    def _are_photos(self, prepared: PreparedData) -> bool:
        if prepared.manifest.alignment != "none":
            return False
        if prepared.has_originals():
            folder, names = prepared.originals()
            return self._need_aligning(list(_read_some([folder / name for name in names])))
        rows = np.arange(min(_SAMPLE, len(prepared.index)))  # The records are shuffled.
        return self._need_aligning(list(parse(prepared.read(rows))[0].numpy()), by_size=False)

    def _need_aligning(self, files: list[bytes], *, by_size: bool = True) -> bool:
        """Whether most are larger than the network's input, or have their face out of place."""
        decoded = [attempt(images.decode, file) for file in files]
        photos = [photo.image for photo in decoded if not isinstance(photo, Failure)]
        if by_size and 2 * sum(max(photo.size) > self.size for photo in photos) > len(photos):
            return True
        if not self.detector:
            return False
        cropper = Cropper(self.size, "detect", self.detector)
        stretched = (images.resize(photo, self.size) for photo in photos)
        return 2 * sum(_is_out_of_place(cropper, image) for image in stretched) > len(photos)


def _read_some(files: list[Path]) -> Iterator[bytes]:
    for file in files[:: len(files) // _SAMPLE + 1]:
        with contextlib.suppress(images.BadImage, OSError):  # Preparing them reports these.
            yield images.read_file(file)


def _is_out_of_place(cropper: Cropper, image: Image.Image) -> bool:
    """Whether aligning moves the face. One that cannot be found, as in a poor crop, is in place."""
    try:
        found = cropper.crop(image)
        aligned = cropper.crop(Image.fromarray(found.pixels))
    except images.BadImage:
        return False
    corners, sides = np.hsplit(np.array([found.box, aligned.box]), 2)
    shared = ((corners + sides).min(axis=0) - corners.max(axis=0)).clip(0).prod()
    return bool(shared < _IN_PLACE * (sides.prod(axis=1).sum() - shared))


def _not_aligned(setting: str, prepared: PreparedData) -> LfaceError:
    return LfaceError(
        f"`{setting}`: the faces in {prepared.folder} are not aligned, and the model of "
        "`init_from` aligns the faces that it is sent. Prepare them again with `detector=yunet`."
    )
