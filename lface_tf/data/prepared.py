"""Reads and writes a prepared folder: TFRecord shards, their index, and a manifest."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from lface_tf.errors import LfaceError
from lface_tf.formats import archives
from lface_tf.formats.folders import last_name
from lface_tf.storage import (
    PARTIAL,
    atomic_file,
    open_arrays,
    read_stamped,
    stamp,
    write_arrays,
    write_text,
)

MANIFEST, INDEX_FILE, DETECTOR_FILE = "manifest.json", "index.npz", "detector.onnx"
INDEX = np.dtype(
    [("shard", "<u4"), ("offset", "<u8"), ("length", "<u4"), ("label", "<i4"), ("crc", "<u4")]
)


class PreparedData:
    """Reads any record of a prepared folder directly, so an epoch can take any order."""

    def __init__(self, folder: Path) -> None:
        if PARTIAL in str(folder.resolve()) or not (folder / MANIFEST).is_file():
            raise LfaceError(f"{folder} is not complete prepared data. Run `lface prepare`.")
        self.folder = folder
        try:
            self.manifest = Manifest(**read_stamped("prepared data", folder / MANIFEST))
        except TypeError:
            raise LfaceError(f"{folder / MANIFEST} is damaged. Prepare the data again.") from None
        self._shards = [folder / name for name in self.manifest.shards]
        for shard, size in zip(self._shards, self.manifest.shards.values(), strict=True):
            if not shard.is_file() or shard.stat().st_size != size:
                raise LfaceError(f"{shard} is missing or truncated. Prepare the data again.")
        with open_arrays(folder / INDEX_FILE) as arrays:
            self.index = arrays["records"]
        if self.index.dtype != INDEX or self.index.shape != (self.manifest.num_images,):
            raise LfaceError(f"{folder / INDEX_FILE} is damaged. Prepare the data again.")

    def originals(self) -> tuple[Path, list[str]]:
        """Returns the source folder and each record's photo, if any photo was resized."""
        with open_arrays(self.folder / INDEX_FILE) as arrays:
            joined = arrays["originals"].tobytes() if "originals" in arrays.names else b""
        folder, *names = os.fsdecode(joined).split("\0")
        return Path(folder), names

    def has_originals(self) -> bool:
        folder, names = self.originals()
        return bool(names) and all((folder / name).is_file() for name in names)

    def read(self, rows: np.ndarray) -> list[bytes]:
        """Returns the serialised examples at `rows` of the index, and checks their checksums."""
        records = []
        for shard, offset, length, _, crc in self.index[rows].tolist():
            with self._shards[shard].open("rb", buffering=0) as file:
                file.seek(offset)
                records.append(file.read(length))
            if zlib.crc32(records[-1]) != crc:
                raise LfaceError(
                    f"{self._shards[shard]} is damaged at byte {offset:,}. Prepare the data again."
                )
        return records


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest:
    """Says what a prepared folder holds.

    Attributes:
        digest: a hash of the images, their labels and their order.
        source_state: a hash of the source's files as they were, which shows a stale cache.
        shards: the size of each shard's file, in bytes.
        classes: the name of the person with each label.
    """

    num_images: int
    num_classes: int
    image_size: int
    alignment: str
    digest: str
    source_state: str
    shards: dict[str, int]
    classes: list[str]


def is_prepared(folder: Path) -> bool:
    """Returns whether the folder is prepared data, or what is left of some."""
    has_both = (folder / INDEX_FILE).exists() and (folder / MANIFEST).exists()
    return has_both or any(folder.glob("faces-*-of-*.tfrecord"))


def write_shard(path: Path, shard: int, examples: Iterable[tuple[bytes, int]]) -> np.ndarray:
    """Writes images and labels, and returns their rows of the index."""
    rows, position = [], 0
    with atomic_file(path) as file:
        for image, label in examples:
            record = archives.face_example(image, label)
            rows.append((shard, position + archives.BEFORE, len(record), label, zlib.crc32(record)))
            position += file.write(archives.framed(record))
    return np.array(rows, INDEX)


def write_manifest(
    folder: Path, manifest: Manifest, index: np.ndarray, originals: Sequence[str] = ()
) -> None:
    """Writes the index, and then the manifest, which marks the folder as complete.

    `originals` is the source folder, followed by the path in it of each record's photo.
    """
    joined = np.frombuffer(os.fsencode("\0".join(originals)), np.uint8)
    write_arrays(
        folder / INDEX_FILE, {"records": index} | ({"originals": joined} if originals else {})
    )
    write_text(folder / MANIFEST, stamp("prepared data", dataclasses.asdict(manifest)))


def split_people(people: Iterable[str], shares: Mapping[str, float], seed: int) -> dict[str, str]:
    """Sets aside a share of the people for each part, and returns the part of each such person.

    Two folders of one name may be one person, as an id under two races is. They go to the same
    part.
    """
    everyone = shuffled(people, seed)
    order, parts = list(dict.fromkeys(map(own_name, everyone))), dict[str, str]()
    for part, share in shares.items():
        count = round(share * len(order))
        if share and count < 2:
            raise LfaceError(
                f"`{part}_share={share}` of {len(order)} people is fewer than the two needed."
            )
        parts |= dict.fromkeys(order[len(parts) : len(parts) + count], part)
    return {person: parts[own_name(person)] for person in everyone if own_name(person) in parts}


def shuffled(people: Iterable[str], seed: int | str) -> list[str]:
    """Shuffles names into an order that is the same with every machine and library version."""
    return sorted(
        set(people),
        key=lambda name: hashlib.sha256(f"{seed}/{name}".encode(errors="replace")).digest(),
    )


def own_name(person: str) -> str:
    """Returns a name without the folders above it, or the ~2 that marks a namesake's class."""
    return re.sub(r"~\d+\Z", "", last_name(person))
