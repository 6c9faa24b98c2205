"""`lf.train`."""

import dataclasses
import os
import signal
from collections.abc import Sequence
from typing import Any

from lface_tf.commands.plugins import import_plugins
from lface_tf.commands.running import command
from lface_tf.config.train import TrainConfig
from lface_tf.progress import on_command_line
from lface_tf.runs.outcome import Outcome
from lface_tf.runtime import start_tensorflow


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Arguments(TrainConfig):
    callbacks: Sequence[Any] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.plugins, str | os.PathLike):  # Any other type is refused below.
            import_plugins(os.fspath(self.plugins))
        super().__post_init__()


@command(_Arguments)
def train(config: _Arguments) -> Outcome:
    """Trains an embedder, verifies it on held-out people and exports it.

    It takes `lface train`'s flags. Calling it again with the same `run_dir` continues the run.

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
    from lface_tf.training import run

    settings = {name: value for name, value in vars(config).items() if name != "callbacks"}
    outcome = run.train(TrainConfig(**settings), config.callbacks)
    if outcome.signal and not on_command_line.get():
        signal.raise_signal(outcome.signal)  # It only waited for the save.
    return outcome
