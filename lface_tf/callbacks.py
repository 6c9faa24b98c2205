"""The favoritism update, for `model.fit`."""

import logging
from typing import Any

import keras

from lface_tf.layers.fair_class_margin import FairClassMargin, Favoritism, check_response

_log = logging.getLogger(__name__)


class FavoritismCallback(keras.callbacks.Callback):
    """Updates `f_c` and `d_c` of every `FairClassMargin` in the model at each epoch's end.

    List it before any callback that saves the model, so that the save holds the new margins.

    Args:
        gamma: how strongly favoritism moves a margin. At 0 the head stays ArcFace.
        h: how much of `gamma` applies to favoured classes. At 0 no margin shrinks.

    Attributes:
        latest: the last update of each layer, in the order in which they were found.
    """

    def __init__(self, gamma: float = 10.0, h: float = 1.0) -> None:
        super().__init__()
        check_response(gamma, h)
        self.gamma, self.h = gamma, h
        self.latest: list[Favoritism] = []
        self._warned = False

    def _heads(self) -> list[FairClassMargin]:
        heads = [x for x in nested_layers(self.model) if isinstance(x, FairClassMargin)]
        if not heads:
            raise ValueError(
                f"FavoritismCallback found no FairClassMargin layer in model '{self.model.name}'. "
                "Add the layer, or remove the callback."
            )
        return heads

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if batch == 0:  # Not sooner: a subclassed model may make its layers in its first step.
            self._heads()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.latest = [head.update_favoritism(self.gamma, self.h) for head in self._heads()]
        saturated = max(update.saturated for update in self.latest)
        if saturated > 0.5 and not self._warned:
            self._warned = True
            _log.warning(
                "%.0f%% of the d_c have saturated at their limits, and hardly adapt any more. "
                "A lower gamma, or the confidence 'base' or 'plain', keeps them in range.",
                100 * saturated,
            )


def nested_layers(root: keras.Layer) -> list[keras.Layer]:
    """Every layer at any depth, once. Keras has no public way to look inside a custom layer."""
    return list(root._flatten_layers())
