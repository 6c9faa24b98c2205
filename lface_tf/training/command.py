"""`lface train` and `lf.train`. They load TensorFlow only once the settings have been checked."""

import dataclasses
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, ClassVar

from lface_tf.errors import STATUS
from lface_tf.flags import import_plugins
from lface_tf.options import command, in_python_terms, option
from lface_tf.progress import on_command_line
from lface_tf.runtime import start_tensorflow
from lface_tf.training.outcome import Outcome, summary
from lface_tf.training.settings import BACKBONE, MODEL_IN_MEMORY, TrainConfig


def train_command(config: TrainConfig) -> int:
    start_tensorflow(config.threads)
    from lface_tf.training.train import run_training

    with in_python_terms():
        outcome = run_training(config)
    if not outcome.finished:
        print(
            f"Saved at step {outcome.step:,}. The same command continues the run.", file=sys.stderr
        )
        return 128 + outcome.signal if outcome.signal else 0
    if outcome.export or outcome.worse:  # Only the first worker has either.
        print(summary(outcome, config))
    return STATUS["fails"] if outcome.worse else 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainArguments(TrainConfig):
    """The flags, and what only a program can give: callbacks, and a model as the backbone."""

    backbone: str | Any = option(None, BACKBONE)  # noqa: RUF009
    callbacks: Sequence[Any] | None = None
    network: ClassVar[Any] = None

    def __post_init__(self) -> None:
        if isinstance(self.plugins, str | os.PathLike):  # Any other type is refused below.
            import_plugins(os.fspath(self.plugins))
        if hasattr(self.backbone, "get_weights"):
            vars(self).update(network=self.backbone, backbone=MODEL_IN_MEMORY)
        super().__post_init__()


@command(TrainArguments)
def train(config: TrainArguments) -> Outcome:
    """Trains an embedder, verifies it on held-out people and exports it.

    It takes `lface train`'s flags. Calling it again with the same `run_dir` continues the run.
    `backbone` may also be a Keras model. The run trains a copy of it, and leaves yours as it is.

    It also takes `callbacks`, a list of Keras callbacks. Their `on_epoch_end` gets the figures of
    `history.csv`. A `FavoritismCallback` among them takes the place of ours.

    >>> settings = dict(data="prepared", run_dir="runs/mine", batch_size=16, epochs=1, xla=False)
    >>> lf.train(**settings, stop_at_step=2).finished
    False
    >>> outcome = lf.train(**settings)
    >>> outcome.export.as_posix(), outcome.history[-1]["val_people"]
    ('runs/mine/export/1', 2)
    """
    start_tensorflow(config.threads)
    from lface_tf.training.train import run_training

    outcome = run_training(config, config.callbacks, config.network)
    if outcome.signal and not on_command_line.get():
        signal.raise_signal(outcome.signal)  # The run held the signal back only until it had saved.
    return outcome
