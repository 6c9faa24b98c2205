"""`lface calibrate`."""

from lface_tf.calibration.calibration import Calibration
from lface_tf.calibration.lookalikes import people_needed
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
    _print_thresholds(calibration)
    print(f"Wrote {config.output}. It holds the cohort's embeddings: treat it as biometric data.")


def _print_thresholds(calibration: Calibration) -> None:
    """Prints the stored threshold and everyone's, with the genuine pairs that each refuses."""
    for_lookalikes = calibration.threshold_for == "lookalikes"
    print(
        f"The threshold for an FMR of {calibration.fmr:g} "
        f"{'among look-alikes' if for_lookalikes else 'over all pairs'} is "
        f"{calibration.threshold:.4f}.{_price(calibration.refused, calibration.genuine)}"
    )
    if calibration.margin:
        print(
            f"That includes a margin of {calibration.margin:.4f} for the look-alikes that so few "
            f"people cannot show. About {people_needed(calibration.fmr):,} people would need none. "
            "A kind of face that the cohort hardly has, such as a toddler's, can still be over."
        )
    if for_lookalikes:
        print(
            f"With --threshold_for=everyone it would be "
            f"{calibration.threshold - calibration.headroom:.4f}, which can leave a group at many "
            f"times the target.{_price(calibration.refused_for_everyone, calibration.genuine)}"
        )
    if not calibration.genuine:
        print(
            "Nobody has two photos in the cohort, so it cannot show how many genuine pairs are "
            "refused. `lface evaluate --calibration` measures that on people who have several."
        )
    elif calibration.linking and calibration.linking.nameless:
        print("Photos were linked because they match well, so expect more refusals in use.")


def _price(refused: int, genuine: int) -> str:
    if not genuine:
        return ""
    return f" It refuses {refused:,} of {genuine:,} genuine pairs ({refused / genuine:.1%})."
