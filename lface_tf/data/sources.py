"""Lists the faces of a training set: a folder, a list, or files of packed records."""

from __future__ import annotations

import bisect
import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lface_tf.data.prepared import is_prepared
from lface_tf.errors import LfaceError
from lface_tf.faces.crops import SourceImage, attempt, with_landmarks
from lface_tf.formats.archives import (
    WEBDATASET_ENDINGS,
    RecordImages,
    is_compressed,
    scan_recordio,
    scan_webdataset,
)
from lface_tf.formats.folders import is_image_name, list_folder, list_people, person_of
from lface_tf.formats.image_lists import find_celeba, read_identities, select_subset
from lface_tf.formats.images import Failure, Spans, decode_photo
from lface_tf.progress import progress_bar
from lface_tf.runtime import start_tensorflow

_log = logging.getLogger(__name__)

_TFRECORD = {".tfrecord", ".tfrecords", ".tfrec"}
_LISTS = (".csv", ".tsv", ".txt")
# The order of the colours is judged on a sample of the images, if enough of them are in colour.
# An image is in colour if red and blue differ by `_LEAST_TINT` levels in the middle of it.
_COLOUR_SAMPLE, _LEAST_IN_COLOUR, _LEAST_TINT = 200, 20, 5
# This is a file that holds images, with the label and the place of each.
_ScannedShard = tuple[Path, Iterable[tuple[int, Spans]]]


def read_source(
    path: Path, person_depth: int = 0, images: Path | None = None, scratch: Path | None = None
) -> Source:
    """Lists the faces of a source, whose kind it tells from the files that are there.

    `images` is the folder that a list's paths start from. `scratch` is a folder into which
    compressed shards may be unpacked. It must last for as long as the faces are read.
    """
    if not path.exists():
        raise LfaceError(f"{path} does not exist.")
    if is_prepared(path):
        raise LfaceError(f"{path} is already prepared. Give it to `lface train --data`.")
    files = [file for file in sorted(path.iterdir()) if file.is_file()] if path.is_dir() else [path]
    files = [file for file in files if file == path or not file.name.startswith(".")]
    if records := _read_records(path, files, scratch):
        _refuse_flags(path, person_depth=person_depth, images=images)
        return records
    if path.is_dir():
        if not person_depth and (table := find_celeba(path, images)):
            return _read_list(table, images)
        _refuse_flags(path, images=images)
        paths, people, left_out = list_people(path, person_depth)
        return source_of_files(path, path, dict(zip(paths, people, strict=True)), left_out, path)
    if path.suffix.lower() not in _LISTS:
        raise LfaceError(
            f"{path} is not a folder, or a .rec, .tar, .tar.gz, .tfrecord or .csv file."
        )
    _refuse_flags(path, person_depth=person_depth)
    return _read_list(path, images)


@dataclasses.dataclass(frozen=True)
class Source:
    """The faces of a training set, and who each one is.

    Attributes:
        origin: the path that the user gave.
        person: each face's index in `people`. Some of the people may have no face.
        left_out: the files that are not among the faces, with the reason for each.
        folder: a folder in which `--images` finds these faces and their people, if there is one.
        listed: if the source is a list, one image from each folder that it names.
    """

    origin: Path
    faces: Sequence[SourceImage]
    people: list[str]
    person: np.ndarray
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    folder: Path | None = None
    listed: Sequence[Path] = ()

    @property
    def is_records(self) -> bool:
        """Whether the images are packed in record files, and so have no files of their own."""
        return bool(self.faces and self.faces[0].spans)

    def only(self, rows: np.ndarray) -> Source:
        faces = _OnDemand(len(rows), lambda row: self.faces[rows[row]])
        return dataclasses.replace(self, faces=faces, person=self.person[rows])

    def subset(self, file: Path) -> Source:
        return self.only(np.array(select_subset(file, [face.name for face in self.faces])))

    def with_landmarks(self, file: Path) -> Source:
        return dataclasses.replace(self, faces=with_landmarks(list(self.faces), file))


def source_of_files(
    origin: Path, root: Path, people: dict[str, str], left_out: dict[str, str], folder: Path | None
) -> Source:
    """Makes a source of the files under `root`. `people` has the person of each path."""
    numbers = {person: number for number, person in enumerate(dict.fromkeys(people.values()))}
    names, everyone = sorted(people), list(numbers)
    person = np.array([numbers[people[name]] for name in names], np.int32)
    faces = _OnDemand(len(names), lambda row: SourceImage(names[row], everyone[person[row]], root))
    return Source(origin, faces, everyone, person, left_out, folder)


def check_channels(source: Source, channels: str) -> None:
    """Notices records whose red and blue are swapped, since all skin is redder than blue."""
    if not source.is_records:
        if channels == "bgr":
            raise LfaceError(f"`channels=bgr` is for a .rec file or shards, not {source.origin}.")
        return
    rows = np.unique(np.linspace(0, len(source.faces) - 1, _COLOUR_SAMPLE).astype(int))
    tried = [attempt(_redness, source.faces[row]) for row in rows]
    tints = [tint for tint in tried if not isinstance(tint, Failure) and abs(tint) >= _LEAST_TINT]
    if len(tints) < _LEAST_IN_COLOUR:
        return
    blue = np.mean(np.less(tints, 0))
    if channels == "auto" and blue > 0.8:
        raise SwappedColours(
            f"Red and blue seem to be swapped in {source.origin}: {blue:.0%} of {len(tints)} faces "
            "in colour look blue. Pass `channels=bgr` to swap them back, or `channels=rgb` to keep "
            "them as they are."
        )
    if channels == "bgr" and blue < 0.2:
        _log.warning("The colours in %s look right, and `channels=bgr` swaps them.", source.origin)


class SwappedColours(LfaceError):
    """The faces look blue, so the user must say in which order the colours are."""


def _redness(face: SourceImage) -> float:
    """Returns by how many levels the middle ninth of the image is redder than it is blue."""
    middle = np.asarray(decode_photo(face.read()).resize((9, 9)), float)[3:6, 3:6]
    return float(np.mean(middle[..., 0] - middle[..., 2]))


def _read_list(table: Path, images: Path | None) -> Source:
    folder, people, left_out = read_identities(table, images)
    by_folder = all(
        person_of(name) == person and name[0] not in "./" for name, person in people.items()
    )
    source = source_of_files(table, folder, people, left_out, folder if by_folder else None)
    examples = {person_of(name): name for name in people}.values()
    return dataclasses.replace(source, listed=[folder / name for name in examples])


def _read_records(origin: Path, files: list[Path], scratch: Path | None) -> Source | None:
    """Lists the record files among `files`, or returns None if there are none."""
    if shards := [file for file in files if _TFRECORD.intersection(map(str.lower, file.suffixes))]:
        start_tensorflow()
        from lface_tf.data.pipeline import scan_tfrecords

        return _source_of_shards(origin, [(shard, scan_tfrecords(shard)) for shard in shards])
    if records := [file for file in files if file.suffix.lower() == ".rec"]:
        if len(records) > 1:
            raise LfaceError(f"{origin} holds several .rec files. Name one as the source.")
        return _source_of_records(origin, scan_recordio(records[0]), lambda _: records[0])
    shards = [file for file in files if file.name.lower().endswith(WEBDATASET_ENDINGS)]
    # A folder of people may still hold the archive that it was unpacked from.
    if shards and not _holds_people(origin):
        return _source_of_shards(origin, _scan_webdataset(shards, scratch))
    return None


def _holds_people(path: Path) -> bool:
    """One folder of images is not enough: a download of shards may have its README's pictures."""
    names = list_folder(path).paths if path.is_dir() else []
    return len({person_of(name) for name in names if is_image_name(name)} - {""}) > 1


def _scan_webdataset(shards: list[Path], scratch: Path | None) -> Iterator[_ScannedShard]:
    with progress_bar("Listing", len(shards), "shards") as bar:
        for number, shard in enumerate(shards):
            if not is_compressed(shard):
                yield shard, scan_webdataset(shard)
            elif scratch:
                with (scratch / str(number)).open("wb") as unpacked:
                    yield scratch / str(number), scan_webdataset(shard, unpacked)
            else:
                raise LfaceError(f"{shard} is compressed. Give it to `lface prepare` first.")
            bar.update()


def _source_of_shards(origin: Path, shards: Iterable[_ScannedShard]) -> Source:
    found, files, ends = RecordImages(), [], []
    for file, images in shards:
        for label, spans in images:
            found.add(label, spans)
        files.append(file)
        ends.append(len(found))
    return _source_of_records(origin, found, lambda row: files[bisect.bisect_right(ends, row)])


def _source_of_records(origin: Path, found: RecordImages, file_of: Callable[[int], Path]) -> Source:
    def face(row: int) -> SourceImage:
        label = found.labels[row]
        return SourceImage(f"{label}/{row:08d}", str(label), file_of(row), found.spans(row))

    if not found:
        raise LfaceError(f"{origin} holds no images.")
    labels = np.asarray(found.labels)
    distinct = np.unique(labels)
    person = np.searchsorted(distinct, labels).astype(np.int32)
    return Source(origin, _OnDemand(len(found), face), [*map(str, distinct)], person)


def _refuse_flags(source: Path, **flags: object) -> None:
    """Refuses a flag that would have no effect on this kind of source."""
    for name, value in flags.items():
        if value:
            raise LfaceError(f"`{name}` has no effect on a source such as {source}.")


class _OnDemand(Sequence[SourceImage]):
    """A list of faces that makes each when it is asked for, since a record file has millions."""

    def __init__(self, length: int, make: Callable[[int], SourceImage]) -> None:
        self._rows, self._make = range(length), make

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: Any) -> Any:
        chosen = self._rows[row]
        return [*map(self._make, chosen)] if isinstance(chosen, range) else self._make(chosen)
