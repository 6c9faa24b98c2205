"""`lface monitor`."""

import sys
from pathlib import Path

from lface_tf.cli.terminal import STATUS, paragraphs
from lface_tf.commands.monitor import monitor
from lface_tf.config.monitor import MonitorConfig
from lface_tf.evaluation.stored import METRICS, REPORT

SETTINGS = MonitorConfig


def run(config: MonitorConfig) -> int:
    result = monitor(**vars(config))
    print(result.summary())
    print(f"\nReport:  {Path(config.output, REPORT)}\nFigures: {Path(config.output, METRICS)}")
    if result.cautions:
        print(paragraphs(result.cautions, "Warning: "), file=sys.stderr)
    return STATUS[result.verdict]
