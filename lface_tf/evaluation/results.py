"""Moved to metrics.safe."""

from lface_tf.metrics.safe import MIN_ERRORS

__all__ = ["MIN_ERRORS"]
