"""What follows the last epoch: the export, the reports, and whether the run helped."""

import dataclasses
import logging
from pathlib import Path

from lface_tf.audit.result import Evaluation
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
# Guessing gives an EER of 0.5. One above this, or whose interval reaches 0.5, counts as chance.
_CHANCE_EER = 0.45


def conclude(outcome: Outcome, plan: Plan, run: RunFolder) -> Outcome:
    model, size = load_model(run.path), plan.record.spec.image_size
    evaluation, known, change = None, None, None
    if plan.validation:
        validation = Validation(plan.validation)
        embeddings = plan.validation.embedded(model.embed, size)
        change = measure_change(run, validation, embeddings)
        evaluation = validation.report(model.info, embeddings, run.path, run.validation)
    if plan.known and len(plan.known.rows) > len(plan.known.names) > 1:
        photos = plan.known.capped()
        embeddings = photos.embedded(model.embed, size)
        known = Validation(photos).report(model.info, embeddings, run.path, run.known)
    outcome = dataclasses.replace(
        outcome,
        evaluation=evaluation,
        known=known,
        change=change,
        threshold=model.info.threshold,
        at_chance=_is_at_chance(outcome.history[-1], evaluation, len(plan.training.names)),
    )
    if outcome.at_chance:
        _log.warning("This model is no better than chance.")
    if outcome.worse:
        _log.warning("This run made the model worse, so it is not exported: %s.", change)
        return outcome
    if plan.config.init_from and not plan.validation:
        _log.warning("Nobody was held out, so nothing shows whether this run harmed the model.")
    return dataclasses.replace(outcome, export=_export(model, run))


def _is_at_chance(last_epoch: dict[str, float], evaluation: Evaluation | None, people: int) -> bool:
    """With nobody held out, it goes by how many training images were given the right class."""
    if not evaluation:
        return last_epoch["accuracy"] < min(3 / people, 1 / people + 0.1)
    _, highest = evaluation.eer.interval or (0, 0)
    return evaluation.eer > _CHANCE_EER or highest >= 0.5


def _export(model: LoadedModel, run: RunFolder) -> Path:
    """The export of these weights, written unless it is already there and loads."""
    for version in reversed(versions(run.exports)):
        try:
            if read_info(version).fingerprint == model.info.fingerprint:
                load_model(version)
                return version
        except (LfaceError, OSError):
            _log.warning("%s is damaged, so it is not used. It can be deleted.", version)
    return export_saved_model(model, run.exports)
