"""Tells what lface wrote from a user's file of the same name, by its content.

A signature is a pattern that is found near the start or the end of the file.
"""

import os
import re
from pathlib import Path

from lface_tf.errors import LfaceError
from lface_tf.storage.drafts import settle
from lface_tf.storage.swapping import files_in

_WITHIN = 4096
CROP_SOFTWARE = "lface crop"


def _stamped(kind: str) -> bytes:
    return f'"format": "lface {kind}"'.encode()


_PAGE = rb"""(?s)\A<!doctype html>.*content="default-src 'none'; style-src 'unsafe-inline'"""
_FILES = {"calibration": _stamped("calibration"), "embeddings": rb"failed_reasons\.npy"}
# Patterns of names with their signatures. The first is the marker, which vouches for the folder.
_FOLDERS: dict[str, dict[str, bytes]] = {
    "evaluation": {
        "metrics.json": _stamped("evaluation"),
        "report.html": _PAGE,
        "people.csv": rb"\Aperson,[^\n]*\bfalse_non_matches\b",
        "found_groups.csv": rb"\Apath,group",
        "replicates.npz": rb"keys\.npy",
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


def marker_of(kind: str) -> str:
    return next(iter(_FOLDERS[kind]))


def check_replaceable(path: Path, kind: str) -> None:
    """Refuses an output of this kind that would replace something that lface did not write."""
    if kind in _FOLDERS:
        settle(path)
        own_files(path, kind)
    elif kind in _FILES:
        if path.is_dir():
            raise LfaceError(f"{path} is a folder; give the name of a file to write.")
        empty = path.is_file() and not path.stat().st_size
        if path.exists() and not empty and not _signed(path, _FILES[kind]):
            raise not_ours(path, kind)


def own_files(folder: Path, kind: str) -> list[str]:
    """The files of an earlier output in `folder`. A stranger among them is refused."""
    if not folder.exists():
        return []
    if not folder.is_dir():
        raise LfaceError(f"{folder} is a file; give a folder.")
    patterns = {re.compile(name.replace(".", r"\.")): sign for name, sign in _FOLDERS[kind].items()}
    ours = {name.partition("/")[0] for name in _FOLDERS[kind] if "/" in name}
    names = []
    for path in sorted(folder.iterdir()):
        deeper = path.name in ours and path.is_dir() and not path.is_symlink()
        names += [f"{path.name}/{name}" for name in files_in(path)] if deeper else [path.name]
    own = {n: sign for n in names for pattern, sign in patterns.items() if pattern.fullmatch(n)}
    # Where every file has a signature, two of them vouch for a folder whose marker was deleted.
    vouched = marker_of(kind) in own or (len(own) > 1 and all(_FOLDERS[kind].values()))
    for name, signature in own.items():
        path = folder / name
        if not vouched or path.is_symlink() or not _signed(path, signature):
            raise not_ours(path, kind)
    lists = [(folder / name).read_bytes() for name in own if name.endswith(".txt")]
    listed = {f"set_aside/{os.fsdecode(line[2:])}" for text in lists for line in text.splitlines()}
    return [name for name in own if name in listed or not name.startswith("set_aside/")]


def not_ours(path: Path, kind: str) -> LfaceError:
    return LfaceError(
        f"{path} exists, and lface did not write it as its {kind}, so it is not replaced. "
        "Move it away, or choose another `output`."
    )


def _signed(path: Path, signature: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_WITHIN)
        file.seek(max(len(head), file.seek(0, os.SEEK_END) - _WITHIN))
        return bool(re.search(signature, head + file.read()))
