"""`lface evaluate`."""

import sys
from pathlib import Path

from lface_tf.cli.flags import as_flags
from lface_tf.cli.terminal import STATUS, paragraphs
from lface_tf.commands.evaluate import evaluate
from lface_tf.config.evaluate import EvaluateConfig
from lface_tf.evaluation.stored import METRICS, REPORT

SETTINGS = EvaluateConfig


def run(config: EvaluateConfig) -> int:
    result = evaluate(**vars(config))
    print(as_flags(result.summary(), vars(config)))
    print(f"\nReport:  {Path(config.output, REPORT)}\nFigures: {Path(config.output, METRICS)}")
    if result.cautions:
        print(as_flags(paragraphs(result.cautions, "Warning: "), vars(config)), file=sys.stderr)
    return STATUS[result.verdict]
