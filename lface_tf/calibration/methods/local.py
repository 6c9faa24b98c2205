"""Takes most of what a face shares with its neighbours off its embedding."""

from lface_tf.calibration.neighbours import Cohort, Method

fit = Method(recentre=0.8, neighbours=500, offset=0.5, nearest=10).fit
load = Cohort.load
