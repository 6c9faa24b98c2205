"""A checkpoint is one `.npz` of every variable, so it appears whole or not at all.

Sharded classes are too large for that. Each worker writes its own in blocks, and the `.npz` that
names them comes last.
"""

import contextlib
import dataclasses
import itertools
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from lface_tf.errors import LfaceError
from lface_tf.formats.tables import csv_text
from lface_tf.heads.epoch import ClassTable, EpochSummary, Favoritism
from lface_tf.models.embedder import named_variables
from lface_tf.storage import open_arrays, stamp, write_arrays, write_text
from lface_tf.training.command import Diverged
from lface_tf.training.distributed import Replicas
from lface_tf.training.model import Trained
from lface_tf.training.optimizers import without_loss_scaling
from lface_tf.training.run import BLOCKS, Progress, RunFolder, class_blocks
from lface_tf.training.sharding import BLOCK, ShardedModel, head_variables, may_be_absent

# MERGED: A checkpoint is one `.npz` of every variable, so it appears whole or not at all.
#
# Sharded classes are too large for that. Each worker writes its own in blocks, and the `.npz` that
# names them comes last.


_KEPT = 2


class Checkpoints:
    """Every worker must call `save` together, since reading the accumulators is a collective."""

    def __init__(
        self,
        run: RunFolder,
        model: Trained,
        replicas: Replicas,
        others: Mapping[str, keras.Variable] | None = None,
    ) -> None:
        self._run, self._replicas = run, replicas
        self._variables = named_variables("backbone", model.embedder)
        self._shards = model.head if isinstance(model, ShardedModel) else None
        if not isinstance(model, ShardedModel):
            self._variables |= head_variables(model.head)
        self._variables |= _optimizer_variables(model.optimizer, self._variables)
        self._variables |= others or {}
        self._shares = tf.function(self._shares_graph, autograph=False)

    def save(self, progress: Progress) -> None:
        path = self._run.checkpoint_at(progress.step)
        values = self._variables | self._shares()
        arrays = {name: value.numpy() for name, value in values.items()}
        self._check_finite(arrays, progress.step)
        if self._shards:
            arrays |= self._save_blocks(progress.step)
        if self._replicas.is_chief:
            text = stamp("run", dataclasses.asdict(progress))
            arrays["progress"] = np.frombuffer(text.encode(), np.uint8)
            write_arrays(path, arrays)
            self._run.keep_checkpoints(_KEPT)

    def restore(self, path: Path) -> None:
        shards = self._shards.local if self._shards else []
        with open_arrays(path) as arrays:
            for name, variable in self._variables.items():
                if name in arrays.names or not may_be_absent(name):
                    self._write(variable, arrays[name])
            for shard in shards:
                for name, variable in shard.variables(by_class=False).items():
                    if name in arrays.names or not may_be_absent(name):
                        variable.assign(arrays[name])
        for start, stop, block in class_blocks(path):
            for shard in (shard for shard in shards if start < shard.stop and shard.start < stop):
                with open_arrays(block) as arrays:
                    for name, variable in shard.variables(by_class=True).items():
                        shard.put(variable, np.arange(start, stop), arrays[name])

    def _save_blocks(self, step: int) -> dict[str, np.ndarray]:
        """Returns what the checkpoint itself holds of the head, once every block is on disk."""
        assert self._shards
        edges = self._shards.edges
        starts = [s for a, b in itertools.pairwise(edges) for s in range(a, b, BLOCK)]
        for shard in self._shards.local:
            variables = shard.variables(by_class=True)
            for start in range(shard.start, shard.stop, BLOCK):
                stop = min(start + BLOCK, shard.stop)
                rows = tf.range(start - shard.start, stop - shard.start)
                arrays = {name: tf.gather(v, rows).numpy() for name, v in variables.items()}
                self._check_finite(arrays, step)
                write_arrays(self._run.block_at(step, start, stop), arrays)
        self._replicas.from_all(0)
        others = self._shards.local[0].variables(by_class=False)
        return {n: v.numpy() for n, v in others.items()} | {BLOCKS: np.append(starts, edges[-1])}

    def _check_finite(self, arrays: dict[str, np.ndarray], step: int) -> None:
        for name, value in arrays.items():
            if not np.isfinite(value).all():
                raise diverged(f"'{name}' is not finite", step, self._run)

    def _shares_graph(self) -> dict[str, tf.Tensor]:
        """An accumulator keeps each replica's share, since a float sum depends on its order."""
        strategy = self._replicas.strategy
        sums = {name: v.value for name, v in self._variables.items() if _per_replica(v)}
        shares = strategy.run(lambda: {name: v.read_value()[None] for name, v in sums.items()})
        return {name: strategy.gather(share, axis=0) for name, share in shares.items()}

    def _write(self, variable: keras.Variable, value: np.ndarray) -> None:
        if not _per_replica(variable):
            variable.assign(value)
            return
        if len(value) != self._replicas.count:
            total, value = value.sum(0), np.zeros((self._replicas.count, *value.shape[1:]), "f4")
            value[0] = total
        local = self._replicas.strategy.experimental_local_results(variable.value)
        for share, part in zip(local, value[self._replicas.rank * len(local) :], strict=False):
            share.assign(part)


def _per_replica(variable: keras.Variable) -> bool:
    return bool(variable.value.synchronization == tf.VariableSynchronization.ON_READ)


def _optimizer_variables(optimizer: Any, weights: dict[str, Any]) -> dict[str, keras.Variable]:
    named = {}
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        named = {"loss_scale": optimizer.dynamic_scale, "finite_steps": optimizer.step_counter}
    optimizer = without_loss_scaling(optimizer)
    named["iterations"] = optimizer.iterations
    for name, variable in weights.items():
        if variable.trainable:
            slots = optimizer.slots_of(variable)
            named |= {f"{kind}/{name}": slot for kind, slot in slots.items()}
    return {f"optimizer/{name}": variable for name, variable in named.items()}


def diverged(what: str, step: int, run: RunFolder) -> Diverged:
    saved = run.saved_checkpoints()
    kept = f"The last good checkpoint is {saved[-1]}." if saved else "No checkpoint was saved."
    return Diverged(
        f"Training diverged: {what} at step {step:,}. {kept} "
        "A lower `learning_rate` or more `warmup_epochs` usually cures it."
    )


# MERGED: What a run writes about each epoch: its CSV files, and TensorBoard.


_COLUMNS = ("epoch", "class_name", "images_seen", "confidence", "f_c", "d_c")


class Journal:
    """Opening it drops whatever was written after `progress` was saved."""

    def __init__(self, run: RunFolder, classes: list[str], progress: Progress) -> None:
        self._run, self._classes, self._progress = run, classes, progress
        if run.favoritism.exists():
            os.truncate(
                run.favoritism, min(progress.favoritism_bytes, run.favoritism.stat().st_size)
            )
        self._write_history()
        with self._logging():
            self._board = tf.summary.create_file_writer(str(run.logs))

    def record(self, summary: EpochSummary, table: ClassTable | None) -> None:
        """Writes the last epoch of the progress's history."""
        figures = self._progress.history[-1]
        epoch = int(figures["epoch"])
        self._write_history()
        with self._logging(), self._board.as_default(step=epoch):
            for name in figures.keys() - {"epoch", "step"}:
                tf.summary.scalar(name, figures[name])
            for name, values in summary.state.items():
                tf.summary.histogram(name, values)
            self._board.flush()
        if summary.favoritism is not None:
            self._append(epoch, summary.favoritism)
        self._write_state(summary)
        if table is not None:
            write_text(self._run.class_table, csv_text(table.rows(self._classes)))

    def close(self) -> None:
        with self._logging():
            self._board.close()

    @contextlib.contextmanager
    def _logging(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            raise LfaceError(f"Cannot write {self._run.logs}: {error.message}") from None

    def _write_history(self) -> None:
        if history := self._progress.history:
            columns = list(dict.fromkeys(name for figures in history for name in figures))
            rows = [[figures.get(name, "") for name in columns] for figures in history]
            write_text(self._run.history, csv_text([columns, *rows]))

    def _write_state(self, summary: EpochSummary) -> None:
        """Whatever the head keeps one number of for each class, beyond `favoritism.csv`."""
        if summary.state.keys() <= set(_COLUMNS if summary.favoritism else ()):
            return
        declared = summary.sums | summary.state
        columns = {name: values for name, values in declared.items() if values.ndim == 1}
        rows = (
            (name, *(float(f"{value:.8g}") for value in values))
            for name, *values in zip(self._classes, *columns.values(), strict=True)
        )
        write_text(self._run.class_state, csv_text([("class_name", *columns), *rows]))

    def _append(self, epoch: int, favoritism: Favoritism) -> None:
        rows = (
            (epoch, name, images, *("" if math.isnan(v) else float(f"{v:.8g}") for v in values))
            for name, images, *values in zip(self._classes, *favoritism, strict=True)
        )
        self._run.favoritism.touch(0o600)  # It names the people.
        with self._run.favoritism.open("ab") as file:
            if not file.tell():
                file.write(csv_text([_COLUMNS]).encode())
            file.write(csv_text(rows).encode())
            file.flush()
            os.fsync(file.fileno())
            self._progress.favoritism_bytes = file.tell()
