"""`rebalance`: each epoch draws the images of isolated classes more often."""

import keras
import numpy as np

from lface_tf.config.train import TrainConfig
from lface_tf.heads.lookalike import References, reference_classes
from lface_tf.training.assembly import Trained
from lface_tf.training.sharding import ShardedModel, Shards


class Rebalancer:
    """Keeps each class's sampling weight. Every worker must call `update` together.

    Attributes:
        variables: what a checkpoint must hold, by name.
    """

    def __init__(self, config: TrainConfig, model: Trained, num_classes: int) -> None:
        self._config, self._model = config, model
        self.variables: dict[str, keras.Variable] = {}
        if config.rebalance:
            self._weights = keras.Variable("ones", (num_classes,), "float32", trainable=False)
            self.variables["sampling_weights"] = self._weights

    def weights(self) -> np.ndarray | None:
        """Each class's weight, or None while they are all equal."""
        if not self._config.rebalance:
            return None
        weights = self._weights.numpy()
        return weights if np.ptp(weights) else None

    def update(self, epochs_done: int) -> None:
        """Takes the weights anew from the class weights, if the schedule says so."""
        if not self._config.rebalances_after(epochs_done):
            return
        strength = self._config.rebalance
        if isinstance(self._model, ShardedModel):
            shards = self._model.head
            weights = shards.local[0].head.sampling_weights(strength, _sharded_contrast(shards))
        else:
            weights = self._model.head.sampling_weights(strength)
        self._weights.assign(weights)


def _sharded_contrast(shards: Shards) -> np.ndarray:
    """Only the references' rows, and one number a class, pass between the workers."""
    classes = reference_classes(shards.num_classes)
    rows = np.zeros((len(classes), shards.local[0].head.class_weights.shape[1]), np.float32)
    for shard in shards.local:
        own = (shard.start <= classes) & (classes < shard.stop)
        places = classes[own] - shard.start
        rows[own] = keras.ops.take(shard.head.class_weights, places, axis=0)
    references = References(classes, shards.replicas.summed(rows))
    contrast = np.zeros(shards.num_classes, np.float32)
    for shard in shards.local:
        weights = shard.head.class_weights.numpy()
        contrast[shard.start : shard.stop] = references.contrast(weights, shard.start)
    return shards.replicas.summed(contrast)
