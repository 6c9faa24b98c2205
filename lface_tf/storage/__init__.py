"""The one way to write an output, and the format version on everything stored.

An output is the old one or the new one, whole, and only what lface wrote is ever replaced.
"""

from lface_tf.storage.arrays import Arrays, open_arrays, write_arrays
from lface_tf.storage.drafts import PARTIAL, clear_partials, settle
from lface_tf.storage.ownership import check_replaceable
from lface_tf.storage.stamps import FORMAT_VERSIONS, read_stamped, stamp, unstamp
from lface_tf.storage.writing import (
    atomic_file,
    atomic_folder,
    next_version,
    replacing_files,
    write_text,
)

__all__ = [
    "FORMAT_VERSIONS",
    "PARTIAL",
    "Arrays",
    "atomic_file",
    "atomic_folder",
    "check_replaceable",
    "clear_partials",
    "next_version",
    "open_arrays",
    "read_stamped",
    "replacing_files",
    "settle",
    "stamp",
    "unstamp",
    "write_arrays",
    "write_text",
]
