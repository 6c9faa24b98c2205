"""Decides which of a person's photos go into a gallery, and what to say of the rest."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.cluster import hierarchy

from lface_tf import migrations
from lface_tf.errors import LfaceError, some_of
from lface_tf.formats.images import is_one_photo
from lface_tf.gallery.index import Index, composed, joined, no_templates
from lface_tf.gallery.threshold import GalleryThresholds
from lface_tf.metrics.templates import Templates, unit
from lface_tf.models.model import LoadedModel
from lface_tf.progress import progress_bar

MAX_PHOTOS_OF_A_PERSON = 1000
_PHOTOS_AT_ONCE = 64
# Two templates with a higher cosine than this are of the same photo.
_SAME_PHOTO = 0.9999
_UNLIKE_OTHERS = "unlike the person's other photos"
_NOT_ONE_PERSON = (
    "the photos seem to show different people, and nobody is in most of them; give one photo, or "
    "say `force` if they do show one person"
)
_UNLIKE_ENROLLED = "unlike the photos that are enrolled under this name; `force` adds it anyway"


@dataclasses.dataclass(frozen=True)
class Enrolment:
    """What became of one person's photos. A photo is known by its place among those given.

    Attributes:
        added: how many templates are new. A photo that is already enrolled adds none.
        left_out: the reason for each unused photo. It has no good face, is unlike the person's
            other photos, or shows someone who is there under another name.
        warnings: those reasons in full, and any other person whom this one matches.
        matches: that other person, who may be the same one under another name.
    """

    name: str
    added: int
    left_out: dict[int, str]
    warnings: list[str]
    matches: str | None = None


@dataclasses.dataclass(frozen=True)
class Applicant:
    """A person who is about to be enrolled. A photo is known by its place among those given.

    Attributes:
        labels: what messages call each photo.
        faults: why a photo gave no template.
        templates: those of the other photos, in order.
    """

    name: str
    labels: list[str]
    faults: dict[int, str]
    templates: Templates


def judge(
    applicants: list[Applicant],
    enrolled: Index,
    thresholds: GalleryThresholds,
    force: bool,
    older_crops: bool = False,
) -> tuple[list[Enrolment], dict[str, Templates]]:
    """Returns a report for each applicant, and each one's templates that are to be added.

    `older_crops` says that the enrolled faces were cut by the face finder of format 1.
    """
    same_photo = migrations.SAME_PHOTO_IN_GALLERY_1 if older_crops else _SAME_PHOTO
    choices = [
        _keep_photos(one, enrolled.templates_of(one.name), thresholds, force, same_photo)
        for one in applicants
    ]
    added = {one.name: choice.templates for one, choice in zip(applicants, choices, strict=True)}
    doubles, reports = find_doubles(added, enrolled, thresholds.threshold), []
    for applicant, choice in zip(applicants, choices, strict=True):
        name, left_out = applicant.name, choice.left_out
        other, score = doubles.get(name, (None, -np.inf))
        is_new = name not in enrolled.places
        # A weaker match may be a relative, who would be taken for the other if left out.
        if is_new and score > thresholds.same_person and not force:
            why = f"it shows the same person as {other!r}; `force` adds it anyway, as for a twin"
            left_out = dict.fromkeys(range(len(applicant.labels)), why) | left_out
            added[name] = no_templates()
        count = len(added[name].offsets)
        notes = [f"{applicant.labels[at]} was left out: {why}." for at, why in left_out.items()]
        if is_new and not count:
            notes.append("they have no usable photo, and are not enrolled.")
        elif other:
            notes.append(f"they match {other!r}, and may already be enrolled under that name.")
        warnings = [f"{name!r}: {note}" for note in notes]
        reports.append(Enrolment(name, count, left_out, warnings, other))
    _check_someone_is_left(applicants, [report.left_out for report in reports])
    return reports, added


class _KeptPhotos(NamedTuple):
    templates: Templates
    left_out: dict[int, str]


def _keep_photos(
    applicant: Applicant,
    held: Templates,
    thresholds: GalleryThresholds,
    force: bool,
    same_photo: float,
) -> _KeptPhotos:
    """Keeps the photos that show this person, and that are not among those already `held`."""
    new, count = applicant.templates, len(held.offsets)
    copies = new.vectors @ new.vectors.T > _SAME_PHOTO
    repeats = np.tril(copies, -1).any(axis=1)
    if not len(repeats):
        return _KeptPhotos(new, applicant.faults)
    if count:
        repeats |= (new.vectors @ held.vectors.T > same_photo).any(axis=1)
        # We take the mean, since a stranger may be alike to any one template by accident.
        scores = new.against(held)
        fits = (scores.mean(axis=1) > thresholds.alike) | (
            scores.max(axis=1) > thresholds.threshold
        )
        why = _UNLIKE_ENROLLED
    else:
        majority = np.flatnonzero(~repeats)[_in_majority(new.take(~repeats), thresholds.alike)]
        fits = copies[:, majority].any(axis=1)
        why = _UNLIKE_OTHERS if fits.any() else _NOT_ONE_PERSON
    fits |= force

    places = [place for place in range(len(applicant.labels)) if place not in applicant.faults]
    unlike = {place: why for place, fit in zip(places, fits, strict=True) if not fit}
    return _KeptPhotos(new.take(fits & ~repeats), applicant.faults | unlike)


def _in_majority(photos: Templates, alike: float) -> np.ndarray:
    """Marks the photos of the person who is in more than half of them, if anyone is.

    The photos are clustered by their mean scores, so that one chance match joins no two people.
    """
    count = len(photos.offsets)
    if count == 1:
        return np.ones(1, bool)
    scores = photos.against(photos)[np.triu_indices(count, 1)].astype(float)
    tree = hierarchy.linkage(scores.max() - scores, "average")
    clusters = hierarchy.fcluster(tree, scores.max() - alike, "distance")
    return np.bincount(clusters)[clusters] > count / 2


def find_doubles(
    added: Mapping[str, Templates], enrolled: Index, threshold: float
) -> dict[str, tuple[str, float]]:
    """Maps each of `added` who matches another person, enrolled or added, to them and the score.

    This is the one step of enrolling whose cost grows with the number of pairs of people. So it
    scores each pair once, by a newcomer's mean template, and only the nearest pair photo by photo.
    """
    names = [name for name, templates in added.items() if len(templates.offsets)]
    if not names:
        return {}
    everyone = enrolled.extended(names, _means([added[name] for name in names]))
    matches = []
    for rows in everyone.blocks(np.arange(len(enrolled.owners), len(everyone.owners))):
        scores = everyone.scores(everyone.templates.take(rows), among=rows[-1] + 1)
        scores[:, rows[0] :][np.triu_indices(len(rows))] = -np.inf
        for owner, row in zip(everyone.owners[rows], scores, strict=True):
            name = everyone.names[owner]
            if name in enrolled.places:
                row[everyone.owners[: len(row)] == owner] = -np.inf
            nearest = row.argmax()
            if row[nearest] == -np.inf:
                continue
            other = everyone.names[everyone.owners[nearest]]
            theirs = (
                enrolled.templates_of(other) if nearest < len(enrolled.owners) else added[other]
            )
            if (score := added[name].against(theirs).max()) > threshold:
                matches += [(score, name, other), (score, other, name)]
    return {name: (other, float(score)) for score, name, other in sorted(matches) if name in added}


def _means(people: list[Templates]) -> Templates:
    counts = np.array([len(person.offsets) for person in people])
    sums = [np.add.reduceat(rows, np.cumsum(counts) - counts) for rows in joined(people)]
    return Templates(unit(sums[0]), sums[1] / counts)


# Embedding the photos


def embed_applicants(model: LoadedModel, people: Mapping[str, Any], align: str) -> list[Applicant]:
    listed = _photos_by_name(people)
    faults, templates = _embed(model, list(itertools.chain(*listed.values())), align)
    applicants, start = [], 0
    for name, photos in listed.items():
        rows = range(start, start + len(photos))
        labels = [
            repr(os.fspath(photo)) if isinstance(photo, str | os.PathLike) else f"photo {place}"
            for place, photo in enumerate(photos)
        ]
        own_faults = {row - start: faults[row] for row in rows if faults[row]}
        usable = np.array([row for row in rows if not faults[row]], int)
        applicants.append(Applicant(name, labels, own_faults, templates.take(usable)))
        start = rows.stop
    _check_someone_is_left(applicants, [applicant.faults for applicant in applicants])
    return applicants


def _photos_by_name(people: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Two Unicode forms of one name are one person, who gets the form that came first."""
    listed: dict[str, list[Any]] = {}
    first_forms: dict[str, str] = {}
    for given, photos in people.items():
        name = first_forms.setdefault(composed(checked_name(given)), given)
        so_far = listed.setdefault(name, [])
        so_far += [photos] if is_one_photo(photos) else photos
        if len(so_far) > MAX_PHOTOS_OF_A_PERSON:
            raise LfaceError(
                f"{name!r} has {len(so_far):,} photos, and {MAX_PHOTOS_OF_A_PERSON:,} is the limit."
            )
    return listed


def _embed(model: LoadedModel, photos: list[Any], align: str) -> tuple[list[str], Templates]:
    """Returns what is wrong with each photo, or "", and the photos' templates."""
    faults, parts = [], []
    with progress_bar("Enrolling", len(photos), "photos") as bar:
        for start in range(0, len(photos), _PHOTOS_AT_ONCE):
            faces = model.embed_photos(photos[start : start + _PHOTOS_AT_ONCE], align)
            faults += faces.reasons
            parts.append(faces.templates)
            bar.update(len(faces))
    return faults, joined(parts)


def _check_someone_is_left(applicants: list[Applicant], left_out: list[dict[int, str]]) -> None:
    outcomes = list(zip(applicants, left_out, strict=True))
    if all(
        len(reasons_by_place) == len(applicant.labels) for applicant, reasons_by_place in outcomes
    ):
        labels: dict[str, list[str]] = {}
        for applicant, reasons_by_place in outcomes:
            for place, why in reasons_by_place.items():
                labels.setdefault(why, []).append(applicant.labels[place])
        reasons = (f"{some_of(photos, 3)}: {why}" for why, photos in labels.items())
        listed = "; ".join(itertools.islice(reasons, 3))
        raise LfaceError(f"Nobody was enrolled. {listed or 'There is no photo'}.")


# Names


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise LfaceError(f"A name must be a string that is not empty; got {name!r}.")
    return name


def as_enrolled(applicants: list[Applicant], index: Index) -> list[Applicant]:
    """Gives each applicant the form of their name that the gallery already has, if it has one."""
    renamed = []
    for applicant in applicants:
        forms = index.spellings.get(composed(applicant.name), [applicant.name])
        name = applicant.name if applicant.name in forms else forms[0]
        renamed.append(dataclasses.replace(applicant, name=name))
    return renamed


def rows_of(people: Mapping[str, Templates]) -> tuple[list[str], Templates]:
    """Returns a name for each template, and all the templates together."""
    names = [name for name, templates in people.items() for _ in range(len(templates.offsets))]
    return names, joined(list(people.values()))
