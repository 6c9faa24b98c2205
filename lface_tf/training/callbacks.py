"""Watches the steps of `fit`: progress, divergence, step checkpoints and requests to stop."""

import contextlib
import dataclasses
import math
import signal
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from lface_tf.errors import LfaceError
from lface_tf.heads.callback import FavoritismCallback
from lface_tf.heads.lookalike import References, reference_classes
from lface_tf.heads.registry import HEADS
from lface_tf.progress import progress_bar
from lface_tf.training.checkpoints import Checkpoints, diverged
from lface_tf.training.distributed import Replicas
from lface_tf.training.model import Trained
from lface_tf.training.plan import Plan
from lface_tf.training.run import Progress, RunFolder
from lface_tf.training.settings import TrainConfig
from lface_tf.training.sharding import ShardedModel, Shards

# MERGED: Watches the steps of `fit`: progress, divergence, step checkpoints and requests to stop.


class Paused(Exception):
    """The run stopped early, on `signal_number` or at `stop_at_step` (0), and was saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


class Supervisor(keras.callbacks.Callback):
    """Leaves `fit` by raising, so that no callback takes part of an epoch for a whole one."""

    def __init__(
        self,
        plan: Plan,
        run: RunFolder,
        replicas: Replicas,
        checkpoints: Checkpoints,
        progress: Progress,
    ) -> None:
        super().__init__()
        self._config, self._steps = plan.config, plan.steps_per_epoch
        self._run, self._replicas = run, replicas
        self._checkpoints, self._progress = checkpoints, progress
        self._signal = 0

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """SIGTERM and Ctrl-C then wait for the step to end. A second Ctrl-C does not."""

        def note(number: int, _: Any) -> None:
            if self._signal and number == signal.SIGINT:
                raise KeyboardInterrupt
            self._signal = number

        on_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if on_main else ()
        previous = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextlib.contextmanager
    def epoch(self, epoch: int) -> Iterator[None]:
        title = f"Epoch {epoch + 1}/{self._config.epochs}"
        with progress_bar(title, self._steps, "steps", self._progress.step % self._steps) as bar:
            self._bar = bar
            yield

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._progress.step += 1
        step, every = self._progress.step, self._config.checkpoint_steps
        if not math.isfinite(logs["loss"]):
            raise diverged(f"the loss is {logs['loss']}", step, self._run)
        self._bar.set_postfix_str(f"loss {logs['loss']:.3f}", refresh=False)
        self._bar.update()
        if step % self._steps:  # An epoch's last step is saved after the favoritism update.
            self.save_or_pause(due=bool(every) and step % every == 0)

    def save_or_pause(self, *, due: bool) -> None:
        step = self._progress.step
        number = int(self._replicas.from_all(self._signal).max())
        finished = step == self._steps * self._config.epochs
        pause = bool(number) or (step == self._config.stop_at_step and not finished)
        if due or pause:
            self._checkpoints.save(self._progress)
        if pause:
            raise Paused(number)


# MERGED: The Keras callbacks of `lf.train(callbacks=...)`, which see a run as one call of `fit`.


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


# MERGED: `rebalance`: each epoch draws the images of isolated classes more often.


class Rebalancer:
    """Keeps each class's sampling weight. Every worker must call `update` together.

    Attributes:
        variables: what a checkpoint must hold, by name.
    """

    def __init__(self, config: TrainConfig, model: Trained, num_classes: int) -> None:
        self._config, self._model = config, model
        self.variables: dict[str, keras.Variable] = {}
        if config.rebalance:
            self._weights = keras.Variable("ones", (num_classes,), "float32", trainable=False)
            self.variables["sampling_weights"] = self._weights

    def weights(self) -> np.ndarray | None:
        """Each class's weight, or None while they are all equal."""
        if not self._config.rebalance:
            return None
        weights = self._weights.numpy()
        return weights if np.ptp(weights) else None

    def update(self, epochs_done: int) -> None:
        """Takes the weights anew from the class weights, if the schedule says so."""
        if not self._config.rebalances_after(epochs_done):
            return
        strength = self._config.rebalance
        if isinstance(self._model, ShardedModel):
            shards = self._model.head
            weights = shards.local[0].head.sampling_weights(strength, _sharded_contrast(shards))
        else:
            weights = self._model.head.sampling_weights(strength)
        self._weights.assign(weights)


def _sharded_contrast(shards: Shards) -> np.ndarray:
    """Only the references' rows, and one number a class, pass between the workers."""
    classes = reference_classes(shards.num_classes)
    rows = np.zeros((len(classes), shards.local[0].head.class_weights.shape[1]), np.float32)
    for shard in shards.local:
        own = (shard.start <= classes) & (classes < shard.stop)
        places = classes[own] - shard.start
        rows[own] = keras.ops.take(shard.head.class_weights, places, axis=0)
    references = References(classes, shards.replicas.summed(rows))
    contrast = np.zeros(shards.num_classes, np.float32)
    for shard in shards.local:
        weights = shard.head.class_weights.numpy()
        contrast[shard.start : shard.stop] = references.contrast(weights, shard.start)
    return shards.replicas.summed(contrast)
