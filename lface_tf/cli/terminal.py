"""What the commands print with, and the exit status of each verdict."""

from lface_tf.audit.report import headline
from lface_tf.text import paragraphs, printable, table

__all__ = ["STATUS", "headline", "paragraphs", "printable", "table"]

# 1 is an error, and shells keep 2 for wrong usage.
STATUS = {None: 0, "meets": 0, "fails": 3, "undecided": 4}
