"""Flagfiles: one `--name=value` a line, and no line that is silently ignored."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from lface_tf.errors import LfaceError
from lface_tf.formats.text import content_lines, line_error

MAX_INCLUDES = 100
_FLAG = re.compile(r"--?(?P<name>\w[\w-]*)(?:\s*=\s*(?P<value>.*)|\s+(?P<spaced>.+))?")


class Setting(NamedTuple):
    """A flag, its text (None for a bare `--name`), and where it was given."""

    name: str
    value: str | None
    path: Path | None = None
    line: int = 0


def read_flagfile(path: Path) -> list[Setting]:
    """The file's settings, after those of any flagfile that it names relative to itself."""
    return _read(path, (), itertools.count())


def _read(path: Path, including: tuple[Path, ...], reads: Iterator[int]) -> list[Setting]:
    if any(path.samefile(outer) for outer in including):
        raise LfaceError(f"{path} includes itself through --flagfile.")
    if next(reads) > MAX_INCLUDES:
        raise LfaceError(f"{including[0]} includes flagfiles more than {MAX_INCLUDES} times.")
    included, own = [], []
    for number, line in content_lines(path):
        if line.startswith("//"):
            continue
        match = _FLAG.fullmatch(line)
        if not match:
            raise line_error(path, number, f"expected --name=value or a # comment; got {line!r}.")
        value = match["spaced"] or match["value"]
        if value and len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
            value = value[1:-1]
        elif value and re.search(r"(^|\s)(#|//\s|--\w)|^['\"“‘]", value):  # noqa: RUF001
            raise line_error(
                path,
                number,
                "put each flag and each comment on a line of its own, or the whole value in "
                f"straight quotes; got {line!r}.",
            )
        if match["name"] == "flagfile":
            included += _read(_included(path, number, value), (*including, path), reads)
        else:
            own.append(Setting(match["name"], value, path, number))
    return included + own


def _included(path: Path, number: int, name: str | None) -> Path:
    if not os.path.isfile(included := path.parent / (name or "")):  # noqa: PTH113
        raise line_error(path, number, f"{included} is not a file.")
    return included


def flagfile_text(values: Mapping[str, object]) -> str:
    """A flagfile that `read_flagfile` reads back. Unset values are left out."""
    lines = []
    for name, value in values.items():
        if value is not None and value != "":
            text = str(value).lower() if isinstance(value, bool) else str(value)
            quote = '"' if re.search(r"[\s#'\"“‘]|^--", text) else ""  # noqa: RUF001
            if re.search(r"[\r\n\ud800-\udfff]", text):
                lines.append(f"# A flagfile cannot hold --{name}={text!a}\n")
            else:
                lines.append(f"--{name}={quote}{text}{quote}\n")
    return "".join(lines)
