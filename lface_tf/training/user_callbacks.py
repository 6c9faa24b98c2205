"""The Keras callbacks of `lf.train(callbacks=...)`, which see a run as one call of `fit`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras

from lface_tf.config.train import TrainConfig
from lface_tf.errors import LfaceError
from lface_tf.heads.callback import FavoritismCallback
from lface_tf.heads.registry import HEADS

_REPLACED = {
    keras.callbacks.LearningRateScheduler: "`schedule` sets the learning rate",
    keras.callbacks.ReduceLROnPlateau: "`schedule` sets the learning rate",
    keras.callbacks.BackupAndRestore: "a run resumes from its own checkpoints",
}


@dataclasses.dataclass(frozen=True)
class UserCallbacks:
    """
    Attributes:
        favoritism: theirs, which takes the place of ours.
    """

    favoritism: FavoritismCallback | None = None
    others: tuple[keras.callbacks.Callback, ...] = ()

    @property
    def rule(self) -> str:
        """The name of their map from f_c to d_c, by which a run knows it again."""
        rule = self.favoritism.rule if self.favoritism else None
        return "" if rule is None else getattr(rule, "__name__", type(rule).__name__)

    def applied_to(self, config: TrainConfig) -> TrainConfig:
        """With their γ and h, so that the run records what it used."""
        if not self.favoritism:
            return config
        if HEADS[config.head].is_ours and not config.takes("gamma"):
            raise LfaceError(
                f"`head={config.head}` has no margins for the FavoritismCallback in `callbacks` to "
                "move. Use `head=labellessface`."
            )
        given = {"gamma": self.favoritism.gamma, "h": self.favoritism.h}
        theirs = {name: value for name, value in given.items() if value is not None}
        for name, value in theirs.items():
            if getattr(config, name) not in (value, getattr(TrainConfig, name)):
                raise LfaceError(f"Give `{name}` to the FavoritismCallback in `callbacks` alone.")
        return dataclasses.replace(config, **theirs)


def sort_callbacks(callbacks: Sequence[Any] | None) -> UserCallbacks:
    """Refuses those that could not do their work in a run."""
    given = keras.tree.flatten(callbacks or ())
    for callback in given:
        if not isinstance(callback, keras.callbacks.Callback):
            raise LfaceError(f"`callbacks` takes Keras callbacks; got {callback!r:.80}.")
        for kind, reason in _REPLACED.items():
            if isinstance(callback, kind):
                raise LfaceError(f"`callbacks` cannot have {kind.__name__}: {reason}.")
    favoritism = [callback for callback in given if isinstance(callback, FavoritismCallback)]
    if len(favoritism) > 1:
        raise LfaceError(f"`callbacks` may have one FavoritismCallback; got {len(favoritism)}.")
    if any(callback.held_out is not None for callback in favoritism):
        raise LfaceError("In `callbacks`, held_out is not read. Use `validation_photos`.")
    others = tuple(callback for callback in given if callback not in favoritism)
    return UserCallbacks(next(iter(favoritism), None), others)


class Relay(keras.callbacks.Callback):
    """Passes on the steps of each epoch's own `fit`. The loop itself calls the other hooks.

    Attributes:
        stop_requested: whether a callback has set the model's `stop_training`.
    """

    def __init__(
        self, callbacks: Sequence[keras.callbacks.Callback], model: keras.Model, **params: int
    ) -> None:
        super().__init__()
        self.set_model(model)
        self.callbacks = callbacks
        self._first_step = 0
        self.stop_requested = False
        for callback in callbacks:
            callback.set_model(model)
            callback.set_params({"verbose": 0, **params})

    def begin_run(self) -> None:
        self._call("on_train_begin", {})

    def begin_epoch(self, epoch: int, first_step: int) -> None:
        self._first_step = first_step
        self._call("on_epoch_begin", epoch, {})

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._call("on_train_batch_begin", self._first_step + batch, logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._call("on_train_batch_end", self._first_step + batch, logs)

    def end_epoch(self, epoch: int, figures: dict[str, float]) -> None:
        self._call("on_epoch_end", epoch, dict(figures))

    def end_run(self, figures: dict[str, float]) -> None:
        self._call("on_train_end", dict(figures))

    def _call(self, hook: str, *arguments: Any) -> None:
        """A request to stop waits for the epoch's end, so that no part of one counts as whole."""
        for callback in self.callbacks:
            getattr(callback, hook)(*arguments)
        self.stop_requested |= bool(getattr(self.model, "stop_training", False))
        self.model.stop_training = False
