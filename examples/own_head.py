"""A head with a running statistic for each class, and a rule for the end of an epoch."""

import keras
import numpy as np

import lface_tf as lf


@keras.saving.register_keras_serializable(package="mine")
class Distant(lf.MarginHead):
    """CosFace, with a margin that follows how far each class's photos lie from its weights."""

    def __init__(self, num_classes, rate=0.5, **kwargs):
        super().__init__(num_classes, **kwargs)
        self.rate = rate

    def build_state(self):
        self.add_class_state("distance", start=1.0)
        self.add_class_sum("distance_sum")
        self.add_class_sum("photos")

    def target_entries(self, batch):
        self.accumulate(batch, distance_sum=1 - batch.target, photos=1)
        return batch.target - self.margin * batch.of_class(self.distance)

    def next_state(self, epoch):
        old, photos = epoch["distance"], epoch["photos"]
        mean = np.divide(epoch["distance_sum"], photos, out=old.copy(), where=photos > 0)
        return {"distance": old + self.rate * (mean - old)}


lf.register_head("distant", Distant, options=["margin", "rate"], shardable=True)
