"""`lface evaluate`."""

import sys
from pathlib import Path

from lface_tf.cli.terminal import STATUS, paragraphs
from lface_tf.commands.evaluate import evaluate
from lface_tf.config.evaluate import EvaluateConfig
from lface_tf.evaluation.stored import METRICS, REPORT

SETTINGS = EvaluateConfig


def run(config: EvaluateConfig) -> int:
    result = evaluate(**vars(config))
    print(result.summary())
    print(f"\nReport:  {Path(config.output, REPORT)}\nFigures: {Path(config.output, METRICS)}")
    if result.cautions:
        print(paragraphs(result.cautions, "Warning: "), file=sys.stderr)
    return STATUS[result.verdict]
