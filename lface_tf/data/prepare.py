"""Turns a source of faces into a prepared folder."""

import dataclasses
import hashlib
import logging
import re
import tarfile
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from importlib import resources
from pathlib import Path, PurePosixPath
from typing import IO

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
from lface_tf.data.sources import Source, read_source, source_of_files
from lface_tf.errors import LfaceError, some_of
from lface_tf.faces.crops import Cropper, SourceImage, map_images
from lface_tf.formats import images
from lface_tf.formats.folders import AmbiguousLayout, escaped, list_folder
from lface_tf.formats.image_lists import subset_text
from lface_tf.formats.images import Failure
from lface_tf.formats.tables import csv_text
from lface_tf.models.hub import read_detector
from lface_tf.models.settings import DETECTOR, LANDMARKS, PERSON_DEPTH, SUBSET
from lface_tf.options import Options, PathLike, check_inputs, command, option, reads, writes
from lface_tf.progress import progress_bar
from lface_tf.storage import CROP_SOFTWARE, PARTIAL, replacing_files, write_text

# MERGED: Holds the crops on disk, since labels are known only once every image has been checked.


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


# MERGED: Writes images as `<person>/<file>`: the set-aside ones, and the crops to look at.


SET_ASIDE, CROPS = "set_aside", "crops"
_UNSAFE = re.compile(r'[\x00-\x1f/\\:*?"<>|\udc80-\udcff]|\A\.|[\s.,;]\Z')
_LONGEST_NAME = 200


def write_parts(
    folder: Path, source: Source, rows: np.ndarray, parts: Mapping[str, str], digests: np.ndarray
) -> dict[str, int]:
    """Lists the set-aside images, unfiltered, so that evaluation can count its own failures.

    They are copied where `images` could not read the source. `digests` gets theirs.
    """
    listed: dict[str, list[str]] = {part: [] for part in parts.values()}
    for row, face, place in _places(source, rows, {person: person for person in parts}):
        try:
            data = face.read()
        except images.BadImage:
            data = b""
        if data:
            digests[row] = digest_of(data)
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
    """As PNG, so that they hold the pixels that training sees. `names` has each person's folder."""
    with progress_bar("Writing crops", len(rows), "images") as bar:
        for row, _, place in _places(source, rows, names, ".png"):
            image = images.decode(read(row)).image
            _write(folder / CROPS / place, images.encode_png(image, CROP_SOFTWARE))
            bar.update()


def _places(
    source: Source, rows: np.ndarray, names: Mapping[str, str], suffix: str = ""
) -> Iterator[tuple[int, SourceImage, str]]:
    """A file keeps its name where it can, so that a table of attributes still finds it."""
    taken = set()
    for row in rows:
        face = source.faces[row]
        file = PurePosixPath(face.name)
        person, stem = _safe(names[face.person]), _safe(file.stem)
        ending = suffix or (
            file.suffix if re.fullmatch(r"\.\w{1,5}", file.suffix, re.A) else ".jpg"
        )
        while (place := f"{person}/{stem}{ending}").casefold() in taken:
            stem += f"~{row}"
        taken.add(place.casefold())
        yield row, face, place


def _safe(name: str) -> str:
    """One file name, on any system."""
    name = escaped(name, _UNSAFE)
    if len(encoded := name.encode()) > _LONGEST_NAME:
        return f"{name[:40]}~{hashlib.sha256(encoded).hexdigest()[:16]}"
    return name


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


# MERGED: Finds identical files that are filed under more than one person.


def find_duplicates(source: Source, digests: np.ndarray) -> list[tuple[int, str, str]]:
    """The number of its set, the path and the person of each. A digest of zeros is unknown."""
    order = np.argsort(digests, kind="stable")
    ordered, person = digests[order], source.person[order]
    clash = (ordered[1:] == ordered[:-1]) & (person[1:] != person[:-1])
    shared = np.unique(ordered[1:][clash])
    shared = shared[shared != np.zeros((), digests.dtype)]
    ends = (np.searchsorted(ordered, shared, side) for side in ("left", "right"))
    sets = sorted(order[start:end].tolist() for start, end in zip(*ends, strict=True))
    faces = ((number, source.faces[row]) for number, rows in enumerate(sets, 1) for row in rows)
    return [(number, face.name, face.person) for number, face in faces]


# MERGED: Turns a source of faces into a prepared folder.


_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class PrepareSummary:
    """What was packed, and what was left out and why.

    Attributes:
        set_aside: the number of images in each set-aside part.
        images: the folder that those parts' lists refer to.
        several_faces: the packed images whose largest face is not the one that was taken.
    """

    manifest: Manifest
    left_out: dict[str, str]
    duplicates: int
    set_aside: dict[str, int]
    images: Path
    several_faces: list[str]


def check_output(output: Path, *, overwrite: bool) -> None:
    if output.is_dir() and any(PARTIAL not in path.name for path in output.iterdir()):
        if not is_prepared(output):
            raise LfaceError(f"{output} exists and is not prepared data. Choose another `output`.")
        if not overwrite:
            raise LfaceError(f"{output} already exists. Pass `overwrite` to replace it.")


def write_prepared(
    source: Source,
    output: Path,
    cropper: Cropper,
    *,
    shares: Mapping[str, float] | None = None,
    min_images: int = 1,
    seed: int = 0,
    overwrite: bool = False,
    write_crops: bool = False,
    source_state: str = "",
) -> PrepareSummary:
    """`shares` has the share of the people to set aside in each part."""
    present = [source.people[number] for number in np.unique(source.person)]
    parts = split_people(present, shares or {}, seed)
    is_aside = np.array([person in parts for person in source.people], bool)[source.person]
    aside = np.flatnonzero(is_aside)
    with (
        replacing_files(output, "prepared data", replace=overwrite) as draft,
        tempfile.TemporaryFile(dir=draft) as file,
    ):
        spool = Spool(source, file)
        left_out = source.left_out | spool.fill(np.flatnonzero(~is_aside), cropper)
        if write_crops and (failed := spool.fill(aside, cropper)):
            _log.warning("These set-aside images have no crop: %s.", some_of(failed))
        usable = (spool.lengths > 0) & ~is_aside
        counts = np.bincount(source.person[usable], minlength=len(source.people))
        enough = (counts >= min_images)[source.person]
        too_few = f"the person has fewer than {min_images} usable images"
        left_out |= {f.name: too_few for f in source.only(np.flatnonzero(usable & ~enough)).faces}
        classes = _names([source.people[n] for n in np.flatnonzero(counts >= min_images)])
        _check_classes(source, len(classes), left_out)

        numbers = {person: label for label, person in enumerate(classes)}
        labels = np.array([numbers.get(person, -1) for person in source.people])
        rows = np.random.default_rng(seed).permutation(np.flatnonzero(usable & enough))
        shards, index = spool.write_shards(draft, rows, labels)
        manifest = Manifest(
            num_images=len(rows),
            num_classes=len(classes),
            image_size=cropper.size,
            alignment=cropper.alignment,
            digest=hashlib.sha256(index.data).hexdigest(),
            source_state=source_state,
            shards=shards,
            classes=list(classes.values()),
        )
        write_manifest(draft, manifest, index, _originals(source, rows) if spool.resized else ())
        del rows, index  # Hundreds of megabytes, for the largest sets.
        if cropper.detector:
            (draft / DETECTOR_FILE).write_bytes(cropper.detector)
        if write_crops:
            cropped = np.flatnonzero(spool.lengths)
            _write_crops(draft, source, cropped, _names(present), spool.read)
        set_aside = write_parts(draft, source, aside, parts, spool.digests)
        duplicates = find_duplicates(source, spool.digests)
        write_text(draft / "duplicates.csv", csv_text([("set", "path", "person"), *duplicates]))
        write_text(
            draft / "left_out.csv", csv_text([("path", "reason"), *sorted(left_out.items())])
        )
    crowded = source.only(np.flatnonzero(spool.several_faces & usable & enough))
    several_faces = [face.name for face in crowded.faces]
    images = source.folder or output / SET_ASIDE
    return PrepareSummary(manifest, left_out, len(duplicates), set_aside, images, several_faces)


def _originals(source: Source, rows: np.ndarray) -> list[str]:
    """Fine-tuning finds the faces in these photos, since stretching them has lost their detail."""
    faces = source.only(rows).faces
    return [] if faces[0].spans else [str(faces[0].origin.resolve()), *(f.name for f in faces)]


def _names(people: list[str]) -> dict[str, str]:
    """Names and an order that say nothing of the folders above, which in BUPT are races."""
    names, seen = {}, Counter[str]()
    for person in sorted(shuffled(people, 0), key=lambda person: person.rpartition("/")[2]):
        name = person.rpartition("/")[2]
        seen[name] += 1
        names[person] = name if seen[name] == 1 else f"{name}~{seen[name]}"
    return names


def _check_classes(source: Source, count: int, left_out: dict[str, str]) -> None:
    if count == 1 and source.faces[0].spans:
        _log.warning("Every record of %s has the same label; training needs two.", source.origin)
    elif count < 2:
        reasons = some_of([f"{path}: {reason}" for path, reason in left_out.items()], 3)
        raise LfaceError(
            f"{source.origin} has usable images of {'only one identity' if count else 'nobody'}; "
            f"training needs at least two people.{f' Left out: {reasons}.' if reasons else ''}"
        )


# MERGED: Opens what `data` names, and prepares it first where it is a plain folder or the demo.


DEMO = "demo"


def unpack_demo(folder: Path) -> Path:
    """Writes the ORL faces as `<person>/<photo>`. Credit: AT&T Laboratories Cambridge."""
    packed = resources.files("lface_tf.data") / "orl" / "orl.tar.gz"
    with packed.open("rb") as file, tarfile.open(fileobj=file) as archive:
        for member in archive:
            if content := archive.extractfile(member):
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                (folder / member.name).write_bytes(content.read())
    return folder / "orl"


def open_data(
    data: str, cache: Path, image_size: int, alignment: str = "none", detector: bytes | None = None
) -> PreparedData:
    """Records in `cache` are reused only while every file of their source is untouched.

    A plain folder is aligned as `Cropper` does with the last three arguments.
    """
    if data != DEMO and is_prepared(Path(data)):
        return PreparedData(Path(data))
    state = DEMO if data == DEMO else _state(Path(data))
    if detector:
        state += f"+{hashlib.sha256(detector).hexdigest()}"
    if cached := _cached(cache, state, image_size, alignment):
        return cached
    with tempfile.TemporaryDirectory() as scratch:
        try:
            source = read_source(unpack_demo(Path(scratch)) if data == DEMO else Path(data))
        except AmbiguousLayout as error:
            raise LfaceError(
                f"{error} Give that to `lface prepare`, and train on its output."
            ) from None
        return _pack(source, cache, Cropper(image_size, alignment, detector), state)


def open_originals(data: PreparedData, cache: Path, cropper: Cropper) -> PreparedData:
    """The same people and photos as in `data`, cropped afresh from its source folder."""
    if cached := _cached(cache, data.manifest.digest, cropper.size, cropper.alignment):
        return cached
    folder, names = data.originals()
    people = dict(
        zip(names, map(data.manifest.classes.__getitem__, data.index["label"]), strict=True)
    )
    source = source_of_files(data.folder, folder, people, {}, None)
    return _pack(source, cache, cropper, data.manifest.digest)


def _cached(cache: Path, state: str, image_size: int, alignment: str) -> PreparedData | None:
    if not is_prepared(cache):
        return None
    cached = PreparedData(cache)
    was = cached.manifest
    same = (was.source_state, was.image_size, was.alignment) == (state, image_size, alignment)
    return cached if same else None


def _pack(source: Source, cache: Path, cropper: Cropper, state: str) -> PreparedData:
    summary = write_prepared(source, cache, cropper, overwrite=True, source_state=state)
    if summary.left_out:
        reasons = some_of([f"{path} ({reason})" for path, reason in summary.left_out.items()])
        _log.warning("Left out: %s. The full list is %s.", reasons, cache / "left_out.csv")
    if summary.duplicates:
        _log.warning("Some images are filed under two people: see %s.", cache / "duplicates.csv")
    return PreparedData(cache)


def _state(folder: Path) -> str:
    if folder.is_file():
        raise LfaceError(f"{folder} is not a folder. Turn it into one with `lface prepare`.")
    state = hashlib.sha256()
    for name in list_folder(folder).paths:
        status = (folder / name).stat()
        state.update(ascii((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return state.hexdigest()


# MERGED: The settings of `prepare`.


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrepareConfig(Options):
    """Check, align and pack face images into shuffled TFRecord shards."""

    source: PathLike = reads(
        "An image folder, a .rec file, TFRecords, a CSV of path and person, or CelebA's download.",
        required=True,
    )
    images: PathLike = reads(
        "For a list as `source`, its images' folder. Default: beside the list."
    )
    person_depth: int = option(0, PERSON_DEPTH, at_least=0)
    output: PathLike = writes("The folder to create.", required=True, kind="prepared data")
    image_size: int = option(112, "The side of the stored images.", at_least=16, at_most=512)
    align: str = option(
        "none", "detect finds and aligns the face in each photo.", choices=("none", "detect")
    )
    landmarks: PathLike = reads(LANDMARKS)
    detector: PathLike = reads(f"{DETECTOR} It implies `align=detect`.", names=("yunet",))
    subset: PathLike = reads(SUBSET)
    calibration_share: float = option(
        0.0, "The share of people set aside in calibration.txt.", at_least=0, below=1
    )
    test_share: float = option(
        0.0, "The share of people set aside in test.txt.", at_least=0, below=1
    )
    min_images: int = option(1, "Leave out training people with fewer usable images.", at_least=1)
    seed: int = option(0, "Fixes the split and the shuffle.", at_least=0)
    write_crops: bool = option(False, "Also write the aligned faces as crops/<person>/<photo>.png.")
    overwrite: bool = option(False, "Replace prepared data that is already at `output`.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.landmarks and (self.align == "detect" or self.detector):
            raise LfaceError("Give `landmarks`, or `align=detect` or `detector`, not both.")
        if self.calibration_share + self.test_share >= 1:
            raise LfaceError("`calibration_share` and `test_share` leave nobody to train on.")

    @property
    def alignment(self) -> str:
        return "landmarks" if self.landmarks else "detect" if self.detector else self.align


# MERGED: `lf.prepare`.


@command(PrepareConfig)
def prepare(config: PrepareConfig) -> PrepareSummary:
    """Checks, aligns and packs face images for training. It takes `lface prepare`'s flags.

    >>> summary = lf.prepare(source="photos", output="data/mine", image_size=32)
    >>> summary.manifest.num_classes, summary.left_out
    (16, {})
    """
    output, images = Path(config.output), Path(config.images) if config.images else None
    check_output(output, overwrite=config.overwrite)
    cropper = Cropper(config.image_size, config.alignment, read_detector(config.detector))
    source = read_source(Path(config.source), config.person_depth, images)
    if output.exists():
        check_inputs(config, source.listed, "a listed image")
    if config.subset:
        source = source.subset(Path(config.subset))
    if config.landmarks:
        source = source.with_landmarks(Path(config.landmarks))
    return write_prepared(
        source,
        output,
        cropper,
        shares={"test": config.test_share, "calibration": config.calibration_share},
        min_images=config.min_images,
        seed=config.seed,
        overwrite=config.overwrite,
        write_crops=config.write_crops,
    )


# MERGED: `lface prepare`.


def prepare_command(config: PrepareConfig) -> None:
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
