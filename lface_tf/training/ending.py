"""What follows the last epoch: the export, the reports, and whether the run helped."""

import dataclasses
import logging
from pathlib import Path

from lface_tf.errors import LfaceError
from lface_tf.recognition.loading import load_model
from lface_tf.recognition.metadata import read_info, versions
from lface_tf.recognition.model import LoadedModel
from lface_tf.runs.folder import RunFolder
from lface_tf.runs.outcome import Outcome
from lface_tf.serving.export import export_saved_model
from lface_tf.training.change import measure_change
from lface_tf.training.plan import Plan
from lface_tf.training.validation import Validation

_log = logging.getLogger(__name__)


def conclude(outcome: Outcome, plan: Plan, run: RunFolder) -> Outcome:
    model, size = load_model(run.path), plan.record.spec.image_size
    export, evaluation, known, change = _export(model, run), None, None, None
    if plan.validation:
        validation = Validation(plan.validation)
        embeddings = plan.validation.embedded(model.embed, size)
        change = measure_change(run, validation, embeddings)
        evaluation = validation.report(model.info, embeddings, run.path, run.validation)
    if plan.known and len(plan.known.rows) > len(plan.known.names) > 1:
        photos = plan.known.capped()
        embeddings = photos.embedded(model.embed, size)
        known = Validation(photos).report(model.info, embeddings, run.path, run.known)
    if change and change.verdict == "worse":
        _log.warning(
            "This run made the model worse: %s. Keep using %s. A lower `learning_rate`, fewer "
            "`epochs` or a higher `freeze_trunk` changes it less.",
            change,
            plan.config.init_from,
        )
    if plan.config.init_from and not plan.validation:
        _log.warning("Nobody was held out, so nothing shows whether this run harmed the model.")
    return dataclasses.replace(
        outcome, export=export, evaluation=evaluation, known=known, change=change
    )


def _export(model: LoadedModel, run: RunFolder) -> Path:
    """The export of these weights, written unless it is already there and loads."""
    for version in reversed(versions(run.exports)):
        try:
            if read_info(version) == model.info:
                load_model(version)
                return version
        except (LfaceError, OSError):
            _log.warning("%s is damaged, so it is not used. It can be deleted.", version)
    return export_saved_model(model, run.exports)
