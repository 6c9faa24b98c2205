"""A head's per-class state: sums that the steps gather, and values that an epoch's end sets."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import keras
import numpy as np
from keras import ops

from lface_tf.layers.batch import Batch
from lface_tf.layers.favoritism import Favoritism


@dataclasses.dataclass
class Epoch:
    """What a head's rule sees, over all classes and replicas. `epoch[name]` is a float64 array.

    Attributes:
        values: each sum over the epoch, and each state as it was during it.
        settings: the keywords of `end_epoch`.
    """

    values: dict[str, np.ndarray]
    settings: Mapping[str, Any]
    read: Callable[[str], np.ndarray] = dataclasses.field(repr=False)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.values[name]

    @functools.cached_property
    def class_weights(self) -> np.ndarray:
        return self.read("class_weights")


Rule = Callable[[Epoch], dict[str, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class EpochSummary:
    """What `end_epoch` did.

    Attributes:
        sums: what the epoch gathered for each class.
        state: each class's values for the next epoch.
        favoritism: the same as a `Favoritism`, for a head that has one.
    """

    sums: dict[str, np.ndarray]
    state: dict[str, np.ndarray]
    favoritism: Favoritism | None

    @property
    def figures(self) -> dict[str, float]:
        """For the logs: each state's mean and standard deviation, such as `d_c_mean`."""
        figures = {}
        for name, values in self.state.items():
            figures[f"{name}_mean"] = float(values.mean())
            figures[f"{name}_std"] = float(values.std())
        if self.favoritism:
            figures["d_c_saturated"] = self.favoritism.saturated
        return figures


class Classes(Protocol):
    """All the classes of a head, whether one layer holds them or the replicas share them."""

    num_classes: int

    def class_values(self, name: str) -> np.ndarray: ...

    def set_class_values(self, name: str, values: np.ndarray, rows: Any = None) -> None: ...

    def reset_sums(self) -> None: ...

    def end_epoch(self, **settings: Any) -> EpochSummary: ...


class ClassStateLayer(keras.layers.Layer):
    """The part of `MarginHead` that keeps its per-class state.

    What is declared here is summed over replicas, sharded, saved, logged, and frozen by
    `trainable=False`.

    Attributes:
        state_names: what `add_class_state` has declared.
        sum_names: what `add_class_sum` has declared.
    """

    def __init__(self, num_classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if num_classes < 2 or num_classes != int(num_classes):
            raise ValueError(f"Expected an integer of 2 or more. Received: {num_classes=}")
        self.num_classes: int = int(num_classes)
        self.state_names: tuple[str, ...] = ()
        self.sum_names: tuple[str, ...] = ()
        self.invalid_labels: keras.Variable | None = None

    def add_class_state(self, name: str, start: float = 0.0, shape: tuple[int, ...] = ()) -> None:
        """Declares `self.<name>`: a value for each class, which `next_state` sets.

        `shape` is that of one class's value.
        """
        variable = self.add_weight(
            name=name,
            shape=(self.num_classes, *shape),
            initializer=keras.initializers.Constant(start),
            trainable=False,
        )
        setattr(self, name, variable)
        self.state_names = (*self.state_names, name)

    def add_class_sum(self, name: str, shape: tuple[int, ...] = ()) -> None:
        """Declares `self.<name>`: a sum for each class, which starts each epoch at 0."""
        setattr(self, name, _sum_over_replicas(name, (self.num_classes, *shape)))
        self.sum_names = (*self.sum_names, name)

    def add_label_check(self) -> None:
        """Makes `end_epoch` refuse labels out of range, which a step under XLA cannot."""
        self.invalid_labels = _sum_over_replicas("invalid_labels", ())

    def count_invalid_labels(self, in_range: Any) -> None:
        if self.invalid_labels is not None:
            self.invalid_labels.assign_add(ops.sum(1.0 - ops.cast(in_range, "float32")))

    def accumulate(self, batch: Batch, **values: Any) -> None:
        """In a training step, adds each row's values to its class's sums, by their names.

        A number stands for every row. A row with a value that is not finite adds to none of the
        sums: a float16 overflow costs the optimiser one step, and must not cost a class its state.
        """
        if not batch.training:
            return
        counted, rows = ops.logical_and(batch.valid, batch.finite), {}
        for name, value in values.items():
            value = ops.stop_gradient(ops.cast(ops.convert_to_tensor(value), "float32"))
            if len(value.shape) == 0:
                value = value * ops.ones_like(batch.target)
            finite = ops.isfinite(value)
            if len(value.shape) > 1:
                finite = ops.all(finite, axis=tuple(range(1, len(value.shape))))
            counted, rows[name] = ops.logical_and(counted, finite), value
        for name, value in rows.items():
            mask = ops.reshape(counted, (-1, *[1] * (len(value.shape) - 1)))
            summed = ops.segment_sum(ops.where(mask, value, 0.0), batch.labels, self.num_classes)
            getattr(self, name).assign_add(summed)

    def next_state(self, epoch: Epoch) -> dict[str, np.ndarray]:
        """The head's rule for the end of an epoch: new values of its states, by name, in NumPy."""
        return {}

    def rules(self) -> list[Rule]:
        """Everything that sets a part of the state."""
        return [self.next_state]

    def end_epoch(self, **settings: Any) -> EpochSummary:
        """Applies `next_state` to what was gathered since the last call, and empties the sums.

        Call it once an epoch, outside any compiled step, and on every worker. `FavoritismCallback`
        and `lf.train` do. `FairClassMargin` takes `gamma`, `h` and `rule` as its settings.
        """
        if not self.built:
            raise ValueError(f"Layer '{self.name}' has not been called, so has nothing to update.")
        if self.invalid_labels is not None and (invalid := self.invalid_labels.numpy()):
            self.reset_sums()
            raise ValueError(
                f"Expected whole-number labels from 0 to {self.num_classes - 1}. "
                f"Received {invalid:.0f} others."
            )
        return apply_rules(self, self, settings)

    def class_values(self, name: str) -> np.ndarray:
        """A variable with a row for each class, such as `class_weights`."""
        return np.array(getattr(self, name).numpy())

    def set_class_values(self, name: str, values: np.ndarray, rows: Any = None) -> None:
        """Sets such a variable, or only its `rows`."""
        whole = self.class_values(name)
        whole[slice(None) if rows is None else rows] = values
        getattr(self, name).assign(whole)

    def reset_sums(self) -> None:
        """Forgets what has been gathered."""
        for total in (*(getattr(self, name) for name in self.sum_names), self.invalid_labels):
            if total is not None:
                total.assign(np.zeros(total.shape, np.float32))


def summarise(head: ClassStateLayer, classes: Classes) -> EpochSummary:
    """The values that `classes` have now, of what `head` declares."""

    def read(names: tuple[str, ...]) -> dict[str, np.ndarray]:
        return {name: classes.class_values(name).astype(np.float64) for name in names}

    return EpochSummary(read(head.sum_names), read(head.state_names), None)


def apply_rules(
    head: ClassStateLayer, classes: Classes, settings: Mapping[str, Any]
) -> EpochSummary:
    """Ends an epoch of `classes` by `head`'s rules. If one fails, none changes the state."""
    before, changed = summarise(head, classes), {}
    classes.reset_sums()
    for rule in head.rules() if head.trainable else ():
        copies = {name: values.copy() for name, values in (before.sums | before.state).items()}
        for name, values in rule(Epoch(copies, settings, classes.class_values)).items():
            if name not in before.state:
                raise ValueError(f"next_state gave '{name}', which is not from add_class_state.")
            changed[name] = checked_values(f"the next {name}", values, before.state[name].shape)
    for name, values in changed.items():
        classes.set_class_values(name, values)
    state = before.state | changed
    return EpochSummary(before.sums, state, Favoritism.among(before.sums | state))


def checked_values(what: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
    """`values` as float64, if they have this shape and are finite as float32."""
    array = np.array(values, np.float64)
    if array.shape != shape:
        raise ValueError(
            f"Expected {what} to have a value for each class, shape {shape}. "
            f"Received shape {array.shape}: {values}"
        )
    unusable = np.argwhere(~(np.abs(array) <= np.finfo(np.float32).max))
    if len(unusable):
        first = tuple(unusable[0])
        raise ValueError(
            f"Expected {what} to be finite. Received {array[first]} for class {first[0]}."
        )
    return array


def _sum_over_replicas(name: str, shape: tuple[int, ...]) -> keras.Variable:
    """A sum that each replica adds to alone, and that reads as the total over replicas.

    `add_weight` cannot make one: it keeps one replica's share, or counts every share repeatedly.
    """
    return keras.Variable(
        keras.initializers.Zeros(),
        shape=shape,
        dtype="float32",
        trainable=False,
        aggregation="sum",
        synchronization="on_read",
        name=name,
    )
