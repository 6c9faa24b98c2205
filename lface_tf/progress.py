"""Progress bars: live on a terminal, an occasional line in a log, and none for short work.

They are shown by the command line alone. The Python interface prints nothing.
"""

import contextvars
import sys

from tqdm import tqdm

on_command_line = contextvars.ContextVar("on_command_line", default=False)
_LOG_SECONDS = 60


class _Lines(tqdm):
    """A pipe cannot take a line back, so each is whole, and the last says where the work ended."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        # tqdm passes an empty message to wipe its line, and does so only if it has shown one.
        print(self, file=sys.stderr, flush=True)


def progress_bar(description: str, total: int | None, unit: str, initial: int = 0) -> tqdm:
    live = sys.stderr.isatty()
    return (tqdm if live else _Lines)(
        desc=description,
        total=total,
        initial=initial,
        unit=f" {unit}",
        leave=False,
        disable=not on_command_line.get(),
        delay=1 if live else _LOG_SECONDS,
        mininterval=0.2 if live else _LOG_SECONDS,
        maxinterval=60,
    )
