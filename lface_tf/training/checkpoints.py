"""A checkpoint is one `.npz` of every variable, so it appears whole or not at all."""

import dataclasses
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from lface_tf.errors import LfaceError
from lface_tf.recognition.embedder import named_variables
from lface_tf.runs.folder import Progress, RunFolder, read_progress
from lface_tf.storage import open_arrays, stamp, write_arrays
from lface_tf.training.face_model import FaceModel
from lface_tf.training.strategy import Replicas

_KEPT = 2


class Checkpoints:
    """Every worker must call `save` together, since reading the accumulators is a collective."""

    def __init__(self, run: RunFolder, model: FaceModel, replicas: Replicas) -> None:
        self._run, self._replicas = run, replicas
        self._variables = named_variables("backbone", model.backbone)
        for variable in model.head.variables:
            self._variables[f"head/{variable.name}"] = variable
        for name in ("sampler", "mixer"):  # Their states have the same name.
            if generator := getattr(model.head, name, None):
                self._variables.pop(f"head/{generator.state.name}", None)
                self._variables[f"head/{name}"] = generator.state
        self._variables |= _optimizer_variables(model.optimizer, self._variables)

    def save(self, progress: Progress) -> None:
        arrays = {name: self._read(variable) for name, variable in self._variables.items()}
        for name, value in arrays.items():
            if not np.isfinite(value).all():
                raise diverged(f"'{name}' is not finite", progress.step, self._run)
        if self._replicas.is_chief:
            text = stamp("run", dataclasses.asdict(progress))
            arrays["progress"] = np.frombuffer(text.encode(), np.uint8)
            write_arrays(self._run.checkpoint_at(progress.step), arrays)
            for old in self._run.saved_checkpoints()[:-_KEPT]:
                old.unlink()

    def restore(self, path: Path) -> Progress:
        with open_arrays(path) as arrays:
            for name, variable in self._variables.items():
                self._write(variable, arrays[name])
        return read_progress(path)

    def _read(self, variable: keras.Variable) -> np.ndarray:
        """An accumulator keeps each replica's share, since a float sum depends on its order."""
        if not _per_replica(variable):
            return variable.numpy()
        strategy = self._replicas.strategy
        shares = strategy.run(lambda: variable.value.read_value()[None])
        return strategy.gather(shares, axis=0).numpy()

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
        optimizer = optimizer.inner_optimizer
    named["iterations"] = optimizer.iterations
    for name, variable in weights.items():
        if variable.trainable:
            slots = optimizer.slots_of(variable.value)
            named |= {f"{kind}/{name}": slot for kind, slot in slots.items()}
    return {f"optimizer/{name}": variable for name, variable in named.items()}


def diverged(what: str, step: int, run: RunFolder) -> LfaceError:
    saved = run.saved_checkpoints()
    kept = f"The last good checkpoint is {saved[-1]}." if saved else "No checkpoint was saved."
    return LfaceError(
        f"Training diverged: {what} at step {step:,}. {kept} "
        "A lower --learning_rate or more --warmup_epochs usually cures it."
    )
