"""Plain cosines, with a threshold."""

from lface_tf.calibration.neighbours import Cohort, Method

fit = Method(recentre=0.0, neighbours=0, offset=0.0, nearest=0).fit
load = Cohort.load
