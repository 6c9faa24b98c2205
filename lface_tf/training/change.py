"""Whether fine-tuning made the model better or worse on the held-out people."""

import logging
from pathlib import Path

import numpy as np

from lface_tf.formats.table import csv_text
from lface_tf.metrics.bootstrap import Runs, estimate_eer, paired_difference
from lface_tf.runs.folder import RunFolder
from lface_tf.runs.outcome import Change
from lface_tf.storage import open_arrays, write_arrays, write_text
from lface_tf.training.validation import Validation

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
