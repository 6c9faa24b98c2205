"""`lface calibrate`."""

from lface_tf.commands.calibrate import calibrate
from lface_tf.config.calibrate import CalibrateConfig

SETTINGS = CalibrateConfig


def run(config: CalibrateConfig) -> None:
    calibration = calibrate(**vars(config))
    if calibration.reason:
        print(calibration.reason)
    print(
        f"Calibrated on {calibration.images:,} images of {len(calibration.people):,} people. The "
        f"threshold for an FMR of {config.fmr:g} is {calibration.threshold:.4f}.\n"
        f"Wrote {config.output}. It holds the cohort's embeddings: treat it as biometric data."
    )
