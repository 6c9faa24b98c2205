"""`lface monitor`."""

from pathlib import Path

from lface_tf.audit.stored import METRICS, REPORT
from lface_tf.cli.terminal import STATUS
from lface_tf.commands.monitor import monitor
from lface_tf.config.monitor import MonitorConfig

SETTINGS = MonitorConfig


def run(config: MonitorConfig) -> int:
    result = monitor(**vars(config))
    print(result.summary())
    print(f"\nReport:  {Path(config.output, REPORT)}\nFigures: {Path(config.output, METRICS)}")
    return STATUS[result.verdict]
