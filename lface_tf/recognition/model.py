"""A model that is ready for use."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from lface_tf.calibration import Calibration
from lface_tf.metrics.templates import Templates
from lface_tf.recognition import embedder as embedders
from lface_tf.recognition.metadata import ModelInfo


@dataclasses.dataclass(frozen=True)
class LoadedModel:
    """A float32 embedder with its threshold, and its calibration if it has one.

    Attributes:
        backbone: for a run, the Keras model from pixels to embeddings; for an export, None.
    """

    info: ModelInfo
    embedder: Any
    calibration: Calibration | None = None
    backbone: Any = None

    def embed(self, pixels: np.ndarray) -> np.ndarray:
        """Unit embeddings of aligned uint8 RGB crops, (images, size, size, 3)."""
        return embedders.embed_pixels(self.embedder, pixels)

    def templates(self, embeddings: np.ndarray) -> Templates:
        return (self.calibration.templates if self.calibration else Templates.of)(embeddings)

    def deciding_by(self, calibration: str | Path, threshold: float | None = None) -> "LoadedModel":
        """This model with the calibration file and the threshold, where they are given."""
        model = self
        if calibration:
            loaded = Calibration.load(Path(calibration))
            loaded.check_model(self.info.fingerprint, self.info.spec.embedding_size)
            info = dataclasses.replace(
                self.info, threshold=loaded.threshold, fmr=loaded.fmr, calibration=loaded.summary()
            )
            model = dataclasses.replace(self, info=info, calibration=loaded)
        if threshold is not None:
            info = dataclasses.replace(model.info, threshold=threshold, fmr=None)
            model = dataclasses.replace(model, info=info)
        return model
