"""The heads' work at the end of each epoch, for `model.fit`."""

import logging
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from lface_tf.internals import nested_layers
from lface_tf.layers.class_table import ClassTable, class_table
from lface_tf.layers.fair_class_margin import FairClassMargin, Favoritism, check_response
from lface_tf.layers.margin_head import MarginHead

_log = logging.getLogger(__name__)
_BATCH_SIZE = 128


def needs_callback(layer: keras.Layer) -> bool:
    """Whether the layer has state that `FavoritismCallback` updates."""
    return isinstance(layer, FairClassMargin) or (
        isinstance(layer, MarginHead) and layer.has_isolation
    )


class FavoritismCallback(keras.callbacks.Callback):
    """Updates `f_c` and `d_c` of every `FairClassMargin` in the model at each epoch's end.

    It also updates the `isolation` of any head with the look-alike penalty. List it before any
    callback that saves the model, so that the save holds the new margins.

    Args:
        gamma: how strongly favoritism moves a margin. At 0 the head stays ArcFace.
        h: how much of `gamma` applies to favoured classes. At 0 no margin shrinks.
        held_out: other photos of the training classes, in the form of `fit`'s `validation_data`:
            `(inputs, labels)`, or a dataset or a list of such batches. They fill `tables`, for
            any head, and never change the training.

    Attributes:
        latest: the last update of each `FairClassMargin`, in the order in which they were found.
        tables: with `held_out`, each head's `ClassTable` after the last epoch.

    >>> import keras
    >>> labels = np.arange(120) % 6
    >>> x = np.eye(6)[labels]
    >>> x[labels == 4] += np.random.default_rng(0).normal(size=(20, 6))
    >>> inputs = keras.Input((6,)), keras.Input((), dtype="int32")
    >>> head = lf.FairClassMargin(6, scale=4)
    >>> model = keras.Model(inputs, head(*inputs))
    >>> _ = head.class_weights.assign(np.eye(6))
    >>> model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    >>> callback = lf.FavoritismCallback(gamma=2, held_out=((x[60:], labels[60:]), labels[60:]))
    >>> _ = model.fit((x[:60], labels[:60]), labels[:60], callbacks=[callback], verbose=0)
    >>> callback.tables[0].neglected(1)  # The class with the noisy photos.
    array([4])
    """

    def __init__(self, gamma: float = 10.0, h: float = 1.0, *, held_out: Any = None) -> None:
        super().__init__()
        check_response(gamma, h)
        if isinstance(held_out, Iterator):
            raise ValueError("held_out is read every epoch, so it cannot be a generator.")
        if isinstance(held_out, tuple) and len(held_out) not in (2, 3):
            raise ValueError(f"Expected held_out=(inputs, labels). Received {len(held_out)} items.")
        self.gamma, self.h, self.held_out = gamma, h, held_out
        self.latest: list[Favoritism] = []
        self.tables: list[ClassTable] = []
        self._warned: set[str] = set()

    def _heads(self) -> list[MarginHead]:
        heads = [x for x in nested_layers(self.model) if isinstance(x, MarginHead)]
        if self.held_out is None:
            heads = list(filter(needs_callback, heads))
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
        heads = self._heads()
        updates = [self._update(head) for head in heads]
        self.latest = [update for update in updates if update is not None]
        if self.held_out is not None:
            self.tables = [
                class_table(*seen, head.class_weights.numpy(), head.scale, update)
                for head, seen, update in zip(heads, self._embed(heads), updates, strict=True)
            ]
        for update in self.latest:
            self.warn_of(update)

    def _update(self, head: MarginHead) -> Favoritism | None:
        if isinstance(head, FairClassMargin):
            return head.update_favoritism(self.gamma, self.h)
        head.update_isolation()
        return None

    def warn_of(self, update: Favoritism) -> None:
        """Logs, once for each cause, that favoritism has stopped working."""
        if self.gamma and update.saturated > 0.5:
            self._warn(
                "%.0f%% of the d_c have saturated at their limits, and hardly adapt any more. "
                "A lower gamma, or the confidence 'base' or 'plain', keeps them in range.",
                100 * update.saturated,
            )
        if self.gamma and update.memorised:
            self._warn(
                "The training confidence, %.2f on average, no longer tells the classes apart: the "
                "network has memorised its photos, and people with few of them can count as "
                "favoured. Stop sooner, or hold out photos to see who is really neglected.",
                np.nanmean(update.confidence),
            )

    def _warn(self, message: str, figure: float) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning(message, figure)

    def _embed(self, heads: list[MarginHead]) -> list[tuple[np.ndarray, np.ndarray]]:
        """The embeddings and labels that reach each head, wherever in the model it stands."""
        seen: list[list[tuple[Any, Any]]] = [[] for _ in heads]
        targets = None

        def observe(calls: list[tuple[Any, Any]]) -> Any:
            return lambda embeddings, labels: calls.append(
                tuple(
                    map(ops.convert_to_numpy, (embeddings, targets if labels is None else labels))
                )
            )

        try:
            for head, calls in zip(heads, seen, strict=True):
                head.observer = observe(calls)
            for inputs, targets, *_ in _batches(self.held_out):  # noqa: B007
                self.model(keras.tree.map_structure(ops.convert_to_tensor, inputs), training=False)
        finally:
            for head in heads:
                head.observer = None
        if not all(seen):
            raise ValueError("held_out is empty, or the model did not call its head on it.")
        return [
            (np.concatenate([x for x, _ in calls]), np.concatenate([y.ravel() for _, y in calls]))
            for calls in seen
        ]


def _batches(data: Any) -> Iterator[Any]:
    if isinstance(data, tuple):
        for start in range(0, len(keras.tree.flatten(data)[0]), _BATCH_SIZE):
            yield keras.tree.map_structure(lambda x, at=start: x[at : at + _BATCH_SIZE], data)
    elif isinstance(data, keras.utils.PyDataset):
        yield from (data[index] for index in range(len(data)))
    else:
        yield from data
