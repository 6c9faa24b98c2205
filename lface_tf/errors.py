"""The one error type that reaches users as a message rather than a traceback."""

import re
from collections.abc import Collection
from itertools import islice

# How a message names a setting: `fmr`, or `fmr=0.01`. The command line spells it as a flag.
# Backticks inside “quotes” are part of a user's name for something.
SETTING = re.compile(r"`([a-z][a-z0-9_]*)(=[^`]*)?`(?![^“”]*”)")


class LfaceError(ValueError):
    """Something the user can put right. The message says what, and where.

    >>> try:
    ...     lf.prepare(source="photos", output="data", image_size=4)
    ... except lf.LfaceError as error:
    ...     print(error, error.settings)
    `image_size` must be at least 16 and at most 512; got 4. ['image_size']
    """

    @property
    def settings(self) -> list[str]:
        """The settings that the message names, in its order."""
        return list(dict.fromkeys(name for name, _ in SETTING.findall(str(self))))


def some_of(names: Collection[object], limit: int = 5) -> str:
    """The first few of `names`, for a message."""
    shown = ", ".join(str(name) for name in islice(names, limit))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def cause_of(error: BaseException) -> str:
    """The start of a library's long message, on one line."""
    return " ".join(str(error).split())[:400]


def describe_os_error(error: OSError) -> str:
    where = f"{error.filename}: " if error.filename else ""
    return f"{where}{error.strerror or error}."


def missing_extra(feature: str, extra: str) -> LfaceError:
    """The error for a feature whose optional packages are not installed."""
    return LfaceError(
        f"{feature} needs the '{extra}' extra. In the source folder, run: pip install '.[{extra}]'"
    )


# The exit status of each verdict. 1 is an error, and shells keep 2 for wrong usage.
STATUS = {None: 0, "meets": 0, "fails": 3, "undecided": 4}
