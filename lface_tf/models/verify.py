"""`lface verify`: says whether two photos show one person."""

import dataclasses

from lface_tf.errors import LfaceError
from lface_tf.formats.images import OK, TOO_LARGE, UNREADABLE
from lface_tf.models.model import load_model
from lface_tf.models.settings import ALIGN, ALIGNS, FACES, DecisionOptions
from lface_tf.options import option
from lface_tf.text import printable

# The exit statuses of `lface verify`.
SAME_PERSON, DIFFERENT_PEOPLE, NO_DECISION = 0, 3, 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class VerifyConfig(DecisionOptions):
    """Say whether two photos show one person: status 0 if so, 3 if not, 4 for no decision."""

    align: str = option("auto", ALIGN, choices=ALIGNS, group=FACES)


def verify_command(config: VerifyConfig, *photos: str) -> int:
    """`lface verify`. It prints the decision, and returns it as an exit status."""
    if len(photos) != 2:
        raise LfaceError(f"Give two photos to compare; got {len(photos)}.")
    model = load_model(config.model).with_settings(**config.decisions())
    found, fmr = model.verify(photos[0], photos[1], config.align), model.info.fmr
    outcomes = zip(photos, (found.status_a, found.status_b), found.reasons, strict=True)
    faults = [(status, f"{photo}: {reason}") for photo, status, reason in outcomes if status != OK]
    for status, fault in faults:
        if status in (UNREADABLE, TOO_LARGE):
            raise LfaceError(f"{fault}.")
    if faults:
        print(printable(f"decision:  none ({'; '.join(fault for _, fault in faults)})"))
        return NO_DECISION
    print(f"score:     {found.score:.4f}" + " (calibrated)" * bool(model.calibration))
    if found.threshold is None:
        print("threshold: none; pass --calibration or --threshold\ndecision:  none")
        return NO_DECISION
    for_lookalikes = model.calibration and model.calibration.threshold_for == "lookalikes"
    among = " among look-alikes" if for_lookalikes else ""
    purpose = f" (set for an FMR of {fmr:g}{among})" if fmr else ""
    print(f"threshold: {found.threshold:.4f}{purpose}")
    print(f"decision:  {'same person' if found.match else 'different people'}")
    return SAME_PERSON if found.match else DIFFERENT_PEOPLE
