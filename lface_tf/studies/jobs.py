"""Finishes a study's runs: in this process, or side by side in several."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import as_completed
from logging.handlers import BufferingHandler

import joblib
from joblib.externals.loky import ProcessPoolExecutor

from lface_tf.runs.outcome import Diverged
from lface_tf.runtime import THREAD_VARIABLES, end_with
from lface_tf.studies.run import Run

_log = logging.getLogger(__name__)


def finish_runs(runs: Sequence[Run], jobs: int) -> dict[str, str]:
    """Returns the methods of which a run diverged, each with what happened."""
    left = [run for run in runs if not run.is_finished()]
    done, jobs = len(runs) - len(left), min(jobs, len(left))
    finishing = _side_by_side(left, jobs) if jobs > 1 else ((run, _finish(run)) for run in left)
    diverged, cautioned = dict[str, str](), False
    for run, result in finishing:
        done += 1
        if isinstance(result, Diverged):
            _log.warning("%s: %s", run, result)
            diverged.setdefault(run.method.name, f"Seed {run.seed}: {result}")
            continue
        _log.info("Finished %s: %d of %d runs.", run, done, len(runs))
        if not cautioned:  # They are mostly about the test set, which every run shares.
            for caution in dict.fromkeys(result):
                _log.warning("%s", caution)
        cautioned = True
    return diverged


def _finish(run: Run) -> list[str] | Diverged:
    try:
        return run.finish()
    except Diverged as error:
        return error


def _side_by_side(runs: Sequence[Run], jobs: int) -> Iterator[tuple[Run, list[str] | Diverged]]:
    """Any other failure ends the other runs too, which resume from their last checkpoints."""
    threads = str(max(1, joblib.cpu_count() // jobs))
    environment = {name: os.environ.get(name, threads) for name in THREAD_VARIABLES}
    pool = ProcessPoolExecutor(jobs, initializer=end_with, initargs=(os.getpid(),), env=environment)
    try:
        futures = {pool.submit(_finish_apart, run): run for run in runs}
        for future in as_completed(futures):
            result, warnings = future.result()
            for warning in warnings:
                _log.warning("%s: %s", futures[future], warning)
            yield futures[future], result
    finally:
        pool.shutdown(kill_workers=True)


def _finish_apart(run: Run) -> tuple[list[str] | Diverged, list[str]]:
    """The run's result, and the warnings that it logged, which only the parent may show."""
    log, kept = logging.getLogger("lface_tf"), BufferingHandler(sys.maxsize)
    log.handlers, log.propagate = [kept], False
    log.setLevel(logging.WARNING)
    return _finish(run), [record.getMessage() for record in kept.buffer]
