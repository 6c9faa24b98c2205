"""Lists a folder of `<person>/<photo>`, and says which image and which person a path means."""

from __future__ import annotations

import functools
import itertools
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from lface_tf.errors import LfaceError, some_of
from lface_tf.formats.lines import label_key

_log = logging.getLogger(__name__)

MAX_DEPTH = 64
_SYSTEM = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir"})
_EXTENSION = re.compile(r"\.(jpe?g|png|bmp|webp|gif|tiff?|p[gp]m|avif|hei[cf])$", re.IGNORECASE)
# In a glob, this passes over the `._NAME` that macOS leaves beside each file on other disks.
NOT_HIDDEN = "[!.]*"
NOBODY = "not in a person's folder"
# BUPT, RFW and BFW have folders with these names above their people.
_GROUP = re.compile(
    r"((african|asian|caucasian|indian|black|white|(fe)?males?|(wo)?men)[\W_]*)+", re.IGNORECASE
)
_SPLIT = re.compile(r"train(ing)?|val(id|idation)?|test(ing)?|dev", re.IGNORECASE)
_OCCASION = re.compile(
    r"(frontal|profile|video|vid|visit|session|clip|take|day|cam|camera|pose)([\W_\d].*)?"
    r"|(19|20)\d\d\W?[01]\d\W?[0-3]\d(\D.*)?",
    re.IGNORECASE,
)
# Names recur if more than this share of the folders repeat the name of another.
_MAX_RECURRING = 0.25


def list_people(root: Path, person_depth: int = 0) -> People:
    """Lists the files under `root` that are in a person's folder, and says whose each is."""
    paths, left_out = list_folder(root)
    people = people_of(paths, person_depth, root)
    if not any(people):
        raise LfaceError(
            f"{root} has no folder for each person, so at most one identity. Expected "
            "<person>/<photo> inside it, or a list of path and person as the source."
        )
    left_out |= {path: NOBODY for path, owner in zip(paths, people, strict=True) if not owner}
    return People(list(itertools.compress(paths, people)), list(filter(None, people)), left_out)


class People(NamedTuple):
    """A `Listing` that also has the person of each path."""

    paths: list[str]
    people: list[str]
    left_out: dict[str, str]


def list_folder(root: Path) -> Listing:
    """Lists all files under `root`, since their content, not their name, makes them images."""
    if not root.is_dir():
        raise LfaceError(f"{root} {'is not a folder' if root.exists() else 'does not exist'}.")
    listing = Listing([], {})
    _walk(root, "", (), listing)
    if not listing.paths:
        raise LfaceError(f"{root} holds no images. Expected <person>/<photo> inside it.")
    listing.paths.sort()
    return listing


class Listing(NamedTuple):
    """The sorted, relative paths of the files that may be images, and why others were left out."""

    paths: list[str]
    left_out: dict[str, str]


def people_of(paths: Sequence[str], person_depth: int, origin: object) -> list[str]:
    """Returns each path's person: a folder's path, or "" if the image is in no person's folder.

    A `person_depth` of N takes the Nth folder. 0 takes the folder that holds the image, and refuses
    a layout that can also be read another way. Messages name `origin` as the source of the paths.
    """
    folders = [person_of(path) for path in paths]
    if person_depth:
        person = _people_at_depth(set(folders), person_depth)
        if paths and not any(person.values()):
            raise LfaceError(
                f"`person_depth={person_depth}`: no image in {origin} is that many folders down. "
                f"One is {paths[0]}."
            )
    else:
        with_images = {person_of(path) for path in paths if is_image_name(path)} or set(folders)
        person = _people_by_layout(with_images - {""}, origin)
    _warn_of_namesakes(person, origin)
    return [person.get(folder, folder) for folder in folders]


class AmbiguousLayout(LfaceError):
    """The folders can be read as people in two ways, so the user must choose one."""


class PathIndex:
    """Finds the image that a path in one file means, among the paths of another file.

    If no path matches exactly, it disregards letter case, the image's extension, and leading
    folders that only one side has. It never chooses between two candidates.
    """

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths
        self._exact = {path: index for index, path in enumerate(paths)}
        self._flat = not any("/" in path for path in paths)
        self._by_ending: dict[int, dict[str, list[int]]] = {}

    def exactly(self, path: str) -> int | None:
        return self._exact.get(path.removeprefix("./"))

    def find(self, path: str) -> int | None:
        for spelling in (path, clean_path(path)):
            if (row := self.exactly(spelling)) is not None:
                return row
        wanted = _loose_parts(clean_path(path))[-self._depth :]
        endings = self._endings(len(wanted))
        # A bare file name stands for a longer path only where no known image is in a folder.
        lengths = range(min(len(wanted), 1 if self._flat else 2), len(wanted) + 1)
        found = [row for n in lengths for row in endings.get("/".join(wanted[-n:]), ())]
        if len(found) > 1:
            options = some_of([self.paths[row] for row in sorted(found)])
            raise LfaceError(f"The path {path!r} could be any of {options}. Write it in full.")
        return found[0] if found else None

    @functools.cached_property
    def _depth(self) -> int:
        return max((path.count("/") for path in self.paths), default=0) + 1

    def _endings(self, length: int) -> dict[str, list[int]]:
        """Indexes the known paths by their last `length` parts, or by all if they have fewer."""
        if length not in self._by_ending:
            endings = self._by_ending[length] = defaultdict(list)
            for row, known in enumerate(self.paths):
                endings["/".join(_loose_parts(known)[-length:])].append(row)
        return self._by_ending[length]


def clean_path(path: str) -> str:
    """Writes a path with forward slashes, and without any `./`."""
    return "/".join(part for part in path.replace("\\", "/").split("/") if part not in ("", "."))


def loose_name(name: str) -> str:
    """Returns a name without letter case, so that `Ann Lee` equals `ann_lee`."""
    return label_key(name).replace(" ", "_")


def loose_tail(path: str) -> str:
    """Returns the last folder and the file of a path as loose names, without the extension."""
    return "/".join(_loose_parts(path)[-2:])


def person_of(path: str) -> str:
    """Returns the path of the folder that holds an image."""
    return path.rpartition("/")[0]


def last_name(path: str) -> str:
    """Returns the name of a file or a folder, without the folders above it."""
    return path.rpartition("/")[2]


def is_image_name(name: str) -> bool:
    return bool(_EXTENSION.search(name))


def escaped(name: str, awkward: re.Pattern[str]) -> str:
    """Percent-encodes the characters that `awkward` finds in a name, if it finds any."""
    if not awkward.search(name):
        return name

    def percent(found: re.Match[str]) -> str:
        return "".join(f"%{byte:02X}" for byte in found[0].encode(errors="surrogateescape"))

    return awkward.sub(percent, name.replace("%", "%25"))


def lfw_path(person: str, number: int) -> str:
    person = person.replace(" ", "_")
    return f"{person}/{person}_{number:04d}.jpg"


def rfw_files(root: Path, suffix: str) -> list[Path]:
    """Returns each race's file, given RFW's folder or its `txts` folder."""
    name = f"{NOT_HIDDEN}_{suffix}.txt"
    return sorted(root.glob(f"txts/*/{name}")) or sorted(root.glob(f"*/{name}"))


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


def _people_at_depth(folders: Collection[str], depth: int) -> dict[str, str]:
    """Maps each folder to the person at `depth`.

    In `<visit>/<person>`, the same names recur under a few folders. Then the name alone is the
    person.
    """
    person = {folder: _top_folders(folder, depth) for folder in folders}
    chosen = set(person.values()) - {""}
    parents = {*map(person_of, chosen)}
    by_name = _names_recur(chosen) and len(parents) < len({*map(last_name, chosen)})
    if by_name and not all(_GROUP.fullmatch(last_name(parent)) for parent in parents):
        _log.warning(
            "Folders of one name in %s are taken as one person. If they are not, rename them.",
            some_of(sorted(parents)),
        )
        return {folder: last_name(owner) for folder, owner in person.items()}
    return person


def _people_by_layout(folders: set[str], origin: object) -> dict[str, str]:
    """Maps each folder of images to its person, or raises `AmbiguousLayout`.

    A folder that holds several folders of images may be a group of people, or one person with
    several poses or visits. It is taken as a group only if it holds everyone, or is named for a
    race, a sex or a split such as `train`.
    """
    if nested := sorted(
        (up, folder) for folder in folders for up in _folders_above(folder) if up in folders
    ):
        outer, inner = nested[0]
        problem = f"{outer} holds images, and so does {inner}. Are they one person or two?"
        raise _ambiguous_layout(origin, problem, folders, outer, inner)
    below = Counter(up for folder in folders for up in _folders_above(folder))
    # `ann/photos` is the person `ann` if she has no other folder, and others have `photos` too.
    outermost = {
        folder: [folder, *(up for up in _folders_above(folder) if below[up] == 1)][-1]
        for folder in folders
    }
    renamed = _names_recur(folders) and not _names_recur(outermost.values())
    person = outermost if renamed else {folder: folder for folder in folders}
    parents = {folder: person_of(top) for folder, top in outermost.items()}
    shared = {parent for parent in parents.values() if parent and below[parent] < len(folders)}
    in_shared_folders = sorted(folder for folder, parent in parents.items() if parent in shared)
    occasions = [
        folder for folder, parent in parents.items() if parent and _is_occasion(outermost[folder])
    ]
    if 2 * len(occasions) > len(in_shared_folders or folders):
        doubtful = min(occasions)
    elif not shared or all(_GROUP.fullmatch(last_name(parent)) for parent in shared):
        return person
    elif _names_recur([outermost[folder] for folder in in_shared_folders]):
        doubtful = in_shared_folders[0]
    elif all(_SPLIT.fullmatch(last_name(parent)) for parent in shared):
        return person
    else:
        doubtful = in_shared_folders[0]
    problem = "it is unclear which folder is the person."
    raise _ambiguous_layout(origin, problem, folders, parents[doubtful], outermost[doubtful])


def _is_occasion(folder: str) -> bool:
    """Returns whether a folder is named for a pose, a video or a date, or after its parent."""
    name, parent = last_name(folder), last_name(person_of(folder))
    after_parent = name.startswith((f"{parent}_", f"{parent}-", f"{parent} "))
    return bool(_OCCASION.fullmatch(name)) or (after_parent and any(map(str.isdigit, parent)))


def _ambiguous_layout(
    origin: object, problem: str, folders: set[str], *examples: str
) -> AmbiguousLayout:
    readings = []
    for example in examples:
        depth = example.count("/") + 1
        found = {_top_folders(folder, depth) for folder in folders} - {""}
        names = len({*map(last_name, found)})
        readings.append(
            f"`person_depth={depth}` reads {len(found):,} folder{'s' * (len(found) > 1)} as people"
            + (f", with {names:,} different names" if names < len(found) else "")
            + f", such as {example}"
        )
    return AmbiguousLayout(f"{origin}: {problem} Choose: {'; '.join(readings)}.")


def _warn_of_namesakes(person: dict[str, str], origin: object) -> None:
    counts = Counter(map(last_name, set(person.values()) - {""}))
    if repeated := sorted(name for name, count in counts.items() if count > 1):
        _log.warning(
            "%s: folders of the same name in different places are taken as different people: %s.",
            origin,
            some_of(repeated),
        )


def _folders_above(folder: str) -> list[str]:
    """Returns the folders above this one, the nearest first, without the root."""
    parts = folder.split("/")
    return ["/".join(parts[:depth]) for depth in range(len(parts) - 1, 0, -1)]


def _names_recur(folders: Collection[str]) -> bool:
    """Returns whether many of these folders share a name with another of them."""
    return len(folders) - len({*map(last_name, folders)}) > _MAX_RECURRING * len(folders)


def _top_folders(folder: str, depth: int) -> str:
    """Returns the first `depth` folders of a path, or "" if it has fewer."""
    parts = folder.split("/")
    return "/".join(parts[:depth]) if len(parts) >= depth else ""


def _loose_parts(path: str) -> list[str]:
    return loose_name(_EXTENSION.sub("", path)).split("/")
