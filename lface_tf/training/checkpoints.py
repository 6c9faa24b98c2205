"""Saves and restores a run's variables, and finds the checkpoint to resume from.

A checkpoint is one `.npz` of every variable, so it appears whole or not at all. Sharded classes
are too large for that. Each worker writes its own in blocks, and the `.npz` that names the blocks
is written last.
"""

from __future__ import annotations

import dataclasses
import itertools
import logging
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from lface_tf import migrations
from lface_tf.errors import LfaceError
from lface_tf.models.embedder import named_variables
from lface_tf.storage import open_arrays, stamp, write_arrays
from lface_tf.training.distributed import Replicas
from lface_tf.training.model import Trained
from lface_tf.training.optimizers import without_loss_scaling
from lface_tf.training.plan import Plan
from lface_tf.training.run import (
    BLOCKS,
    Progress,
    RunFolder,
    class_blocks,
    is_intact,
    read_progress,
)
from lface_tf.training.sharding import BLOCK, ShardedModel, head_variables, is_replica_sum

_log = logging.getLogger(__name__)
_KEPT = 2


def find_progress(plan: Plan, replicas: Replicas) -> Progress:
    """Reads how far the last intact checkpoint has come, and sets later, damaged ones aside."""
    run = plan.run
    saved, damaged, progress = run.saved_checkpoints(), [], Progress()
    if saved:
        while saved and not is_intact(saved[-1]):
            damaged.append(saved.pop())
        if not saved:
            raise LfaceError(
                f"{damaged[0]} is damaged, and there is no good checkpoint before it. Restore it, "
                f"or delete {run.checkpoints} to start again."
            )
        progress = read_progress(saved[-1])
    if len(set(replicas.from_all(progress.step))) > 1:
        raise LfaceError("The workers see different checkpoints. They must share `run_dir`.")
    described = repr((plan.record.recipe, plan.record.data, plan.config.stop_at_step))
    if len(set(replicas.from_all(zlib.crc32(described.encode())))) > 1:
        raise LfaceError("The workers have different flags or data. They must be the same.")
    for path in damaged if replicas.is_chief else ():
        _log.warning("%s is damaged. Going on from %s, the one before.", path, saved[-1])
        path.replace(path.with_suffix(".damaged"))
    return progress


class Checkpoints:
    """Every worker must call `save` together, since they pass the head's sums to one another."""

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
                if name in arrays.names or not migrations.checkpoint_may_lack(name):
                    self._write(variable, arrays[name])
            for shard in shards:
                for name, variable in shard.variables(by_class=False).items():
                    if name in arrays.names or not migrations.checkpoint_may_lack(name):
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
        self._replicas.wait_for_all()
        others = self._shards.local[0].variables(by_class=False)
        return {n: v.numpy() for n, v in others.items()} | {BLOCKS: np.append(starts, edges[-1])}

    def _check_finite(self, arrays: dict[str, np.ndarray], step: int) -> None:
        for name, value in arrays.items():
            if not np.isfinite(value).all():
                raise self._run.diverged(f"'{name}' is not finite", step)

    def _shares_graph(self) -> dict[str, tf.Tensor]:
        """Reads each replica's share of the head's sums. Their total would round differently."""
        strategy = self._replicas.strategy
        sums = {name: v.value for name, v in self._variables.items() if is_replica_sum(v)}
        shares = strategy.run(lambda: {name: v.read_value()[None] for name, v in sums.items()})
        return {name: strategy.gather(share, axis=0) for name, share in shares.items()}

    def _write(self, variable: keras.Variable, value: np.ndarray) -> None:
        if not is_replica_sum(variable):
            variable.assign(value)
            return
        if len(value) != self._replicas.count:
            total, value = value.sum(0), np.zeros((self._replicas.count, *value.shape[1:]), "f4")
            value[0] = total
        local = self._replicas.strategy.experimental_local_results(variable.value)
        for share, part in zip(local, value[self._replicas.rank * len(local) :], strict=False):
            share.assign(part)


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
