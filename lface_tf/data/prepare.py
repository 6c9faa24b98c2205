"""Turns a source of faces into a prepared folder."""

import dataclasses
import hashlib
import logging
import tempfile
from collections import Counter
from pathlib import Path
from typing import IO
from urllib.parse import quote

import numpy as np

from lface_tf.config.prepare import PrepareConfig
from lface_tf.data.prepared import Manifest, is_prepared, write_manifest, write_shard
from lface_tf.data.sources import read_source
from lface_tf.data.split import shuffled, split_people
from lface_tf.errors import LfaceError, some_of
from lface_tf.faces.cropping import Cropper
from lface_tf.faces.face import Face, with_landmarks
from lface_tf.formats import images
from lface_tf.formats.paths import person_of
from lface_tf.formats.subset import select_subset
from lface_tf.formats.table import csv_text
from lface_tf.progress import progress_bar
from lface_tf.storage import atomic_folder, write_text

_log = logging.getLogger(__name__)
_SHARD_BYTES = 128 * 2**20
_SPOOLED = np.dtype([("offset", "u8"), ("length", "u4"), ("digest", "V16")])


@dataclasses.dataclass(frozen=True)
class PrepareSummary:
    """What was packed, what was left out and why, and the images in each set-aside part."""

    manifest: Manifest
    left_out: dict[str, str]
    duplicates: int
    set_aside: dict[str, int]


def prepare(config: PrepareConfig, source_state: str = "") -> PrepareSummary:
    source, output = Path(config.source), Path(config.output)
    _check_output(source, output, config.overwrite)
    faces, left_out = read_source(source)
    if config.subset:
        faces = [faces[i] for i in select_subset(Path(config.subset), [f.name for f in faces])]
    if config.landmarks:
        faces = with_landmarks(faces, Path(config.landmarks))
    shares = {"test": config.test_share, "calibration": config.calibration_share}
    parts = split_people((face.person for face in faces), shares, config.seed)
    aside = [face for face in faces if face.person in parts]
    faces = [face for face in faces if face.person not in parts]
    cropper = Cropper(config.image_size, "landmarks" if config.landmarks else config.align)

    with (
        atomic_folder(output, replace=True) as draft,
        tempfile.TemporaryFile(dir=draft) as spool,
    ):
        spooled = _spool(faces, cropper, spool, left_out)
        classes = _classes(faces, spooled, config, left_out)
        labels = np.array([classes.get(face.person, -1) for face in faces], np.int32)
        rows = np.flatnonzero((labels >= 0) & (spooled["length"] > 0))
        rows = np.random.default_rng(config.seed).permutation(rows)
        shards, index = _write_shards(draft, spool, spooled[rows], labels[rows])
        manifest = Manifest(
            num_images=len(rows),
            num_classes=len(classes),
            image_size=config.image_size,
            alignment=cropper.alignment,
            digest=hashlib.sha256(index.tobytes()).hexdigest(),
            source_state=source_state,
            shards=shards,
            classes=_class_names(list(classes)),
        )
        set_aside, digests = _write_parts(draft, aside, parts)
        duplicates = _duplicates(faces + aside, np.concatenate([spooled["digest"], digests]))
        write_text(draft / "duplicates.csv", csv_text([("set", "path", "person"), *duplicates]))
        write_text(
            draft / "left_out.csv", csv_text([("path", "reason"), *sorted(left_out.items())])
        )
        write_manifest(draft, manifest, index)
    return PrepareSummary(manifest, left_out, len(duplicates), set_aside)


def _check_output(source: Path, output: Path, overwrite: bool) -> None:
    if source.resolve().is_relative_to(output.resolve()):
        raise LfaceError(f"{output} holds the source itself. Choose another --output.")
    if source.is_dir() and output.resolve().is_relative_to(source.resolve()):
        raise LfaceError(f"{output} is inside {source}, and would be read as a person. Move it.")
    if is_prepared(source):
        raise LfaceError(f"{source} is already prepared. Give it to `lface train --data`.")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        if not is_prepared(output):
            raise LfaceError(f"{output} exists and is not prepared data. Choose another --output.")
        if not overwrite:
            raise LfaceError(f"{output} already exists. Pass --overwrite to replace it.")


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def _encode(cropper: Cropper, face: Face) -> tuple[bytes, bytes]:
    """The bytes to store, without loss, and a digest of the file."""
    data = face.read()
    image, plain_jpeg = images.decode(data)
    if plain_jpeg and cropper.alignment == "none" and image.size == (cropper.size, cropper.size):
        return data, _digest(data)
    return images.encode_png(cropper.crop(image, face.landmarks)), _digest(data)


def _spool(
    faces: list[Face], cropper: Cropper, spool: IO[bytes], left_out: dict[str, str]
) -> np.ndarray:
    """Holds the crops on disk, since labels are known only once every image has been checked."""
    spooled = np.zeros(len(faces), _SPOOLED)
    for row, result in enumerate(cropper.map(_encode, faces, "Reading")):
        if isinstance(result, images.BadImage):
            left_out[faces[row].name] = str(result)
        else:
            spooled[row] = (spool.tell(), spool.write(result[0]), result[1])
    return spooled


def _classes(
    faces: list[Face], spooled: np.ndarray, config: PrepareConfig, left_out: dict[str, str]
) -> dict[str, int]:
    """Each person's label, in an order that says nothing of the folders above them."""
    usable = [face for face, length in zip(faces, spooled["length"], strict=True) if length]
    counts = Counter(face.person for face in usable)
    people = [person for person in shuffled(counts, 0) if counts[person] >= config.min_images]
    for face in usable:
        if counts[face.person] < config.min_images:
            left_out[face.name] = f"the person has fewer than {config.min_images} usable images"
    if len(people) == 1 and faces[0].spans:
        _log.warning("Every record of %s has the same label; training needs two.", config.source)
    elif len(people) < 2:
        reasons = some_of([f"{path}: {reason}" for path, reason in left_out.items()], 3)
        raise LfaceError(
            f"{config.source} has usable images of {'only one identity' if people else 'nobody'}; "
            f"training needs at least two people.{f' Left out: {reasons}.' if reasons else ''}"
        )
    people.sort(key=lambda person: person.rpartition("/")[2])
    return {person: label for label, person in enumerate(people)}


def _class_names(people: list[str]) -> list[str]:
    """Names without the folders above them, which in BUPT-Balancedface are races."""
    names, seen = [], Counter[str]()
    for person in people:
        name = person.rpartition("/")[2]
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}~{seen[name]}")
    if repeated := [name for name, count in seen.items() if count > 1]:
        _log.warning(
            "Folders of the same name in different places are taken as different people: %s. "
            "To join them, give a CSV of path and person as the source.",
            some_of(repeated),
        )
    return names


def _write_shards(
    folder: Path, spool: IO[bytes], spooled: np.ndarray, labels: np.ndarray
) -> tuple[dict[str, int], np.ndarray]:
    def example(row: int) -> tuple[bytes, int]:
        spool.seek(int(spooled["offset"][row]))
        return spool.read(int(spooled["length"][row])), int(labels[row])

    count = 1 + int(spooled["length"].sum()) // _SHARD_BYTES
    sizes, index = {}, []
    with progress_bar("Packing", len(labels), "images") as bar:
        for shard, rows in enumerate(np.array_split(np.arange(len(labels)), count)):
            path = folder / f"faces-{shard:05d}-of-{count:05d}.tfrecord"
            index.append(write_shard(path, shard, map(example, rows)))
            sizes[path.name] = path.stat().st_size
            bar.update(len(rows))
    return sizes, np.concatenate(index)


def _write_parts(
    folder: Path, faces: list[Face], parts: dict[str, str]
) -> tuple[dict[str, int], np.ndarray]:
    """Lists the set-aside images, unfiltered, so that evaluation can count its own failures."""
    # `--images` reads <person>/<file>. Any other source's images are copied into that layout.
    copy = any(face.spans or person_of(face.name) != face.person for face in faces)
    listed: dict[str, list[str]] = {part: [] for part in parts.values()}
    digests = np.zeros(len(faces), _SPOOLED["digest"])
    for row, face in enumerate(faces):
        try:
            data = face.read()
        except images.BadImage:
            data = b""
        if data:
            digests[row] = _digest(data)
        name = face.name
        if copy:
            name = f"{quote(face.person, safe='').replace('.', '%2E')}/{row:08d}.jpg"
            (folder / "set_aside" / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / "set_aside" / name).write_bytes(data)
        listed[parts[face.person]].append(name)
    for part, names in listed.items():
        write_text(folder / f"{part}.txt", "".join(f"./{name}\n" for name in names))
    return {part: len(names) for part, names in listed.items()}, digests


def _duplicates(faces: list[Face], digests: np.ndarray) -> list[tuple[int, str, str]]:
    """Sets of identical files that are filed under more than one person."""
    _, sets, counts = np.unique(digests, return_inverse=True, return_counts=True)
    members: dict[int, list[Face]] = {}
    for row in np.flatnonzero((counts[sets] > 1) & (digests != np.zeros((), digests.dtype))):
        members.setdefault(sets[row], []).append(faces[row])
    shared = [group for group in members.values() if len({face.person for face in group}) > 1]
    return [(n, face.name, face.person) for n, group in enumerate(shared, 1) for face in group]
