"""Verification on people whom training never sees."""

import functools
from typing import Any

import numpy as np

from lface_tf.config.evaluate import EvaluateConfig
from lface_tf.data.records import parse
from lface_tf.evaluation.scoring import Scorer
from lface_tf.faces.decoding import decode_pixels
from lface_tf.faces.resizing import resize
from lface_tf.formats.embeddings import Embeddings
from lface_tf.metrics.curve import measure_curve, threshold_at
from lface_tf.metrics.templates import Templates
from lface_tf.metrics.trials import AllPairs
from lface_tf.recognition.image_sets import ImageSet
from lface_tf.recognition.model import LoadedModel
from lface_tf.reporting.publish import report_on_model
from lface_tf.runs.folder import RunFolder
from lface_tf.training.plan import Part


class Validation:
    def __init__(self, part: Part, image_size: int) -> None:
        self.names = part.names
        self.people = np.unique(part.labels, return_inverse=True)[1]
        self._part, self._size = part, image_size
        images = np.bincount(self.people)
        impostors = (len(self.people) ** 2 - int(images @ images)) // 2
        # The lowest FMR that still leaves enough false matches to set a threshold on.
        self.fmr = next((fmr for fmr in (1e-3, 1e-2) if fmr * impostors >= 30), 1e-1)

    @functools.cached_property
    def pixels(self) -> np.ndarray:
        encoded, _ = parse(self._part.data.read(self._part.rows))
        return np.stack([resize(decode_pixels(image), self._size) for image in encoded])

    def figures(self, embeddings: np.ndarray) -> dict[str, float]:
        trials = AllPairs(Templates.of(embeddings), self.people, len(self.names))
        curve = measure_curve(trials)
        return {
            "val_eer": curve.eer,
            "val_auc": curve.auc,
            "val_fmr": self.fmr,
            "val_tar": curve.tar_at(self.fmr),
            "val_threshold": threshold_at(trials, curve, self.fmr),
        }

    def report(self, model: LoadedModel, run: RunFolder) -> dict[str, Any]:
        """The full evaluation of the finished model, in the run folder."""
        config = EvaluateConfig(model=str(run.path), fmr=self.fmr, output=str(run.validation))
        paths = [
            f"{self.names[person]}/{row}"
            for person, row in zip(self.people, self._part.rows, strict=True)
        ]
        embedded = Embeddings(paths, model.embed(self.pixels), {}, model.info.fingerprint)
        gallery = ImageSet(self._part.data.folder, sorted(paths), embedded.only)
        return report_on_model(Scorer(config).all_pairs(gallery), config, model)
