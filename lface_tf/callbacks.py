"""The heads' work at the end of each epoch, for `model.fit`."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from lface_tf.internals import nested_layers
from lface_tf.layers import compile_checks
from lface_tf.layers.class_state import Classes, EpochSummary
from lface_tf.layers.class_table import ClassTable
from lface_tf.layers.fair_class_margin import MarginRule
from lface_tf.layers.favoritism import Favoritism
from lface_tf.layers.held_out import class_tables
from lface_tf.layers.margin_head import MarginHead
from lface_tf.layers.steps import mark_steps

_log = logging.getLogger(__name__)


class FavoritismCallback(keras.callbacks.Callback):
    """Ends each epoch for every head in the model: `FairClassMargin` then sets `f_c` and `d_c`.

    The margins come from that epoch's training rows, each once. They are set after its last
    batch, so validation and every other callback see them. The logs gain `d_c_mean`, `d_c_std`
    and `d_c_saturated`; a second head's have its name before them.

    Args:
        gamma: how strongly favoritism moves a margin. At 0 the head stays ArcFace.
        h: how much of `gamma` applies to favoured classes. At 0 no margin shrinks.
        rule: your own map from f_c to d_c, in place of `gamma` and `h`. Both are NumPy arrays with
            a value for each class. A class that the epoch did not see keeps its d_c.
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

    def __init__(
        self,
        gamma: float = 10.0,
        h: float = 1.0,
        *,
        rule: Callable[[np.ndarray], Any] | None = None,
        held_out: Any = None,
    ) -> None:
        super().__init__()
        MarginRule(gamma, h, rule)
        if isinstance(held_out, Iterator):
            raise ValueError("held_out is read every epoch, so it cannot be a generator.")
        if isinstance(held_out, tuple) and len(held_out) not in (2, 3):
            raise ValueError(f"Expected held_out=(inputs, labels). Received {len(held_out)} items.")
        self.gamma, self.h, self.rule, self.held_out = gamma, h, rule, held_out
        self.latest: list[Favoritism] = []
        self.tables: list[ClassTable] = []
        self._summaries: list[EpochSummary] | None = None
        self._in_epoch = False
        self._warned: set[str] = set()

    def end_epoch(self, heads: Sequence[Classes]) -> list[EpochSummary]:
        """The update itself, which `lf.train` calls too."""
        summaries = [head.end_epoch(gamma=self.gamma, h=self.h, rule=self.rule) for head in heads]
        self.latest = [summary.favoritism for summary in summaries if summary.favoritism]
        for update in self.latest:
            self.warn_of(update)
        return summaries

    def warn_of(self, update: Favoritism) -> None:
        """Logs, once for each cause, that favoritism has stopped working."""
        if self.gamma or self.rule:
            self._warn_once(update.cautions(published_rule=self.rule is None))

    def on_train_begin(self, logs: Any = None) -> None:
        self._summaries = None
        mark_steps(self.model)
        self._warn_once(compile_checks.check_loss(self.model))

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """An interrupted epoch, or a restored save, may have left sums behind."""
        self._summaries, self._in_epoch = None, True
        for head in self._all_heads():
            if head.built:
                self._warn_if_saved_too_soon(head)
                head.reset_sums()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if batch == 0:  # Not sooner: a subclassed model may make its layers in its first step.
            self._heads()
        steps = (self.params or {}).get("steps")
        if steps and batch + 1 >= steps:
            self._end_before_other_callbacks()

    def on_test_begin(self, logs: Any = None) -> None:
        self._end_before_other_callbacks()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        heads = self._heads()
        summaries = self._summaries or self.end_epoch(heads)
        self._summaries, self._in_epoch = None, False
        if self.held_out is not None:
            self.tables = class_tables(self.model, self.held_out, heads, summaries)
        if logs is None:
            return
        self._warn_once(compile_checks.check_accuracy(self.model, logs))
        for head, summary in zip(heads, summaries, strict=True):
            prefix = f"{head.name}_" if logs.keys() & summary.figures.keys() else ""
            logs.update({prefix + name: value for name, value in summary.figures.items()})

    def _end_before_other_callbacks(self) -> None:
        """Unless a subclass has its own `on_epoch_end`, which may set γ just before the update."""
        is_ours = type(self).on_epoch_end is FavoritismCallback.on_epoch_end
        if self._in_epoch and self._summaries is None and is_ours:
            self._summaries = self.end_epoch(self._heads())

    def _all_heads(self) -> list[MarginHead]:
        return [layer for layer in nested_layers(self.model) if isinstance(layer, MarginHead)]

    def _heads(self) -> list[MarginHead]:
        heads = self._all_heads()
        if self.held_out is None:
            heads = [head for head in heads if head.needs_end_epoch or len(head.weights) > 1]
        if not heads:
            raise ValueError(
                f"FavoritismCallback found no FairClassMargin layer, or other head with a state, "
                f"in model '{self.model.name}'. Add the layer, or remove the callback."
            )
        return heads

    def _warn_if_saved_too_soon(self, head: MarginHead) -> None:
        if (self.params or {}).get("steps") or not head.sum_names:
            return
        if head.class_values(head.sum_names[0]).any():
            message = (
                f"Layer '{head.name}' holds sums from before this epoch, which are dropped. If a "
                "callback saved them at an epoch's end, the margins are one epoch behind: this "
                "data has no length, so list FavoritismCallback first, or give steps_per_epoch."
            )
            self._warn_once({"saved too soon": message})

    def _warn_once(self, messages: dict[str, str]) -> None:
        for cause, message in messages.items():
            if cause not in self._warned:
                self._warned.add(cause)
                _log.warning("%s", message)
