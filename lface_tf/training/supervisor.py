"""Watches the steps of `fit`: progress, divergence, step checkpoints and requests to stop."""

import contextlib
import math
import signal
import threading
from collections.abc import Iterator
from typing import Any

import keras

from lface_tf.progress import progress_bar
from lface_tf.runs.folder import Progress, RunFolder
from lface_tf.training.checkpoints import Checkpoints, diverged
from lface_tf.training.plan import Plan
from lface_tf.training.strategy import Replicas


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
