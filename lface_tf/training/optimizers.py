"""SGD and AdamW as face recipes use them, with updates that touch only the sampled classes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import ops

# MERGED: SGD and AdamW as face recipes use them, with updates that touch only the sampled classes.


_BETA_2, _EPSILON = 0.999, 1e-7
_SMALLEST_SCALE = 1e-3  # So that weights which start at zero still move.


class RowOptimizer(keras.optimizers.Optimizer):
    """Updates a whole variable in place, or just the rows that have a gradient.

    Keras's own optimisers would pass over every class's row, however few were sampled.

    Args:
        relative: variables whose rate is multiplied by their root mean square. Trained networks
            differ many times over in the size of their weights, and Adam's steps do not follow it.
    """

    slot_names: tuple[str, ...]

    def __init__(
        self, learning_rate: Any, momentum: float, decay: float, relative: Sequence[Any] = ()
    ) -> None:
        super().__init__(learning_rate=learning_rate, name="optimizer")
        self.momentum, self.decay_rate = momentum, decay
        self.relative = frozenset(id(variable.value) for variable in relative)

    def build(self, variables: list[keras.Variable]) -> None:
        super().build(variables)
        self.slots = [
            [self.add_variable_from_reference(variable, name) for name in self.slot_names]
            for variable in variables
        ]
        self.places = {id(variable.value): place for place, variable in enumerate(variables)}
        self.strategy = tf.distribute.get_strategy()

    def slots_of(self, variable: tf.Variable) -> dict[str, keras.Variable]:
        """`variable` may be one replica's copy."""
        place = self.places[id(self.strategy.extended.value_container(variable))]
        return dict(zip(self.slot_names, self.slots[place], strict=True))

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        slots = [slot.value for slot in self.slots_of(variable).values()]
        rate = tf.cast(learning_rate, tf.float32)
        if isinstance(gradient, tf.IndexedSlices) and self.strategy.num_replicas_in_sync > 1:
            rows, places = tf.unique(gradient.indices)  # The replicas may share classes.
            summed = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(rows))
            gradient = tf.IndexedSlices(summed, rows)
        elif id(self.strategy.extended.value_container(variable)) in self.relative:
            rate *= tf.maximum(tf.sqrt(tf.reduce_mean(tf.square(variable))), _SMALLEST_SCALE)
        self.update(gradient, [variable, *slots], rate, self.iterations)

    def update(self, gradient: Any, state: list[Any], rate: Any, iterations: Any) -> None:
        """`state` is the weights, then their slots."""
        step = tf.cast(iterations + 1, tf.float32)
        if not isinstance(gradient, tf.IndexedSlices):
            self.in_place(gradient, state, rate, step)
            return
        # TensorFlow's own sparse updates have no GPU kernel.
        rows = [tf.gather(variable, gradient.indices) for variable in state]
        updated = self.updated(gradient.values, rows, rate, step)
        for variable, value in zip(state, updated, strict=True):
            variable.scatter_update(tf.IndexedSlices(value, gradient.indices))

    def in_place(self, gradient: Any, state: list[Any], rate: Any, step: Any) -> None:
        raise NotImplementedError

    def updated(self, gradient: Any, state: list[Any], rate: Any, step: Any) -> list[Any]:
        raise NotImplementedError


class MomentumSGD(RowOptimizer):
    """v = momentum · v + gradient + decay · w, then w −= rate · v, as in published recipes.

    Keras's `SGD(weight_decay=)` bypasses the momentum, which makes it about ten times weaker.
    """

    slot_names = ("velocity",)

    def in_place(self, gradient: Any, state: list[Any], rate: Any, step: Any) -> None:
        w, v = state
        tf.raw_ops.ResourceApplyMomentum(
            var=w.handle, accum=v.handle, momentum=self.momentum,
            lr=rate, grad=gradient + self.decay_rate * w,
        )  # fmt: skip

    def updated(self, gradient: Any, state: list[Any], rate: Any, step: Any) -> list[Any]:
        w, v = state
        v = self.momentum * v + (gradient + self.decay_rate * w)
        return [w - rate * v, v]


class AdamW(RowOptimizer):
    """Adam with decoupled decay, which spares BatchNorm's weights and PReLU's slopes."""

    slot_names = ("momentum", "velocity")

    def in_place(self, gradient: Any, state: list[Any], rate: Any, step: Any) -> None:
        w, m, v = state
        if w.shape.rank > 1:
            w.assign(w * (1 - rate * self.decay_rate))
        tf.raw_ops.ResourceApplyAdam(
            var=w.handle, m=m.handle, v=v.handle,
            beta1_power=self.momentum**step, beta2_power=_BETA_2**step, lr=rate,
            beta1=self.momentum, beta2=_BETA_2, epsilon=_EPSILON, grad=gradient,
        )  # fmt: skip

    def updated(self, gradient: Any, state: list[Any], rate: Any, step: Any) -> list[Any]:
        w, m, v = state
        m += (1 - self.momentum) * (gradient - m)
        v += (1 - _BETA_2) * (tf.square(gradient) - v)
        corrected = rate * tf.sqrt(1 - _BETA_2**step) / (1 - self.momentum**step)
        return [w * (1 - rate * self.decay_rate) - corrected * m / (tf.sqrt(v) + _EPSILON), m, v]


OPTIMIZERS: dict[str, type[RowOptimizer]] = {"sgd": MomentumSGD, "adamw": AdamW}


class AgreedLossScaling(keras.optimizers.LossScaleOptimizer):
    """Skips a step on every replica when any overflows. Keras looks at the first alone."""

    def check_finite(self, grads: list[Any]) -> Any:
        values = [g.values if isinstance(g, tf.IndexedSlices) else g for g in grads]
        overflow = tf.cast(~super().check_finite(values), tf.float32)
        return tf.distribute.get_replica_context().all_reduce("SUM", overflow) == 0


def row_optimizer(optimizer: keras.optimizers.Optimizer) -> RowOptimizer:
    """The optimiser itself, without its loss scaling."""
    return getattr(optimizer, "inner_optimizer", optimizer)


# MERGED: The learning rate, as a function of the step alone.


_STEP_DROPS = (0.5, 0.75, 0.9)


@dataclasses.dataclass
class WarmupDecay(keras.optimizers.schedules.LearningRateSchedule):
    """A linear rise to `peak`, then the decay named by `kind`."""

    peak: float
    kind: str
    warmup_steps: int
    total_steps: int

    def __call__(self, step: Any) -> Any:
        step = ops.cast(step, "float32")
        rise = ops.minimum((step + 1) / max(self.warmup_steps, 1), 1.0)
        done = ops.clip((step - self.warmup_steps) / (self.total_steps - self.warmup_steps), 0, 1)
        if self.kind == "cosine":
            decay = (1 + ops.cos(math.pi * done)) / 2
        elif self.kind == "polynomial":
            decay = ops.square(1 - done)
        elif self.kind == "step":
            decay = 0.1 ** sum(
                ops.cast(step >= at * self.total_steps, "float32") for at in _STEP_DROPS
            )
        else:
            decay = 1.0
        return self.peak * rise * decay

    def get_config(self) -> dict[str, Any]:
        return dataclasses.asdict(self)
