"""The control of `--rebalance`: the same chances, given to classes drawn at random.

A study takes it as `--plugins=benchmarks/control.py --methods=arcface,control:rebalance=0.8`.
"""

import numpy as np

import lface_tf as lf


class Control(lf.FairClassMargin):
    def __init__(self, num_classes, **settings):
        super().__init__(num_classes, **settings)
        self.order = np.random.permutation(num_classes)  # The run's seed fixes it.

    def sampling_weights(self, *arguments):
        return super().sampling_weights(*arguments)[self.order]


# It takes no γ, so it is ArcFace.
lf.register_head("control", Control, options=["margin"])
