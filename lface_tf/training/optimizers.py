"""SGD and AdamW as face recipes use them, with updates that touch only the sampled classes."""

from typing import Any

import keras
import tensorflow as tf

from lface_tf.config.train import TrainConfig
from lface_tf.training.schedule import WarmupDecay

_BETA_2, _EPSILON = 0.999, 1e-7


class _RowOptimizer(keras.optimizers.Optimizer):
    """Updates a whole variable in place, or just the rows that have a gradient.

    Keras's own optimisers would pass over every class's row, however few were sampled.
    """

    slot_names: tuple[str, ...]

    def __init__(self, learning_rate: Any, momentum: float, decay: float) -> None:
        super().__init__(learning_rate=learning_rate, name="optimizer")
        self.momentum, self.decay_rate = momentum, decay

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
        rate, rows = tf.cast(learning_rate, tf.float32), None
        if isinstance(gradient, tf.IndexedSlices):
            rows, gradient = gradient.indices, gradient.values
            if self.strategy.num_replicas_in_sync > 1:  # They may share classes.
                rows, places = tf.unique(rows)
                gradient = tf.math.unsorted_segment_sum(gradient, places, tf.size(rows))
        self.update(gradient, rows, variable, slots, rate)

    def update(self, gradient: Any, rows: Any, weights: Any, slots: list[Any], rate: Any) -> None:
        raise NotImplementedError


class MomentumSGD(_RowOptimizer):
    """v = momentum · v + gradient + decay · w, then w −= rate · v, as in published recipes.

    Keras's `SGD(weight_decay=)` bypasses the momentum, which makes it about ten times weaker.
    """

    slot_names = ("velocity",)

    def update(self, gradient: Any, rows: Any, weights: Any, slots: list[Any], rate: Any) -> None:
        shared = {"var": weights.handle, "accum": slots[0].handle, "momentum": self.momentum}
        if rows is None:
            gradient += self.decay_rate * weights
            tf.raw_ops.ResourceApplyMomentum(lr=rate, grad=gradient, **shared)
        else:
            gradient += self.decay_rate * tf.gather(weights, rows)
            tf.raw_ops.ResourceSparseApplyMomentum(lr=rate, grad=gradient, indices=rows, **shared)


class AdamW(_RowOptimizer):
    """Adam with decoupled decay, which spares BatchNorm's weights and PReLU's slopes."""

    slot_names = ("momentum", "velocity")

    def update(self, gradient: Any, rows: Any, weights: Any, slots: list[Any], rate: Any) -> None:
        step = tf.cast(self.iterations + 1, tf.float32)
        power_1, power_2 = self.momentum**step, _BETA_2**step
        kept = 1 - rate * (self.decay_rate if weights.shape.rank > 1 else 0.0)
        if rows is None:
            weights.assign(weights * kept)
            tf.raw_ops.ResourceApplyAdam(
                var=weights.handle, m=slots[0].handle, v=slots[1].handle,
                beta1_power=power_1, beta2_power=power_2, lr=rate,
                beta1=self.momentum, beta2=_BETA_2, epsilon=_EPSILON, grad=gradient,
            )  # fmt: skip
            return
        w, m, v = (tf.gather(variable, rows) for variable in (weights, *slots))
        m += (1 - self.momentum) * (gradient - m)
        v += (1 - _BETA_2) * (tf.square(gradient) - v)
        w = w * kept - rate * tf.sqrt(1 - power_2) / (1 - power_1) * m / (tf.sqrt(v) + _EPSILON)
        for variable, value in zip((weights, *slots), (w, m, v), strict=True):
            variable.scatter_update(tf.IndexedSlices(value, rows))


class AgreedLossScaling(keras.optimizers.LossScaleOptimizer):
    """Skips a step on every replica when any overflows. Keras looks at the first alone."""

    def check_finite(self, grads: list[Any]) -> Any:
        values = [g.values if isinstance(g, tf.IndexedSlices) else g for g in grads]
        overflow = tf.cast(~super().check_finite(values), tf.float32)
        return tf.distribute.get_replica_context().all_reduce("SUM", overflow) == 0


def new_optimizer(config: TrainConfig, steps_per_epoch: int) -> keras.optimizers.Optimizer:
    """`config` must have its defaults resolved."""
    assert config.learning_rate is not None and config.weight_decay is not None
    total = config.epochs * steps_per_epoch
    warmup = min(round(config.warmup_epochs * steps_per_epoch), total // 2)
    optimizer = (MomentumSGD if config.optimizer == "sgd" else AdamW)(
        WarmupDecay(config.learning_rate, config.schedule, warmup, total),
        config.momentum,
        config.weight_decay,
    )
    return AgreedLossScaling(optimizer) if config.precision == "mixed_float16" else optimizer
