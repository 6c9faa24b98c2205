"""Turns a source of faces into prepared data, for `lface prepare` and for `lface train`."""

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
    PreparedData,
    is_prepared,
    shuffled,
    split_people,
    write_manifest,
    write_shard,
)
from lface_tf.data.sources import (
    Source,
    SwappedColours,
    check_channels,
    read_source,
    source_of_files,
)
from lface_tf.errors import LfaceError, some_of
from lface_tf.faces.crops import Cropper, SourceImage, map_images
from lface_tf.faces.orl import unpack_demo
from lface_tf.formats.folders import AmbiguousLayout, escaped, last_name, list_folder
from lface_tf.formats.image_lists import subset_text
from lface_tf.formats.images import BadImage, Failure, decode, encode_jpeg, encode_png
from lface_tf.formats.tables import csv_text
from lface_tf.models.hub import read_detector
from lface_tf.models.settings import DETECTOR, LANDMARKS, PERSON_DEPTH, SUBSET
from lface_tf.options import Options, PathLike, check_inputs, command, option, reads, writes
from lface_tf.progress import progress_bar
from lface_tf.storage import CROP_SOFTWARE, PARTIAL, replacing_files, write_text

_log = logging.getLogger(__name__)

DEMO = "demo"
SET_ASIDE, CROPS = "set_aside", "crops"
_UNSAFE = re.compile(r'[\x00-\x1f/\\:*?"<>|\udc80-\udcff]|\A\.|[\s.,;]\Z')
_LONGEST_NAME = 200
_DIGEST = np.dtype("V16")
_SHARD_BYTES = 128 * 2**20
# A smaller crop has less detail to spare, and is quick to decode as PNG.
_JPEG_FROM = 112


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrepareConfig(Options):
    """Check, align and pack face images into shuffled TFRecord shards."""

    source: PathLike = reads(
        "An image folder, a CSV of path and person, a .rec file, WebDataset shards, TFRecords, or "
        "CelebA's download.",
        required=True,
    )
    output: PathLike = writes("The folder to create.", required=True, kind="prepared data")
    image_size: int = option(112, "The side of the stored images.", at_least=16, at_most=512)
    detector: PathLike = reads(f"{DETECTOR} It implies `align=detect`.", names=("yunet",))
    test_share: float = option(
        0.0, "The share of people set aside in test.txt.", at_least=0, below=1
    )
    calibration_share: float = option(
        0.0, "The share of people set aside in calibration.txt.", at_least=0, below=1
    )
    min_images: int = option(1, "Leave out training people with fewer usable images.", at_least=1)
    overwrite: bool = option(False, "Replace prepared data that is already at `output`.")

    images: PathLike = reads(
        "For a list as `source`, its images' folder. Default: beside the list.", group="Source"
    )
    person_depth: int = option(0, PERSON_DEPTH, at_least=0, group="Source")
    subset: PathLike = reads(SUBSET, group="Source")
    channels: str = option(
        "auto",
        "The order of the colours in a .rec file or in shards. bgr swaps red and blue. auto takes "
        "them as rgb, and stops if the faces look blue.",
        choices=("auto", "rgb", "bgr"),
        group="Source",
    )

    align: str = option(
        "none",
        "detect finds and aligns the face in each photo.",
        choices=("none", "detect"),
        group="Alignment",
    )
    landmarks: PathLike = reads(LANDMARKS, group="Alignment")

    lossless: bool = option(
        False,
        f"Store aligned crops of {_JPEG_FROM} px or more as PNG, not JPEG. They are then three "
        "times as large, and slower to read.",
        group="Records",
    )
    write_crops: bool = option(
        False, "Also write the aligned faces as crops/<person>/<photo>.png.", group="Records"
    )
    seed: int = option(0, "Fixes the split and the shuffle.", at_least=0, group="Records")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.landmarks and (self.align == "detect" or self.detector):
            raise LfaceError("Give `landmarks`, or `align=detect` or `detector`, not both.")
        if self.calibration_share + self.test_share >= 1:
            raise LfaceError("`calibration_share` and `test_share` leave nobody to train on.")

    @property
    def alignment(self) -> str:
        return "landmarks" if self.landmarks else "detect" if self.detector else self.align

    @property
    def stores_jpeg(self) -> bool:
        """Whether crops are encoded as JPEG. Photos that are only resized are always PNG."""
        is_changed = self.alignment != "none" or self.channels == "bgr"
        return is_changed and self.image_size >= _JPEG_FROM and not self.lossless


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


@command(PrepareConfig)
def prepare(config: PrepareConfig) -> PrepareSummary:
    """Checks, aligns and packs face images for training. It takes `lface prepare`'s flags.

    >>> summary = lf.prepare(source="photos", output="data/mine", image_size=32)
    >>> summary.manifest.num_classes, summary.left_out
    (16, {})
    """
    output, images = Path(config.output), Path(config.images) if config.images else None
    _check_output(output, overwrite=config.overwrite)
    cropper = Cropper(config.image_size, config.alignment, read_detector(config.detector))
    with (
        replacing_files(output, "prepared data", replace=config.overwrite) as draft,
        tempfile.TemporaryDirectory(dir=draft) as scratch,
    ):
        source = read_source(Path(config.source), config.person_depth, images, Path(scratch))
        if output.exists():
            check_inputs(config, source.listed, "a listed image")
        check_channels(source, config.channels)
        if config.subset:
            source = source.subset(Path(config.subset))
        if config.landmarks:
            source = source.with_landmarks(Path(config.landmarks))
        packing = _Packing(
            cropper,
            shares={"test": config.test_share, "calibration": config.calibration_share},
            min_images=config.min_images,
            seed=config.seed,
            as_jpeg=config.stores_jpeg,
            is_bgr=config.channels == "bgr",
            write_crops=config.write_crops,
        )
        return _pack(source, packing, draft, output)


def prepare_command(config: PrepareConfig) -> None:
    """Runs `lface prepare`, and prints what was packed, set aside and left out."""
    summary, output = prepare(**vars(config)), Path(config.output)
    manifest, size = summary.manifest, summary.manifest.image_size
    print(
        f"Packed {manifest.num_images:,} images of {manifest.num_classes:,} people into {output} "
        f"({size}×{size}, alignment: {manifest.alignment}, shards: {len(manifest.shards)})."
    )
    for part, count in summary.set_aside.items():
        depth = f" --person_depth={config.person_depth}" if config.person_depth else ""
        print(
            f"Set aside {count:,} images: --images={summary.images} "
            f"--subset={output / part}.txt{depth}"
        )
    if config.write_crops:
        print(f"The aligned faces are in {output / CROPS}.")
    if summary.left_out:
        print(f"Left out {len(summary.left_out):,}, all listed in {output / 'left_out.csv'}:")
    for reason, count in Counter(summary.left_out.values()).most_common():
        paths = sorted(path for path, why in summary.left_out.items() if why == reason)
        print(f"  {count:,} {reason}: {some_of([repr(path) for path in paths], 3)}")
    if summary.several_faces:
        print(
            f"In {len(summary.several_faces):,} images a central face was taken, though another is "
            f"larger: {some_of([repr(path) for path in summary.several_faces], 3)}."
        )
    if summary.duplicates:
        print(
            f"{summary.duplicates:,} images are exact duplicates filed under different people. "
            f"They were kept: see {output / 'duplicates.csv'}."
        )


def _check_output(output: Path, *, overwrite: bool) -> None:
    if output.is_dir() and any(PARTIAL not in path.name for path in output.iterdir()):
        if not is_prepared(output):
            raise LfaceError(f"{output} exists and is not prepared data. Choose another `output`.")
        if not overwrite:
            raise LfaceError(f"{output} already exists. Pass `overwrite` to replace it.")


# The data that `train` opens, which is packed into a cache unless it is prepared already


def open_data(
    data: str, cache: Path, image_size: int, alignment: str = "none", detector: bytes | None = None
) -> PreparedData:
    """Opens the training set that `data` names. A plain folder, or the demo, is packed first.

    The records go to `cache`, and are used again only while every file of their source is
    untouched. The last three arguments are `Cropper`'s.
    """
    if data != DEMO and is_prepared(Path(data)):
        return PreparedData(Path(data))
    state = DEMO if data == DEMO else _folder_state(Path(data))
    if detector:
        state += f"+{hashlib.sha256(detector).hexdigest()}"
    if cached := _open_cache(cache, state, image_size, alignment):
        return cached
    with tempfile.TemporaryDirectory() as scratch:
        try:
            source = read_source(unpack_demo(Path(scratch)) if data == DEMO else Path(data))
            check_channels(source, "auto")
        except (AmbiguousLayout, SwappedColours) as error:
            raise LfaceError(
                f"{error} Give that to `lface prepare`, and train on its output."
            ) from None
        return _pack_cache(source, cache, Cropper(image_size, alignment, detector), state)


def open_originals(data: PreparedData, cache: Path, cropper: Cropper) -> PreparedData:
    """Packs the people and photos of `data` again from its source folder, with new crops."""
    if cached := _open_cache(cache, data.manifest.digest, cropper.size, cropper.alignment):
        return cached
    folder, names = data.originals()
    people = dict(
        zip(names, map(data.manifest.classes.__getitem__, data.index["label"]), strict=True)
    )
    source = source_of_files(data.folder, folder, people, {}, None)
    return _pack_cache(source, cache, cropper, data.manifest.digest)


def _open_cache(cache: Path, state: str, image_size: int, alignment: str) -> PreparedData | None:
    if not is_prepared(cache):
        return None
    cached = PreparedData(cache)
    was = cached.manifest
    same = (was.source_state, was.image_size, was.alignment) == (state, image_size, alignment)
    return cached if same else None


def _pack_cache(source: Source, cache: Path, cropper: Cropper, state: str) -> PreparedData:
    with replacing_files(cache, "prepared data") as draft:
        summary = _pack(source, _Packing(cropper, source_state=state), draft, cache)
    if summary.left_out:
        reasons = some_of([f"{path} ({reason})" for path, reason in summary.left_out.items()])
        _log.warning("Left out: %s. The full list is %s.", reasons, cache / "left_out.csv")
    if summary.duplicates:
        _log.warning("Some images are filed under two people: see %s.", cache / "duplicates.csv")
    return PreparedData(cache)


def _folder_state(folder: Path) -> str:
    if folder.is_file():
        raise LfaceError(f"{folder} is not a folder. Turn it into one with `lface prepare`.")
    state = hashlib.sha256()
    for name in list_folder(folder).paths:
        status = (folder / name).stat()
        state.update(ascii((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return state.hexdigest()


# Packing a source into the files of a prepared folder


@dataclasses.dataclass(frozen=True)
class _Packing:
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


def _pack(source: Source, packing: _Packing, draft: Path, output: Path) -> PrepareSummary:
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
    packing: _Packing,
    spool: "_Spool",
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

    def fill(self, rows: np.ndarray, packing: _Packing) -> dict[str, str]:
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
            for shard, (shard_rows, entries) in enumerate(parts):
                path = folder / f"faces-{shard:05d}-of-{count:05d}.tfrecord"
                examples = ((self.read(row), int(labels[person[row]])) for row in shard_rows)
                entries[:] = write_shard(path, shard, examples)
                sizes[path.name] = path.stat().st_size
                bar.update(len(shard_rows))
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
        image, plain_jpeg = decode(data)
        resized = cropper.alignment == "none" and image.size != (cropper.size, cropper.size)
        if plain_jpeg and not (resized or is_bgr):
            return _EncodedCrop(data, _digest(data))
        photo = _swap_red_and_blue(image) if is_bgr else image
    crop = cropper.crop(photo, face.landmarks)
    encode = encode_jpeg if as_jpeg else encode_png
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
    for person in sorted(shuffled(people, 0), key=last_name):
        name = last_name(person)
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
                data = encode_png(_swap_red_and_blue(decode(data).image))
        except BadImage:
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
            image = decode(read(row)).image
            _write(folder / CROPS / place, encode_png(image, CROP_SOFTWARE))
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
