"""`lface compare`."""

from lface_tf.audit.compare import SETTINGS, TAKES, run  # noqa: F401
