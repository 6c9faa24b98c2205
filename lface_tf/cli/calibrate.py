"""`lface calibrate`."""

from lface_tf.commands.calibrate import calibrate
from lface_tf.config.calibrate import CalibrateConfig

SETTINGS = CalibrateConfig


def run(config: CalibrateConfig) -> None:
    calibration = calibrate(**vars(config))
    if calibration.linking:
        print(calibration.linking)
    if calibration.reason:
        print(calibration.reason)
    print(f"Calibrated on {calibration.images:,} images of {len(calibration.people):,} people.")
    target, threshold = f"an FMR of {config.fmr:g}", calibration.threshold
    if calibration.threshold_for == "lookalikes":
        print(
            f"The threshold for {target} among look-alikes is {threshold:.4f}. Everyone's FMR "
            f"there is {calibration.fmr_at(threshold, 'everyone'):.2g}, and would be the target at "
            f"{threshold - calibration.headroom:.4f}."
        )
    else:
        print(f"The threshold for {target} is {threshold:.4f}.")
    print(f"Wrote {config.output}. It holds the cohort's embeddings: treat it as biometric data.")
