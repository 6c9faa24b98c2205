"""Tells the heads which of a model's steps they are in, since the `training` flag may not.

In Keras 3.16, a flag given to one layer of a functional model reaches every later layer, in place
of `fit`'s (probably since https://github.com/keras-team/keras/pull/23364). And a subclassed model
need not pass it on.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras


class Call(NamedTuple):
    head: keras.Layer
    embeddings: Any
    labels: Any


@dataclasses.dataclass
class Step:
    """One run or trace of a model, and the calls of heads within it."""

    training: bool
    calls: list[Call] = dataclasses.field(default_factory=list)


_current: contextvars.ContextVar[Step | None] = contextvars.ContextVar("step", default=None)


@contextlib.contextmanager
def step(*, training: bool) -> Iterator[Step]:
    current = Step(training)
    token = _current.set(current)
    try:
        yield current
    finally:
        _current.reset(token)


def note_call(head: keras.Layer, embeddings: Any, labels: Any, training: bool) -> bool:
    """Whether a head is to learn from this call. Outside a marked step, `training` decides.

    A step's rows count once, however often they pass through the head.
    """
    current = _current.get()
    if current is None:
        return bool(training)
    repeated = any(
        call.head is head and call.embeddings is embeddings and call.labels is not None
        for call in current.calls
    )
    current.calls.append(Call(head, embeddings, labels))
    return current.training and not repeated


@dataclasses.dataclass(eq=False)
class _Marked:
    function: Callable[..., Any]
    training: bool

    def __post_init__(self) -> None:
        self.__name__ = getattr(self.function, "__name__", "step")

    def __call__(self, *arguments: Any) -> Any:
        with step(training=self.training):
            return self.function(*arguments)


def mark_steps(model: keras.Model) -> None:
    """From now on the model's heads train in its `train_step`, and in neither of the others."""
    if isinstance(model.train_step, _Marked):
        return
    model.train_step = _Marked(model.train_step, training=True)
    model.test_step = _Marked(model.test_step, training=False)
    model.predict_step = _Marked(model.predict_step, training=False)
    model.test_function = model.predict_function = None
    model.make_train_function(force=True)
