"""`lface train`."""

import sys

from lface_tf.cli.terminal import headline
from lface_tf.config.train import TrainConfig
from lface_tf.runtime import start_tensorflow

SETTINGS = TrainConfig


def run(config: TrainConfig) -> int:
    start_tensorflow(config.threads)
    from lface_tf.training.run import train
    from lface_tf.training.supervisor import Paused

    try:
        outcome = train(config)
    except Paused as paused:
        print(paused, file=sys.stderr)
        return 128 + paused.signal_number if paused.signal_number else 0
    if outcome is None:
        return 0
    if result := outcome.evaluation:
        print(f"\nOn {result['people']:,} people who were not trained on:")
        print(headline(result))
        print(f"\nReport:      {outcome.run.validation / 'report.html'}")
    print(f"Run folder:  {outcome.run.path}")
    print(f"SavedModel:  {outcome.export}")
    return 0
