"""Scores held-out photos through a user's model, wherever in it the heads stand."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from lface_tf.layers import steps
from lface_tf.layers.class_state import EpochSummary
from lface_tf.layers.class_table import ClassTable, class_table
from lface_tf.layers.margin_head import MarginHead

_BATCH_SIZE = 128


def class_tables(
    model: keras.Model, data: Any, heads: Sequence[MarginHead], summaries: Sequence[EpochSummary]
) -> list[ClassTable]:
    """Each head's table, from data in any form of `fit`'s `validation_data`."""
    seen: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in heads]
    for inputs, targets, *_ in _batches(data):
        with steps.step(training=False) as step:
            model(keras.tree.map_structure(ops.convert_to_tensor, inputs), training=False)
        for head, rows in zip(heads, seen, strict=True):
            calls = [call for call in step.calls if call.head is head]
            for call in [call for call in calls if call.labels is not None] or calls:
                labels = targets if call.labels is None else call.labels
                rows.append((ops.convert_to_numpy(call.embeddings), _indices(labels)))
    if not all(seen):
        raise ValueError("held_out is empty, or the model did not call its head on it.")
    tables = []
    for head, rows, summary in zip(heads, seen, summaries, strict=True):
        embeddings, labels = map(np.concatenate, zip(*rows, strict=True))
        weights = head.class_values("class_weights")
        tables.append(class_table(embeddings, labels, weights, head.scale, summary.favoritism))
    return tables


def _indices(labels: Any) -> np.ndarray:
    labels = ops.convert_to_numpy(labels)
    return labels.argmax(axis=1) if labels.ndim == 2 and labels.shape[1] > 1 else labels.ravel()


def _batches(data: Any) -> Iterator[Any]:
    if isinstance(data, tuple):
        for start in range(0, len(keras.tree.flatten(data)[0]), _BATCH_SIZE):
            yield keras.tree.map_structure(lambda x, at=start: x[at : at + _BATCH_SIZE], data)
    elif isinstance(data, keras.utils.PyDataset):
        yield from (data[index] for index in range(len(data)))
    else:
        yield from data
