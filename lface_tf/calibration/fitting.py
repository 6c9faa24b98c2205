"""Fits a calibration to a cohort: it finds who is who, fits the formula, and sets the threshold.

A cohort's names may be missing, repeated, or not those of people at all. Each mistake would count
genuine pairs as impostors or the reverse, so the faces themselves are consulted first.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lface_tf.calibration.formulas import CohortSample, Formula
from lface_tf.calibration.linking import (
    MOST_PHOTOS,
    Linking,
    disagreement,
    find_crowds,
    in_mixed_folders,
    kept_photos,
    link,
    merge_names,
    names_joined,
)
from lface_tf.calibration.methods import Fit
from lface_tf.calibration.templates import Templates, unit
from lface_tf.calibration.threshold import (
    EveryonesThreshold,
    check_supports,
    held_out_templates,
    small_cohort_margin,
    threshold_for_everyone,
    threshold_for_lookalikes,
)
from lface_tf.errors import LfaceError, some_of
from lface_tf.metrics.pairs import AllPairs
from lface_tf.metrics.rates import count_errors

MIN_PEOPLE, MAX_IMAGES = 10, 50_000
_LIMITS = f"A cohort needs at least {MIN_PEOPLE} people and at most {MAX_IMAGES:,} images"
# If over this share of the people have no name or a second one, we treat the cohort as a log.
_UNRELIABLE_NAMES = 0.05
# The links of a log are checked on this many of its photos.
_CHECKED_PHOTOS = 8000
_NO_CLEAR_LINKS = (
    "hardly any are clearly of one person. Either nobody came twice, and all is well, or the "
    "model is too weak to show who did"
)
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class FittedCohort:
    """A formula, with what is needed to set its thresholds.

    Attributes:
        cohort: the faces that were used. A person who has a name keeps its place as their number.
        templates: the held-out templates of those faces.
        linking: what was taken for one person beyond what the names said, if anything was.
    """

    cohort: CohortSample
    formula: Formula
    templates: Templates
    everyone: EveryonesThreshold
    linking: Linking | None

    def lookalikes_threshold(self, fmr: float) -> tuple[float, float]:
        """Returns the threshold for look-alikes, and the margin that it includes."""
        margin = small_cohort_margin(self.templates, self.cohort, fmr)
        threshold = threshold_for_lookalikes(self.templates, self.cohort, fmr, self.everyone)
        return threshold + margin, margin

    def genuine_scores(self) -> np.ndarray:
        """At most ten photos of a person count, so that no frequent visitor outweighs the rest."""
        rows = self.cohort.sample_rows(MAX_IMAGES, per_person=10)
        people = self.cohort.people[rows]
        return AllPairs(self.templates.take(rows), people, people.max() + 1).genuine.scores


class NamedCohort(NamedTuple):
    """A cohort's faces and its sorted names. A number past the names is a photo that has none."""

    faces: CohortSample
    names: np.ndarray


def check_images(images: int) -> None:
    """Refuses a cohort whose size is wrong, whoever its people turn out to be."""
    if not MIN_PEOPLE <= images <= MAX_IMAGES:
        raise LfaceError(f"{_LIMITS}; this has {images:,} images.")


def name_cohort(
    embeddings: np.ndarray, people: Sequence[Any], features: np.ndarray | None
) -> NamedCohort:
    """Numbers the people, and drops any name whose photos are not of one person."""
    names, ids = _numbered(people)
    if (mixed := in_mixed_folders(embeddings, ids)).any():
        dropped = names[np.isin(range(len(names)), ids[mixed])]
        _log.warning(
            "The photos under these names are not of one person, so who is who among them is "
            "found from the faces: %s.",
            some_of([repr(str(name)) for name in dropped]),
        )
        kept = ["" if is_mixed else name for name, is_mixed in zip(people, mixed, strict=True)]
        names, ids = _numbered(kept)
    faces = CohortSample(unit(embeddings), ids, features)
    _check_people(faces)
    return NamedCohort(faces, names)


def fit_cohort(fit: Fit, cohort: NamedCohort, fmr: float, strictly: bool) -> FittedCohort:
    """Merges the names of one person, links nameless photos, and fits the formula.

    `strictly` makes only the surest links, for a threshold that rests on the closest strangers.
    """
    faces, names = cohort
    count = int(faces.people.max()) + 1
    nameless = count - len(names)
    merged = merge_names(faces.embeddings, faces.people) if len(names) else faces.people
    repeats = count - len(np.unique(merged))
    named = faces.people < len(names)
    if repeats and (sets := names_joined(names, faces.people[named], merged[named])):
        _log.warning(
            "These names seem to be of one person each, and are merged: %s.",
            some_of([" = ".join(map(repr, own[:4])) + " = ..." * (len(own) > 4) for own in sets]),
        )
    if nameless + repeats > _UNRELIABLE_NAMES * count:
        return _fit_log(fit, faces, nameless, fmr, strictly)
    linking = Linking.of(faces.people, merged, nameless) if nameless or repeats else None
    return _fit(fit, _with_people(faces, merged), fmr, linking)


def _fit_log(
    fit: Fit, faces: CohortSample, nameless: int, fmr: float, strictly: bool
) -> FittedCohort:
    """Links the photos into people. If those links cannot be trusted, it makes only the surest."""
    links = link(faces.embeddings, faces.people)
    rows = kept_photos(links.usual)
    linked = links.strict if strictly else links.usual
    crowd = faces.people[find_crowds(faces.embeddings, linked)]
    if len(np.unique(crowd)) > MOST_PHOTOS:
        raise LfaceError(
            f"{len(crowd):,} photos pass for one visitor, but seem to be of several people whom "
            "the model cannot tell apart. A threshold set without their names would not protect "
            "them. Give each person a folder."
        )
    linking = Linking.of(faces.people, linked, nameless)
    fitted = _fit(fit, _with_people(faces, linked).take(rows), fmr, linking)

    checked = np.random.default_rng(0).permutation(len(rows))[:_CHECKED_PHOTOS]
    templates, threshold = fitted.templates.take(checked), fitted.everyone.threshold
    strict_fmr, loose_fmr = (
        _fmr(templates, people[rows[checked]], threshold) for people in (links.strict, links.loose)
    )
    reason = disagreement(strict_fmr, loose_fmr) if links.are_clear else _NO_CLEAR_LINKS
    if not reason:
        return fitted
    _log.warning(
        "The links between photos cannot be trusted: %s. Only the surest are made, so the "
        "threshold errs on the strict side, and may refuse many more genuine pairs than it need. "
        "A folder for each person would settle it.",
        reason,
    )
    linking = Linking.of(faces.people, links.strict, nameless, reason)
    return _fit(fit, _with_people(faces, links.strict).take(rows), fmr, linking)


def _fit(fit: Fit, faces: CohortSample, fmr: float, linking: Linking | None) -> FittedCohort:
    try:
        _check_people(faces)
        check_supports(faces.people, fmr)
    except LfaceError as error:
        raise LfaceError(f"{linking or ''} {error}".strip()) from None
    formula = fit(faces)
    templates = held_out_templates(formula, faces)
    everyone = threshold_for_everyone(templates, faces.people, fmr)
    return FittedCohort(faces, formula, templates, everyone, linking)


def _numbered(people: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sorted names, and each image's place among them.

    An image whose name is "" has none, and gets a number of its own after those of the names.
    """
    for row, label in enumerate(people):
        if not isinstance(label, str | int | float | np.number) or label != label:
            raise LfaceError(f"people: row {row} must be a name or a number; got {label!r:.80}.")
    named, ids = np.array([label != "" for label in people], bool), np.empty(len(people), int)
    names, ids[named] = np.unique(np.array(people)[named], return_inverse=True)
    ids[~named] = len(names) + np.arange(np.count_nonzero(~named))
    return names, ids


def _with_people(faces: CohortSample, people: np.ndarray) -> CohortSample:
    """Each of `people` takes the lowest number that they had in `faces`, so no other changes."""
    lowest = np.full(people.max() + 1, faces.people.max())
    np.minimum.at(lowest, people, faces.people)
    return dataclasses.replace(faces, people=lowest[people])


def _check_people(faces: CohortSample) -> None:
    if (people := faces.num_people) < MIN_PEOPLE:
        raise LfaceError(f"{_LIMITS}; this has {people:,} people and {len(faces):,} images.")


def _fmr(templates: Templates, people: np.ndarray, threshold: float) -> float:
    errors = count_errors(AllPairs(templates, people, people.max() + 1), [threshold])
    return float(errors["fmr"].rates[0])
