"""A gallery's SQLite file."""

import contextlib
import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from lface_tf.errors import LfaceError, some_of
from lface_tf.metrics.templates import Templates
from lface_tf.storage import FORMAT_VERSIONS

_APPLICATION = int.from_bytes(b"lfce")
_WAIT_SECONDS = 60
# `removals` counts the removals, and `erased` those whose bytes are known to be gone.
_SCHEMA = (
    "CREATE TABLE gallery (model TEXT, calibration TEXT, removals INTEGER, erased INTEGER)",
    "CREATE TABLE templates (id INTEGER PRIMARY KEY, name BLOB, vector BLOB, shift REAL)",
    "CREATE INDEX by_name ON templates (name)",
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {FORMAT_VERSIONS['gallery']}",
)


def _stored(name: str) -> bytes:
    """As bytes, since a file's name need not be valid Unicode."""
    return name.encode(errors="surrogatepass")


class Store:
    """`binding` is the model's and the calibration's fingerprints. With it, a new file is made."""

    def __init__(self, path: Path, binding: tuple[str, str] | None) -> None:
        self.path, self._lock = path, threading.RLock()
        if not (binding or path.exists()):
            raise LfaceError(f"The gallery {path} does not exist. `lface enroll` makes one.")
        with self._guarded():
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch(0o600)
            self._db = sqlite3.connect(
                path, _WAIT_SECONDS, isolation_level=None, check_same_thread=False
            )
        try:
            with self._guarded():
                self._open(binding)
        except LfaceError:
            self.close()
            raise

    def _open(self, binding: tuple[str, str] | None) -> None:
        for setting in ("trusted_schema = OFF", "secure_delete = ON", "temp_store = MEMORY"):
            self._db.execute(f"PRAGMA {setting}")
        if binding and not self._one("PRAGMA schema_version"):
            self.path.chmod(0o600)
            with self.transaction():
                if not self._one("PRAGMA schema_version"):
                    for statement in _SCHEMA:
                        self._db.execute(statement)
                    self._db.execute("INSERT INTO gallery VALUES (?, ?, 0, 0)", binding)
        if self._one("PRAGMA application_id") != _APPLICATION:
            raise LfaceError(f"{self.path} is not an lface gallery.")
        if (version := self._one("PRAGMA user_version")) > FORMAT_VERSIONS["gallery"]:
            raise LfaceError(f"{self.path} has format version {version}. Upgrade lface-tf.")
        # Readers and a writer then never wait for each other. If busy, the next opener does it.
        with contextlib.suppress(sqlite3.OperationalError):
            self._db.execute("PRAGMA journal_mode = WAL")
        self.binding = self._db.execute("SELECT model, calibration FROM gallery").fetchone()
        if self._one("SELECT removals > erased FROM gallery") and os.access(self.path, os.W_OK):
            self._erase()

    def close(self) -> None:
        self._db.close()

    def _one(self, query: str) -> int:
        return int(self._db.execute(query).fetchone()[0])

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except (sqlite3.Error, OSError) as error:
            raise LfaceError(f"The gallery {self.path} cannot be used: {error}.") from None

    @contextlib.contextmanager
    def transaction(self, kind: str = "IMMEDIATE") -> Iterator[None]:
        """All that is done within is kept, or none of it."""
        with self._guarded():
            if self._db.in_transaction:
                yield
                return
            with self._db:
                self._db.execute(f"BEGIN {kind}")
                yield

    def names(self) -> list[str]:
        with self._guarded():
            rows = self._db.execute("SELECT DISTINCT name FROM templates ORDER BY name")
            return [name.decode(errors="surrogatepass") for (name,) in rows]

    def read(self, removals: int, after: int) -> tuple[int, int, list[str], Templates]:
        """The count of removals, the last row's id, and the rows after the one numbered `after`.

        If the count is no longer `removals`, it gives every row.
        """
        with self.transaction("DEFERRED"):
            now = self._one("SELECT removals FROM gallery")
            after = after if now == removals else 0
            query = "SELECT id, name, vector, shift FROM templates WHERE id > ? ORDER BY id"
            rows = self._db.execute(query, (after,)).fetchall()
        ids, names, vectors, offsets = zip(*rows, strict=True) if rows else ((after,), (), (), ())
        if len(set(map(len, vectors))) > 1:
            raise LfaceError(f"The gallery {self.path} is damaged: its templates differ in size.")
        flat = np.frombuffer(b"".join(vectors), "<f4")
        found = Templates(flat.reshape(len(rows) or 1, -1)[: len(rows)], np.array(offsets, "f4"))
        return now, ids[-1], [name.decode(errors="surrogatepass") for name in names], found

    def add(self, name: str, templates: Templates) -> None:
        rows = [
            (_stored(name), vector.astype("<f4").tobytes(), float(offset))
            for vector, offset in zip(*templates, strict=True)
        ]
        with self.transaction():
            self._db.executemany("INSERT INTO templates VALUES (NULL, ?, ?, ?)", rows)

    def remove(self, names: Sequence[str]) -> None:
        with self.transaction():
            delete = "DELETE FROM templates WHERE name = ?"
            if unknown := [n for n in names if not self._db.execute(delete, [_stored(n)]).rowcount]:
                listed = some_of([repr(name) for name in unknown])
                raise LfaceError(f"{self.path} has nobody named {listed}. Nobody was removed.")
            self._db.execute("UPDATE gallery SET removals = removals + 1")
        with self._guarded():
            if not self._erase():
                raise LfaceError(
                    f"They are removed, but another program is reading {self.path}, so their bytes "
                    "are still in its journal. Those go when the gallery is next opened."
                )

    def _erase(self) -> bool:
        """Rewrites the file, where moved rows leave copies, and empties its journal."""
        removals = self._one("SELECT removals FROM gallery")
        self._db.execute("VACUUM")
        if self._one("PRAGMA wal_checkpoint(TRUNCATE)"):
            return False
        self._db.execute("UPDATE gallery SET erased = max(erased, ?)", (removals,))
        return True
