"""Runs an imported network on ONNX Runtime, which needs no TensorFlow and is faster on a CPU."""

import os

import numpy as np
import onnxruntime

from lface_tf.errors import LfaceError
from lface_tf.metrics.templates import unit

# Larger batches outgrow the cache, and are slower.
_BATCH = 4


class OnnxEmbedder:
    """A graph from float pixels to an embedding and, if it has a second output, features."""

    def __init__(self, graph: bytes, batched: bool = False) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = int(os.environ.get("TF_NUM_INTRAOP_THREADS", 0))
        # Weights are then dequantised once, and not for each image.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        # Its idle threads would otherwise take the cores from the detector.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        except Exception as error:  # Its errors share no base class.
            raise _refusal(error) from None
        self._input, self._batch = self._session.get_inputs()[0].name, _BATCH if batched else 1

    def describe(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Unit float32 embeddings, and features."""
        batches = (pixels[i : i + self._batch] for i in range(0, len(pixels), self._batch))
        try:
            parts = [self._session.run(None, {self._input: b.astype("f4")}) for b in batches]
            embeddings, *features = (
                np.concatenate(part).reshape(len(pixels), -1) for part in zip(*parts, strict=True)
            )
        except Exception as error:
            raise _refusal(error) from None
        return unit(embeddings).astype("f4"), features[0] if features else None


def _refusal(error: Exception) -> LfaceError:
    return LfaceError(f"ONNX Runtime cannot run the model: {' '.join(str(error).split())[:400]}")
