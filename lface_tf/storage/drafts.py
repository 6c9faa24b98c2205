"""The hidden draft that an output is written in: its lock, and its removal however the work ends.

The output NAME has the lock `.NAME.partial-lock` and the draft `.NAME.partial-<random>` beside it.
The lock is the kernel's, so a draft whose lock is free was left by a process that was killed.
"""

import contextlib
import logging
import os
import shutil
import signal
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from lface_tf.storage.swapping import JOURNAL, undo_swap

PARTIAL = ".partial-"
_LOCK = "lock"
_log = logging.getLogger(__name__)


@contextlib.contextmanager
def drafting(home: Path, name: str) -> Iterator[Path]:
    """An unused path in `home`, for the one writer of `name`. A second writer waits."""
    with _unwinding_on_signals(), _made(home), _locked(home, name, wait=True):
        _clear(home, name)
        try:
            yield home / f".{name}{PARTIAL}{uuid.uuid4().hex[:8]}"
        finally:
            try:
                _clear(home, name)
            except (KeyboardInterrupt, SystemExit):  # A signal that came during the clearing.
                _clear(home, name)
                raise


def home_of(folder: Path) -> Path:
    """Where a folder's draft goes: beside it, unless only the folder itself can be written."""
    apart = folder.is_dir() and (os.path.ismount(folder) or not os.access(folder.parent, os.W_OK))
    return folder if apart else folder.parent


def settle(folder: Path) -> None:
    """Waits for files that are being swapped into `folder`, or undoes a swap that was killed."""
    folder = real(folder)
    home = home_of(folder)
    if any((path / JOURNAL).exists() for path in _left(home, folder.name)):
        with drafting(home, folder.name):
            pass


def clear_partials(folder: Path) -> None:
    """Removes what killed writers left in `folder`, and leaves live writers alone."""
    for name in {path.name[1:].rpartition(PARTIAL)[0] for path in folder.glob(f".*{PARTIAL}*")}:
        with contextlib.suppress(filelock.Timeout), _locked(folder, name, wait=False):
            _clear(folder, name)


def real(path: Path) -> Path:
    """Without links. Unlike `Path.resolve`, it raises nothing on a loop of them."""
    return Path(os.path.realpath(path))


def _left(home: Path, name: str) -> list[Path]:
    names = os.listdir(home) if os.access(home, os.R_OK) and home.is_dir() else []  # noqa: PTH208
    prefix = f".{name}{PARTIAL}"
    return [home / n for n in names if n.startswith(prefix) and n != prefix + _LOCK]


def _clear(home: Path, name: str) -> None:
    for draft in _left(home, name):
        if draft.is_dir() and not draft.is_symlink():
            undo_swap(draft)
            shutil.rmtree(draft, ignore_errors=True)
        else:
            draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _locked(home: Path, name: str, *, wait: bool) -> Iterator[None]:
    path = home / f".{name}{PARTIAL}{_LOCK}"
    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=1 if wait else 0)
    except filelock.Timeout:
        if not wait:
            raise
        _log.info("Waiting for another process that is writing %s.", home / name)
        lock.acquire()
    try:
        yield
    finally:
        # While it is still held: filelock retries when it finds that it locked a deleted file.
        with contextlib.suppress(OSError):
            path.unlink()
        lock.release()


@contextlib.contextmanager
def _made(folder: Path) -> Iterator[None]:
    """Makes the folder, and takes it away again if the block fails and leaves it empty."""
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):
            for path in new:
                path.rmdir()
        raise


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """A signal that would end the process at once ends it after the block has cleaned up."""
    received: list[int] = []

    def unwind(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:
            raise SystemExit(128 + number)

    on_main = threading.current_thread() is threading.main_thread()
    fatal = [
        number
        for number in signal.Signals
        if on_main
        and number.name in ("SIGTERM", "SIGHUP")
        and signal.getsignal(number) == signal.SIG_DFL
    ]
    try:
        for number in fatal:
            signal.signal(number, unwind)
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
