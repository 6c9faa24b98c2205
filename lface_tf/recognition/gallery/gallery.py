"""Where 0.2 defined `lf.Gallery`."""

from lface_tf import Gallery

__all__ = ["Gallery"]
