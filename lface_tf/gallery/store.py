"""A gallery's SQLite file.

It is never changed in place. A writer changes a copy, which then takes its name, so the one file is
the whole gallery at every moment. A reader holds nothing open, and waits for nobody.
"""

import contextlib
import dataclasses
import errno
import json
import os
import shutil
import sqlite3
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from lface_tf.errors import LfaceError
from lface_tf.gallery.evidence import Evidence
from lface_tf.gallery.index import Index
from lface_tf.metrics.templates import Templates
from lface_tf.storage import FORMAT_VERSIONS, atomic_file
from lface_tf.storage.drafts import real

_APPLICATION = int.from_bytes(b"lfce")
# Each write adds a revision, and a removal clears the others. So a reader who finds their own
# revision there lacks only the later templates, wherever the file has come from.
_SCHEMA = f"""
    DROP TABLE IF EXISTS gallery;
    CREATE TABLE gallery
        (model TEXT, calibration TEXT, alignment TEXT, evidence TEXT, first_version INTEGER);
    CREATE TABLE IF NOT EXISTS templates
        (id INTEGER PRIMARY KEY, name BLOB, vector BLOB, shift REAL);
    CREATE INDEX IF NOT EXISTS by_name ON templates (name);
    CREATE TABLE revisions (token TEXT);
    PRAGMA application_id = {_APPLICATION};
    PRAGMA user_version = {FORMAT_VERSIONS["gallery"]};
"""
# Where SQLite's header says that the file has a write-ahead log, as those of format 1 do.
_WAL_AT, _WAL = slice(18, 20), b"\2\2"


@dataclasses.dataclass(frozen=True)
class Header:
    """How the templates were made. Format 1 has only the two fingerprints."""

    model: str
    calibration: str
    alignment: str | None = None
    evidence: Evidence | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Contents:
    """The file at one moment. One that is missing or empty has no header, and nobody.

    Attributes:
        first_version: the format that it was made in.
    """

    header: Header | None = None
    index: Index = dataclasses.field(default_factory=Index)
    version: int = 0
    revision: str = ""
    last_id: int = 0
    first_version: int = FORMAT_VERSIONS["gallery"]

    @property
    def is_outdated(self) -> bool:
        return 0 < self.version < FORMAT_VERSIONS["gallery"]


def check_exists(path: Path) -> None:
    with _guarded(path):
        if _is_missing(path):
            raise LfaceError(f"The gallery {path} does not exist. `lface enroll` makes one.")


def _is_missing(path: Path) -> bool:
    return not path.exists() or not path.stat().st_size


def read(path: Path, known: Contents) -> Contents:
    """What the file holds now. That is `known` itself if nothing has changed."""
    with _guarded(path):
        if _is_missing(path):
            return known if known.header is None else Contents()
        has_log = _has_log(path)
        if has_log and not (_beside(path, "shm").exists() or os.access(real(path).parent, os.W_OK)):
            raise LfaceError(
                f"The people of {path} are in {_beside(path, 'wal').name}, which cannot be read in "
                "a read-only folder. Copy both files to one that can be written, and open it there."
            )
        # Otherwise SQLite would apply any journal of that name, even one that another file left.
        mode = "mode=ro" if has_log else "immutable=1"
        with _connected(f"{path.absolute().as_uri()}?{mode}") as db:
            db.execute("BEGIN")
            try:
                return _read(path, db, known)
            except LfaceError:
                raise
            except (ValueError, TypeError, LookupError, AttributeError) as error:
                raise LfaceError(f"The gallery {path} is damaged: {error}.") from None


def _read(path: Path, db: sqlite3.Connection, known: Contents) -> Contents:
    if db.execute("PRAGMA application_id").fetchone() != (_APPLICATION,):
        raise LfaceError(f"{path} is not an lface gallery.")
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > FORMAT_VERSIONS["gallery"]:
        raise LfaceError(f"{path} has format version {version}. Upgrade lface-tf.")
    if version == 1:
        files = [file for file in (path, _beside(path, "wal")) if file.exists()]
        revision = repr([(status.st_size, status.st_ctime_ns) for status in map(os.stat, files)])
    else:
        (revision,) = db.execute("SELECT token FROM revisions ORDER BY rowid DESC").fetchone()
    if revision == known.revision:
        return known

    if version == 1:
        header = Header(*db.execute("SELECT model, calibration FROM gallery").fetchone())
        first_version = version
    else:
        row = db.execute("SELECT * FROM gallery").fetchone()
        model, calibration, alignment, text, first_version = row
        header = Header(
            model, calibration, alignment, text and Evidence.from_dict(json.loads(text))
        )
    descends = "SELECT 1 FROM revisions WHERE token = ?"
    if version == 1 or not db.execute(descends, [known.revision]).fetchone():
        known = Contents()
    later = "SELECT id, name, vector, shift FROM templates WHERE id > ? ORDER BY id"
    rows = db.execute(later, [known.last_id]).fetchall()
    if not rows:
        return Contents(header, known.index, version, revision, known.last_id, first_version)
    ids, names, vectors, offsets = zip(*rows, strict=True)
    if len(set(map(len, vectors))) > 1:
        raise ValueError("its templates differ in size")
    matrix = np.frombuffer(b"".join(vectors), "<f4").reshape(len(rows), -1)
    decoded = [name.decode(errors="surrogatepass") for name in names]
    index = known.index.extended(decoded, Templates(matrix, np.array(offsets, np.float32)))
    return Contents(header, index, version, revision, ids[-1], first_version)


class Draft:
    """The next state of a gallery.

    Attributes:
        before: what the file holds, which no other writer can change meanwhile.
        header: what will be stored.
    """

    def __init__(self, db: sqlite3.Connection, before: Contents) -> None:
        self._db, self.before, self.header = db, before, before.header
        # Format 1 may hold the bytes of people whose erasure was cut short.
        self._holds_remains = before.is_outdated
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
        self._holds_remains = True

    def finish(self) -> None:
        if self.header is None:
            raise OSError(errno.ENOENT, "it has been deleted")
        model, calibration, alignment, evidence = vars(self.header).values()
        text = evidence and json.dumps(vars(evidence))
        self._db.execute("DELETE FROM gallery")
        row = model, calibration, alignment, text, self.before.first_version
        self._db.execute("INSERT INTO gallery VALUES (?, ?, ?, ?, ?)", row)
        self._db.execute("INSERT INTO revisions VALUES (?)", [uuid.uuid4().hex])
        self._db.execute("COMMIT")
        if self._holds_remains:
            self._db.execute("VACUUM")


@contextlib.contextmanager
def changing(path: Path, known: Contents) -> Iterator[Draft]:
    """All that is done to the draft is kept, or none of it. Writers take turns."""
    with _guarded(path), atomic_file(path) as file:
        before = read(path, known)
        if before.header:
            if not os.access(path, os.W_OK):
                raise OSError(errno.EACCES, "it is read-only")
            _fold_log(path)
            with path.open("rb") as old:
                shutil.copyfileobj(old, file)
            file.flush()
        elif path.exists():  # An empty file, such as `mktemp` or `touch` leaves.
            path.chmod(0o600)
        for suffix in ("wal", "shm", "journal"):
            _beside(path, suffix).unlink(missing_ok=True)
        with _connected(Path(file.name).as_uri()) as db:
            db.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
            draft = Draft(db, before)
            yield draft
            draft.finish()


def _uses_log(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(_WAL_AT.stop)[_WAL_AT] == _WAL


def _has_log(path: Path) -> bool:
    return _beside(path, "wal").exists() and _uses_log(path)


def _fold_log(path: Path) -> None:
    """Moves a log's people into the file. SQLite refuses while another program has that open."""
    if not _uses_log(path):
        return
    with _connected(path.absolute().as_uri()) as db:
        try:
            db.execute("PRAGMA journal_mode = DELETE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname != "SQLITE_BUSY":
                raise
            raise OSError(
                errno.EBUSY, "it is of format 1, and another program has it open"
            ) from None


def _beside(path: Path, suffix: str) -> Path:
    return Path(f"{real(path)}-{suffix}")


def _stored(name: str) -> bytes:
    """As bytes, since a file's name need not be valid Unicode."""
    return name.encode(errors="surrogatepass")


@contextlib.contextmanager
def _connected(uri: str) -> Iterator[sqlite3.Connection]:
    with contextlib.closing(sqlite3.connect(uri, isolation_level=None, uri=True)) as db:
        db.executescript("PRAGMA trusted_schema = OFF; PRAGMA temp_store = MEMORY")
        yield db


@contextlib.contextmanager
def _guarded(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        reason = getattr(error, "strerror", None) or error
        raise LfaceError(f"The gallery {path} cannot be used: {reason}.") from None
