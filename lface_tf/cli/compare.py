"""`lface compare`."""

from pathlib import Path

from lface_tf.cli.flags import as_flags
from lface_tf.cli.terminal import STATUS
from lface_tf.commands.compare import compare
from lface_tf.config.compare import CompareConfig
from lface_tf.reporting.comparison import PAGE

SETTINGS = CompareConfig
TAKES = "FOLDER FOLDER [NAME=FOLDER,FOLDER ...]"


def run(config: CompareConfig, *folders: str) -> int:
    comparison = compare(*folders, **vars(config))
    print(as_flags(repr(comparison), ("tolerance", "bootstrap")))
    print(f"\nReport: {Path(config.output, PAGE)}")
    return STATUS[comparison.verdict]
