"""The one error type that reaches users as a message rather than a traceback."""

from collections.abc import Collection
from itertools import islice


class LfaceError(ValueError):
    """Something the user can put right. The message says what, and where.

    >>> try:
    ...     lf.prepare(source="photos", output="data", image_size=4)
    ... except lf.LfaceError as error:
    ...     print(error)
    image_size must be at least 16 and at most 512; got 4.
    """


def some_of(names: Collection[object], limit: int = 5) -> str:
    """The first few of `names`, for a message."""
    shown = ", ".join(str(name) for name in islice(names, limit))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def missing_extra(feature: str, extra: str) -> LfaceError:
    """The error for a feature whose optional packages are not installed."""
    return LfaceError(
        f"{feature} needs the '{extra}' extra. In the source folder, run: pip install '.[{extra}]'"
    )
