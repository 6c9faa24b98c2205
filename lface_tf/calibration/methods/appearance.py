"""An offset for faces whose features are close to a few of the cohort and far from the rest."""

from lface_tf.calibration.appearance import Appearance, AppearanceMethod

METHOD = AppearanceMethod(isolation=0.25, crowding=0.2)
fit = METHOD.fit
load = Appearance.load
