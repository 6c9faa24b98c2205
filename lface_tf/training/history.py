"""Writes what a run records about each epoch: its CSV files, and TensorBoard's logs."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator, Mapping

import numpy as np
import tensorflow as tf

from lface_tf.errors import LfaceError
from lface_tf.formats.tables import csv_text
from lface_tf.heads.epoch import ClassTable, EpochSummary, Favoritism
from lface_tf.storage import write_text
from lface_tf.training.run import Progress, RunFolder

_COLUMNS = ("epoch", "class_name", "images_seen", "confidence", "f_c", "d_c")


class Journal:
    """Opening it drops the rows that were written after `progress` was saved."""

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
        if summary.state.keys() <= set(_COLUMNS if summary.favoritism else ()):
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
                file.write(csv_text([_COLUMNS]).encode())
            file.write(csv_text(rows).encode())
            file.flush()
            os.fsync(file.fileno())
            self._progress.favoritism_bytes = file.tell()
