"""A gallery's SQLite file.

It is never changed in place. A writer changes a copy, which then takes its name, so the one file is
the whole gallery at every moment. A reader holds nothing open, and waits for nobody.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import json
import os
import shutil
import sqlite3
import struct
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from lface_tf import migrations
from lface_tf.errors import LfaceError
from lface_tf.gallery.index import Index
from lface_tf.gallery.threshold import ImpostorScores
from lface_tf.metrics.templates import Templates, joint_fingerprint
from lface_tf.storage import FORMAT_VERSIONS, atomic_file, real

_APPLICATION = int.from_bytes(b"lfce")
# Each write adds a revision, and a removal deletes all the earlier ones. So a reader who finds
# their revision in the file needs to read only the later templates, whatever its origin.
# The column `evidence` holds the `ImpostorScores` as JSON, and `shift` holds a template's offset.
_SCHEMA = f"""
    DROP TABLE IF EXISTS gallery;
    CREATE TABLE gallery (
        model TEXT, calibration TEXT, alignment TEXT, evidence TEXT, first_version INTEGER,
        fpir REAL, checksum INTEGER
    );
    CREATE TABLE IF NOT EXISTS templates
        (id INTEGER PRIMARY KEY, name BLOB, vector BLOB, shift REAL);
    CREATE INDEX IF NOT EXISTS by_name ON templates (name);
    CREATE TABLE IF NOT EXISTS revisions (token TEXT);
    PRAGMA application_id = {_APPLICATION};
    PRAGMA user_version = {FORMAT_VERSIONS["gallery"]};
"""
_LATER_TEMPLATES = "SELECT id, name, vector, shift FROM templates WHERE id > ? ORDER BY id"


@dataclasses.dataclass(frozen=True)
class Header:
    """How a gallery's templates were made, and what its threshold is found from.

    Attributes:
        model, calibration: their fingerprints. The second is "" if there is no calibration.
        alignment, impostors: None in an older file, until it is opened with its model.
        fpir: the FPIR that an enrolment last asked for, if any did.
    """

    model: str
    calibration: str
    alignment: str | None = None
    impostors: ImpostorScores | None = None
    fpir: float | None = None

    @property
    def fingerprint(self) -> str:
        return joint_fingerprint(self.model, self.calibration)


@dataclasses.dataclass(frozen=True, eq=False)
class Contents:
    """What the file held at one moment. A missing or empty file has no header and no people.

    Attributes:
        version, first_version: the file's format now, and the one that it was made in.
        revision: changes with every write.
        checksum: the checksum of the templates up to the one whose id is `last_id`.
    """

    header: Header | None = None
    index: Index = dataclasses.field(default_factory=Index)
    version: int = 0
    revision: str = ""
    last_id: int = 0
    first_version: int = FORMAT_VERSIONS["gallery"]
    checksum: int = 0


def check_exists(path: Path) -> None:
    with _reporting_errors(path):
        if _is_missing(path):
            raise LfaceError(f"The gallery {path} does not exist. `lface enroll` makes one.")


# Reading


def read(path: Path, known: Contents) -> Contents:
    """Returns what the file holds now, which is `known` itself if nothing has changed."""
    with _reporting_errors(path):
        if _is_missing(path):
            return known if known.header is None else Contents()
        has_log = migrations.has_write_ahead_log(path)
        if has_log and not (_beside(path, "shm").exists() or os.access(real(path).parent, os.W_OK)):
            raise LfaceError(
                f"The people of {path} are in {_beside(path, 'wal').name}, which cannot be read in "
                "a read-only folder. Copy both files to one that can be written, and open it there."
            )
        # Unless it is immutable, SQLite applies any journal of that name, even another file's.
        mode = "mode=ro" if has_log else "immutable=1"
        with _connected(f"{path.absolute().as_uri()}?{mode}") as db:
            db.execute("BEGIN")
            try:
                return _read(path, db, known)
            except LfaceError:
                raise
            except (ValueError, TypeError, LookupError, AttributeError) as error:
                raise _damaged(path, error) from None


def _read(path: Path, db: sqlite3.Connection, known: Contents) -> Contents:
    if db.execute("PRAGMA application_id").fetchone() != (_APPLICATION,):
        raise LfaceError(f"{path} is not an lface gallery.")
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > FORMAT_VERSIONS["gallery"]:
        raise LfaceError(f"{path} has format version {version}. Upgrade lface-tf.")
    # SQLite notices a missing page, but fills a partial one with zeros.
    if path.stat().st_size % db.execute("PRAGMA page_size").fetchone()[0]:
        raise ValueError("its end is missing")
    if version == 1:
        revision = migrations.gallery_1_revision(path)
    else:
        (revision,) = db.execute("SELECT token FROM revisions ORDER BY rowid DESC").fetchone()
    if revision == known.revision:
        return known

    stored = db.execute("SELECT * FROM gallery").fetchone()
    *settings, stored_checksum = migrations.upgrade_gallery_settings(version, stored)
    model, calibration, alignment, text, first_version, fpir = settings
    impostors = text and ImpostorScores.from_dict(json.loads(text))
    header = Header(model, calibration, alignment, impostors, fpir)
    descends = "SELECT 1 FROM revisions WHERE token = ?"
    if version == 1 or not db.execute(descends, [known.revision]).fetchone():
        known = Contents()
    rows = db.execute(_LATER_TEMPLATES, [known.last_id]).fetchall()
    checksum = _templates_checksum(rows, known.checksum)
    if version >= 3 and _whole_checksum(settings, checksum) != stored_checksum:
        raise ValueError("its contents do not match their checksum")
    index, last_id = known.index, known.last_id
    if rows:
        ids, names, vectors, offsets = zip(*rows, strict=True)
        decoded = [name.decode(errors="surrogatepass") for name in names]
        index, last_id = index.extended(decoded, _decoded(vectors, offsets, version)), ids[-1]
    return Contents(header, index, version, revision, last_id, first_version, checksum)


def _decoded(vectors: Sequence[bytes], offsets: Sequence[float], version: int) -> Templates:
    if len(set(map(len, vectors))) > 1:
        raise ValueError("its templates differ in size")
    matrix = np.frombuffer(b"".join(vectors), "<f4").reshape(len(vectors), -1)
    if version < 3:
        migrations.check_gallery_vectors(matrix)
    return Templates(matrix, np.array(offsets, np.float32))


# Writing


@contextlib.contextmanager
def changing(path: Path) -> Iterator[Draft]:
    """Keeps all the changes that are made to the draft, or none of them. Writers take turns."""
    with _reporting_errors(path), atomic_file(path) as file:
        # The whole file is read again, so that no damage is saved under a fresh checksum.
        before = read(path, Contents())
        if before.header:
            if not os.access(path, os.W_OK):
                raise OSError(errno.EACCES, "it is read-only")
            migrations.merge_write_ahead_log(path)
            with path.open("rb") as old:
                shutil.copyfileobj(old, file)
            file.flush()
        elif path.exists():  # An empty file, such as `mktemp` or `touch` leaves.
            path.chmod(0o600)
        for suffix in ("wal", "shm", "journal"):
            _beside(path, suffix).unlink(missing_ok=True)
        with _connected(Path(file.name).as_uri()) as db:
            db.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
            # With a damaged index of names, an erasure would miss some of a person's templates.
            if db.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",):
                raise _damaged(path, "it fails SQLite's integrity check")
            draft = Draft(db, before)
            yield draft
            draft.finish()


class Draft:
    """The next state of a gallery.

    Attributes:
        before: what the file holds, which no other writer can change meanwhile.
        header, first_version: what will be stored.
    """

    def __init__(self, db: sqlite3.Connection, before: Contents) -> None:
        self._db, self.before, self.header = db, before, before.header
        self.first_version = before.first_version
        # A vacuum wipes what was erased. Format 1 may hold the bytes of an unfinished erasure.
        self._needs_vacuum = before.version == 1
        if before.version < FORMAT_VERSIONS["gallery"]:
            db.executescript(_SCHEMA)
        db.execute("BEGIN")

    def add(self, names: Sequence[str], templates: Templates) -> None:
        vectors = map(np.ndarray.tobytes, templates.vectors.astype("<f4"))
        rows = zip(map(_stored, names), vectors, templates.offsets.tolist(), strict=True)
        self._db.executemany("INSERT INTO templates VALUES (NULL, ?, ?, ?)", rows)

    def remove(self, names: Sequence[str]) -> None:
        self._db.executemany("DELETE FROM templates WHERE name = ?", zip(map(_stored, names)))
        self._db.execute("DELETE FROM revisions")
        self._needs_vacuum = True

    def finish(self) -> None:
        if self.header is None:
            raise OSError(errno.ENOENT, "it has been deleted")
        model, calibration, alignment, impostors, fpir = vars(self.header).values()
        text = impostors and json.dumps(vars(impostors))
        self._db.execute("DELETE FROM gallery")
        row = model, calibration, alignment, text, self.first_version, fpir
        checksum = _templates_checksum(self._db.execute(_LATER_TEMPLATES, [0]))
        insert = "INSERT INTO gallery VALUES (?, ?, ?, ?, ?, ?, ?)"
        self._db.execute(insert, [*row, _whole_checksum(row, checksum)])
        self._db.execute("INSERT INTO revisions VALUES (?)", [uuid.uuid4().hex])
        self._db.execute("COMMIT")
        if self._needs_vacuum:
            self._db.execute("VACUUM")


# What reading and writing share


def _templates_checksum(rows: Iterable[tuple[int, bytes, bytes, float]], earlier: int = 0) -> int:
    """Continues the CRC of the earlier rows, so that a reader need only read the new ones."""
    for number, name, vector, offset in rows:
        earlier = zlib.crc32(name + vector + struct.pack("<qd", number, float(offset)), earlier)
    return earlier


def _whole_checksum(header_row: Sequence[object], of_templates: int) -> int:
    return zlib.crc32(json.dumps(header_row).encode(), of_templates)


def _damaged(path: Path, reason: object) -> LfaceError:
    return LfaceError(
        f"The gallery {path} is damaged: {reason}. Restore a copy, or enrol the photos again."
    )


def _is_missing(path: Path) -> bool:
    return not path.exists() or not path.stat().st_size


def _beside(path: Path, suffix: str) -> Path:
    return Path(f"{real(path)}-{suffix}")


def _stored(name: str) -> bytes:
    """A name is stored as bytes, since a folder's name need not be valid Unicode."""
    return name.encode(errors="surrogatepass")


@contextlib.contextmanager
def _connected(uri: str) -> Iterator[sqlite3.Connection]:
    with contextlib.closing(sqlite3.connect(uri, isolation_level=None, uri=True)) as db:
        db.executescript("PRAGMA trusted_schema = OFF; PRAGMA temp_store = MEMORY")
        yield db


@contextlib.contextmanager
def _reporting_errors(path: Path) -> Iterator[None]:
    """Turns an error of SQLite or of the disk into a message that names the gallery."""
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        if getattr(error, "sqlite_errorname", "").startswith("SQLITE_CORRUPT"):
            raise _damaged(path, error) from None
        reason = getattr(error, "strerror", None) or error
        raise LfaceError(f"The gallery {path} cannot be used: {reason}.") from None
