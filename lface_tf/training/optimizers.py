"""SGD and AdamW as face recipes use them, and the schedule of their learning rate.

Keras's own optimisers do not suit these recipes. They pass over the row of every class, however
few were sampled. They clip each replica's gradient before the sum, so the result depends on the
number of replicas. Their accumulation of gradients fails with more than one replica.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import tensorflow as tf
from keras import ops

from lface_tf.training.distributed import replica_number

_BETA_2, _EPSILON = 0.999, 1e-7
# A relative rate is never scaled by less than this, so that weights which start at zero move.
_SMALLEST_SCALE = 1e-3
# The `step` schedule divides the rate by 10 at each of these shares of the run.
_STEP_DROPS = (0.5, 0.75, 0.9)
_GRADIENT_SUM = "gradient_sum"

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices


class Parameter(NamedTuple):
    """One device's copy of a trainable variable, and of the optimiser's slots for it."""

    weights: tf.Variable
    slots: dict[str, tf.Variable]
    in_backbone: bool = False


class RowOptimizer(keras.optimizers.Optimizer):
    """Updates a whole variable in place, or only the rows of the classes that were sampled.

    Args:
        backbone: the variables to which `relative_rate` and `clip_norm` apply.
        relative_rate: multiplies each variable's rate by its root mean square. Trained networks
            differ many times over in the size of their weights, and Adam's steps do not follow it.
        clip_norm: the largest global norm of the backbone's gradient, or 0 for no limit.
        accumulate_steps: how many calls of `apply` make one update, from their mean gradient.
    """

    moments: tuple[str, ...]

    def __init__(
        self,
        learning_rate: Any,
        momentum: float,
        decay: float,
        backbone: Sequence[keras.Variable] = (),
        *,
        relative_rate: bool = False,
        clip_norm: float = 0.0,
        accumulate_steps: int = 1,
    ) -> None:
        super().__init__(learning_rate=learning_rate, name="optimizer")
        self.momentum, self.decay_rate = momentum, decay
        self.relative_rate, self.clip_norm = relative_rate, clip_norm
        self.accumulate_steps = accumulate_steps
        self.slot_names = (*self.moments, _GRADIENT_SUM) if accumulate_steps > 1 else self.moments
        self._backbone = frozenset(map(id, backbone))

    def build(self, variables: list[keras.Variable]) -> None:
        super().build(variables)
        self._slots = [
            [self.add_variable_from_reference(variable, name) for name in self.slot_names]
            for variable in variables
        ]
        self._places = {id(variable): place for place, variable in enumerate(variables)}

    def slots_of(self, variable: keras.Variable) -> dict[str, keras.Variable]:
        return dict(zip(self.slot_names, self._slots[self._places[id(variable)]], strict=True))

    def apply(self, grads: list[Any], trainable_variables: Any = None) -> None:
        """Sums the gradients over the replicas. Each replica then updates its own copy alike."""
        if not self.built:
            self.build(trainable_variables)
        variables, gradients = [], []
        for gradient, variable in zip(grads, trainable_variables, strict=True):
            if gradient is not None:
                variables.append(variable)
                in_backbone = id(variable) in self._backbone
                gradients.append(tf.convert_to_tensor(gradient) if in_backbone else gradient)
        context = tf.distribute.get_replica_context()
        if context.num_replicas_in_sync > 1:
            gradients = [*map(_without_repeated_rows, context.all_reduce("SUM", gradients))]
        parameters = [self._own_copy(variable) for variable in variables]
        self.take_step(gradients, parameters, self.learning_rate, self.iterations.value)
        for variable, parameter in zip(variables, parameters, strict=True):
            if variable.constraint is not None:
                parameter.weights.assign(variable.constraint(parameter.weights))
        self.iterations.assign_add(1)

    def take_step(
        self, gradients: list[Gradient], parameters: list[Parameter], rate: Any, steps_done: Any
    ) -> None:
        """Takes one batch's gradients, which are already summed over the replicas."""
        rate, steps_done = tf.cast(rate, tf.float32), tf.identity(steps_done)
        update_number = tf.cast(steps_done // self.accumulate_steps + 1, tf.float32)
        if self.accumulate_steps == 1:
            self._update(gradients, parameters, rate, update_number)
            return

        sums = [parameter.slots[_GRADIENT_SUM] for parameter in parameters]
        for total, gradient in zip(sums, gradients, strict=True):
            if isinstance(gradient, tf.IndexedSlices):
                total.scatter_add(gradient)
            else:
                total.assign_add(gradient)

        def update_from_sums() -> None:
            means = [self._take_mean(*pair) for pair in zip(sums, gradients, strict=True)]
            self._update(means, parameters, rate, update_number)

        tf.cond((steps_done + 1) % self.accumulate_steps == 0, update_from_sums, lambda: None)

    def _take_mean(self, total: tf.Variable, last: Gradient) -> Gradient:
        """Empties `total`. Of sampled classes, the mean has the rows that any batch sampled."""
        mean = total / self.accumulate_steps
        total.assign(tf.zeros_like(mean))
        if not isinstance(last, tf.IndexedSlices):
            return mean
        rows = tf.where(tf.reduce_any(mean != 0, axis=1))[:, 0]
        return tf.IndexedSlices(tf.gather(mean, rows), rows)

    def _update(
        self, gradients: list[Gradient], parameters: list[Parameter], rate: Any, number: Any
    ) -> None:
        if self.clip_norm:
            gradients = self._clip_backbone(gradients, parameters)
        for gradient, (weights, slots, in_backbone) in zip(gradients, parameters, strict=True):
            state = [weights, *(slots[name] for name in self.moments)]
            if isinstance(gradient, tf.IndexedSlices):
                # TensorFlow's own sparse updates have no GPU kernel.
                rows = [tf.gather(variable, gradient.indices) for variable in state]
                updated = self.updated_rows(gradient.values, rows, rate, number)
                for variable, values in zip(state, updated, strict=True):
                    variable.scatter_update(tf.IndexedSlices(values, gradient.indices))
            elif self.relative_rate and in_backbone:
                size = tf.maximum(tf.sqrt(tf.reduce_mean(tf.square(weights))), _SMALLEST_SCALE)
                self.update_in_place(gradient, state, rate * size, number)
            else:
                self.update_in_place(gradient, state, rate, number)

    def _clip_backbone(
        self, gradients: list[Gradient], parameters: list[Parameter]
    ) -> list[Gradient]:
        pairs = [(g, p.in_backbone) for g, p in zip(gradients, parameters, strict=True)]
        of_backbone = [gradient for gradient, in_backbone in pairs if in_backbone]
        if not of_backbone:
            return gradients
        factor = self.clip_norm / tf.maximum(tf.linalg.global_norm(of_backbone), self.clip_norm)
        return [gradient * factor if in_backbone else gradient for gradient, in_backbone in pairs]

    def _own_copy(self, variable: keras.Variable) -> Parameter:
        def own(mirrored: keras.Variable) -> tf.Variable:
            copies = tf.distribute.get_strategy().experimental_local_results(mirrored.value)
            return copies[replica_number() % len(copies)]

        slots = {name: own(slot) for name, slot in self.slots_of(variable).items()}
        return Parameter(own(variable), slots, id(variable) in self._backbone)

    def update_in_place(self, gradient: Any, state: list[Any], rate: Any, number: Any) -> None:
        """`state` is the weights and then their moments. `number` counts the updates from 1."""
        raise NotImplementedError

    def updated_rows(self, gradient: Any, state: list[Any], rate: Any, number: Any) -> list[Any]:
        """Returns the new `state` of some rows, by the formula of `update_in_place`."""
        raise NotImplementedError


class MomentumSGD(RowOptimizer):
    """v = momentum · v + gradient + decay · w, then w −= rate · v, as in published recipes.

    Keras's `SGD(weight_decay=)` bypasses the momentum, which makes it about ten times weaker.
    """

    moments = ("velocity",)

    def update_in_place(self, gradient: Any, state: list[Any], rate: Any, number: Any) -> None:
        w, v = state
        tf.raw_ops.ResourceApplyMomentum(
            var=w.handle, accum=v.handle, momentum=self.momentum,
            lr=rate, grad=gradient + self.decay_rate * w,
        )  # fmt: skip

    def updated_rows(self, gradient: Any, state: list[Any], rate: Any, number: Any) -> list[Any]:
        w, v = state
        v = self.momentum * v + (gradient + self.decay_rate * w)
        return [w - rate * v, v]


class AdamW(RowOptimizer):
    """Adam with decoupled decay. Biases, BatchNorm's weights and PReLU's slopes do not decay."""

    moments = ("momentum", "velocity")

    def update_in_place(self, gradient: Any, state: list[Any], rate: Any, number: Any) -> None:
        w, m, v = state
        if w.shape.rank > 1:
            w.assign(w * (1 - rate * self.decay_rate))
        tf.raw_ops.ResourceApplyAdam(
            var=w.handle, m=m.handle, v=v.handle,
            beta1_power=self.momentum**number, beta2_power=_BETA_2**number, lr=rate,
            beta1=self.momentum, beta2=_BETA_2, epsilon=_EPSILON, grad=gradient,
        )  # fmt: skip

    def updated_rows(self, gradient: Any, state: list[Any], rate: Any, number: Any) -> list[Any]:
        w, m, v = state
        m += (1 - self.momentum) * (gradient - m)
        v += (1 - _BETA_2) * (tf.square(gradient) - v)
        corrected = rate * tf.sqrt(1 - _BETA_2**number) / (1 - self.momentum**number)
        return [w * (1 - rate * self.decay_rate) - corrected * m / (tf.sqrt(v) + _EPSILON), m, v]


OPTIMIZERS: dict[str, type[RowOptimizer]] = {"sgd": MomentumSGD, "adamw": AdamW}


class AgreedLossScaling(keras.optimizers.LossScaleOptimizer):
    """Skips a step on every replica when any overflows. Keras checks only the first replica."""

    def check_finite(self, grads: list[Any]) -> Any:
        values = [g.values if isinstance(g, tf.IndexedSlices) else g for g in grads]
        overflow = tf.cast(~super().check_finite(values), tf.float32)
        return tf.distribute.get_replica_context().all_reduce("SUM", overflow) == 0


def without_loss_scaling(optimizer: keras.optimizers.Optimizer) -> RowOptimizer:
    return getattr(optimizer, "inner_optimizer", optimizer)


@dataclasses.dataclass
class WarmupDecay(keras.optimizers.schedules.LearningRateSchedule):
    """A linear rise to `peak`, then the decay named by `kind`. Both lengths count updates."""

    peak: float
    kind: str
    warmup_updates: int
    total_updates: int
    accumulate_steps: int = 1

    def __call__(self, step: Any) -> Any:
        update = ops.cast(step // self.accumulate_steps, "float32")
        warmup, total = self.warmup_updates, self.total_updates
        rise = ops.minimum((update + 1) / max(warmup, 1), 1.0)
        done = ops.clip((update - warmup) / (total - warmup), 0, 1)
        if self.kind == "cosine":
            decay = (1 + ops.cos(math.pi * done)) / 2
        elif self.kind == "linear":
            decay = 1 - done
        elif self.kind == "polynomial":
            decay = ops.square(1 - done)
        elif self.kind == "step":
            decay = 0.1 ** sum(ops.cast(update >= at * total, "float32") for at in _STEP_DROPS)
        else:
            decay = 1.0
        return self.peak * rise * decay

    def get_config(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def _without_repeated_rows(gradient: Gradient) -> Gradient:
    """Adds up the rows of a class that several replicas have sampled."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    rows, places = tf.unique(gradient.indices)
    summed = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(rows))
    return tf.IndexedSlices(summed, rows)
