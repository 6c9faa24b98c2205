"""What a call of `train` made."""

import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING

from lface_tf.errors import LfaceError
from lface_tf.metrics.bootstrap import Difference

if TYPE_CHECKING:
    from lface_tf.audit.result import Evaluation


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
