"""An offset for faces whose features are close to a few of the cohort and far from the rest."""

from lface_tf.calibration.appearance import Appearance, AppearanceMethod

METHOD = AppearanceMethod(strength=0.25, offset=1.3)
fit = METHOD.fit
load = Appearance.load
