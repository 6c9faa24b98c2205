"""`lface calibrate`."""

import logging
from pathlib import Path

from lface_tf.calibration import Calibration
from lface_tf.config.calibrate import CalibrateConfig
from lface_tf.evaluation.results import MIN_ERRORS
from lface_tf.formats.paths import person_of
from lface_tf.recognition.image_sets import embed_subset, open_photos, stored_set

_log = logging.getLogger(__name__)

SETTINGS = CalibrateConfig


def run(config: CalibrateConfig) -> None:
    gallery = open_photos(config) if config.model else stored_set(Path(config.embeddings))
    cohort = embed_subset(gallery, config.subset)
    # An image outside any folder is taken as a person of its own.
    people = [person_of(path) or path for path in cohort.paths]
    calibration = Calibration.fit(
        cohort.vectors, people, fmr=config.fmr, method=config.method, model=cohort.model
    )
    calibration.save(Path(config.output))
    print(
        f"Calibrated on {len(people):,} images of {len(set(people)):,} people. The threshold for "
        f"an FMR of {config.fmr:g} is {calibration.threshold:.4f}.\n"
        f"Wrote {config.output}. It holds the cohort's embeddings: treat it as biometric data."
    )
    if calibration.false_matches < MIN_ERRORS:
        _log.warning(
            "The threshold rests on only %d false matches. Add people, or raise --fmr.",
            calibration.false_matches,
        )
