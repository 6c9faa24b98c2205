"""Writes images as `<person>/<file>`: the set-aside ones, and the crops to look at."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath

import numpy as np

from lface_tf.data.sources import Source
from lface_tf.data.spool import digest_of
from lface_tf.faces.source_image import SourceImage
from lface_tf.formats import images
from lface_tf.formats.paths import escaped
from lface_tf.formats.subset import subset_text
from lface_tf.progress import progress_bar
from lface_tf.storage import write_text
from lface_tf.storage.ownership import CROP_SOFTWARE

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


def write_crops(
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
