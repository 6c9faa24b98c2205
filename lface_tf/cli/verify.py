"""`lface verify`."""

from lface_tf.config.verify import VerifyConfig
from lface_tf.errors import LfaceError
from lface_tf.recognition.loading import load_model

SETTINGS = VerifyConfig
TAKES = "PHOTO PHOTO"


def run(config: VerifyConfig, *photos: str) -> None:
    if len(photos) != 2:
        raise LfaceError(f"Give two photos to compare; got {len(photos)}.")
    model = load_model(config.model).with_settings(**config.decisions())
    found, fmr = model.verify(photos[0], photos[1], config.align), model.info.fmr
    for photo, reason in zip(photos, found.reasons, strict=True):
        if reason:
            raise LfaceError(f"{photo}: {reason}.")
    print(f"score:     {found.score:.4f}" + " (calibrated)" * bool(model.calibration))
    if found.threshold is None:
        print("threshold: none; pass --calibration or --threshold\ndecision:  none")
        return
    for_lookalikes = model.calibration and model.calibration.threshold_for == "lookalikes"
    among = " among look-alikes" if for_lookalikes else ""
    purpose = f" (set for an FMR of {fmr:g}{among})" if fmr else ""
    print(f"threshold: {found.threshold:.4f}{purpose}")
    print(f"decision:  {'same person' if found.match else 'different people'}")
