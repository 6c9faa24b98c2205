"""`lface train`."""

import shlex
import sys

from lface_tf.cli.terminal import STATUS, headline
from lface_tf.commands.train import train
from lface_tf.config.train import TrainConfig
from lface_tf.recognition.support import RUN_FMR, people_needed
from lface_tf.runs.folder import RunFolder
from lface_tf.runs.outcome import Outcome
from lface_tf.text import percent

SETTINGS = TrainConfig
_VERDICTS = {
    "better": "the model got better",
    "worse": "THE MODEL GOT WORSE",
    "undecided": "no change that these people can show",
}


def run(config: TrainConfig) -> int:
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
