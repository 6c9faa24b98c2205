"""`lface evaluate`."""

from lface_tf.audit.evaluate import SETTINGS, run  # noqa: F401
