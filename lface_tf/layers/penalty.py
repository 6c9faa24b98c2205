"""An addition to the loss, which any head can be given."""

from typing import Any

import numpy as np

from lface_tf.layers.batch import Batch
from lface_tf.layers.class_state import Epoch


class Penalty:
    """The base of what `penalties=[...]` takes. Its state is its head's, so heads can share one.

    >>> class Shortness(lf.Penalty):
    ...     def __call__(self, head, batch):
    ...         return 1 / np.linalg.norm(batch.embeddings, axis=1)
    >>> head = lf.ArcFace(num_classes=2, penalties=[Shortness()])
    >>> logits = head(np.array([[3.0, 4.0]]), np.array([0]))
    >>> round(float(head.losses[0]), 2)
    0.2
    """

    def build_state(self, head: Any) -> None:
        """Declares its per-class state on `head`, as `MarginHead.build_state` does."""

    def __call__(self, head: Any, batch: Batch) -> Any:
        """Each row's addition to the loss, (batch,)."""
        raise NotImplementedError

    def next_state(self, epoch: Epoch) -> dict[str, np.ndarray]:
        """Its rule for the end of an epoch, as `MarginHead.next_state` is a head's."""
        return {}

    def get_config(self) -> dict[str, Any]:
        """Its arguments, for a `.keras` file. By default, its attributes."""
        return dict(vars(self))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Penalty":
        return cls(**config)
