"""`lf.calibrate`."""

import logging
from pathlib import Path

from lface_tf.calibration.calibration import Calibration, check_unused
from lface_tf.calibration.inputs import check_images
from lface_tf.commands.running import command
from lface_tf.config.calibrate import CalibrateConfig
from lface_tf.formats.people import AmbiguousLayout, people_of
from lface_tf.metrics.rates import MIN_ERRORS
from lface_tf.recognition.image_sets import ImageSet, embed_subset, open_photos, stored_set

_log = logging.getLogger(__name__)


@command(CalibrateConfig)
def calibrate(config: CalibrateConfig) -> Calibration:
    """Fits a calibration to a cohort and writes it. It takes `lface calibrate`'s flags.

    >>> calibration = lf.calibrate(model="run", images="photos", fmr=0.1, output="calibration.npz")
    >>> calibration.images, len(calibration.people)
    (96, 16)
    """
    if not config.overwrite:
        check_unused(Path(config.output))
    images = open_photos(config) if config.model else stored_set(Path(config.embeddings))
    # An ambiguous layout and too many photos are refused before anything is embedded.
    paths = images.subset(config.subset)
    people = _people(images, paths, config)
    check_images(len(paths))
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
        threshold_for=config.threshold_for,
    )
    calibration.save(config.output, overwrite=config.overwrite)
    if config.threshold_for == "everyone" and calibration.false_matches < MIN_ERRORS:
        _log.warning(
            "The threshold rests on only %d false matches. Add people, or raise `fmr`.",
            calibration.false_matches,
        )
    return calibration


def _people(images: ImageSet, paths: list[str], config: CalibrateConfig) -> dict[str, str]:
    """Each path's person, or "" if it has none. One folder that holds them all is no person."""
    if config.nameless:
        return dict.fromkeys(paths, "")
    try:
        owners = people_of(images.paths, config.person_depth, images.origin)
    except AmbiguousLayout as error:
        raise AmbiguousLayout(f"{error} If no folder is a person, give `nameless`.") from None
    people = dict(zip(images.paths, owners, strict=True))
    is_one_folder = len({people[path] for path in paths}) == 1
    return dict.fromkeys(paths, "") if is_one_folder else people
