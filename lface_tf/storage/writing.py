"""Files and folders that appear whole or not at all.

Nearly every output holds faces, embeddings or names, so only its owner can read it. Exports and
imported models are `shared`: they follow the umask, because a server runs as another user.
"""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from lface_tf.errors import LfaceError
from lface_tf.storage.drafts import PARTIAL, clear_partials, drafting, home_of, real
from lface_tf.storage.ownership import check_replaceable, marker_of, not_ours, own_files
from lface_tf.storage.swapping import NEW, files_in, swap


@contextlib.contextmanager
def atomic_file(
    path: Path, kind: str = "", *, replace: bool = True, shared: bool = False
) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is completely on disk.

    With a `kind`, only an earlier file of that kind is replaced. Leave it out only for a file
    within a draft or a run folder. It keeps an earlier file's owner, and its group's access.
    """
    if path.is_dir():
        raise LfaceError(f"{path} is a folder; give the name of a file to write.")
    target = real(path)
    with _naming(path), drafting(target.parent, target.name) as draft:
        if not replace and path.exists():
            raise LfaceError(f"{path} already exists. Remove it, or choose another `output`.")
        check_replaceable(path, kind)
        draft.touch(0o666 if shared and not target.exists() else 0o600)
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _inherit_access(draft, target, shared)
        draft.replace(target)
        _sync_folder(target.parent)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode(errors="backslashreplace"))


@contextlib.contextmanager
def replacing_files(folder: Path, kind: str, *, replace: bool = True) -> Iterator[Path]:
    """An empty folder, whose files replace all of an earlier output of this kind in `folder`.

    The folder's other files stay. Without `replace`, an earlier output is refused.
    """
    target = real(folder)
    with _naming(folder), drafting(home_of(target), target.name) as draft:
        if own_files(folder, kind) and not replace:
            raise LfaceError(f"{folder} already exists. Pass `overwrite` to replace it.")
        draft.mkdir(0o700)
        (draft / NEW).mkdir()
        yield draft / NEW
        shared = kind == "model"
        _set_access(draft / NEW, shared)
        old = set(own_files(folder, kind))
        for name in files_in(draft / NEW) if target.exists() else ():
            if name not in old and os.path.lexists(folder / name):
                raise not_ours(folder / name, kind)
            _inherit_access(draft / NEW / name, folder / name, shared)
        swap(draft, target, old, marker_of(kind))


@contextlib.contextmanager
def atomic_folder(path: Path, *, replace: bool = False) -> Iterator[Path]:
    """A folder that appears at `path` only if the block finishes.

    `replace` discards all that is there, so it is only for a folder within a run folder.
    """
    target = real(path)
    with _naming(path), drafting(home_of(target), target.name) as draft:
        old = files_in(target) if replace and target.exists() else []
        if not replace and target.exists() and any(target.iterdir()):
            raise LfaceError(f"{path} already exists. Remove it, or choose another `output`.")
        draft.mkdir(0o700)
        (draft / NEW).mkdir()
        yield draft / NEW
        _set_access(draft / NEW, shared=False)
        swap(draft, target, old)


@contextlib.contextmanager
def next_version(base: Path) -> Iterator[tuple[Path, Path]]:
    """An empty folder, and the numbered folder under `base` that it becomes. Writers take turns."""
    if base.is_file():
        raise LfaceError(f"{base} is a file; give a folder.")
    with _naming(base), drafting(base, "version") as draft:
        clear_partials(base)
        taken = (int(path.name) for path in base.iterdir() if path.name.isdecimal())
        version = base / str(max(taken, default=0) + 1)
        draft.mkdir()
        yield draft, version
        _set_access(draft, shared=True)
        draft.rename(version)


def _set_access(folder: Path, shared: bool) -> None:
    """Gives what is in a new folder to its owner alone, or to all who can read the folder."""
    mode = stat.S_IMODE(folder.stat().st_mode) if shared else 0o700
    for path in folder.rglob("*"):
        with contextlib.suppress(PermissionError):  # Some file systems have no modes.
            path.chmod(mode if path.is_dir() else mode & 0o666)


def _inherit_access(new: Path, old: Path, shared: bool) -> None:
    if not old.is_file():
        return
    status = old.stat()
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):  # Any member may keep the group, and root the owner too.
            os.chown(new, -1, status.st_gid)
            os.chown(new, status.st_uid, -1)
    with contextlib.suppress(PermissionError):  # Some file systems have no modes.
        new.chmod(status.st_mode & (0o777 if shared else 0o770))


def _sync_folder(folder: Path) -> None:
    """So that a new name outlasts a power cut. Windows and some file systems have no such call."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _naming(output: Path) -> Iterator[None]:
    """A failed write is reported under the output's name, and not a draft's."""
    try:
        yield
    except OSError as error:
        if not error.filename or PARTIAL in str(error.filename):
            error.filename = str(output)
        raise
