"""Decides which of a person's photos go into a gallery, and what to say of the rest."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from lface_tf.errors import LfaceError
from lface_tf.faces.photo import is_one_photo
from lface_tf.gallery.index import Index
from lface_tf.gallery.results import Enrolment
from lface_tf.gallery.threshold import Limits
from lface_tf.metrics.templates import Templates
from lface_tf.progress import progress_bar
from lface_tf.recognition.model import LoadedModel
from lface_tf.recognition.results import EmbeddedPhotos

MAX_PHOTOS_OF_A_PERSON = 1000
_SAME_PHOTO = 0.9999


@dataclasses.dataclass(frozen=True)
class Applicant:
    """`labels` name the photos in messages."""

    name: str
    labels: list[str]
    faces: EmbeddedPhotos


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise LfaceError(f"A name must be a string that is not empty; got {name!r}.")
    return name


def embed_applicants(model: LoadedModel, people: Mapping[str, Any], align: str) -> list[Applicant]:
    listed = {
        checked_name(n): [own] if is_one_photo(own) else list(own) for n, own in people.items()
    }
    for name, photos in listed.items():
        if len(photos) > MAX_PHOTOS_OF_A_PERSON:
            raise LfaceError(
                f"{name!r} has {len(photos):,} photos, and {MAX_PHOTOS_OF_A_PERSON:,} is the limit."
            )
    applicants = []
    with progress_bar("Enrolling", len(listed), "people") as bar:
        for name, photos in listed.items():
            labels = [
                repr(os.fspath(photo)) if isinstance(photo, str | os.PathLike) else f"photo {place}"
                for place, photo in enumerate(photos)
            ]
            applicants.append(Applicant(name, labels, model.embed_photos(photos, align)))
            bar.update()
    if not any(applicant.faces.ok.any() for applicant in applicants):
        failures = (zip(one.labels, one.faces.reasons, strict=True) for one in applicants)
        reasons = [f"{label}: {reason}" for pairs in failures for label, reason in pairs][:3]
        raise LfaceError(f"Nobody was enrolled. {'; '.join(reasons) or 'There is no photo'}.")
    return applicants


def with_applicants(index: Index, applicants: list[Applicant]) -> Index:
    usable = [applicant.faces.templates.take(applicant.faces.ok) for applicant in applicants]
    names = [one.name for one, own in zip(applicants, usable, strict=True) for _ in own.offsets]
    everyone = index.copy()
    everyone.extend(names, Templates(*map(np.concatenate, zip(*usable, strict=True))))
    return everyone


def judge(
    applicant: Applicant, enrolled: Index, everyone: Index, limits: Limits
) -> tuple[Enrolment, Templates]:
    """The report, and the templates to add. `everyone` is `enrolled` with all the applicants."""
    name, faces, notes = applicant.name, applicant.faces, []
    left_out = {place: reason for place, reason in enumerate(faces.reasons) if reason}
    own, held = everyone.templates.take(everyone.rows_of(name)), len(enrolled.rows_of(name))
    repeats = np.tril(own.vectors @ own.vectors.T > _SAME_PHOTO, -1).any(axis=1)
    alike = (own.against(own) > limits.alike) & ~np.eye(len(repeats), dtype=bool) & ~repeats
    lonely, kept = ~alike.any(axis=1) & ~repeats, []
    for row, place in enumerate(np.flatnonzero(faces.ok).tolist(), held):
        if lonely[row] and alike[~repeats].any():
            left_out[place] = "unlike the person's other photos"
        elif not repeats[row]:
            kept.append(place)
    if kept and (~repeats).sum() > 1 and not alike[~repeats].any():
        notes.append("no two of their photos are alike. All were kept: check whom they show.")
    notes += [f"{applicant.labels[place]} was left out: {why}." for place, why in left_out.items()]
    if not len(repeats):
        notes.append("they have no usable photo, and are not enrolled.")
    added, other = faces.templates.take(np.array(kept, int)), None
    if kept:
        scores = everyone.scores(added).max(axis=0)
        scores[everyone.rows_of(name)] = -np.inf
        if scores.max() > limits.threshold:
            other = everyone.names[everyone.owners[scores.argmax()]]
            notes.append(f"they match {other!r}, and may already be enrolled under that name.")
    warnings = [f"{name!r}: {note}" for note in notes]
    return Enrolment(name, len(kept), left_out, warnings, other), added
