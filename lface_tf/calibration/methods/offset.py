"""Evens out how often each face matches the population as a whole."""

from lface_tf.calibration.neighbours import Cohort, Method

fit = Method(recentre=0.0, neighbours=0, offset=1.0, nearest=10).fit
load = Cohort.load
