"""From a cohort to a formula and a threshold, settling first who is who."""

import dataclasses
import logging
from collections.abc import Callable

import numpy as np

from lface_tf.calibration.formula import CohortSample, Formula
from lface_tf.calibration.inputs import check_size
from lface_tf.calibration.linked_rates import MOST_PHOTOS, disagreement, everyones_fmr, kept_photos
from lface_tf.calibration.linking import find_crowds, link, merge_names, names_joined
from lface_tf.calibration.threshold import Measured, check_supports, held_out_templates, measure
from lface_tf.errors import LfaceError, some_of
from lface_tf.metrics.templates import Templates

# Where this share of the people have no name or a second one, the names do not say who is who.
_UNRELIABLE_NAMES = 0.05
_CHECKED_PHOTOS = 8000
_UNCLEAR = (
    "hardly any are clearly of one person. Either nobody came twice, and all is well, or the "
    "model is too weak to show who did"
)
Method = Callable[[CohortSample], Formula]
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Linking:
    """What was taken for one person, beyond what the cohort's names said. It holds no name.

    Attributes:
        nameless: how many photos had no name.
        before, after: how many people there were by the names, and after linking.
        repeat_visitors: how many of the latter were put together from several of the former.
        most_photos: those of the one of them who has most.
        distrust: why only the surest links were made, or "".
    """

    nameless: int
    before: int
    after: int
    repeat_visitors: int
    most_photos: int
    distrust: str = ""

    @classmethod
    def of(
        cls, before: np.ndarray, after: np.ndarray, nameless: int, distrust: str = ""
    ) -> "Linking":
        parts = np.bincount(after[np.unique(before, return_index=True)[1]])
        photos = np.bincount(after)[parts > 1]
        counts = parts.sum(), np.count_nonzero(parts), len(photos), photos.max(initial=0)
        before_count, after_count, repeated, most = map(int, counts)
        return cls(nameless, before_count, after_count, repeated, most, distrust)

    def __str__(self) -> str:
        named = self.before - self.nameless
        given = [f"{named:,} names"] * bool(named)
        given += [f"{self.nameless:,} nameless photos"] * bool(self.nameless)
        linked = f"Linked {' and '.join(given)} into {self.after:,} people"
        if not self.repeat_visitors:
            return f"{linked}: nobody seems to be there twice."
        return (
            f"{linked}: {self.repeat_visitors:,} of them were there more than once, with up to "
            f"{self.most_photos:,} photos."
        )


@dataclasses.dataclass(frozen=True)
class Fitted:
    """
    Attributes:
        cohort: the faces that were used, with their people as they were settled.
        templates: theirs, each from the formula fitted to other people.
        measured: everyone's threshold.
    """

    cohort: CohortSample
    formula: Formula
    templates: Templates
    measured: Measured
    linking: Linking | None = None


def fit_cohort(
    method: Method, cohort: CohortSample, names: np.ndarray, fmr: float, strictly: bool = False
) -> Fitted:
    """`names` are those of the first of `cohort.people`. Each further one is a nameless photo.

    `strictly` makes only the surest links, for a threshold that rests on the closest strangers.
    """
    count = int(cohort.people.max()) + 1
    nameless = count - len(names)
    merged = merge_names(cohort.embeddings, cohort.people) if len(names) else cohort.people
    repeats = count - len(np.unique(merged))
    named = cohort.people < len(names)
    if repeats and (sets := names_joined(names, cohort.people[named], merged[named])):
        _log.warning(
            "These names seem to be of one person each, and are merged: %s.",
            some_of([" = ".join(map(repr, own[:4])) + " = ..." * (len(own) > 4) for own in sets]),
        )
    if nameless + repeats > _UNRELIABLE_NAMES * count:
        return _fit_log(method, cohort, nameless, fmr, strictly)
    linking = Linking.of(cohort.people, merged, nameless) if nameless or repeats else None
    return _fit(method, _renamed(cohort, merged), fmr, linking)


def _fit_log(
    method: Method, cohort: CohortSample, nameless: int, fmr: float, strictly: bool
) -> Fitted:
    links = link(cohort.embeddings, cohort.people)
    rows = kept_photos(links.usual)
    linked = links.strict if strictly else links.usual
    crowd = cohort.people[find_crowds(cohort.embeddings, linked)]
    if len(np.unique(crowd)) > MOST_PHOTOS:
        raise LfaceError(
            f"{len(crowd):,} photos pass for one visitor, but seem to be of several people whom "
            "the model cannot tell apart. A threshold set without their names would not protect "
            "them. Give each person a folder."
        )
    linking = Linking.of(cohort.people, linked, nameless)
    fitted = _fit(method, _renamed(cohort, linked).take(rows), fmr, linking)

    checked = np.random.default_rng(0).permutation(len(rows))[:_CHECKED_PHOTOS]
    templates, threshold = fitted.templates.take(checked), fitted.measured.threshold
    strict, loose = (
        everyones_fmr(templates, people[rows[checked]], threshold).value
        for people in (links.strict, links.loose)
    )
    reason = disagreement(strict, loose) if links.are_clear else _UNCLEAR
    if not reason:
        return fitted
    _log.warning(
        "The links between photos cannot be trusted: %s. Only the surest are made, so the "
        "threshold errs on the strict side, and may refuse many more genuine pairs than it need. "
        "A folder for each person would settle it.",
        reason,
    )
    linking = Linking.of(cohort.people, links.strict, nameless, reason)
    return _fit(method, _renamed(cohort, links.strict).take(rows), fmr, linking)


def _renamed(cohort: CohortSample, people: np.ndarray) -> CohortSample:
    """Each of `people` takes the lowest of their numbers in `cohort`, so that no other changes."""
    lowest = np.full(people.max() + 1, cohort.people.max())
    np.minimum.at(lowest, people, cohort.people)
    return dataclasses.replace(cohort, people=lowest[people])


def _fit(
    method: Method,
    cohort: CohortSample,
    fmr: float,
    linking: Linking | None,
) -> Fitted:
    try:
        check_size(len(np.unique(cohort.people)), len(cohort))
        check_supports(cohort.people, fmr)
    except LfaceError as error:
        raise LfaceError(f"{linking or ''} {error}".strip()) from None
    formula = method(cohort)
    templates = held_out_templates(formula, cohort)
    return Fitted(cohort, formula, templates, measure(templates, cohort.people, fmr), linking)
