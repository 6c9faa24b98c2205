"""Writes that appear whole or not at all, and the format version on everything stored."""

import contextlib
import json
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from lface_tf.errors import LfaceError

FORMAT_VERSIONS = {
    "prepared data": 1,
    "run": 1,
    "export": 1,
    "calibration": 2,
    "evaluation": 1,
    "comparison": 1,
}
PARTIAL = ".partial-"


def _beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}{PARTIAL}{uuid.uuid4().hex[:8]}")


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """A file that replaces `path` only once it is completely on disk."""
    if path.is_dir():
        raise LfaceError(f"{path} is a folder; give the name of a file to write.")
    draft = _beside(path)
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_folder(path: Path, *, replace: bool = False) -> Iterator[Path]:
    """A folder that appears at `path` only if the block finishes."""
    path = path.resolve()
    draft, old = _beside(path), _beside(path)
    draft.mkdir()
    try:
        yield draft
        if replace and path.exists():
            path.rename(old)
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    shutil.rmtree(old, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def stamp(kind: str, content: Mapping[str, Any]) -> str:
    """Strict JSON of `content`, with its kind and format version."""
    stamped = {"format": f"lface {kind}", "format_version": FORMAT_VERSIONS[kind], **content}
    return json.dumps(stamped, indent=2, allow_nan=False) + "\n"


def unstamp(kind: str, text: str | bytes, origin: Path) -> dict[str, Any]:
    """The content that `stamp` wrote."""
    try:
        content = json.loads(text)
        found, version = content.pop("format"), int(content.pop("format_version"))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise LfaceError(f"{origin} is damaged, or is not lface's {kind} file.") from None
    if found != f"lface {kind}":
        raise LfaceError(f"{origin} holds {found!r}, not 'lface {kind}'.")
    if version > FORMAT_VERSIONS[kind]:
        raise LfaceError(
            f"{origin} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSIONS[kind]}. Upgrade lface-tf."
        )
    return dict(content)


def read_stamped(kind: str, path: Path) -> dict[str, Any]:
    return unstamp(kind, path.read_bytes(), path)


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with atomic_file(path) as file:
        np.savez(file, **arrays)


@contextlib.contextmanager
def open_arrays(path: Path) -> Iterator["Arrays"]:
    """The arrays of an `.npz` file, read on demand. Pickled content is never loaded."""
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise LfaceError(f"{path} is not an .npz file, or is cut short.")
        file.seek(0)
        with np.load(file, allow_pickle=False) as archive:
            yield Arrays(path, archive)


class Arrays:
    """An open `.npz` file whose errors name the file."""

    def __init__(self, path: Path, archive: Mapping[str, np.ndarray]) -> None:
        self.path, self._archive = path, archive
        self.names = list(archive)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.names:
            raise LfaceError(f"{self.path} has no array '{name}'.")
        try:
            return self._archive[name]
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise LfaceError(
                f"{self.path}: '{name}' is not a readable array of numbers or strings ({error})."
            ) from None
