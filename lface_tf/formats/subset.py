"""A choice of images: a list of paths, or an LFW people file."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from lface_tf.errors import LfaceError
from lface_tf.formats.paths import PathIndex, escaped, is_image_name, lfw_path
from lface_tf.formats.table import PATH_KEYS, find_header, read_table
from lface_tf.formats.text import content_lines, line_error, split_fields, to_count

# What a line of UTF-8 text cannot hold, or would lose on being read.
_AWKWARD = re.compile(r'[\x00-\x1f\\\udc80-\udcff]|[\s,;"]\Z')
_MISSING_COUNTED = 10_000


def subset_text(paths: Iterable[str]) -> str:
    """A list that `select_subset` reads back, whatever the files are called."""
    return "".join(f"./{escaped(path, _AWKWARD)}\n" for path in paths)


def select_subset(path: Path, known: Sequence[str]) -> list[int]:
    """The sorted indices in `known` of the images that the file names."""
    index, chosen, missing = PathIndex(known), dict[int, int](), list[tuple[int, str]]()
    for number, name in _entries(path):
        spellings = (name, unquote(name, errors="surrogateescape"))
        exact = [row for row in map(index.exactly, spellings) if row is not None]
        found = exact[0] if exact else index.find(name)
        if found is None:
            missing.append((number, name))
        elif found in chosen:
            raise line_error(path, number, f"{name} is already on line {chosen[found]}.")
        else:
            chosen[found] = number
        if len(missing) == _MISSING_COUNTED:
            break
    if missing:
        number, name = missing[0]
        count = f"{len(missing):,}{' or more' * (len(missing) == _MISSING_COUNTED)}"
        raise line_error(
            path, number, f"{name!r} is not among the images ({count} missing in all)."
        )
    if not chosen:
        raise LfaceError(f"{path} names no images.")
    return sorted(chosen)


def _entries(path: Path) -> Iterator[tuple[int, str]]:
    is_plain = next(content_lines(path), (0, ""))[1].startswith("./")
    if not is_plain and (key := next((k for k in PATH_KEYS if find_header(path, [k])), None)):
        table = read_table(path, [key])
        yield from zip(table.lines, table.filled(key), strict=True)
        return
    for number, line in content_lines(path):
        fields = split_fields(line)
        if len(fields) == 1 and fields[0].isdecimal():  # A people file's count of a fold.
            continue
        if len(fields) == 2 and (count := to_count(fields[1])) is not None and "/" not in fields[0]:
            if is_image_name(fields[0]):
                raise line_error(path, number, "expected a path, or a name and its image count.")
            yield from ((number, lfw_path(fields[0], n + 1)) for n in range(count))
        else:
            yield number, line.rstrip(",;").strip('"')
