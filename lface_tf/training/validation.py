"""Verification on photos that training never sees."""

from pathlib import Path
from typing import Any

import numpy as np

from lface_tf.config.evaluate import EvaluateConfig
from lface_tf.evaluation.scoring import Scorer
from lface_tf.formats.embeddings import Embeddings
from lface_tf.metrics.curve import measure_curve, threshold_at
from lface_tf.metrics.templates import Templates
from lface_tf.metrics.trials import AllPairs
from lface_tf.recognition.image_sets import ImageSet
from lface_tf.recognition.model import LoadedModel
from lface_tf.reporting.publish import report_on_model
from lface_tf.runs.folder import RunFolder
from lface_tf.training.parts import Part


class Validation:
    """All pairs of some photos."""

    def __init__(self, part: Part) -> None:
        self.part = part
        self.people = part.classes_of(part)
        images = np.bincount(self.people)
        self.impostors = (len(self.people) ** 2 - int(images @ images)) // 2
        # The lowest FMR that still leaves enough false matches to set a threshold on.
        self.fmr = next((fmr for fmr in (1e-3, 1e-2) if fmr * self.impostors >= 30), 1e-1)

    def pairs(self, embeddings: np.ndarray) -> AllPairs:
        return AllPairs(Templates.of(embeddings), self.people, len(self.part.names))

    def figures(self, embeddings: np.ndarray) -> dict[str, float]:
        trials = self.pairs(embeddings)
        curve = measure_curve(trials)
        return {
            "val_eer": curve.eer,
            "val_auc": curve.auc,
            "val_fmr": self.fmr,
            "val_tar": curve.tar_at(self.fmr),
            "val_threshold": threshold_at(trials, curve, self.fmr),
            "val_people": len(self.part.names),
            "val_impostors": self.impostors,
        }

    def report(
        self, model: LoadedModel, embeddings: np.ndarray, run: RunFolder, output: Path
    ) -> Any:
        """The full evaluation of the finished model."""
        config = EvaluateConfig(model=str(run.path), fmr=self.fmr, output=str(output))
        paths = [
            f"{self.part.names[person]}/{row}"
            for person, row in zip(self.people, self.part.rows, strict=True)
        ]
        embedded = Embeddings(paths, embeddings, {}, model.info.fingerprint)
        gallery = ImageSet(self.part.data.folder, sorted(paths), embedded.only)
        return report_on_model(Scorer(config).all_pairs(gallery), config, model)
