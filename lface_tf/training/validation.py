"""Verification on photos that training never sees."""

import logging
from pathlib import Path

import numpy as np

from lface_tf.audit.evaluate import evaluate_run
from lface_tf.audit.result import Evaluation
from lface_tf.calibration.templates import Templates
from lface_tf.formats.tables import csv_text
from lface_tf.metrics.bootstrap import Runs, estimate_eer, paired_difference
from lface_tf.metrics.pairs import AllPairs
from lface_tf.metrics.rates import measure_curve, threshold_at
from lface_tf.models.record import RUN_FMR, ModelInfo, supports_threshold
from lface_tf.storage import open_arrays, write_arrays, write_text
from lface_tf.training.command import Change
from lface_tf.training.plan import Part
from lface_tf.training.run import RunFolder

# MERGED: Verification on photos that training never sees.


class Validation:
    """All pairs of some photos."""

    def __init__(self, part: Part) -> None:
        self.part = part
        self.people = part.classes_of(part)
        images = np.bincount(self.people)
        self.impostors = (len(self.people) ** 2 - int(images @ images)) // 2

    def pairs(self, embeddings: np.ndarray) -> AllPairs:
        return AllPairs(Templates.of(embeddings), self.people, len(self.part.names))

    def figures(self, embeddings: np.ndarray) -> dict[str, float]:
        """They include the threshold that the model is served with, if the people support one."""
        trials = self.pairs(embeddings)
        curve = measure_curve(trials)
        figures = {
            "val_eer": curve.eer,
            "val_auc": curve.auc,
            "val_fmr": RUN_FMR,
            "val_tar": curve.tar_at(RUN_FMR),
            "val_people": len(self.part.names),
            "val_impostors": self.impostors,
        }
        if supports_threshold(len(self.part.names)):
            figures["val_threshold"] = threshold_at(trials, curve, RUN_FMR)
        return figures

    def report(
        self, info: ModelInfo, embeddings: np.ndarray, run: Path, output: Path
    ) -> Evaluation:
        """Writes the full evaluation of the finished model."""
        paths = [
            f"{self.part.names[person]}/{row}"
            for person, row in zip(self.people, self.part.rows, strict=True)
        ]
        evaluation = evaluate_run(run, info, embeddings, paths, RUN_FMR)
        evaluation.save(output)
        return evaluation


# MERGED: Whether fine-tuning made the model better or worse on the held-out people.


_log = logging.getLogger(__name__)
_REPLICATES = 400


def save_start(path: Path, validation: Validation, embeddings: np.ndarray) -> None:
    """Keeps the figures, since a run that has begun no longer needs the model it began from."""
    start = _eer(validation, embeddings)
    write_arrays(path, {**start._asdict(), "photos": validation.part.digest})
    _log.info("Before the first step: held-out EER %.4f", start.values[0])


def measure_change(run: RunFolder, validation: Validation, embeddings: np.ndarray) -> Change | None:
    """None if the start was not measured on these photos."""
    if not run.start.exists():
        return None
    with open_arrays(run.start) as stored:
        if stored["photos"] != validation.part.digest:
            _log.warning("The held-out people have changed, so the start cannot be compared.")
            return None
        start = Runs(stored["values"], stored["replicates"])
    end = _eer(validation, embeddings)
    change = Change(float(start.values[0]), float(end.values[0]), paired_difference(start, end))
    columns = ("figure", "start", "end", "change", "low", "high", "verdict")
    figures = ("" if np.isnan(figure) else figure for figure in change.difference[:3])
    row = ("eer", change.start, change.end, *figures, change.verdict)
    write_text(run.change, csv_text([columns, row]))
    return change


def _eer(validation: Validation, embeddings: np.ndarray) -> Runs:
    return Runs.of(estimate_eer(validation.pairs(embeddings), _REPLICATES))
