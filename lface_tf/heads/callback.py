"""The callback that ends each epoch of `fit` for the heads in a model."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from lface_tf.heads.base import MarginHead
from lface_tf.heads.epoch import ClassTable, EpochSummary, Favoritism, class_table
from lface_tf.heads.labellessface import FairClassMargin, MarginRule, check_gamma_and_h
from lface_tf.heads.registry import GAMMA, H
from lface_tf.heads.workarounds import mark_steps, model_step, running_fit
from lface_tf.runtime import nested_layers, source_layer

_log = logging.getLogger(__name__)
_HELD_OUT_BATCH = 128
_CROSS_ENTROPIES = {"sparsecategoricalcrossentropy", "categoricalcrossentropy"}


class FavoritismCallback(keras.callbacks.Callback):
    """Ends each epoch for every head in the model: `FairClassMargin` then sets `f_c` and `d_c`.

    The margins come from that epoch's training rows, each counted once. They are set after its
    last batch, so validation and the other callbacks see them, wherever this one is listed. The
    logs gain `d_c_mean`, `d_c_std` and `d_c_saturated`. A second head's start with its name.

    Args:
        gamma: replaces each `FairClassMargin`'s own γ, which is 10 by default. The head keeps the
            new value, so it is saved with the model.
        h: likewise for h, which is 1 by default.
        rule: your own map from f_c to d_c, in place of `gamma` and `h`. Both are NumPy arrays with
            a value for each class. A class that the epoch did not see keeps its d_c.
        held_out: other photos of the training classes, in the form of `fit`'s `validation_data`:
            `(inputs, labels)`, or a dataset or a list of such batches. They fill `tables`, for
            any head, and never change the training.

    Attributes:
        summaries: what the end of the last epoch did to each head.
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

    ends_epochs = True  # A head looks for this among the callbacks of `fit`.

    def __init__(
        self,
        gamma: float | None = None,
        h: float | None = None,
        *,
        rule: MarginRule | None = None,
        held_out: Any = None,
    ) -> None:
        super().__init__()
        check_gamma_and_h(gamma, h, rule)
        if isinstance(held_out, Iterator):
            raise ValueError("held_out is read every epoch, so it cannot be a generator.")
        if isinstance(held_out, tuple) and len(held_out) not in (2, 3):
            raise ValueError(f"Expected held_out=(inputs, labels). Received {len(held_out)} items.")
        self.gamma, self.h, self.rule, self.held_out = gamma, h, rule, held_out
        self.summaries: list[EpochSummary] = []
        self.latest: list[Favoritism] = []
        self.tables: list[ClassTable] = []
        self._trainers_head: Any = None
        self._trainers_gamma_and_h: tuple[float, float] | None = None
        self._fit_model = self._fit_params = None
        self._update_is_due = False
        self._warned: set[str] = set()

    def follow(self, head: Any, gamma: float = GAMMA, h: float = H) -> None:
        """For a trainer that can pause within an epoch, and restores the head's sums itself.

        The callback then ends the epochs of `head`, which is the model's `head` or its shards, and
        it keeps the sums that it finds when an epoch begins. `gamma` and `h` are the run's, and
        apply unless the callback has its own.
        """
        self._trainers_head, self._trainers_gamma_and_h = head, (gamma, h)

    def on_train_begin(self, logs: Any = None) -> None:
        self._fit_model, self._fit_params, self.summaries = self.model, self.params, []
        if self._trainers_head is not getattr(self.model, "head", None):
            # The callback once served the trainer, and is now used with another model.
            self._trainers_head = self._trainers_gamma_and_h = None
        self._move_to_the_front()
        _check_loss(self.model)
        mark_steps(self.model)
        if self.model.built:  # Otherwise the model may make its head in its first step.
            for head in self._heads():
                self._settings_for(head)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Empties the sums, where an interrupted epoch or a restored save may have left some."""
        self._update_is_due = False
        if self._trainers_head is None:
            for head in _heads_in(self.model):
                head.reset_sums()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self._update_is_due and self._trainers_head is None:
            _check_metrics(self.model)
        self._update_is_due = True

    def on_test_begin(self, logs: Any = None) -> None:
        """The validation of `fit` ends the epoch. A separate `evaluate` brings its own `params`."""
        if self.params is self._fit_params:
            self._update()

    def on_test_end(self, logs: Any = None) -> None:
        """`evaluate` and `predict` replace the model and the params of a callback that they get."""
        self.set_model(self._fit_model)
        self.set_params(self._fit_params)

    on_predict_end = on_test_end

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._update()
        if not self.summaries:  # The data has given no batch yet.
            return
        heads, logs = self._heads(), {} if logs is None else logs
        if self.held_out is not None:
            self.tables = _class_tables(self.model, self.held_out, heads, self.summaries)
        for head, summary in zip(heads, self.summaries, strict=True):
            prefix = f"{head.name}_" if logs.keys() & summary.figures.keys() else ""
            logs.update({prefix + name: value for name, value in summary.figures.items()})

    def end_epoch(self, heads: Sequence[Any]) -> list[EpochSummary]:
        """Updates the heads. It logs, once for each cause, if favoritism has stopped working."""
        summaries = []
        for head in heads:
            settings = self._settings_for(head)
            summaries.append(summary := head.end_epoch(**settings))
            if summary.favoritism and (settings["gamma"] or self.rule):
                cautions = summary.favoritism.cautions(published_rule=self.rule is None)
                for cause in sorted(cautions.keys() - self._warned):
                    _log.warning("%s", cautions[cause])
                self._warned |= cautions.keys()
        self.latest = [summary.favoritism for summary in summaries if summary.favoritism]
        return summaries

    def _update(self) -> None:
        if self._update_is_due:
            self._update_is_due = False
            self.summaries = self.end_epoch(self._heads())

    def _settings_for(self, head: Any) -> dict[str, Any]:
        """The keywords of the head's `end_epoch`. A `FairClassMargin` keeps γ and h as its own."""
        default = (head.gamma, head.h) if isinstance(head, FairClassMargin) else (GAMMA, H)
        gamma, h = self._trainers_gamma_and_h or default
        gamma = gamma if self.gamma is None else float(self.gamma)
        h = h if self.h is None else float(self.h)
        if isinstance(head, FairClassMargin):
            head.gamma, head.h = gamma, h
        return {"gamma": gamma, "h": h, "rule": self.rule}

    def _heads(self) -> list[Any]:
        if self._trainers_head is not None:
            return [self._trainers_head]
        heads = _heads_in(self.model)
        if self.held_out is None:
            heads = [head for head in heads if head.needs_end_epoch or len(head.weights) > 1]
        if not heads:
            raise ValueError(
                f"FavoritismCallback found no FairClassMargin layer, or other head with a state, "
                f"in model '{self.model.name}'. Add the layer, or remove the callback."
            )
        return heads

    def _move_to_the_front(self) -> None:
        """A callback that ran earlier would save or log the margins of the epoch before."""
        fit = running_fit()
        if fit and self in fit.callbacks:
            if sum(isinstance(callback, FavoritismCallback) for callback in fit.callbacks) > 1:
                raise ValueError("Pass one FavoritismCallback. It serves every head of the model.")
            fit.callbacks.remove(self)
            fit.callbacks.insert(0, self)


def _heads_in(model: keras.Model) -> list[MarginHead]:
    return [layer for layer in nested_layers(model) if isinstance(layer, MarginHead)]


def _check_loss(model: keras.Model) -> None:
    """Refuses a loss that would silently misread a head's logits."""
    ends = _ends_in_heads(model)
    losses = [loss for loss in keras.tree.flatten(model.loss) if loss is not None]
    if losses and all(map(_takes_probabilities, losses)) and (any(ends) or not ends):
        raise ValueError(
            "The loss takes probabilities, but a head gives logits. Return those, and compile with "
            "keras.losses.SparseCategoricalCrossentropy(from_logits=True)."
        )


def _check_metrics(model: keras.Model) -> None:
    """Refuses an accuracy of logits that hold the margin. Keras lists metrics only after a step."""
    if _ends_in_heads(model) != [True]:
        return
    compiled = [metric for group in model.metrics for metric in getattr(group, "metrics", ())]
    names = [name for metric in compiled for name in (metric.name, type(metric).__name__)]
    if any(name.lower().endswith(("acc", "accuracy")) for name in names):
        raise ValueError(
            "An accuracy of logits that hold the margin would be far too low. For the true one "
            "use lf.FaceModel, or measure it on a second output, head(embeddings)."
        )


def _ends_in_heads(model: keras.Model) -> list[bool]:
    """For each output, whether a head gives it. A subclassed model lists no outputs."""
    ends = []
    for output in getattr(model, "outputs", None) or ():
        layer = source_layer(output)
        is_model = isinstance(layer, keras.Model)
        ends += _ends_in_heads(layer) if is_model else [isinstance(layer, MarginHead)]
    return ends


def _takes_probabilities(loss: Any) -> bool:
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    is_cross_entropy = name.replace("_", "").lower() in _CROSS_ENTROPIES
    settings = loss.get_config() if isinstance(loss, keras.losses.Loss) else {}
    return is_cross_entropy and not settings.get("from_logits")


def _class_tables(
    model: keras.Model, data: Any, heads: Sequence[MarginHead], summaries: Sequence[EpochSummary]
) -> list[ClassTable]:
    """Scores held-out photos through the model, wherever in it the heads stand."""
    seen: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in heads]
    for inputs, targets, *_ in _batches(data):
        with model_step(training=False) as step:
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
        for start in range(0, len(keras.tree.flatten(data)[0]), _HELD_OUT_BATCH):
            yield keras.tree.map_structure(lambda x, at=start: x[at : at + _HELD_OUT_BATCH], data)
    elif isinstance(data, keras.utils.PyDataset):
        yield from (data[index] for index in range(len(data)))
    else:
        yield from data
