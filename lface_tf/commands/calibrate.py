"""`lf.calibrate`."""

import logging
from pathlib import Path

from lface_tf.calibration.calibration import Calibration, check_size
from lface_tf.commands.running import command
from lface_tf.config.calibrate import CalibrateConfig
from lface_tf.formats.people import people_of
from lface_tf.metrics.safe import MIN_ERRORS
from lface_tf.recognition.image_sets import embed_subset, open_photos, stored_set

_log = logging.getLogger(__name__)


@command(CalibrateConfig)
def calibrate(config: CalibrateConfig) -> Calibration:
    """Fits a calibration to a cohort and writes it. It takes `lface calibrate`'s flags.

    >>> calibration = lf.calibrate(model="run", images="photos", fmr=0.1, output="calibration.npz")
    >>> calibration.images, len(calibration.people)
    (96, 16)
    """
    images = open_photos(config) if config.model else stored_set(Path(config.embeddings))
    # Who is who, and whether they are too many, is settled before anything is embedded.
    paths = images.subset(config.subset)
    owners = people_of(images.paths, config.person_depth, images.origin)
    owner = dict(zip(images.paths, owners, strict=True))
    # An image outside any folder is taken as a person of its own.
    people = {path: owner[path] or path for path in paths}
    check_size(len(set(people.values())), len(paths))
    cohort = embed_subset(images, config.subset)
    calibration = Calibration.fit(
        cohort.vectors,
        [people[path] for path in cohort.paths],
        fmr=config.fmr,
        method=config.method,
        model=cohort.model,
        features=cohort.features,
        features_model=cohort.features_model,
        features_path=Path(config.appearance_from).resolve() if config.appearance_from else "",
    )
    calibration.save(config.output)
    if calibration.false_matches < MIN_ERRORS:
        _log.warning(
            "The threshold rests on only %d false matches. Add people, or raise `fmr`.",
            calibration.false_matches,
        )
    return calibration
