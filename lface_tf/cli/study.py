"""`lface study`."""

from pathlib import Path

from lface_tf.config.study import StudyConfig
from lface_tf.studies.command import study

SETTINGS = StudyConfig


def run(config: StudyConfig) -> None:
    table = study(**vars(config))
    print(f"{table}\n\nTable:  {Path(config.output, 'table.md')}, and .csv, .tex and .svg")
    if len(table) > 1:
        print(f"Open:   {Path(config.output, 'comparison', 'comparison.html')}")
