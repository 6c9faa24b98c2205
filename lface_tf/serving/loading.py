"""The place where programs have been able to import `load_model` from."""

from lface_tf.recognition.loading import load_model

__all__ = ["load_model"]
