"""Puts the files of `draft/new` in the place of a folder's old ones, all or none.

Where the system can, and the folder holds nothing else, the two folders change places in one step.
Otherwise the files move one by one under a journal, by which a half-made swap is undone.
"""

import contextlib
import ctypes
import json
import os
import shutil
import sys
from collections.abc import Collection
from pathlib import Path

NEW, _OLD, JOURNAL = "new", "old", "swap.json"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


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


def swap(draft: Path, folder: Path, old: Collection[str], marker: str = "") -> None:
    """`marker`, the file that readers look for, is the first to leave and the last to arrive."""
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


def _move(source: Path, target: Path, name: str) -> None:
    (target / name).parent.mkdir(parents=True, exist_ok=True)
    (source / name).rename(target / name)
    for parent in Path(name).parents[:-1]:
        with contextlib.suppress(OSError):  # It is not empty yet.
            (source / parent).rmdir()


def _holds_only(folder: Path, old: Collection[str]) -> bool:
    """Whether nothing would be lost with the folder itself, such as our own place in it."""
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
