"""Runs Python in a new process, and measures that process alone. For Linux."""

import subprocess
import sys
from typing import NamedTuple

# A process inherits its parent's peak, so a small one stands between and reports on its child.
_BETWEEN = """
import resource, subprocess, sys
if cap := int(sys.argv[1]):
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
status = subprocess.call(sys.argv[2:], stdout=sys.stderr)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(status, used.ru_utime + used.ru_stime, used.ru_maxrss)
"""


class Ran(NamedTuple):
    """The time includes that of its workers. The peak is that of the largest process."""

    status: int
    cpu_seconds: float
    peak_gb: float
    output: str


def run_child(*arguments: object, cap_bytes: int = 0) -> Ran:
    command = [sys.executable, "-c", _BETWEEN, cap_bytes, sys.executable, *arguments]
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=True)
    status, seconds, kilobytes = done.stdout.split()
    return Ran(int(status), float(seconds), int(kilobytes) * 1024 / 1e9, done.stderr)
