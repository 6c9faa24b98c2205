"""Lists the faces of each kind of training set."""

from pathlib import Path
from typing import NamedTuple

from lface_tf.errors import LfaceError
from lface_tf.faces.face import Face
from lface_tf.formats.folder import list_people
from lface_tf.formats.paths import person_of
from lface_tf.formats.recordio import scan_recordio
from lface_tf.formats.table import read_table
from lface_tf.formats.text import label_key
from lface_tf.runtime import start_tensorflow

_TFRECORD = (".tfrecord", ".tfrecords", ".tfrec")


class Source(NamedTuple):
    faces: list[Face]
    left_out: dict[str, str]


def read_source(path: Path) -> Source:
    if not path.exists():
        raise LfaceError(f"{path} does not exist.")
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    if shards := [file for file in files if {*map(str.lower, file.suffixes)} & {*_TFRECORD}]:
        return Source(_tfrecord_faces(shards), {})
    if records := [file for file in files if file.suffix.lower() == ".rec"]:
        if len(records) > 1:
            raise LfaceError(f"{path} holds several .rec files. Name one as the source.")
        return Source(_recordio_faces(records[0]), {})
    if path.is_dir():
        paths, left_out = list_people(path)
        return Source([Face(name, person_of(name), path) for name in paths], left_out)
    if path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return Source(_listed_faces(path), {})
    raise LfaceError(f"{path} is not a folder, a .rec file, a .tfrecord file or a .csv file.")


def _recordio_faces(path: Path) -> list[Face]:
    return [
        Face(f"{image.label}/{number:08d}", str(image.label), path, image.spans)
        for number, image in enumerate(scan_recordio(path))
    ]


def _tfrecord_faces(shards: list[Path]) -> list[Face]:
    start_tensorflow()
    from lface_tf.data.records import scan_tfrecords

    found = ((shard, image) for shard in shards for image in scan_tfrecords(shard))
    return [
        Face(f"{image.label}/{number:08d}", str(image.label), shard, image.spans)
        for number, (shard, image) in enumerate(found)
    ]


def _listed_faces(path: Path) -> list[Face]:
    """Paths are relative to the table. Its other columns are never read."""
    table = read_table(path, ["path", "person"])
    faces, rows, spellings = [], dict[str, int](), dict[str, str]()
    for row, person in enumerate(table.filled("person")):
        spelling = spellings.setdefault(label_key(person), person)
        if spelling != person:
            raise table.error(row, f"are {person!r} and {spelling!r} one person? Spell them alike.")
    for row, (name, person) in enumerate(zip(table.filled("path"), table.cells["person"])):  # noqa: B905
        name = Path(name.replace("\\", "/")).as_posix()
        if rows.setdefault(name, row) != row:
            raise table.error(row, f"{name} is already on line {table.lines[rows[name]]}.")
        # Quoted, so that a slash in a name is not taken for a folder above the person.
        faces.append(Face(name, person.replace("/", "%2F"), path.parent))
    return sorted(faces)
