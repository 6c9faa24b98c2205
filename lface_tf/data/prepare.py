"""Turns a source of faces into a prepared folder."""

import dataclasses
import hashlib
import logging
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from lface_tf.data import copies
from lface_tf.data.duplicates import find_duplicates
from lface_tf.data.prepared import DETECTOR, Manifest, is_prepared, write_manifest
from lface_tf.data.sources import Source
from lface_tf.data.split import shuffled, split_people
from lface_tf.data.spool import Spool
from lface_tf.errors import LfaceError, some_of
from lface_tf.faces.cropping import Cropper
from lface_tf.formats.table import csv_text
from lface_tf.storage import PARTIAL, replacing_files, write_text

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


def prepare(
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
            (draft / DETECTOR).write_bytes(cropper.detector)
        if write_crops:
            cropped = np.flatnonzero(spool.lengths)
            copies.write_crops(draft, source, cropped, _names(present), spool.read)
        set_aside = copies.write_parts(draft, source, aside, parts, spool.digests)
        duplicates = find_duplicates(source, spool.digests)
        write_text(draft / "duplicates.csv", csv_text([("set", "path", "person"), *duplicates]))
        write_text(
            draft / "left_out.csv", csv_text([("path", "reason"), *sorted(left_out.items())])
        )
    crowded = source.only(np.flatnonzero(spool.several_faces & usable & enough))
    several_faces = [face.name for face in crowded.faces]
    images = source.folder or output / copies.SET_ASIDE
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
