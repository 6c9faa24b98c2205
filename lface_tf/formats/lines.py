"""Lines and numbers of text files, with errors that name the file and the line."""

import math
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from lface_tf.errors import LfaceError

# 1,234 may be a decimal or a thousand; 0,123 and 1,23 can only be decimals.
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_MISSING = frozenset(
    {"", "?", "-", "–", "—", "na", "n/a", "n.a", "#na", "#n/a", "<na>", "nan", "-nan", "null"}
)
# A line that starts with a spreadsheet's error, such as #REF!, is a damaged row and no comment.
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")
MAX_LINE = 1_000_000


def raw_lines(path: Path) -> Iterator[str]:
    """The lines of a UTF-8 file, with or without a BOM, whatever its line ends."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            while line := file.readline(MAX_LINE):
                if "\0" in line:
                    raise UnicodeError
                if len(line) == MAX_LINE:
                    raise LfaceError(f"{path} has a line of {MAX_LINE:,} characters or more.")
                yield line
    except UnicodeError:
        raise LfaceError(f"{path} is not lines of UTF-8 text. Save it as UTF-8.") from None


def content_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Numbered, stripped lines, without comments and empty rows."""
    for number, line in enumerate(raw_lines(path), 1):
        line = line.strip()
        if line.strip(',;\t" ') and not is_comment(line):
            yield number, line


def is_comment(text: str) -> bool:
    return bool(_COMMENT.match(text))


def split_fields(line: str) -> list[str]:
    """Splits a line at its tabs, semicolons or commas. A line with none is split at its spaces."""
    separator = next((mark for mark in "\t;," if mark in line), None)
    fields = (field.strip().strip('"') for field in line.split(separator))
    return [field for field in fields if field]


def to_count(text: str) -> int | None:
    """A whole number that is not negative, of a size that an index can have; else None."""
    return int(text) if text.isdecimal() and len(text) < 19 else None


def is_missing(text: str) -> bool:
    """Whether a cell is empty, or is how R, pandas, SQL or a spreadsheet writes no value."""
    return label_key(text) in _MISSING


def to_number(text: str) -> float | None:
    """A finite number, with a decimal point or an unambiguous decimal comma; else None."""
    if "_" in text or _GROUPED.fullmatch(text):
        return None
    try:
        value = float(text.replace(",", ".").replace("−", "-"))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def is_number(text: str) -> bool:
    return to_number(text) is not None


def label_key(text: str) -> str:
    """A typed label without its letter case, spacing, Unicode form or full stop."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".")


def line_error(path: Path, number: int, problem: str) -> LfaceError:
    return LfaceError(f"{path}, line {number}: {problem}")
