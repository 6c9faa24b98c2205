"""What a model needs of whatever runs its network."""

from typing import Any, Protocol

import numpy as np

Described = tuple[np.ndarray, np.ndarray | None]


class Engine(Protocol):
    """Keras, a SavedModel or ONNX Runtime."""

    def describe(self, pixels: np.ndarray) -> Described:
        """Unit float32 embeddings of uint8 crops, and their features if the network gives any."""

    @property
    def backbone(self) -> Any:
        """The network as a Keras model, or None if it has no such form."""

    @property
    def graph(self) -> Any:
        """The network as the TensorFlow module that an export holds."""
