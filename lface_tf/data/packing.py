"""Crops the faces of a source, and packs them into the files of a prepared folder."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import logging
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

import numpy as np
from PIL import Image

from lface_tf.data.prepared import (
    DETECTOR_FILE,
    INDEX,
    Manifest,
    shuffled,
    split_people,
    write_manifest,
    write_shard,
)
from lface_tf.data.sources import Source
from lface_tf.errors import LfaceError, some_of
from lface_tf.faces.crops import Cropper, SourceImage, map_images
from lface_tf.formats import images
from lface_tf.formats.folders import escaped
from lface_tf.formats.image_lists import subset_text
from lface_tf.formats.images import Failure
from lface_tf.formats.tables import csv_text
from lface_tf.progress import progress_bar
from lface_tf.storage import CROP_SOFTWARE, write_text

_log = logging.getLogger(__name__)

SET_ASIDE, CROPS = "set_aside", "crops"
_UNSAFE = re.compile(r'[\x00-\x1f/\\:*?"<>|\udc80-\udcff]|\A\.|[\s.,;]\Z')
_LONGEST_NAME = 200
_DIGEST = np.dtype("V16")
_SHARD_BYTES = 128 * 2**20


@dataclasses.dataclass(frozen=True)
class Packing:
    """Says how a source is to be packed.

    Attributes:
        shares: the share of the people to set aside in each part.
        as_jpeg: whether a crop that has to be encoded is stored as JPEG, and not as PNG.
        is_bgr: whether the source's images have red and blue swapped.
        source_state: what the manifest records of the source's files, for a cache.
    """

    cropper: Cropper
    shares: Mapping[str, float] = dataclasses.field(default_factory=dict)
    min_images: int = 1
    seed: int = 0
    as_jpeg: bool = False
    is_bgr: bool = False
    write_crops: bool = False
    source_state: str = ""


@dataclasses.dataclass(frozen=True)
class PrepareSummary:
    """Says what was packed, and what was left out and why.

    Attributes:
        duplicates: the number of images that are also filed under another person.
        set_aside: the number of images in each set-aside part.
        images: the folder that the lists of those parts refer to.
        several_faces: the packed images whose largest face is not the one that was taken.
    """

    manifest: Manifest
    left_out: dict[str, str]
    duplicates: int
    set_aside: dict[str, int]
    images: Path
    several_faces: list[str]


def pack(source: Source, packing: Packing, draft: Path, output: Path) -> PrepareSummary:
    """Fills the empty folder `draft`, which the caller then moves to `output`."""
    present = [source.people[number] for number in np.unique(source.person)]
    parts = split_people(present, packing.shares, packing.seed)
    is_aside = np.array([person in parts for person in source.people], bool)[source.person]
    aside = np.flatnonzero(is_aside)

    with tempfile.TemporaryFile(dir=draft) as file:
        spool = _Spool(source, file)
        left_out = source.left_out | spool.fill(np.flatnonzero(~is_aside), packing)

        usable = spool.lengths > 0
        counts = np.bincount(source.person[usable], minlength=len(source.people))
        has_enough = counts >= packing.min_images
        kept = usable & has_enough[source.person]
        too_few = f"the person has fewer than {packing.min_images} usable images"
        left_out |= dict.fromkeys(_names_where(source, usable & ~kept), too_few)
        classes = _class_names([source.people[number] for number in np.flatnonzero(has_enough)])
        _check_classes(source, len(classes), left_out)
        manifest = _write_records(draft, source, packing, spool, kept, classes)

        if packing.write_crops:
            if failed := spool.fill(aside, packing):
                _log.warning("These set-aside images have no crop: %s.", some_of(failed))
            cropped = np.flatnonzero(spool.lengths)
            _write_crops(draft, source, cropped, _class_names(present), spool.read)

    set_aside = _write_set_aside(draft, source, aside, parts, spool.digests, packing.is_bgr)
    duplicates = _find_duplicates(source, spool.digests)
    write_text(draft / "duplicates.csv", csv_text([("set", "path", "person"), *duplicates]))
    write_text(draft / "left_out.csv", csv_text([("path", "reason"), *sorted(left_out.items())]))
    return PrepareSummary(
        manifest=manifest,
        left_out=left_out,
        duplicates=len(duplicates),
        set_aside=set_aside,
        images=source.folder or output / SET_ASIDE,
        several_faces=_names_where(source, spool.several_faces & kept),
    )


def _write_records(
    folder: Path,
    source: Source,
    packing: Packing,
    spool: _Spool,
    kept: np.ndarray,
    classes: Mapping[str, str],
) -> Manifest:
    """Writes the kept crops in a random order, with their index, manifest and detector."""
    numbers = {person: label for label, person in enumerate(classes)}
    labels = np.array([numbers.get(person, -1) for person in source.people])
    rows = np.random.default_rng(packing.seed).permutation(np.flatnonzero(kept))
    shards, index = spool.write_shards(folder, rows, labels)
    manifest = Manifest(
        num_images=len(rows),
        num_classes=len(classes),
        image_size=packing.cropper.size,
        alignment=packing.cropper.alignment,
        digest=hashlib.sha256(index.data).hexdigest(),
        source_state=packing.source_state,
        shards=shards,
        classes=list(classes.values()),
    )
    write_manifest(folder, manifest, index, _originals(source, rows) if spool.resized else ())
    if packing.cropper.detector:
        (folder / DETECTOR_FILE).write_bytes(packing.cropper.detector)
    return manifest


class _Spool:
    """Holds the crops in a temporary file, since the labels are known only when all are checked.

    Attributes:
        lengths: the length of each face's crop, or 0 if it has none.
        digests: a hash of each face's file, or zeros if the file has not been read.
        several_faces: true where a larger face than the crop's was passed over.
        resized: whether any photo was stretched to the square, with no face looked for.
    """

    def __init__(self, source: Source, file: IO[bytes]) -> None:
        self._source, self._file = source, file
        count = len(source.faces)
        self._offsets, self.lengths = np.zeros(count, np.uint64), np.zeros(count, np.uint32)
        self.digests = np.zeros(count, _DIGEST)
        self.several_faces = np.zeros(count, bool)
        self.resized = False

    def fill(self, rows: np.ndarray, packing: Packing) -> dict[str, str]:
        """Crops the faces at `rows`, and returns the reason for each that failed."""
        faces, failed = self._source.only(rows).faces, {}
        self._file.seek(0, os.SEEK_END)
        encode = functools.partial(_encode, as_jpeg=packing.as_jpeg, is_bgr=packing.is_bgr)
        results = map_images(encode, packing.cropper, faces, "Reading")
        for row, result in zip(rows, results, strict=True):
            if isinstance(result, Failure):
                failed[self._source.faces[row].name] = result.reason
            else:
                self._offsets[row] = self._file.tell()
                self.lengths[row] = self._file.write(result.content)
                self.digests[row], self.several_faces[row] = result.digest, result.several_faces
                self.resized |= result.resized
        return failed

    def read(self, row: int) -> bytes:
        self._file.seek(int(self._offsets[row]))
        return self._file.read(int(self.lengths[row]))

    def write_shards(
        self, folder: Path, rows: np.ndarray, labels: np.ndarray
    ) -> tuple[dict[str, int], np.ndarray]:
        """Returns each shard's size, and the index. `labels` has each person's label."""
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


class _EncodedCrop(NamedTuple):
    """The bytes to store for one face, and what `_Spool` records about it."""

    content: bytes
    digest: bytes
    several_faces: bool = False
    resized: bool = False


def _encode(cropper: Cropper, face: SourceImage, *, as_jpeg: bool, is_bgr: bool) -> _EncodedCrop:
    """Crops and encodes one face. A sound JPEG that needs no change is stored as it is."""
    data = face.read()
    photo: bytes | Image.Image = data
    resized = False
    if is_bgr or cropper.alignment == "none":
        image, plain_jpeg = images.decode(data)
        resized = cropper.alignment == "none" and image.size != (cropper.size, cropper.size)
        if plain_jpeg and not (resized or is_bgr):
            return _EncodedCrop(data, _digest(data))
        photo = _swap_red_and_blue(image) if is_bgr else image
    crop = cropper.crop(photo, face.landmarks)
    encode = images.encode_jpeg if as_jpeg else images.encode_png
    return _EncodedCrop(
        encode(Image.fromarray(crop.pixels)), _digest(data), crop.several_faces, resized
    )


def _swap_red_and_blue(image: Image.Image) -> Image.Image:
    return Image.merge("RGB", image.split()[::-1])


def _names_where(source: Source, chosen: np.ndarray) -> list[str]:
    return [face.name for face in source.only(np.flatnonzero(chosen)).faces]


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[: _DIGEST.itemsize]


def _class_names(people: list[str]) -> dict[str, str]:
    """Names and orders the people without the folders above them, which in BUPT are races."""
    names, seen = {}, Counter[str]()
    for person in sorted(shuffled(people, 0), key=lambda person: person.rpartition("/")[2]):
        name = person.rpartition("/")[2]
        seen[name] += 1
        names[person] = name if seen[name] == 1 else f"{name}~{seen[name]}"
    return names


def _check_classes(source: Source, count: int, left_out: dict[str, str]) -> None:
    if count == 1 and source.is_records:
        _log.warning("Every record of %s has the same label; training needs two.", source.origin)
    elif count < 2:
        reasons = some_of([f"{path}: {reason}" for path, reason in left_out.items()], 3)
        raise LfaceError(
            f"{source.origin} has usable images of {'only one identity' if count else 'nobody'}; "
            f"training needs at least two people.{f' Left out: {reasons}.' if reasons else ''}"
        )


def _originals(source: Source, rows: np.ndarray) -> list[str]:
    """Lists the source's photos, in which fine-tuning can find the faces at their full detail."""
    faces = source.only(rows).faces
    return [] if source.is_records else [str(faces[0].origin.resolve()), *(f.name for f in faces)]


def _find_duplicates(source: Source, digests: np.ndarray) -> list[tuple[int, str, str]]:
    """Finds identical files that are filed under more than one person.

    It returns the number of its set, the path and the person for each. A digest of zeros is
    unknown.
    """
    order = np.argsort(digests, kind="stable")
    ordered, person = digests[order], source.person[order]
    clash = (ordered[1:] == ordered[:-1]) & (person[1:] != person[:-1])
    shared = np.unique(ordered[1:][clash])
    shared = shared[shared != np.zeros((), digests.dtype)]
    ends = (np.searchsorted(ordered, shared, side) for side in ("left", "right"))
    sets = sorted(order[start:end].tolist() for start, end in zip(*ends, strict=True))
    faces = ((number, source.faces[row]) for number, rows in enumerate(sets, 1) for row in rows)
    return [(number, face.name, face.person) for number, face in faces]


def _write_set_aside(
    folder: Path,
    source: Source,
    rows: np.ndarray,
    parts: Mapping[str, str],
    digests: np.ndarray,
    is_bgr: bool,
) -> dict[str, int]:
    """Lists the images of each set-aside part, and returns how many each part has.

    The lists keep the images with no face, so that an audit can count its own failures. The images
    are copied if `--images` could not read the source. Their hashes are added to `digests`.
    """
    listed: dict[str, list[str]] = {part: [] for part in parts.values()}
    folders = {person: person for person in parts}
    for row, face, place in _file_names(source, rows, folders, ".png" if is_bgr else ""):
        try:
            if data := face.read():
                digests[row] = _digest(data)
            if is_bgr:
                data = images.encode_png(_swap_red_and_blue(images.decode(data).image))
        except images.BadImage:
            data = b""
        if not source.folder:
            _write(folder / SET_ASIDE / place, data)
        listed[parts[face.person]].append(face.name if source.folder else place)
    for part, names in listed.items():
        write_text(folder / f"{part}.txt", subset_text(names))
    return {part: len(names) for part, names in listed.items()}


def _write_crops(
    folder: Path,
    source: Source,
    rows: np.ndarray,
    names: Mapping[str, str],
    read: Callable[[int], bytes],
) -> None:
    """Writes the pixels that training will see, as PNG. `names` has each person's folder."""
    with progress_bar("Writing crops", len(rows), "images") as bar:
        for row, _, place in _file_names(source, rows, names, ".png"):
            image = images.decode(read(row)).image
            _write(folder / CROPS / place, images.encode_png(image, CROP_SOFTWARE))
            bar.update()


def _file_names(
    source: Source, rows: np.ndarray, names: Mapping[str, str], suffix: str = ""
) -> Iterator[tuple[int, SourceImage, str]]:
    """Yields each row, its face and a path. A file keeps its name, for a table of attributes."""
    taken = set()
    for row in rows:
        face = source.faces[row]
        file = PurePosixPath(face.name)
        person, stem = _safe_file_name(names[face.person]), _safe_file_name(file.stem)
        ending = suffix or (
            file.suffix if re.fullmatch(r"\.\w{1,5}", file.suffix, re.A) else ".jpg"
        )
        while (place := f"{person}/{stem}{ending}").casefold() in taken:
            stem += f"~{row}"
        taken.add(place.casefold())
        yield row, face, place


def _safe_file_name(name: str) -> str:
    """Turns a name into a file name that is valid on any system."""
    name = escaped(name, _UNSAFE)
    if len(encoded := name.encode()) > _LONGEST_NAME:
        return f"{name[:40]}~{hashlib.sha256(encoded).hexdigest()[:16]}"
    return name


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
