"""Runs an imported network on ONNX Runtime, which needs no TensorFlow and is faster on a CPU."""

import numpy as np

from lface_tf.metrics.templates import unit
from lface_tf.onnx_session import Session, gpu_provider
from lface_tf.recognition.engine import Described
from lface_tf.recognition.prelu import without_prelu
from lface_tf.threads import map_ahead, thread_count

# On a CPU, larger batches outgrow the cache, and are slower.
_CPU_BATCH, _GPU_BATCH = 4, 64


class OnnxEmbedder:
    """A graph from float pixels to an embedding and, if it has a second output, features."""

    def __init__(self, graph: bytes, batched: bool = False) -> None:
        self._gpu, self._batched = gpu_provider(), batched
        self._session = Session(graph, self._gpu) if self._gpu else Session(without_prelu(graph))

    def describe(self, pixels: np.ndarray) -> Described:
        """Unit float32 embeddings, and features."""
        size = (_GPU_BATCH if self._gpu else _CPU_BATCH) if self._batched else 1
        batches = [pixels[start : start + size] for start in range(0, len(pixels), size)]
        # With a batch for every core, each takes its own. With fewer, they share each.
        spread = not self._gpu and len(batches) >= thread_count()
        parts = map_ahead(self._run, batches) if spread else map(self._run, batches)
        embeddings, *features = map(np.concatenate, zip(*parts, strict=True))
        return unit(embeddings).astype("f4"), features[0] if features else None

    def _run(self, batch: np.ndarray) -> list[np.ndarray]:
        outputs = self._session.run(batch.astype("f4"))
        return [output.reshape(len(batch), -1) for output in outputs]
