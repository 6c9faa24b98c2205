"""What a training run returns, and the lines that `lface train` ends with."""

from __future__ import annotations

import dataclasses
import math
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from lface_tf.audit.benchmarks import BenchmarkRow, benchmarks_text
from lface_tf.audit.report import headline
from lface_tf.metrics.intervals import Difference
from lface_tf.models.record import RUN_FMR, people_needed
from lface_tf.text import percent
from lface_tf.training.run import RunFolder
from lface_tf.training.settings import TrainConfig

if TYPE_CHECKING:
    from lface_tf.audit.result import Evaluation

# The figures that fine-tuning is judged by, under their names in change.csv.
_FIGURES = {
    "eer": "the held-out EER",
    "lookalike_fmr": "the look-alikes' FMR",
    "worst_tenth": "the error of the worst-served tenth",
}
_VERDICTS = {
    "better": "the model got better",
    "worse": "THE MODEL GOT WORSE",
    "undecided": "no change that these people can show",
}
_FAIRNESS_VERDICTS = {"better": "better", "worse": "WORSE", "undecided": "no clear change"}


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A run, finished or paused. Only a finished run's first worker has `export` and what follows.

    Attributes:
        history: each finished epoch's row of history.csv.
        signal: the signal that paused the run, or 0.
        export: the SavedModel. A run that made its model worse has none.
        evaluation: the figures on new people, if some were held out.
        known: the figures on held-out photos of the training people, if there are some.
        benchmarks: the rows of benchmarks.csv.
        change: the EER at the start and at the end, for a run with `init_from` and held-out people.
        fairness: the same for "lookalike_fmr" and "worst_tenth".
        threshold: the one that the model is served with, if enough people were held out.
        at_chance: whether the figures are no better than guessing would give.
    """

    run_dir: Path
    step: int
    finished: bool
    history: list[dict[str, float]] = dataclasses.field(repr=False)
    signal: int = 0
    export: Path | None = None
    evaluation: Evaluation | None = dataclasses.field(default=None, repr=False)
    known: Evaluation | None = dataclasses.field(default=None, repr=False)
    benchmarks: list[BenchmarkRow] = dataclasses.field(default_factory=list, repr=False)
    change: Change | None = None
    fairness: dict[str, Change] = dataclasses.field(default_factory=dict, repr=False)
    threshold: float | None = None
    at_chance: bool = False

    @property
    def worse(self) -> bool:
        """Whether fine-tuning made the model worse on the held-out people."""
        return self.change is not None and self.change.verdict == "worse"


@dataclasses.dataclass(frozen=True)
class Change:
    """An error rate of the held-out people, before the first step and after the last.

    Attributes:
        difference: `end` less `start`, with a 95% interval from resampling the people.
        people_needed: if it is undecided, about how many held-out people would settle it.
        reason: why the figure could not be measured, if `start` or `end` is NaN.
    """

    start: float
    end: float
    difference: Difference
    figure: str = "eer"
    people_needed: int | None = None
    reason: str = ""

    @property
    def verdict(self) -> str:
        """`better`, `worse`, or `undecided` where the interval holds 0."""
        if self.difference.low > 0:
            return "worse"
        return "better" if self.difference.high < 0 else "undecided"

    def __str__(self) -> str:
        if self.reason:
            return f"{_FIGURES[self.figure]} cannot be measured, as {self.reason}"
        went = f"{_FIGURES[self.figure]} went from {self.start:.2%} to {self.end:.2%}"
        points = f"{100 * (self.end - self.start):+.2f} points"
        low, high = 100 * self.difference.low, 100 * self.difference.high
        interval = f"95% interval {low:+.2f} to {high:+.2f}"
        if math.isnan(low):
            interval = "too few people to judge"
        said = f"{went} ({points}; {interval})"
        if self.people_needed:
            said += f". It would take about {self.people_needed:,} held-out people to tell"
        return said


def summary(outcome: Outcome, config: TrainConfig) -> str:
    """The figures, where the results are, what was found, and one next step."""
    folder, lines = RunFolder(outcome.run_dir), []
    if known := outcome.known:
        lines += ["", f"On held-out photos of {known.people:,} people who were trained on:"]
        lines += [
            headline(known),
            f"  See {folder.known / 'report.html'} and {folder.class_table}.",
        ]
    if new := outcome.evaluation:
        lines += ["", f"On {new.people:,} people who were not trained on:", headline(new)]
    if outcome.benchmarks:
        lines += ["", benchmarks_text(outcome.benchmarks)]
    lines += ["", f"Run folder:  {folder.path}", f"SavedModel:  {outcome.export or 'none'}"]
    if outcome.export:
        lines.append(f"Threshold:   {_threshold(outcome)}")
    lines.append("")
    for change in outcome.fairness.values():
        is_judged = not math.isnan(change.difference.low)
        verdict = f"{_FAIRNESS_VERDICTS[change.verdict]}: " if is_judged else ""
        lines.append(f"Fairness:  {verdict}{change}.")
    if new:
        interval = f" ({percent(new.eer.low)} to {percent(new.eer.high)})"
        eer = percent(new.eer) + ("" if math.isnan(new.eer.low) else interval)
        found = f"an EER of {eer} on {new.people:,} new people"
        if outcome.change:
            found = f"{_VERDICTS[outcome.change.verdict]}: {outcome.change}"
        lines += [f"Found:  {found}.", f"Open:   {folder.validation / 'report.html'}"]
    lines.append(f"Next:   {_next_step(outcome, config)}")
    return "\n".join(lines)


def _threshold(outcome: Outcome) -> str:
    if outcome.threshold is not None:
        return f"{outcome.threshold:.4f}, for an FMR of {RUN_FMR:.1%} on the held-out people"
    held_out = outcome.evaluation.people if outcome.evaluation else 0
    return (
        f"none is stored, so the model only gives scores. An FMR of {RUN_FMR:.1%} takes "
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
