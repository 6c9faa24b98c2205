"""Audits scored pairs, and writes their evaluation folder."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lface_tf.config.evaluate import EvaluateConfig
from lface_tf.evaluation.protocol import Protocol
from lface_tf.evaluation.results import build_results, finite
from lface_tf.evaluation.stored import write_evaluation
from lface_tf.metrics.audit import audit
from lface_tf.reporting.report import render_report
from lface_tf.runs.folder import RunFolder

if TYPE_CHECKING:
    from lface_tf.recognition.model import LoadedModel


def report_on_model(
    protocol: Protocol, config: EvaluateConfig, model: "LoadedModel"
) -> dict[str, Any]:
    run, info = RunFolder(Path(config.model)), model.info
    protocol.details["model"] = info.fingerprint
    if run.exists():
        trained = set(run.classes.read_text(encoding="utf-8").splitlines())
        seen = [person for person in protocol.people if person.rpartition("/")[2] in trained]
        protocol.details["people_in_training"] = seen
    return report_on(protocol, config, info.method, info.threshold, run.favoritism)


def report_on(
    protocol: Protocol,
    config: EvaluateConfig,
    name: str,
    stored_threshold: float | None = None,
    favoritism: Path | None = None,
) -> dict[str, Any]:
    measured = audit(
        protocol.trials,
        protocol.families,
        fmr=config.fmr,
        folds=protocol.folds,
        replicates=config.bootstrap,
        seed=config.seed,
    )
    name += "+calibration" * ("calibration" in protocol.details)
    # Two files may share a stem by chance, so only a given name or a recipe makes seeds of them.
    result: dict[str, Any] = {
        "name": config.name or name,
        "method": config.name or (name if config.model else None),
    }
    result |= build_results(protocol, measured, config.fmr, config.seed)
    if stored_threshold is not None:
        blocks = protocol.trials.impostors()
        matches = sum(np.count_nonzero(block.scores > stored_threshold) for block in blocks)
        rejected = np.count_nonzero(protocol.trials.genuine.scores <= stored_threshold)
        result["stored_threshold"] = {
            "threshold": stored_threshold,
            "fmr": finite(matches / (result["impostor"] or np.nan)),
            "fnmr": finite(rejected / (result["genuine"] or np.nan)),
        }
    page = render_report(result, measured, favoritism)
    write_evaluation(Path(config.output), result, measured, protocol.people, page)
    return result
