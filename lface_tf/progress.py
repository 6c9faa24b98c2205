"""Progress bars: live on a terminal, an occasional line in a log, and none for short work.

They are shown by the command line alone. The Python interface prints nothing.
"""

import contextvars
import sys

from tqdm import tqdm

on_command_line = contextvars.ContextVar("on_command_line", default=False)


def progress_bar(description: str, total: int | None, unit: str, initial: int = 0) -> tqdm:
    live = sys.stderr.isatty()
    return tqdm(
        desc=description,
        total=total,
        initial=initial,
        unit=f" {unit}",
        leave=False,
        disable=not on_command_line.get(),
        delay=1 if live else 60,
        mininterval=0.2 if live else 60,
        maxinterval=60,
    )
