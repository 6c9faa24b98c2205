"""Lists a folder of `<person>/<file>`, at any depth."""

import itertools
import os
from pathlib import Path
from typing import NamedTuple

from lface_tf.errors import LfaceError
from lface_tf.formats.people import NOBODY, people_of

MAX_DEPTH = 64
_SYSTEM = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir"})


class Listing(NamedTuple):
    """Sorted relative paths of the files that may be images, and the rest with reasons."""

    paths: list[str]
    left_out: dict[str, str]


def list_folder(root: Path) -> Listing:
    """Content decides what is an image, so files are not filtered by their extension."""
    if not root.is_dir():
        raise LfaceError(f"{root} {'is not a folder' if root.exists() else 'does not exist'}.")
    listing = Listing([], {})
    _walk(root, "", (), listing)
    if not listing.paths:
        raise LfaceError(f"{root} holds no images. Expected <person>/<photo> inside it.")
    listing.paths.sort()
    return listing


def _walk(folder: Path, prefix: str, ancestors: tuple[Path, ...], listing: Listing) -> None:
    real = folder.resolve()
    if real in ancestors:
        listing.left_out[prefix.rstrip("/")] = "a link to a folder above itself"
        return
    if len(ancestors) > MAX_DEPTH:
        raise LfaceError(f"{folder} is more than {MAX_DEPTH} folders down.")
    with os.scandir(folder) as entries:
        for entry in entries:
            name = prefix + entry.name
            if entry.name.startswith(".") or entry.name.casefold() in _SYSTEM:
                listing.left_out[name] = "hidden or system file"
            elif entry.is_dir():
                _walk(Path(entry.path), f"{name}/", (*ancestors, real), listing)
            elif entry.is_file():
                listing.paths.append(name)
            else:
                listing.left_out[name] = "not a regular file"


class People(NamedTuple):
    """As `Listing`, with each path's person."""

    paths: list[str]
    people: list[str]
    left_out: dict[str, str]


def list_people(root: Path, person_depth: int = 0) -> People:
    paths, left_out = list_folder(root)
    people = people_of(paths, person_depth, root)
    if not any(people):
        raise LfaceError(
            f"{root} has no folder for each person, so at most one identity. Expected "
            "<person>/<photo> inside it, or a list of path and person as the source."
        )
    left_out |= {path: NOBODY for path, own in zip(paths, people, strict=True) if not own}
    return People(list(itertools.compress(paths, people)), list(filter(None, people)), left_out)


def rfw_files(root: Path, suffix: str) -> list[Path]:
    """Each race's file, from RFW's folder or its `txts`."""
    return sorted(root.glob(f"txts/*/*_{suffix}.txt")) or sorted(root.glob(f"*/*_{suffix}.txt"))
