"""`lface train`."""

import shlex
import sys

from lface_tf.cli.terminal import headline
from lface_tf.commands.train import train
from lface_tf.config.train import TrainConfig
from lface_tf.runs.folder import RunFolder
from lface_tf.runs.outcome import Outcome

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
    if outcome.export:
        _summarise(outcome, config)
    return 0


def _summarise(outcome: Outcome, config: TrainConfig) -> None:
    folder = RunFolder(outcome.run_dir)
    if known := outcome.known:
        print(f"\nOn held-out photos of {known.people:,} people who were trained on:")
        print(headline(known))
        print(f"  See {folder.known / 'report.html'} and {folder.class_table}.")
    if new := outcome.evaluation:
        print(f"\nOn {new.people:,} people who were not trained on:\n{headline(new)}")
    print(f"\nRun folder:  {folder.path}\nSavedModel:  {outcome.export}\n")
    if new:
        found = f"an EER of {new.eer.full_text} on {new.people:,} new people"
        if change := outcome.change:
            found = f"{_VERDICTS[change.verdict]}: {change}"
        print(f"Found:  {found}.\nOpen:   {folder.validation / 'report.html'}")
    if config.data == "demo":
        print("Next:   lface import sface --output=models/sface   # a real model, for your photos")
    elif not (outcome.change and outcome.change.verdict == "worse"):
        print(f"Next:   lface evaluate --model={shlex.quote(str(folder.path))} --images=PHOTOS")
