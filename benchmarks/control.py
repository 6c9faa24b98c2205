"""The control of `--rebalance`: the same chances, given to classes drawn at random.

A study takes it as `--plugins=benchmarks/control.py --methods=arcface,control:rebalance=0.8`.
"""

import numpy as np

import lface_tf as lf


class Control(lf.ArcFace):
    def __init__(self, num_classes, margin=0.3, **settings):
        super().__init__(num_classes, margin=margin, **settings)
        self.order = np.random.permutation(num_classes)  # The run's seed fixes it.

    def sampling_weights(self, *arguments):
        return super().sampling_weights(*arguments)[self.order]


lf.register_head("control", Control, options=["margin"])
