"""`lface calibrate` and `lf.calibrate`: from a folder of photos to a calibration's file."""

import dataclasses
import logging
from pathlib import Path

from lface_tf.calibration.calibration import THRESHOLD_FOR, Calibration, check_unused
from lface_tf.calibration.fitting import check_images, people_for_no_margin
from lface_tf.calibration.methods import METHODS, WITH_FEATURES
from lface_tf.errors import LfaceError
from lface_tf.formats.folders import AmbiguousLayout, people_of
from lface_tf.metrics.rates import MIN_ERRORS
from lface_tf.models.embed import ImageSet, embed_subset, open_images
from lface_tf.models.settings import FaceOptions
from lface_tf.options import PathLike, command, option, writes

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CalibrateConfig(FaceOptions):
    """Fit a score calibration and a threshold on a cohort of faces, with no attributes."""

    output: PathLike = writes("The file to write.", required=True, kind="calibration")
    fmr: float = option(1e-3, "The FMR that the threshold is set for.", above=0, below=1)
    threshold_for: str = option(
        "lookalikes",
        "Whose FMR the threshold holds to the target. lookalikes is meant to hold every sizeable "
        "group. everyone refuses fewer genuine pairs, but leaves some groups far over the target.",
        choices=THRESHOLD_FOR,
    )
    overwrite: bool = option(
        False,
        "Replace a calibration that is already at `output`. A gallery that was made with the old "
        "one does not open without it.",
    )
    method: str = option(
        "auto",
        "; ".join(f"{name} {method.does}" for name, method in METHODS.items()) + ".",
        choices=METHODS,
        group="Method",
    )
    nameless: bool = option(
        False,
        "The folders are not people, as in a log with one for each day: find who is who from the "
        "faces. Photos that are in no folder are always taken so.",
        group="Method",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._exactly_one("model", "embeddings")
        if self.nameless and self.person_depth:
            raise LfaceError("`person_depth` has no effect with `nameless`.")
        uses_looks = self.method in ("auto", *WITH_FEATURES)
        if self.appearance_from and not uses_looks and self.threshold_for == "everyone":
            raise LfaceError(f"`appearance_from` has no effect with `method={self.method}`.")


@command(CalibrateConfig)
def calibrate(config: CalibrateConfig) -> Calibration:
    """Fits a calibration to a cohort and writes it. It takes `lface calibrate`'s flags.

    >>> calibration = lf.calibrate(model="run", images="photos", fmr=0.1, output="calibration.npz")
    >>> calibration.images, len(calibration.people)
    (96, 16)
    """
    if not config.overwrite:
        check_unused(Path(config.output))
    images = open_images(config, config.embeddings)
    # An ambiguous layout and too many photos are refused before anything is embedded.
    paths = images.subset(config.subset)
    people = _people(images, paths, config)
    check_images(len(paths))
    cohort = embed_subset(images, paths)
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
    """Each path's person, or "" if it has none. A folder that holds every photo is no person."""
    if config.nameless:
        return dict.fromkeys(paths, "")
    try:
        owners = people_of(images.paths, config.person_depth, images.origin)
    except AmbiguousLayout as error:
        raise AmbiguousLayout(f"{error} If no folder is a person, give `nameless`.") from None
    people = dict(zip(images.paths, owners, strict=True))
    is_one_folder = len({people[path] for path in paths}) == 1
    return dict.fromkeys(paths, "") if is_one_folder else people


def calibrate_command(config: CalibrateConfig) -> None:
    """Calibrates, and prints what was chosen and what the threshold costs."""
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
        f"{calibration.threshold:.4f}.{_refusals(calibration.refused, calibration.genuine)}"
    )
    if calibration.margin:
        print(
            f"That includes a margin of {calibration.margin:.4f} for the look-alikes that so few "
            f"people cannot show. About {people_for_no_margin(calibration.fmr):,} people would "
            "need none. A kind of face that the cohort hardly has, such as a toddler's, can still "
            "be over."
        )
    if for_lookalikes:
        print(
            f"With --threshold_for=everyone it would be "
            f"{calibration.threshold - calibration.headroom:.4f}, which can leave a group at many "
            f"times the target.{_refusals(calibration.refused_for_everyone, calibration.genuine)}"
        )
    if not calibration.genuine:
        print(
            "Nobody has two photos in the cohort, so it cannot show how many genuine pairs are "
            "refused. `lface evaluate --calibration` measures that on people who have several."
        )
    elif calibration.linking and calibration.linking.nameless:
        print("Photos were linked because they match well, so expect more refusals in use.")


def _refusals(refused: int, genuine: int) -> str:
    if not genuine:
        return ""
    return f" It refuses {refused:,} of {genuine:,} genuine pairs ({refused / genuine:.1%})."
