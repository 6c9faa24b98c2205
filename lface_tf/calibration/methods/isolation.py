"""An offset for faces that are close to a few of the cohort and far from the rest."""

from lface_tf.calibration.neighbours import Cohort, Method

METHOD = Method(0.3, 500, 1.0, 10, isolation=0.7, wide=15_000, per_person=2)
fit = METHOD.fit
load = Cohort.load
