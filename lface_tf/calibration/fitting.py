"""Fits a calibration to a cohort: it finds who is who, fits the formula, and sets the threshold.

A cohort's names may be missing, repeated, or not those of people at all. Each mistake would count
genuine pairs as impostors or the reverse, so the faces themselves are consulted first.
"""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lface_tf.calibration.formulas import (
    FOLDS,
    MAX_FEATURES,
    MOST_FACES,
    NUMPY,
    CohortSample,
    Formula,
    discriminants,
    looks_of,
)
from lface_tf.calibration.linking import (
    PHOTOS_PER_VISITOR,
    LinkSummary,
    disagreement,
    find_merged_people,
    in_mixed_folders,
    kept_photos,
    link,
    merge_names,
    names_joined,
)
from lface_tf.calibration.methods import FEWEST_PEOPLE, RELIABLE_EMBEDDINGS, Fit, measure_stability
from lface_tf.errors import LfaceError, some_of
from lface_tf.metrics.lookalikes import Population, draw, impostor_pairs
from lface_tf.metrics.pairs import AllPairs
from lface_tf.metrics.rates import allowed_errors, count_errors
from lface_tf.metrics.templates import Templates, unit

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
    linking: LinkSummary | None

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


def check_images(images: int) -> None:
    """Refuses a cohort whose size is wrong, whoever its people turn out to be."""
    if not MIN_PEOPLE <= images <= MAX_IMAGES:
        raise LfaceError(f"{_LIMITS}; this has {images:,} images.")


def name_cohort(
    embeddings: np.ndarray, people: Sequence[Any], features: np.ndarray | None
) -> tuple[CohortSample, np.ndarray]:
    """Numbers the people, and drops any name whose photos are not of one person.

    It returns the faces and the sorted names. A number past the names is a photo that has none.
    """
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
    return faces, names


def fit_cohort(
    fit: Fit, faces: CohortSample, names: np.ndarray, fmr: float, strictly: bool
) -> FittedCohort:
    """Merges the names of one person, links nameless photos, and fits the formula.

    `strictly` makes only the surest links, for a threshold that rests on the closest strangers.
    """
    count = int(faces.people.max()) + 1
    nameless = count - len(names)
    merged = merge_names(faces.embeddings, faces.people) if len(names) else faces.people
    repeats = count - len(np.unique(merged))
    named = faces.people < len(names)
    if repeats and (sets := names_joined(names, faces.people[named], merged[named])):
        _log.warning(
            "These names seem to be of one person each, and are merged: %s.",
            some_of(
                [" = ".join(map(repr, same[:4])) + " = ..." * (len(same) > 4) for same in sets]
            ),
        )
    if nameless + repeats > _UNRELIABLE_NAMES * count:
        return _fit_log(fit, faces, nameless, fmr, strictly)
    linking = LinkSummary.of(faces.people, merged, nameless) if nameless or repeats else None
    return _fit(fit, _with_people(faces, merged), fmr, linking)


def _fit_log(
    fit: Fit, faces: CohortSample, nameless: int, fmr: float, strictly: bool
) -> FittedCohort:
    """Links the photos into people. If those links cannot be trusted, it makes only the surest."""
    links = link(faces.embeddings, faces.people)
    rows = kept_photos(links.usual)
    linked = links.strict if strictly else links.usual
    crowd = faces.people[find_merged_people(faces.embeddings, linked)]
    if len(np.unique(crowd)) > PHOTOS_PER_VISITOR:
        raise LfaceError(
            f"{len(crowd):,} photos pass for one visitor, but seem to be of several people whom "
            "the model cannot tell apart. A threshold set without their names would not protect "
            "them. Give each person a folder."
        )
    linking = LinkSummary.of(faces.people, linked, nameless)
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
    linking = LinkSummary.of(faces.people, links.strict, nameless, reason)
    return _fit(fit, _with_people(faces, links.strict).take(rows), fmr, linking)


def _fit(fit: Fit, faces: CohortSample, fmr: float, linking: LinkSummary | None) -> FittedCohort:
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


# Held-out templates
#
# Both thresholds are measured on these. Two similar faces that were both in the formula's cohort
# would lower each other's score, and the threshold would come out too low for new faces.


def held_out_templates(formula: Formula, cohort: CohortSample) -> Templates:
    """Makes each fold's templates with the formula as it is fitted to the other folds."""
    vectors, offsets = np.empty(cohort.embeddings.shape), np.empty(len(cohort))
    folds = _folds(cohort.people)
    for fold in np.unique(folds):
        rows = folds == fold
        held, refitted = cohort.take(rows), formula.refit(cohort.take(~rows))
        vectors[rows], offsets[rows] = refitted.templates(held.embeddings, held.features)
    return Templates(vectors, offsets)


def _folds(people: np.ndarray) -> np.ndarray:
    """A person's fold follows from their own number, so merging two names moves nobody else."""
    return np.random.default_rng(0).permutation(people.max() + 1)[people] % FOLDS


# The threshold for everyone

# This many of the highest scores are kept exactly. The lower ones are estimated from a sample.
_EXACT_SCORES, _SAMPLED_SCORES = 20_000, 200_000
_CURVE_POINTS = 200
# These count the pairs of people, rather than of photos, that the target FMR allows to match. All
# the pairs must reach the first for any threshold. Those within the folds must reach the second for
# a threshold that has no safety margin.
_FEWEST_MATCHES, _ENOUGH_MATCHES = 0.15, 0.5


@dataclasses.dataclass(frozen=True)
class EveryonesThreshold:
    """The threshold that gives the target FMR over all impostor pairs.

    Attributes:
        false_matches: how many of the `impostors` pairs score above it.
        curve: rising thresholds in its first row, and the FMR at each in its second.
    """

    threshold: float
    false_matches: int
    impostors: int
    curve: np.ndarray

    def threshold_at(self, fmr: float) -> float:
        return float(np.interp(fmr, *self.curve[::-1, ::-1]))

    def raised_to(self, threshold: float) -> EveryonesThreshold:
        """Moves the whole curve up, so that any other FMR keeps the same margin."""
        rise = max(threshold - self.threshold, 0)
        curve = self.curve + np.array([[rise], [0]])
        return dataclasses.replace(self, threshold=self.threshold + rise, curve=curve)


def check_supports(people: np.ndarray, fmr: float) -> None:
    """Refuses a cohort that is too small to set a threshold for `fmr`."""
    count, folds = len(np.unique(people)), _folds(people)
    impostors = sum(int(impostor_pairs(np.bincount(people[folds == f]))) for f in range(FOLDS))
    if _allowed(fmr, impostors) < 1:
        problem = f"gives {impostors:,} impostor pairs to set the threshold on,"
    elif fmr * math.comb(count, 2) < _FEWEST_MATCHES:
        problem = f"has {count} people. However many photos each has, they are"
    else:
        return
    # With this many, the target allows one pair of people within the folds to match.
    least = 10 * math.ceil(math.sqrt(2 * FOLDS / fmr) / 10)
    raise LfaceError(
        f"The cohort {problem} too few for an FMR of {fmr:g}. Add people, or raise `fmr`: "
        f"about {least:,} people is the least that measures it."
    )


def threshold_for_everyone(
    templates: Templates, people: np.ndarray, fmr: float
) -> EveryonesThreshold:
    """Sets it on the pairs within each fold of `held_out_templates`."""
    folds, count = _folds(people), people.max() + 1
    parts = [folds == fold for fold in np.unique(folds)]
    found = _measure([AllPairs(templates.take(rows), people[rows], count) for rows in parts], fmr)
    matches = fmr * sum(math.comb(len(np.unique(people[rows])), 2) for rows in parts)
    if matches >= _ENOUGH_MATCHES:
        return found
    # More photos of the same few people add pairs, but no more of the look-alikes who match.
    _log.warning(
        "%d people are too few to measure an FMR of %g, so the threshold is set with a wide "
        "margin. More people would let it refuse fewer genuine pairs.",
        len(np.unique(people)),
        fmr,
    )
    cautious = _measure([AllPairs(templates, people, count)], fmr * matches)
    return found.raised_to(cautious.threshold)


def _measure(parts: Sequence[AllPairs], fmr: float) -> EveryonesThreshold:
    impostors = sum(part.num_impostors for part in parts)
    allowed = _allowed(fmr, impostors)
    kept = min(max(allowed + 1, _EXACT_SCORES), impostors)
    highest, sample = np.empty(0, "f4"), []
    for block in (block for part in parts for block in part.impostors()):
        scores = block.scores[~np.isnan(block.scores)]
        sample.append(scores[:: 1 + impostors // _SAMPLED_SCORES].copy())
        highest = np.append(highest, scores)
        if len(highest) > kept:
            highest = np.partition(highest, -kept)[-kept:]
    highest = np.sort(highest)[::-1]

    # Each point of the curve is the score that this many impostor pairs are above.
    above = np.unique(np.geomspace(1, impostors, _CURVE_POINTS).round().astype(int)) - 1
    above = np.union1d(above, [allowed])
    lower = np.quantile(np.concatenate(sample), 1 - above[above >= kept] / impostors)
    thresholds = np.minimum.accumulate(np.append(highest[above[above < kept]], lower))
    curve = np.stack([thresholds, above / impostors])[:, ::-1]
    return EveryonesThreshold(float(highest[allowed]), allowed, impostors, curve)


def _allowed(fmr: float, impostors: int) -> int:
    return min(allowed_errors(fmr, impostors), impostors - 1)


# The threshold for look-alikes
#
# A neighbourhood is the few percent of the cohort that look most like one face. Any sizeable group
# fills some neighbourhoods, so a threshold that holds nearly all of them holds the group too. A
# group of under about 4% of the cohort fills too few, and can be missed.

# The threshold also holds everyone's FMR to the target divided by the first. Where look-alikes
# cannot be found, it holds everyone to the target divided by the second instead.
_STRICTER, STRICTER_WITHOUT_LOOKS = 10, 30
# A neighbourhood's share of the faces, and the percentile of the neighbourhoods that is held.
# Without offsets a small group stands further out, so a neighbourhood that misses it costs more.
_WITH_OFFSETS, _WITHOUT_OFFSETS = (0.05, 96), (0.03, 98)
# This is more than an audit draws, so that the threshold hardly depends on the draw.
_NEIGHBOURHOODS = 800
# The margin of a cohort that has a quarter of the people needed, in standard deviations of the
# impostors' scores. We chose it on the cohort half of the LFW audit, with four models.
_MARGIN = 0.45


def threshold_for_lookalikes(
    templates: Templates, cohort: CohortSample, fmr: float, everyone: EveryonesThreshold
) -> float:
    """The threshold that holds nearly all neighbourhoods to `fmr`. `templates` are held out."""
    looks, rows = find_looks(cohort), cohort.sample_rows(2 * MOST_FACES)
    population = Population(templates.take(rows), cohort.people[rows])
    if looks.vectors is None:
        _log.warning(
            "Look-alikes cannot be found: %s. So the threshold holds everyone to 1/%d of the "
            "target instead. To aim at them, give `model` and `images`, or `lface embed`'s file.",
            looks.reason,
            STRICTER_WITHOUT_LOOKS,
        )
        # The pairs within the folds, which `everyone` rests on, can be too few for so low a rate.
        rate = fmr / STRICTER_WITHOUT_LOOKS
        all_pairs = population.tail(np.ones(len(rows), bool), np.inf, rate)
        return max(everyone.threshold_at(rate), all_pairs.threshold(rate))

    share, percentile = _WITH_OFFSETS if templates.offsets.any() else _WITHOUT_OFFSETS
    neighbourhoods = draw(looks.vectors[rows], np.random.default_rng(0), share, _NEIGHBOURHOODS)
    needed = [population.tail(members, np.inf, fmr).threshold(fmr) for members in neighbourhoods]
    floor = everyone.threshold_at(fmr / _STRICTER)
    if np.isnan(needed).all():
        return floor
    return max(float(np.nanpercentile(needed, percentile)), floor)


def small_cohort_margin(templates: Templates, cohort: CohortSample, fmr: float) -> float:
    """What the threshold for look-alikes gains, for the close strangers that few people lack."""
    deviations = margin_in_deviations(cohort.sample(2 * MOST_FACES).num_people, fmr)
    if not deviations:
        return 0.0
    rows = cohort.sample_rows(2000)
    faces, people = templates.take(rows), cohort.people[rows]
    return float(deviations * faces.against(faces)[people[:, None] < people].std(dtype=np.float64))


def margin_in_deviations(people: int, fmr: float) -> float:
    """The margin shrinks as a standard error does, and is 0 from `people_for_no_margin` on."""
    return _MARGIN * max(math.sqrt(people_for_no_margin(fmr) / people) - 1, 0.0)


def people_for_no_margin(fmr: float) -> int:
    """With this many, `fmr` lets about one pair of people match in a neighbourhood of 5%."""
    return round(math.sqrt(1000 / fmr))


class Looks(NamedTuple):
    """A unit vector for each face's broad appearance, or None with the reason why there is none."""

    vectors: np.ndarray | None
    reason: str = ""


def find_looks(faces: CohortSample) -> Looks:
    """Takes the looks from the features, or else from embeddings that show broad appearance."""
    people = faces.num_people
    if people < 2:
        return Looks(None, "there are fewer than two people")
    if faces.features is not None and faces.features.shape[1] <= MAX_FEATURES:
        return Looks(looks_of(NUMPY, faces.features, *discriminants(faces)))
    missing = "there are no features"
    if faces.features is not None:
        missing = f"there are more than {MAX_FEATURES:,} features an image"
    if people < FEWEST_PEOPLE:
        return Looks(None, f"{missing}, and {people} people are too few to do without them")
    reliability = measure_stability(faces, by_features=False).reliability
    if reliability < RELIABLE_EMBEDDINGS:
        shown = f"a reliability of {reliability:.2f}, where {RELIABLE_EMBEDDINGS} is needed"
        return Looks(None, f"{missing}, and the embeddings do not show broad appearance ({shown})")
    return Looks(unit(faces.embeddings - faces.embeddings.mean(axis=0)))
