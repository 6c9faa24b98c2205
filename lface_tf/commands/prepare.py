"""`lf.prepare`."""

from lface_tf.commands.running import command
from lface_tf.config.prepare import PrepareConfig
from lface_tf.data import prepare as packing


@command(PrepareConfig)
def prepare(config: PrepareConfig) -> packing.PrepareSummary:
    """Checks, aligns and packs face images for training. It takes `lface prepare`'s flags.

    >>> summary = lf.prepare(source="photos", output="data/mine", image_size=32)
    >>> summary.manifest.num_classes, summary.left_out
    (16, {})
    """
    return packing.prepare(config)
