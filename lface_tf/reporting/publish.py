"""Replaced by reporting.evaluation.evaluate_run."""

from pathlib import Path
from typing import Any

from lface_tf.reporting.evaluation import evaluate_run


def report_on_model(faces: Any, config: Any, model: Any) -> dict[str, Any]:
    result = evaluate_run(Path(config.model), model.info, faces.vectors, faces.paths, config.fmr)
    result.save(config.output)
    return result.to_dict()
