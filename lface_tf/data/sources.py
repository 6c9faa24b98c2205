"""Lists the faces of each kind of training set."""

import bisect
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lface_tf.data.prepared import is_prepared
from lface_tf.errors import LfaceError
from lface_tf.faces.crops import SourceImage, with_landmarks
from lface_tf.formats.archives import RecordImages, scan_recordio
from lface_tf.formats.folders import list_people, person_of
from lface_tf.formats.image_lists import find_celeba, read_identities, select_subset
from lface_tf.runtime import start_tensorflow

_TFRECORD = {".tfrecord", ".tfrecords", ".tfrec"}
_LISTS = (".csv", ".tsv", ".txt")


class _OnDemand(Sequence[SourceImage]):
    """Faces that are made when they are asked for: a record file has tens of millions."""

    def __init__(self, length: int, make: Callable[[int], SourceImage]) -> None:
        self._rows, self._make = range(length), make

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: Any) -> Any:
        chosen = self._rows[row]
        return [*map(self._make, chosen)] if isinstance(chosen, range) else self._make(chosen)


@dataclasses.dataclass(frozen=True)
class Source:
    """
    Attributes:
        person: each face's index in `people`, where some may have no face.
        folder: a folder in which `images` finds these faces and their people, if there is one.
        listed: where the source is a list, one image from each folder that it draws on.
    """

    origin: Path
    faces: Sequence[SourceImage]
    people: list[str]
    person: np.ndarray
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    folder: Path | None = None
    listed: Sequence[Path] = ()

    def only(self, rows: np.ndarray) -> "Source":
        faces = _OnDemand(len(rows), lambda row: self.faces[rows[row]])
        return dataclasses.replace(self, faces=faces, person=self.person[rows])

    def subset(self, file: Path) -> "Source":
        return self.only(np.array(select_subset(file, [face.name for face in self.faces])))

    def with_landmarks(self, file: Path) -> "Source":
        return dataclasses.replace(self, faces=with_landmarks(list(self.faces), file))


def read_source(path: Path, person_depth: int = 0, images: Path | None = None) -> Source:
    """`images` is the folder that a list's paths start from."""
    if not path.exists():
        raise LfaceError(f"{path} does not exist.")
    if is_prepared(path):
        raise LfaceError(f"{path} is already prepared. Give it to `lface train --data`.")
    files = [file for file in sorted(path.iterdir()) if file.is_file()] if path.is_dir() else [path]
    shards = [file for file in files if _TFRECORD.intersection(map(str.lower, file.suffixes))]
    records = [file for file in files if file.suffix.lower() == ".rec"]
    if shards or records:
        _unused(path, person_depth=person_depth, images=images)
        if len(records) > 1 and not shards:
            raise LfaceError(f"{path} holds several .rec files. Name one as the source.")
        return _tfrecords(path, shards) if shards else _recordio(records[0])
    if path.is_dir():
        if not person_depth and (table := find_celeba(path, images)):
            return _listed(table, images)
        _unused(path, images=images)
        paths, people, left_out = list_people(path, person_depth)
        return source_of_files(path, path, dict(zip(paths, people, strict=True)), left_out, path)
    if path.suffix.lower() not in _LISTS:
        raise LfaceError(f"{path} is not a folder, a .rec file, a .tfrecord file or a .csv file.")
    _unused(path, person_depth=person_depth)
    return _listed(path, images)


def _unused(source: Path, **flags: object) -> None:
    for name, value in flags.items():
        if value:
            raise LfaceError(f"`{name}` has no effect on a source such as {source}.")


def _listed(table: Path, images: Path | None) -> Source:
    folder, people, left_out = read_identities(table, images)
    by_folder = all(
        person_of(name) == person and name[0] not in "./" for name, person in people.items()
    )
    source = source_of_files(table, folder, people, left_out, folder if by_folder else None)
    examples = {person_of(name): name for name in people}.values()
    return dataclasses.replace(source, listed=[folder / name for name in examples])


def source_of_files(
    origin: Path, root: Path, people: dict[str, str], left_out: dict[str, str], folder: Path | None
) -> Source:
    numbers = {person: number for number, person in enumerate(dict.fromkeys(people.values()))}
    names, everyone = sorted(people), list(numbers)
    person = np.array([numbers[people[name]] for name in names], np.int32)
    faces = _OnDemand(len(names), lambda row: SourceImage(names[row], everyone[person[row]], root))
    return Source(origin, faces, everyone, person, left_out, folder)


def _recordio(path: Path) -> Source:
    return _of_records(path, scan_recordio(path), lambda _: path)


def _tfrecords(origin: Path, shards: list[Path]) -> Source:
    start_tensorflow()
    from lface_tf.data.pipeline import scan_tfrecords

    found, ends = RecordImages(), []
    for shard in shards:
        for label, spans in scan_tfrecords(shard):
            found.add(label, spans)
        ends.append(len(found))
    return _of_records(origin, found, lambda row: shards[bisect.bisect_right(ends, row)])


def _of_records(origin: Path, found: RecordImages, file_of: Callable[[int], Path]) -> Source:
    def face(row: int) -> SourceImage:
        label = found.labels[row]
        return SourceImage(f"{label}/{row:08d}", str(label), file_of(row), found.spans(row))

    labels = np.asarray(found.labels)
    distinct = np.unique(labels)
    person = np.searchsorted(distinct, labels).astype(np.int32)
    return Source(origin, _OnDemand(len(found), face), [*map(str, distinct)], person)
