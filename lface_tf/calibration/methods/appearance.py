"""An offset for faces whose features are close to a few of the cohort and far from the rest."""

from lface_tf.calibration.appearance import Appearance, AppearanceMethod
from lface_tf.calibration.neighbours import Method

fit = AppearanceMethod(Method(0.0, 0, 0.7, 10, per_person=2), strength=0.3).fit
load = Appearance.load
