"""`lf.prepare`."""

from pathlib import Path

from lface_tf.commands.running import check_inputs, command
from lface_tf.config.prepare import PrepareConfig
from lface_tf.data import prepare as packing
from lface_tf.data.sources import read_source
from lface_tf.faces.cropping import Cropper
from lface_tf.hub import read_detector


@command(PrepareConfig)
def prepare(config: PrepareConfig) -> packing.PrepareSummary:
    """Checks, aligns and packs face images for training. It takes `lface prepare`'s flags.

    >>> summary = lf.prepare(source="photos", output="data/mine", image_size=32)
    >>> summary.manifest.num_classes, summary.left_out
    (16, {})
    """
    output, images = Path(config.output), Path(config.images) if config.images else None
    packing.check_output(output, overwrite=config.overwrite)
    cropper = Cropper(config.image_size, config.alignment, read_detector(config.detector))
    source = read_source(Path(config.source), config.person_depth, images)
    if output.exists():
        check_inputs(config, source.listed, "a listed image")
    if config.subset:
        source = source.subset(Path(config.subset))
    if config.landmarks:
        source = source.with_landmarks(Path(config.landmarks))
    return packing.prepare(
        source,
        output,
        cropper,
        shares={"test": config.test_share, "calibration": config.calibration_share},
        min_images=config.min_images,
        seed=config.seed,
        overwrite=config.overwrite,
        write_crops=config.write_crops,
    )
