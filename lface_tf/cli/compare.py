"""`lface compare`."""

from pathlib import Path

from lface_tf.cli.terminal import paragraphs, printable, table
from lface_tf.config.compare import CompareConfig
from lface_tf.evaluation.compare import compare, gather_entries
from lface_tf.reporting import comparison_report as report

SETTINGS = CompareConfig
TAKES = "FOLDER FOLDER [NAME=FOLDER,FOLDER ...]"


def run(config: CompareConfig, *folders: str) -> None:
    comparison = compare(gather_entries(folders))
    report.write_comparison(Path(config.output), comparison)
    print(table(report.main_table(comparison)))
    for name in comparison["differences"]:
        print("\n" + printable(f"{name} against {comparison['baseline']}:"))
        print(table(report.difference_table(comparison, name)))
    print("\n" + paragraphs(report.finding(comparison)))
    print(f"\nReport: {Path(config.output, 'comparison.html')}")
