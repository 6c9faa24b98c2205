"""How lface stores an output, so that nothing is lost, half written or readable by strangers.

1. The output is written as a hidden draft beside its place. The output NAME has the draft
   `.NAME.partial-<random>` and the lock `.NAME.partial-lock`. The kernel holds the lock, so a draft
   whose lock is free was left by a killed process, and can be removed.
2. The finished draft takes the old output's place in one step. Where the system cannot do that
   for a folder, the files move one by one under a journal, from which a killed swap is undone.
3. Only an earlier output of the same kind is ever replaced. It is recognised by its content.

Nearly every output holds faces, embeddings or names, so only its owner can read it. Exports and
imported models are `shared`: they follow the umask, because a server runs as another user.
"""

import contextlib
import ctypes
import json
import logging
import math
import os
import re
import shutil
import signal
import stat
import sys
import threading
import uuid
import zipfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np
from numpy.lib import format as npy

from lface_tf.errors import LfaceError

NEW, _OLD, JOURNAL = "new", "old", "swap.json"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
PARTIAL = ".partial-"
_LOCK = "lock"
_log = logging.getLogger(__name__)
_SIGNATURE_BYTES = 4096
CROP_SOFTWARE = "lface crop"
# An array may unpack to the greater of these. Real embeddings hardly compress.
MAX_EXPANSION = 20
ALWAYS_ALLOWED_BYTES = 64 * 2**20
_MODEL_MARKS = ("run.json", "model.json", "saved_model.pb", "[0-9]*/saved_model.pb")
_MODEL_PARTS = frozenset({"checkpoints", "records", "variables", "assets", "assets.extra"})


# Writing an output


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
    with _errors_naming(path), _new_draft(target.parent, target.name) as draft:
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


def write_arrays(path: Path, arrays: Mapping[str, Any], kind: str = "") -> None:
    with atomic_file(path, kind) as file:
        np.savez(file, **arrays)


@contextlib.contextmanager
def replacing_files(folder: Path, kind: str, *, replace: bool = True) -> Iterator[Path]:
    """An empty folder, whose files replace all of an earlier output of this kind in `folder`.

    The folder's other files stay. Without `replace`, an earlier output is refused.
    """
    target = real(folder)
    with _errors_naming(folder), _new_draft(_drafts_folder(target), target.name) as draft:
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
def next_version(base: Path) -> Iterator[tuple[Path, Path]]:
    """An empty folder, and the numbered folder under `base` that it becomes. Writers take turns."""
    if base.is_file():
        raise LfaceError(f"{base} is a file; give a folder.")
    with _errors_naming(base), _new_draft(base, "version") as draft:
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
    """Makes a new file's name outlast a power cut, where the system has a call for that."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _errors_naming(output: Path) -> Iterator[None]:
    """A failed write is reported under the output's name, and not a draft's."""
    try:
        yield
    except OSError as error:
        if not error.filename or PARTIAL in str(error.filename):
            error.filename = str(output)
        raise


# Format versions, and reading back


FORMAT_VERSIONS = {
    "prepared data": 1,
    "run": 2,
    "export": 2,
    "model": 1,
    "gallery": 3,
    "gate": 1,
    "calibration": 5,
    "evaluation": 2,
    "comparison": 1,
    "monitoring": 1,
    "study": 1,
}


def stamp(kind: str, content: Mapping[str, Any]) -> str:
    """Strict JSON of `content`, with its kind and format version."""
    stamped = {"format": f"lface {kind}", "format_version": FORMAT_VERSIONS[kind], **content}
    return json.dumps(stamped, indent=2, allow_nan=False) + "\n"


def unstamp(kind: str, text: str | bytes, origin: Path) -> dict[str, Any]:
    """The content that `stamp` wrote."""
    try:
        content = json.loads(text)
        found, version = content.pop("format"), int(content.pop("format_version"))
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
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


@contextlib.contextmanager
def open_arrays(path: Path) -> Iterator["Arrays"]:
    """The arrays of an `.npz` file, read on demand. Pickled content is never loaded."""
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
            raise LfaceError(f"{path} is not an .npz file, or is cut short.") from None
        with archive:
            yield Arrays(path, archive)


class Arrays:
    """An open `.npz` file whose errors name the file."""

    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self.path, self._archive = path, archive
        self._members = {item.filename.removesuffix(".npy"): item for item in archive.infolist()}
        self._limit = max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * path.stat().st_size)
        self.names = list(self._members)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._members:
            raise LfaceError(f"{self.path} has no array '{name}'.")
        if (size := self._members[name].file_size) > self._limit:
            raise LfaceError(
                f"{self.path}: '{name}' would unpack to {size:,} bytes, past the limit of "
                f"{MAX_EXPANSION} times the file's size. If it is real, save it with np.savez."
            )
        try:
            return self._read(self._members[name])
        except MemoryError:
            raise
        except Exception as error:  # Each decompressor, and the header's parser, has its own.
            raise LfaceError(
                f"{self.path}: '{name}' is not a readable array of numbers or strings ({error})."
            ) from None

    def _read(self, member: zipfile.ZipInfo) -> np.ndarray:
        with self._archive.open(member) as file:
            first = npy.read_magic(file) == (1, 0)
            shape, _, kind = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(
                file
            )
            # A shape of (0, 10**12) stores nothing, but a sum over its rows makes 10**12 values.
            if math.prod(filter(None, shape)) * (kind.itemsize or 1) > (
                member.file_size if all(shape) else ALWAYS_ALLOWED_BYTES
            ):
                raise ValueError(f"it is too short for its shape, {shape}")
            file.seek(0)
            return npy.read_array(file, allow_pickle=False)


# What may be replaced


def _stamped(kind: str) -> bytes:
    return f'"format": "lface {kind}"'.encode()


_PAGE = rb"""(?s)\A<!doctype html>.*content="default-src 'none'; style-src 'unsafe-inline'"""


_FILES = {"calibration": _stamped("calibration"), "embeddings": rb"failed_reasons\.npy"}


# For each kind of folder, the patterns of its files' names with their signatures. A signature is a
# pattern near the start or the end of the file. The first file is the marker, which shows that
# lface wrote the folder.
_FOLDERS: dict[str, dict[str, bytes]] = {
    "evaluation": {
        "metrics.json": _stamped("evaluation"),
        "report.html": _PAGE,
        "people.csv": rb"\Aperson,[^\n]*\bfalse_non_matches\b",
        "found_groups.csv": rb"\Apath,group",
        "replicates.npz": rb"keys\.npy",
        "benchmarks.csv": rb"\Abenchmark,group,genuine,impostor,accuracy,fold_std,",
    },
    "monitoring": {"metrics.json": _stamped("monitoring"), "report.html": _PAGE},
    "comparison": {
        "comparison.json": _stamped("comparison"),
        "comparison.html": _PAGE,
        "comparison.csv": rb"\AMethod,Seeds,",
        "comparison.svg": rb'<g id="figure_1">',
    },
    "study": {
        "study.json": _stamped("study"),
        "table.csv": rb"\Amethod,seeds,",
        "table.md": rb"\A\| Method \|",
        "table.tex": rb"\A% lface study",
        "table.svg": rb"\A<svg",
    },
    "prepared data": {
        "manifest.json": _stamped("prepared data"),
        "index.npz": rb"records\.npy",
        r"faces-\d+-of-\d+.tfrecord": b"",
        "duplicates.csv": rb"\Aset,path,person\n",
        "left_out.csv": rb"\Apath,reason\n",
        "(test|calibration).txt": rb"\A\./",
        "detector.onnx": b"",
        "set_aside/[^/]+/[^/]+": b"",  # Only those that the lists name.
        "crops/[^/]+/[^/]+.png": CROP_SOFTWARE.encode(),
    },
    "model": {
        "model.json": _stamped("model"),
        "(embedder|detector).onnx": b"",
        "embedder.keras": b"",
        "gate.npz": _stamped("gate"),
    },
}


def check_replaceable(path: Path, kind: str) -> None:
    """Refuses an output of this kind that would replace something that lface did not write."""
    if kind in _FOLDERS:
        recover_interrupted_write(path)
        own_files(path, kind)
    elif kind in _FILES:
        if path.is_dir():
            raise LfaceError(f"{path} is a folder; give the name of a file to write.")
        empty = path.is_file() and not path.stat().st_size
        if path.exists() and not empty and not _has_signature(path, _FILES[kind]):
            raise not_ours(path, kind)


def own_files(folder: Path, kind: str) -> list[str]:
    """Lists an earlier output's files in `folder`. A user's file of such a name is refused."""
    if not folder.exists():
        return []
    if not folder.is_dir():
        raise LfaceError(f"{folder} is a file; give a folder.")
    patterns = {re.compile(name.replace(".", r"\.")): mark for name, mark in _FOLDERS[kind].items()}
    ours = {name.partition("/")[0] for name in _FOLDERS[kind] if "/" in name}
    names = []
    for path in sorted(folder.iterdir()):
        deeper = path.name in ours and path.is_dir() and not path.is_symlink()
        names += [f"{path.name}/{name}" for name in files_in(path)] if deeper else [path.name]
    matching = {
        n: mark for n in names for pattern, mark in patterns.items() if pattern.fullmatch(n)
    }
    # Where every file has a signature, two of them vouch for a folder whose marker was deleted.
    is_ours = marker_of(kind) in matching or (len(matching) > 1 and all(_FOLDERS[kind].values()))
    is_ours |= "benchmarks.csv" in matching  # An evaluation of benchmarks alone has no other file.
    for name, signature in matching.items():
        path = folder / name
        if not is_ours or path.is_symlink() or not _has_signature(path, signature):
            raise not_ours(path, kind)
    lists = [(folder / name).read_bytes() for name in matching if name.endswith(".txt")]
    listed = {f"set_aside/{os.fsdecode(line[2:])}" for text in lists for line in text.splitlines()}
    return [name for name in matching if name in listed or not name.startswith("set_aside/")]


def marker_of(kind: str) -> str:
    return next(iter(_FOLDERS[kind]))


def not_ours(path: Path, kind: str) -> LfaceError:
    return LfaceError(
        f"{path} exists, and lface did not write it as its {kind}, so it is not replaced. "
        "Move it away, or choose another `output`."
    )


def _has_signature(path: Path, signature: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_SIGNATURE_BYTES)
        file.seek(max(len(head), file.seek(0, os.SEEK_END) - _SIGNATURE_BYTES))
        return bool(re.search(signature, head + file.read()))


def check_apart(output: Path, output_name: str, source: Path, source_name: str, kind: str) -> None:
    """Refuses an output that is, holds or lies in `source`.

    Two cases can lose nothing, and pass. A model's folder may take outputs beside its own parts,
    and a folder of exports only ever gains a version, so it may hold its input.
    """
    if not source.exists():
        return
    below, above = _within(output, source), _within(source, output)
    if below == () or above == ():
        relation = None if kind == "export" and any(output.glob(_MODEL_MARKS[-1])) else "is"
    elif below is not None:
        is_model = any(any(source.glob(mark)) for mark in _MODEL_MARKS)
        relation = None if is_model and _MODEL_PARTS.isdisjoint(below) else "is inside"
    else:
        relation = "holds" if above is not None and kind != "export" else None
    if relation:
        raise LfaceError(
            f"{output_name} ({output}) {relation} {source_name} ({source}), which is an input. "
            f"Choose another {output_name}."
        )


def _within(path: Path, place: Path) -> tuple[str, ...] | None:
    """The parts of `path` below `place`, with or without its links followed; None if outside."""
    spellings = [real(path)]
    if ".." not in path.parts:
        spellings.append(path.absolute())
    for spelling in spellings if place.exists() else ():
        for parent in (spelling, *spelling.parents):
            if parent.exists() and parent.samefile(place):
                return spelling.relative_to(parent).parts
    return None


# Drafts


def recover_interrupted_write(folder: Path) -> None:
    """Waits for files that are being swapped into `folder`, or undoes a swap that was killed."""
    folder = real(folder)
    home = _drafts_folder(folder)
    if any((path / JOURNAL).exists() for path in _drafts_of(home, folder.name)):
        with _new_draft(home, folder.name):
            pass


def clear_partials(folder: Path) -> None:
    """Removes what killed writers left in `folder`, and leaves live writers alone."""
    for name in {path.name[1:].rpartition(PARTIAL)[0] for path in folder.glob(f".*{PARTIAL}*")}:
        with contextlib.suppress(filelock.Timeout), _locked(folder, name, wait=False):
            _remove_drafts(folder, name)


def real(path: Path) -> Path:
    """The path with its links followed. Unlike `Path.resolve`, it accepts a loop of links."""
    return Path(os.path.realpath(path))


@contextlib.contextmanager
def _new_draft(home: Path, name: str) -> Iterator[Path]:
    """Gives the one writer of `name` an unused path in `home`. A second writer waits."""
    with _unwinding_on_signals(), _temporary_parents(home), _locked(home, name, wait=True):
        _remove_drafts(home, name)
        try:
            yield home / f".{name}{PARTIAL}{uuid.uuid4().hex[:8]}"
        finally:
            try:
                _remove_drafts(home, name)
            except (KeyboardInterrupt, SystemExit):  # A signal that came during the clearing.
                _remove_drafts(home, name)
                raise


def _drafts_folder(folder: Path) -> Path:
    """Where a folder's draft goes: beside it, unless only the folder itself can be written."""
    apart = folder.is_dir() and (os.path.ismount(folder) or not os.access(folder.parent, os.W_OK))
    return folder if apart else folder.parent


def _drafts_of(home: Path, name: str) -> list[Path]:
    names = os.listdir(home) if os.access(home, os.R_OK) and home.is_dir() else []  # noqa: PTH208
    prefix = f".{name}{PARTIAL}"
    return [home / n for n in names if n.startswith(prefix) and n != prefix + _LOCK]


def _remove_drafts(home: Path, name: str) -> None:
    for draft in _drafts_of(home, name):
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
def _temporary_parents(folder: Path) -> Iterator[None]:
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


# Swapping a folder's files


def swap(draft: Path, folder: Path, old: Collection[str], marker: str) -> None:
    """Puts the files of `draft/new` in the place of the `old` files of `folder`, all or none.

    `marker` is the file that readers look for, so it is the first to leave and the last to arrive.
    """
    if not folder.exists():
        (draft / NEW).rename(folder)
        return
    if _holds_only(folder, old) and _exchange(draft / NEW, folder):
        return
    new = sorted(files_in(draft / NEW), key=lambda name: name == marker)
    inside = draft.parent == folder
    plan = draft / "plan.json"
    plan.write_text(json.dumps({"folder": "." if inside else folder.name, "new": new}))
    plan.rename(draft / JOURNAL)
    for name in sorted(old, key=lambda name: name != marker):
        _move(folder, draft / _OLD, name)
    for name in new:
        _move(draft / NEW, folder, name)
    (draft / JOURNAL).unlink()


def undo_swap(draft: Path) -> None:
    """Brings the old files back if the swap stopped midway. It can itself be stopped and rerun."""
    if not (draft / JOURNAL).exists():
        return
    plan = json.loads((draft / JOURNAL).read_text())
    folder = draft.parent / Path(plan["folder"]).name
    for name in reversed(plan["new"]):
        within = not Path(name).is_absolute() and ".." not in Path(name).parts
        if within and not (draft / NEW / name).exists() and (folder / name).exists():
            _move(folder, draft / NEW, name)
    old = files_in(draft / _OLD) if (draft / _OLD).exists() else []
    for name in sorted(old, key=lambda name: name in plan["new"][-1:]):
        _move(draft / _OLD, folder, name)
    (draft / JOURNAL).unlink()


def files_in(folder: Path) -> list[str]:
    """The relative paths of everything but folders. Links are not followed."""
    found = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                found += [f"{entry.name}/{name}" for name in files_in(Path(entry.path))]
            else:
                found.append(entry.name)
    return found


def _move(source: Path, target: Path, name: str) -> None:
    (target / name).parent.mkdir(parents=True, exist_ok=True)
    (source / name).rename(target / name)
    for parent in Path(name).parents[:-1]:
        with contextlib.suppress(OSError):  # It is not empty yet.
            (source / parent).rmdir()


def _holds_only(folder: Path, old: Collection[str]) -> bool:
    """Whether the whole folder can go: it has no other file, and is not the working folder."""
    tops = {name.partition("/")[0] for name in old}
    return (
        all(path.name in tops for path in folder.iterdir())
        and len(files_in(folder)) == len(old)
        and not Path.cwd().is_relative_to(folder)
    )


def _exchange(new: Path, folder: Path) -> bool:
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    was, now = folder.stat(), new.stat()
    if rename is None or (was.st_uid, was.st_gid) != (now.st_uid, now.st_gid):
        return False
    shutil.copystat(folder, new)
    os.utime(new)
    return not rename(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(folder), _RENAME_EXCHANGE)
