"""Verification on photos that training never sees."""

from pathlib import Path

import numpy as np

from lface_tf.audit.evaluate import evaluate_run
from lface_tf.audit.result import Evaluation
from lface_tf.metrics.pairs import AllPairs
from lface_tf.metrics.rates import measure_curve, threshold_at
from lface_tf.metrics.templates import Templates
from lface_tf.recognition.metadata import ModelInfo
from lface_tf.recognition.support import RUN_FMR, supports_threshold
from lface_tf.training.parts import Part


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
