"""`lface study`."""

from pathlib import Path

from lface_tf.cli.terminal import STATUS
from lface_tf.config.study import StudyConfig
from lface_tf.studies.command import study

SETTINGS = StudyConfig


def run(config: StudyConfig) -> int:
    table = study(**vars(config))
    print(f"{table}\n\nTable:  {Path(config.output, 'table.md')}, and .csv, .tex and .svg")
    if len(table) > 1:
        print(f"Open:   {Path(config.output, 'comparison', 'comparison.html')}")
    return STATUS["fails"] if table.diverged else 0
