"""`lf.train`."""

import dataclasses
import math
import os
import shlex
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lface_tf.audit.report import headline
from lface_tf.errors import STATUS, LfaceError
from lface_tf.flags import import_plugins
from lface_tf.metrics.bootstrap import Difference
from lface_tf.models.record import RUN_FMR, people_needed
from lface_tf.options import command
from lface_tf.progress import on_command_line
from lface_tf.runtime import start_tensorflow
from lface_tf.text import percent
from lface_tf.training.run import RunFolder
from lface_tf.training.settings import TrainConfig

if TYPE_CHECKING:
    from lface_tf.audit.result import Evaluation


# MERGED: What a call of `train` made.


class Diverged(LfaceError):
    """Training stopped, because its numbers were not finite or its embeddings collapsed."""


@dataclasses.dataclass(frozen=True)
class Change:
    """The held-out people's EER before the first step and after the last.

    Attributes:
        difference: `end` less `start`, with a 95% interval from resampling the people.
    """

    start: float
    end: float
    difference: Difference

    @property
    def verdict(self) -> str:
        """`better`, `worse`, or `undecided` where the interval holds 0."""
        if self.difference.low > 0:
            return "worse"
        return "better" if self.difference.high < 0 else "undecided"

    def __str__(self) -> str:
        went = f"the held-out EER went from {self.start:.2%} to {self.end:.2%}"
        points = f"{100 * (self.end - self.start):+.2f} points"
        low, high = 100 * self.difference.low, 100 * self.difference.high
        if math.isnan(low):
            return f"{went} ({points}; too few people for an interval)"
        return f"{went} ({points}; 95% interval {low:+.2f} to {high:+.2f})"


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A run, finished or paused. Only a finished run's first worker has `export` and what follows.

    Attributes:
        history: each finished epoch's row of history.csv.
        signal: the signal that paused the run, or 0.
        export: the SavedModel. A run that made its model worse has none.
        evaluation: the figures on new people, if some were held out.
        known: the figures on held-out photos of the training people, if there are some.
        change: start against end, for a run with `init_from` and held-out people.
        threshold: the one that the model is served with, if enough people were held out.
        at_chance: whether the figures are no better than guessing would give.
    """

    run_dir: Path
    step: int
    finished: bool
    history: list[dict[str, float]] = dataclasses.field(repr=False)
    signal: int = 0
    export: Path | None = None
    evaluation: "Evaluation | None" = dataclasses.field(default=None, repr=False)
    known: "Evaluation | None" = dataclasses.field(default=None, repr=False)
    change: Change | None = None
    threshold: float | None = None
    at_chance: bool = False

    @property
    def worse(self) -> bool:
        """Whether fine-tuning made the model worse on the held-out people."""
        return self.change is not None and self.change.verdict == "worse"


# MERGED: `lf.train`.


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
    from lface_tf.training import train as run

    settings = {name: value for name, value in vars(config).items() if name != "callbacks"}
    outcome = run.train(TrainConfig(**settings), config.callbacks)
    if outcome.signal and not on_command_line.get():
        signal.raise_signal(outcome.signal)  # It only waited for the save.
    return outcome


# MERGED: `lface train`.


_VERDICTS = {
    "better": "the model got better",
    "worse": "THE MODEL GOT WORSE",
    "undecided": "no change that these people can show",
}


def train_command(config: TrainConfig) -> int:
    outcome = train(**vars(config))
    if not outcome.finished:
        print(
            f"Saved at step {outcome.step:,}. The same command continues the run.", file=sys.stderr
        )
        return 128 + outcome.signal if outcome.signal else 0
    if outcome.export or outcome.worse:  # Only the first worker has either.
        _summarise(outcome, config)
    return STATUS["fails"] if outcome.worse else 0


def _summarise(outcome: Outcome, config: TrainConfig) -> None:
    folder = RunFolder(outcome.run_dir)
    if known := outcome.known:
        print(f"\nOn held-out photos of {known.people:,} people who were trained on:")
        print(headline(known))
        print(f"  See {folder.known / 'report.html'} and {folder.class_table}.")
    if new := outcome.evaluation:
        print(f"\nOn {new.people:,} people who were not trained on:\n{headline(new)}")
    print(f"\nRun folder:  {folder.path}\nSavedModel:  {outcome.export or 'none'}")
    if outcome.export:
        print(f"Threshold:   {_threshold(outcome)}")
    print()
    if new:
        found = f"an EER of {percent(new.eer)} on {new.people:,} new people"
        if change := outcome.change:
            found = f"{_VERDICTS[change.verdict]}: {change}"
        print(f"Found:  {found}.\nOpen:   {folder.validation / 'report.html'}")
    print(f"Next:   {_next_step(outcome, config)}")


def _threshold(outcome: Outcome) -> str:
    if outcome.threshold is not None:
        return f"{outcome.threshold:.4f}, for an FMR of {RUN_FMR:.1%} on the held-out people"
    held_out = outcome.evaluation.people if outcome.evaluation else 0
    return (
        f"none, so the model gives scores and no decisions. An FMR of {RUN_FMR:.1%} takes "
        f"{people_needed(RUN_FMR)} held-out people, and this run had {held_out:,}."
    )


def _next_step(outcome: Outcome, config: TrainConfig) -> str:
    model = f"--model={shlex.quote(str(outcome.run_dir))}"
    if outcome.worse:
        return (
            f"Keep using {config.init_from}. A lower --learning_rate, fewer --epochs or a higher "
            f"--freeze_trunk changes it less.\n        To publish this model all the same: "
            f"lface export {model} --output=FOLDER"
        )
    if outcome.at_chance:
        return (
            "Do not use this model: it is NO BETTER THAN CHANCE. Check that each folder holds one "
            "person, then try more people, more --epochs or a lower --learning_rate."
        )
    if config.data == "demo":
        return "lface import sface --output=models/sface   # a real model, for your photos"
    if outcome.threshold is None:
        return (
            f"lface calibrate {model} --images=OTHER_PEOPLE --output=calibration.npz\n"
            f"        lface export {model} --calibration=calibration.npz --output=FOLDER"
        )
    return f"lface evaluate {model} --images=PHOTOS"
