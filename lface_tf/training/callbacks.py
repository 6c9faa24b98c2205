"""The Keras callbacks of a run, and the files in which they record each epoch.

At the end of an epoch, `FavoritismCallback` updates the head, `Rebalancer` updates the sampling
weights, `EpochReport` measures and records the model, the user's callbacks see its figures, and
`CheckpointAndStop` saves a checkpoint.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from lface_tf.audit.benchmarks import Benchmark, headline_figures
from lface_tf.errors import LfaceError
from lface_tf.formats.tables import csv_text
from lface_tf.heads.base import MarginHead
from lface_tf.heads.callback import FavoritismCallback
from lface_tf.heads.epoch import ClassTable, EpochSummary, Favoritism, class_table
from lface_tf.heads.registry import HEADS
from lface_tf.progress import progress_bar
from lface_tf.runtime import nested_layers
from lface_tf.storage import write_text
from lface_tf.training.checkpoints import Checkpoints
from lface_tf.training.distributed import Replicas
from lface_tf.training.model import InferenceCopy, Trained
from lface_tf.training.plan import Plan
from lface_tf.training.run import Diverged, Progress, RunFolder
from lface_tf.training.settings import TrainConfig
from lface_tf.training.validation import held_out_figures

_log = logging.getLogger(__name__)
# The embeddings have collapsed when those of this many training images, at unit length, have a
# mean squared distance from their centre below this.
_WATCHED_IMAGES, _COLLAPSED = 32, 1e-5
# Until BatchNorm's moving statistics have caught up, a healthy network's embeddings are alike too.
# That takes this many times 1 / (1 - momentum) steps, which is 200 for our own networks.
_TIMES_TO_CATCH_UP, _OUR_MOMENTUM = 20, 0.9
_REPLACED = {
    keras.callbacks.LearningRateScheduler: "`schedule` sets the learning rate",
    keras.callbacks.ReduceLROnPlateau: "`schedule` sets the learning rate",
    keras.callbacks.BackupAndRestore: "a run resumes from its own checkpoints",
}
_FAVORITISM_COLUMNS = ("epoch", "class_name", "images_seen", "confidence", "f_c", "d_c")


class RunCallbacks(keras.callbacks.CallbackList):
    """Shows a run to its callbacks as one call of `fit`, although each epoch is a call of its own.

    Attributes:
        first_step: the step within its epoch at which the next call of `fit` begins.
    """

    def __init__(self, callbacks: list[Any], model: keras.Model, **params: int) -> None:
        super().__init__(callbacks, add_history=True, model=model, verbose=0, **params)
        self.first_step = 0
        self._begun = False

    def on_train_begin(self, logs: Any = None) -> None:
        if not self._begun:
            self._begun = True
            super().on_train_begin(logs)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        super().on_train_batch_begin(self.first_step + batch, logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        super().on_train_batch_end(self.first_step + batch, logs)

    def on_train_end(self, logs: Any = None) -> None:
        """Waits for `end_run`."""

    def end_run(self) -> None:
        history = self.model.history.history
        super().on_train_end({name: values[-1] for name, values in history.items()})


class Rebalancer(keras.callbacks.Callback):
    """Keeps the weight with which each class's images are drawn. Every worker must have one.

    Attributes:
        variables: what a checkpoint must hold, by name.
    """

    def __init__(self, config: TrainConfig, model: Trained, num_classes: int) -> None:
        super().__init__()
        self._config, self._head = config, model.head
        self.variables: dict[str, keras.Variable] = {}
        if config.rebalance:
            self._weights = keras.Variable("ones", (num_classes,), "float32", trainable=False)
            self.variables["sampling_weights"] = self._weights

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.update(epochs_done=epoch + 1)

    def update(self, epochs_done: int) -> None:
        if self._config.rebalances_after(epochs_done):
            self._weights.assign(self._head.sampling_weights(self._config.rebalance))

    def weights(self) -> np.ndarray | None:
        """Each class's weight, or None while they are all equal."""
        if not self._config.rebalance:
            return None
        weights = self._weights.numpy()
        return weights if np.ptp(weights) else None


class EpochReport(keras.callbacks.Callback):
    """Measures the model after each epoch, and writes the figures to the logs and the run folder.

    Only the first worker has one.
    """

    def __init__(
        self,
        plan: Plan,
        progress: Progress,
        favoritism: FavoritismCallback,
        inference: InferenceCopy,
        benchmarks: Sequence[Benchmark],
    ) -> None:
        super().__init__()
        self._plan, self._progress = plan, progress
        self._favoritism, self._inference = favoritism, inference
        self._benchmarks = [benchmark for benchmark in benchmarks if not benchmark.is_ijb]

    def on_train_begin(self, logs: Any = None) -> None:
        self._history = HistoryWriter(self._plan.run, self._plan.training.names, self._progress)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._first_step, self._start = self._progress.step, time.monotonic()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        plan, step = self._plan, self._progress.step
        images = (step - self._first_step) * plan.config.batch_size
        (summary,) = self._favoritism.summaries
        figures = {
            "loss": logs["loss"],
            "accuracy": logs["accuracy"],
            "learning_rate": float(self.model.optimizer.learning_rate),
            "images_per_second": images / (time.monotonic() - self._start),
            **summary.figures,
        }
        self._check_for_collapse(step)
        if plan.validation:
            figures |= held_out_figures(plan.validation, self._inference.embed(plan.validation))
        if table := self._class_table(summary.favoritism):
            figures["known_accuracy"] = float(np.nanmean(table.held_out_accuracy))
        for benchmark in self._benchmarks:
            figures |= headline_figures(self._inference.score(benchmark))
        self._history.record({"epoch": epoch + 1, "step": step, **figures}, summary, table)
        _log.info("%s", self._epoch_line(epoch + 1, figures))
        logs.update(figures)

    def renew_threshold(self) -> None:
        """The last epoch's threshold is the one that is served, so it must fit the last weights."""
        held_out = self._plan.validation
        if held_out and "val_threshold" in self._progress.history[-1]:
            figures = held_out_figures(held_out, self._inference.embed(held_out))
            self._history.amend_last_epoch({"val_threshold": figures["val_threshold"]})

    def _check_for_collapse(self, step: int) -> None:
        """The loss stays finite when every face gets one embedding, so it does not show this."""
        plan, config = self._plan, self._plan.config
        layers = nested_layers(self.model.embedder)
        momentum = max(_OUR_MOMENTUM, *(getattr(layer, "momentum", 0) for layer in layers))
        caught_up = step >= round(_TIMES_TO_CATCH_UP / max(1 - momentum, 1e-6))
        early = not (caught_up or config.freeze_batch_norm)
        if early and step < plan.steps:
            return
        embeddings = self._inference.embed(plan.training.take(slice(_WATCHED_IMAGES)))
        if embeddings.var(axis=0).sum() < _COLLAPSED:
            short = " So few steps may also be too few for BatchNorm: try more `epochs`."
            raise Diverged(
                f"All embeddings had collapsed to one by step {step:,}, so nothing is exported. "
                f"The usual cause is too high a `learning_rate` ({config.learning_rate:g}) or "
                f"`weight_decay` ({config.weight_decay:g}): lower them, in another `run_dir`."
                + (short if early else "")
            )

    def _class_table(self, favoritism: Favoritism | None) -> ClassTable | None:
        photos = self._plan.held_out_photos
        if photos is None:
            return None
        head, labels = self.model.head, self._plan.training.classes_of(photos)
        assert isinstance(head, MarginHead)  # The settings refuse held-out photos with shards.
        weights = head.class_values("class_weights")
        return class_table(self._inference.embed(photos), labels, weights, head.scale, favoritism)

    def _epoch_line(self, epoch: int, figures: dict[str, float]) -> str:
        epochs = self._plan.config.epochs
        line = f"Epoch {epoch:>{len(str(epochs))}}/{epochs}  loss {figures['loss']:7.3f}"
        line += f"  accuracy {figures['accuracy']:.3f}"
        if "known_accuracy" in figures:
            line += f" ({figures['known_accuracy']:.3f} held out)"
        if "val_eer" in figures:
            line += f"  held-out EER {figures['val_eer']:.4f}"
        for benchmark in self._benchmarks:
            line += f"  {benchmark.name} {figures[f'{benchmark.name}_accuracy']:.4f}"
        return f"{line}  {figures['images_per_second']:,.0f} images/s"


class Paused(Exception):
    """The run was saved and stopped early, on `signal_number` or, if that is 0, at a given step."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


class CheckpointAndStop(keras.callbacks.Callback):
    """Counts the steps, saves checkpoints, and stops a run that diverges or is asked to pause.

    It must be the last callback. Within an epoch it leaves `fit` only by raising, so that no other
    callback takes part of an epoch for a whole one.

    Attributes:
        stopped_early: whether a user's callback has ended the run by setting `stop_training`.
    """

    def __init__(
        self, plan: Plan, progress: Progress, checkpoints: Checkpoints, replicas: Replicas
    ) -> None:
        super().__init__()
        self._plan, self._progress = plan, progress
        self._checkpoints, self._replicas = checkpoints, replicas
        self._signal, self._stop_requested, self.stopped_early = 0, False, False
        self._open_bar = contextlib.ExitStack()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Makes SIGTERM and Ctrl-C wait for the step to end. A second Ctrl-C does not wait."""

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
            self._open_bar.close()
            for number, handler in previous.items():
                signal.signal(number, handler)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        title, steps = f"Epoch {epoch + 1}/{self._plan.config.epochs}", self._plan.steps_per_epoch
        bar = progress_bar(title, steps, "steps", self._progress.step % steps)
        self._bar = self._open_bar.enter_context(bar)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._progress.step += 1
        step, every = self._progress.step, self._plan.config.checkpoint_steps
        if not math.isfinite(logs["loss"]):
            raise self._plan.run.diverged(f"the loss is {logs['loss']}", step)
        self._bar.set_postfix_str(f"loss {logs['loss']:.3f}", refresh=False)
        self._bar.update()
        # Keras would end the epoch here, so a request to stop is kept until its real end.
        self._stop_requested |= bool(self.model.stop_training)
        self.model.stop_training = False
        if step % self._plan.steps_per_epoch:
            self._save_or_pause(due=bool(every) and step % every == 0)
        else:  # An epoch's last step is saved once the other callbacks have ended the epoch.
            self._open_bar.close()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._save_or_pause(due=True)
        requested = self._stop_requested or self.model.stop_training
        self.stopped_early = bool(self._replicas.from_all(int(requested)).any())

    def _save_or_pause(self, *, due: bool) -> None:
        step = self._progress.step
        number = int(self._replicas.from_all(self._signal).max())
        pause = bool(number) or step == self._plan.config.stop_at_step < self._plan.steps
        if due or pause:
            self._checkpoints.save(self._progress)
        if pause:
            raise Paused(number)


@dataclasses.dataclass(frozen=True)
class UserCallbacks:
    """What a program gave as `lf.train(callbacks=...)`. Its `favoritism` replaces our own."""

    favoritism: FavoritismCallback | None
    others: tuple[keras.callbacks.Callback, ...]

    @classmethod
    def of(cls, callbacks: Sequence[Any] | None) -> UserCallbacks:
        """Refuses any callback that could not do its work in a run."""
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
        return cls(next(iter(favoritism), None), others)

    @property
    def rule(self) -> str:
        """The name of the user's map from f_c to d_c. A run resumes only with the same name."""
        rule = self.favoritism.rule if self.favoritism else None
        return "" if rule is None else getattr(rule, "__name__", type(rule).__name__)

    def applied_to(self, config: TrainConfig) -> TrainConfig:
        """Returns the settings with the callback's γ and h, so that the run records them."""
        if not self.favoritism:
            return config
        if HEADS[config.head].is_ours and not config.takes("gamma"):
            raise LfaceError(
                f"`head={config.head}` has no margins for the FavoritismCallback in `callbacks` to "
                "move. Use `head=labellessface`."
            )
        given = {"gamma": self.favoritism.gamma, "h": self.favoritism.h}
        theirs: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        for name, value in theirs.items():
            if getattr(config, name) not in (value, getattr(TrainConfig, name)):
                raise LfaceError(f"Give `{name}` to the FavoritismCallback in `callbacks` alone.")
        return TrainConfig(**config.flags() | theirs)


class HistoryWriter:
    """Writes a run's CSV files and TensorBoard's logs.

    Opening it drops the rows that were written after `progress` was saved.
    """

    def __init__(self, run: RunFolder, classes: list[str], progress: Progress) -> None:
        self._run, self._classes, self._progress = run, classes, progress
        if run.favoritism.exists():
            size = min(progress.favoritism_bytes, run.favoritism.stat().st_size)
            os.truncate(run.favoritism, size)
        self._write_history()
        with self._explaining_errors():
            self._board = tf.summary.create_file_writer(str(run.logs))

    def record(
        self, figures: dict[str, float], summary: EpochSummary, table: ClassTable | None
    ) -> None:
        """Adds an epoch to the progress's history, and to the files."""
        self._progress.history.append(figures)
        self._write_history()
        self._write_board(figures, summary.state)
        if summary.favoritism is not None:
            self._append_favoritism(int(figures["epoch"]), summary.favoritism)
        self._write_state(summary)
        if table is not None:
            write_text(self._run.class_table, csv_text(table.rows(self._classes)))

    def amend_last_epoch(self, figures: dict[str, float]) -> None:
        """Gives the last epoch these figures, which were measured on the finished model."""
        last = self._progress.history[-1]
        new = {name: value for name, value in figures.items() if last.get(name) != value}
        last.update(new)
        self._write_history()
        self._write_board(new, {})

    def _write_history(self) -> None:
        if history := self._progress.history:
            columns = list(dict.fromkeys(name for figures in history for name in figures))
            rows = [[figures.get(name, "") for name in columns] for figures in history]
            write_text(self._run.history, csv_text([columns, *rows]))

    def _write_board(self, figures: Mapping[str, float], state: Mapping[str, np.ndarray]) -> None:
        epoch = int(self._progress.history[-1]["epoch"])
        with self._explaining_errors(), self._board.as_default(step=epoch):
            for name in figures.keys() - {"epoch", "step"}:
                tf.summary.scalar(name, figures[name])
            for name, values in state.items():
                tf.summary.histogram(name, values)
            self._board.flush()

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            raise LfaceError(f"Cannot write {self._run.logs}: {error.message}") from None

    def _write_state(self, summary: EpochSummary) -> None:
        """Writes class_state.csv, if the head has a per-class state that favoritism.csv lacks."""
        if summary.state.keys() <= set(_FAVORITISM_COLUMNS if summary.favoritism else ()):
            return
        declared = summary.sums | summary.state
        columns = {name: values for name, values in declared.items() if values.ndim == 1}
        rows = (
            (name, *(float(f"{value:.8g}") for value in values))
            for name, *values in zip(self._classes, *columns.values(), strict=True)
        )
        write_text(self._run.class_state, csv_text([("class_name", *columns), *rows]))

    def _append_favoritism(self, epoch: int, favoritism: Favoritism) -> None:
        rows = (
            (epoch, name, images, *("" if math.isnan(v) else float(f"{v:.8g}") for v in values))
            for name, images, *values in zip(self._classes, *favoritism, strict=True)
        )
        self._run.favoritism.touch(0o600)  # It names the people.
        with self._run.favoritism.open("ab") as file:
            if not file.tell():
                file.write(csv_text([_FAVORITISM_COLUMNS]).encode())
            file.write(csv_text(rows).encode())
            file.flush()
            os.fsync(file.fileno())
            self._progress.favoritism_bytes = file.tell()
