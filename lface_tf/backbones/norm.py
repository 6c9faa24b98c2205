"""BatchNorm and PReLU as one layer, so that a trainer can run them as one kernel."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops


@keras.saving.register_keras_serializable(package="lface_tf")
class Norm(keras.layers.BatchNormalization):
    """BatchNorm over the last axis, then a PReLU with one slope a channel if `activate`.

    The momentum is 0.9 because Keras's 0.99 lags behind the weights on short runs.
    """

    def __init__(self, activate: bool = False, **kwargs: Any) -> None:
        super().__init__(**{"momentum": 0.9, "epsilon": 1e-5, **kwargs})
        self.activate = activate
        # Whether training keeps to the moving statistics. Gamma, beta and the slope still train.
        self.frozen = False
        # (x, gamma, beta, slope, epsilon[, moments]) -> (y, mean, variance), for training steps.
        self.kernel: Callable[..., tuple[Any, Any, Any]] | None = None

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        self.slope = None
        if self.activate:
            self.slope = self.add_weight(
                name="slope",
                shape=(input_shape[-1],),
                initializer=keras.initializers.Constant(0.25),
                autocast=False,
            )

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        given = (inputs, self.gamma, self.beta, self.slope, self.epsilon)
        if training and self.kernel and (self.frozen or not self.trainable):
            return self.kernel(*given, (self.moving_mean, self.moving_variance))[0]
        if training and self.kernel and not self.synchronized:
            outputs, mean, variance = self.kernel(*given)
            for moving, value in ((self.moving_mean, mean), (self.moving_variance, variance)):
                moving.assign(moving * self.momentum + value * (1.0 - self.momentum))
            return outputs
        outputs = super().call(inputs, training=training and not self.frozen)
        if self.slope is None:
            return outputs
        return ops.where(outputs > 0, outputs, outputs * ops.cast(self.slope, outputs.dtype))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "activate": self.activate}


@keras.saving.register_keras_serializable(package="lface_tf")
class Slope(keras.layers.Layer):
    """A PReLU with one slope a channel, for a network that has its BatchNorms folded away."""

    def build(self, input_shape: Any) -> None:
        self.slope = self.add_weight(name="slope", shape=(input_shape[-1],), initializer="zeros")

    def call(self, inputs: Any) -> Any:
        return ops.where(inputs > 0, inputs, inputs * self.slope)
