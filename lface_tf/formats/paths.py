"""Matches the image paths in one file to those in another."""

import functools
import re
from collections import defaultdict
from collections.abc import Sequence

from lface_tf.errors import LfaceError, some_of
from lface_tf.formats.text import label_key

_EXTENSION = re.compile(r"\.(jpe?g|png|bmp|webp|gif|tiff?|p[gp]m|avif|hei[cf])$", re.IGNORECASE)


def clean_path(path: str) -> str:
    """With forward slashes, and no `./`."""
    return "/".join(part for part in path.replace("\\", "/").split("/") if part not in ("", "."))


def loose_name(name: str) -> str:
    """Without letter case, and with `Ann Lee` the same as `Ann_Lee`."""
    return label_key(name).replace(" ", "_")


def loose_tail(path: str) -> str:
    """The person and the file, loosely and without the extension."""
    return "/".join(_parts(path)[-2:])


def person_of(path: str) -> str:
    """The folder that holds an image."""
    return path.rpartition("/")[0]


def lfw_path(person: str, number: int) -> str:
    person = person.replace(" ", "_")
    return f"{person}/{person}_{number:04d}.jpg"


def escaped(name: str, awkward: re.Pattern[str]) -> str:
    """With percent signs for what the pattern finds, if it finds anything."""
    if not awkward.search(name):
        return name

    def percent(found: re.Match[str]) -> str:
        return "".join(f"%{byte:02X}" for byte in found[0].encode(errors="surrogateescape"))

    return awkward.sub(percent, name.replace("%", "%25"))


def is_image_name(name: str) -> bool:
    return bool(_EXTENSION.search(name))


class PathIndex:
    """Finds a path among known ones.

    Failing an exact match, it disregards letter case, the image extension, and leading folders
    that only one side has. It never chooses between two candidates.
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
        wanted = _parts(clean_path(path))[-self._depth :]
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
        """The known paths by their last `length` parts, or by all if they have fewer."""
        if length not in self._by_ending:
            endings = self._by_ending[length] = defaultdict(list)
            for row, known in enumerate(self.paths):
                endings["/".join(_parts(known)[-length:])].append(row)
        return self._by_ending[length]


def _parts(path: str) -> list[str]:
    return loose_name(_EXTENSION.sub("", path)).split("/")
