"""Label-free score calibration: each face is judged against the cohort faces that it resembles.

A model packs some kinds of face closer together than others, and so falsely matches them more
often. A calibration turns an embedding into a template: a unit vector, and an offset that is
taken off its scores. `config.calibrate.METHODS` names the methods, which are in `methods/`.
"""

from lface_tf.calibration.calibration import Calibration

__all__ = ["Calibration"]
