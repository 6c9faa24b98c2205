"""Holds the crops on disk, since labels are known only once every image has been checked."""

import hashlib
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from lface_tf.data.prepared import INDEX, write_shard
from lface_tf.data.sources import Source
from lface_tf.faces.cropping import Cropper
from lface_tf.faces.source_image import SourceImage
from lface_tf.faces.workers import map_images
from lface_tf.formats import images
from lface_tf.formats.status import Failure
from lface_tf.progress import progress_bar

DIGEST = np.dtype("V16")
_SHARD_BYTES = 128 * 2**20


def digest_of(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[: DIGEST.itemsize]


class Spool:
    """
    Attributes:
        lengths: of each face's crop, or 0 where it has none.
        digests: of each face's file, or zeros where it has not been read.
        several_faces: true where a larger face than the crop's was passed over.
        resized: whether any photo was stretched to the square, with no face looked for.
    """

    def __init__(self, source: Source, file: IO[bytes]) -> None:
        self._source, self._file = source, file
        count = len(source.faces)
        self._offsets, self.lengths = np.zeros(count, np.uint64), np.zeros(count, np.uint32)
        self.digests = np.zeros(count, DIGEST)
        self.several_faces = np.zeros(count, bool)
        self.resized = False

    def fill(self, rows: np.ndarray, cropper: Cropper) -> dict[str, str]:
        """Crops these faces, and returns the reasons of those that failed."""
        faces, failed = self._source.only(rows).faces, {}
        for row, result in zip(rows, map_images(_encode, cropper, faces, "Reading"), strict=True):
            if isinstance(result, Failure):
                failed[self._source.faces[row].name] = result.reason
            else:
                self._offsets[row] = self._file.tell()
                crop, self.digests[row], self.several_faces[row], resized = result
                self.resized |= resized
                self.lengths[row] = self._file.write(crop)
        return failed

    def read(self, row: int) -> bytes:
        self._file.seek(int(self._offsets[row]))
        return self._file.read(int(self.lengths[row]))

    def write_shards(
        self, folder: Path, rows: np.ndarray, labels: np.ndarray
    ) -> tuple[dict[str, int], np.ndarray]:
        """Each shard's size, and the index. `labels` has each person's."""
        count = 1 + int(self.lengths[rows].sum()) // _SHARD_BYTES
        sizes, index, person = {}, np.empty(len(rows), INDEX), self._source.person
        with progress_bar("Packing", len(rows), "images") as bar:
            parts = zip(np.array_split(rows, count), np.array_split(index, count), strict=True)
            for shard, (own, entries) in enumerate(parts):
                path = folder / f"faces-{shard:05d}-of-{count:05d}.tfrecord"
                examples = ((self.read(row), int(labels[person[row]])) for row in own)
                entries[:] = write_shard(path, shard, examples)
                sizes[path.name] = path.stat().st_size
                bar.update(len(own))
        return sizes, index


def _encode(cropper: Cropper, face: SourceImage) -> tuple[bytes, bytes, bool, bool]:
    """The bytes to store, without loss, then the face's `digests`, `several_faces`, `resized`."""
    data = face.read()
    photo: bytes | Image.Image = data
    resized = False
    if cropper.alignment == "none":
        photo, plain_jpeg = images.decode(data)
        resized = photo.size != (cropper.size, cropper.size)
        if plain_jpeg and not resized:
            return data, digest_of(data), False, False
    crop = cropper.crop(photo, face.landmarks)
    stored = images.encode_png(Image.fromarray(crop.pixels))
    return stored, digest_of(data), crop.several_faces, resized
