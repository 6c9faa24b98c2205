"""`lf.Gallery`."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Self

import numpy as np

from lface_tf.calibration import Calibration
from lface_tf.errors import LfaceError, some_of
from lface_tf.faces.photo import Photo
from lface_tf.formats.images import BadImage
from lface_tf.formats.status import OK, SEVERAL_FACES
from lface_tf.gallery import store
from lface_tf.gallery.enrolling import as_enrolled, checked_name, embed_applicants, judge, rows_of
from lface_tf.gallery.evidence import Evidence
from lface_tf.gallery.index import Index, composed
from lface_tf.gallery.results import Enrolment, Identification
from lface_tf.gallery.store import Contents, Header
from lface_tf.gallery.threshold import Limits, find_limits
from lface_tf.metrics.templates import Templates
from lface_tf.recognition.loading import load_model
from lface_tf.recognition.model import LoadedModel

_log = logging.getLogger(__name__)
# Photos are judged by the limits of an earlier enrolment until the gallery has grown this much.
_GROWTH = 1.1


class Gallery:
    """Enrolled people's templates, in one SQLite file that holds no photos.

    The file is bound to the model, its calibration and the alignment. Several programs and threads
    may use it at once, and each call sees what the file holds then.

    >>> with lf.Gallery("desk.db", lf.load_model("run")) as gallery:
    ...     gallery.enroll("p000", ["photos/p000/p000_0001.jpg", "photos/p000/p000_0002.jpg"]).added
    ...     gallery.identify("photos/p000/p000_0003.jpg").name
    ...     gallery.unenroll("p000")
    ...     gallery.names
    2
    'p000'
    []

    Args:
        model: a loaded model or its folder. Without one, it can `search`, list and remove people.
        fpir: the share of strangers that may be taken for someone enrolled.
        align: as in `embed_photos`.
        create: whether a missing file is made at once, and not by the first enrolment.
    """

    def __init__(
        self,
        path: str | Path,
        model: LoadedModel | str | Path | None = None,
        fpir: float = 0.01,
        *,
        align: str = "auto",
        create: bool = True,
    ) -> None:
        if not 0 < fpir < 1:
            raise LfaceError(f"`fpir` must be above 0 and below 1; got {fpir}.")
        self._model = load_model(model) if isinstance(model, str | os.PathLike) else model
        self._path, self._fpir, self._align = Path(path).absolute(), fpir, align
        self._warned = False
        self._search_limits: tuple[Contents, Limits] | None = None
        self._enrol_limits: tuple[int, Limits] | None = None
        if self._model is None:
            store.check_exists(Path(path))
        self._contents = contents = store.read(self._path, Contents())
        self._header = self._header_of(self._model, contents) if self._model else None
        if contents.header:
            self._bring_up_to_date(contents.header)
        elif create:
            with self._changing() as draft:
                draft.header = draft.header or self._header
        for forms in contents.index.spellings.values():
            if len(forms) > 1:
                _log.warning(
                    "%s are one name in different Unicode forms. Each is kept as a person, and "
                    "erasing that name erases them all.",
                    " and ".join(map(ascii, forms)),
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Drops the templates from memory. The file is never held open."""
        self._contents, self._search_limits = Contents(), None

    def __len__(self) -> int:
        return len(self._current().index.places)

    @property
    def names(self) -> list[str]:
        return sorted(self._current().index.places)

    @property
    def threshold(self) -> float:
        """For the gallery as it is now."""
        return self._limits_of(self._current()).threshold

    def templates(self) -> tuple[list[str], Templates]:
        """Every template and whose it is, to load into another database."""
        index = self._current().index
        return [index.names[owner] for owner in index.owners], index.templates

    def enroll(
        self, name: str, photos: Iterable[Photo] | Photo, *, force: bool = False
    ) -> Enrolment:
        """Adds a person, or more photos of one. It is an error if no photo can be used.

        Photos that are unlike those already under the name are refused, unless `force` is set.
        """
        return self.enroll_all({name: photos}, force=force)[0]

    def enroll_all(
        self, people: Mapping[str, Iterable[Photo] | Photo], *, force: bool = False
    ) -> list[Enrolment]:
        """Adds all who have a usable photo, in one write, and logs each warning."""
        applicants = embed_applicants(self._loaded(), people, self._align)
        with self._changing() as draft:
            enrolled = draft.before.index
            applicants = as_enrolled(applicants, enrolled)
            everyone = enrolled.extended(*rows_of({a.name: a.templates for a in applicants}))
            limits = self._limits_to_enrol(everyone, draft.before)
            detects = self._loaded().alignment_for(self._align) == "detect"
            older_crops = detects and draft.before.first_version == 1
            reports, added = judge(applicants, enrolled, limits, force, older_crops)
            draft.add(*rows_of(added))
            draft.header = self._header
        for report in reports:
            for warning in report.warnings:
                _log.warning(warning)
        return reports

    def identify(self, photo: Photo) -> Identification:
        """Who a photo shows. It is false, with no name, for a stranger and a photo that is not ok.

        Where the largest face is not the one in the middle, the status is "several_faces".
        """
        faces = self._loaded().embed_photos([photo], self._align)
        status = SEVERAL_FACES if faces.several_faces[0] else faces.status[0]
        if status != OK:
            return Identification(None, status, self.threshold)
        return dataclasses.replace(self.search(faces.templates), box=tuple(faces.boxes[0].tolist()))

    def identify_all(self, photo: Photo) -> list[Identification]:
        """Who each face in a photo is, with its box, the largest first.

        A photo with no face gives none. One that cannot be read gives one, with its status.
        """
        model = self._loaded()
        if self._header and self._header.alignment != "detect":
            raise LfaceError("Finding every face needs a gallery with `align=detect`.")
        try:
            faces = model.find_faces(photo)
        except BadImage as error:
            return [Identification(None, error.status, self.threshold)]
        answers = []
        for face in faces:
            if face.status == OK:
                answer = self.search(face.template)
            else:
                answer = Identification(None, face.status, self.threshold)
            answers.append(dataclasses.replace(answer, box=tuple(map(float, face.box))))
        return answers

    def search(self, template: Templates) -> Identification:
        """`identify` for one template, such as a served `embed_photos` gives. It needs no model."""
        contents = self._current()
        nearest = contents.index.nearest(_checked_probe(template, contents.index))
        limits = self._limits_of(contents)
        if limits.warning and not self._warned:
            self._warned = True
            _log.warning(limits.warning)
        if not nearest:
            return Identification(None, OK, limits.threshold)
        name, score = nearest[0]
        runner_up = nearest[1] if nearest[1:] else (None, None)
        matched = name if score > limits.threshold else None
        return Identification(matched, OK, limits.threshold, score, *runner_up)

    def unenroll(self, *names: str) -> None:
        """Erases these people's names and templates from the file, or nobody's."""
        wanted = {composed(checked_name(name)): name for name in names}
        with self._changing() as draft:
            spellings = draft.before.index.spellings
            if unknown := [repr(name) for key, name in wanted.items() if key not in spellings]:
                raise LfaceError(
                    f"{self._path} has nobody named {some_of(unknown)}. Nobody was removed."
                )
            draft.remove([stored for key in wanted for stored in spellings[key]])
        self.close()
        self._enrol_limits = None

    def _loaded(self) -> LoadedModel:
        if self._model is None:
            raise LfaceError("Open the gallery with its model to enrol or to identify photos.")
        return self._model

    def _header_of(self, model: LoadedModel, contents: Contents) -> Header:
        binding = model.info.fingerprint, _digest(model.calibration)
        header = Header(*binding, model.alignment_for(self._align))
        self._check_fits(header, contents)
        stored = contents.header.evidence if contents.header else None
        evidence = Evidence.of(model, stored.bundled if stored else None)
        return dataclasses.replace(header, evidence=evidence)

    def _check_fits(self, own: Header | None, contents: Contents) -> None:
        stored = contents.header
        if own is None or stored is None:
            return
        if stored.model != own.model:
            other = "another model"
        elif stored.calibration != own.calibration:
            other = "another calibration" if stored.calibration else "no calibration"
        elif stored.alignment not in (None, own.alignment) and contents.index.places:
            other = f"`align={stored.alignment}`"
        else:
            return
        raise LfaceError(
            f"{self._path} was enrolled with {other}, so its templates cannot be compared with "
            "these. Use what it was enrolled with, or enrol the photos again in a new gallery."
        )

    def _bring_up_to_date(self, stored: Header) -> None:
        """Stores what a program with no model needs. A file that cannot be written still serves."""
        was, now = stored.evidence, self._header and self._header.evidence
        if was and now and was.threshold_for != now.threshold_for:
            _log.warning(
                "The threshold of %s was for %s, and with this calibration is for %s.",
                *(self._path, was.threshold_for, now.threshold_for),
            )
        elif not (self._contents.is_outdated or (now and not was)):
            return
        try:
            with self._changing() as draft:
                draft.header = draft.header and (self._header or draft.header)
        except LfaceError as error:
            _log.warning("%s It is searched as it is, and was not brought up to date.", error)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[store.Draft]:
        with store.changing(self._path, self._contents) as draft:
            self._check_fits(self._header, draft.before)
            self._contents = draft.before
            yield draft

    def _current(self) -> Contents:
        contents = store.read(self._path, self._contents)
        self._check_fits(self._header, contents)
        self._contents = contents
        return contents

    def _find_limits(self, index: Index, contents: Contents) -> Limits:
        header = self._header or contents.header
        if header is None:
            return Limits(math.inf, math.inf, f"The gallery {self._path} has been deleted.")
        if header.evidence is None:
            raise LfaceError(
                f"{self._path} does not yet hold what its threshold needs. Open it once with its "
                "model and any calibration, as `lface identify` does."
            )
        return find_limits(index, self._fpir, header.evidence)

    def _limits_of(self, contents: Contents) -> Limits:
        known = self._search_limits
        if known is None or known[0] is not contents:
            self._search_limits = known = contents, self._find_limits(contents.index, contents)
        return known[1]

    def _limits_to_enrol(self, everyone: Index, contents: Contents) -> Limits:
        known, count = self._enrol_limits, len(everyone.owners)
        if known is None or not known[0] <= count <= known[0] * _GROWTH:
            self._enrol_limits = known = count, self._find_limits(everyone, contents)
        return known[1]


def _checked_probe(template: Templates, index: Index) -> Templates:
    try:
        vectors, offsets = (np.asarray(part, np.float32) for part in template)
    except (TypeError, ValueError):
        raise LfaceError("Give `search` one template, as lf.Templates(vectors, offsets).") from None
    size = index.templates.vectors.shape[1] or (vectors.shape or [1])[-1]
    if vectors.shape != (1, size) or offsets.shape != (1,):
        raise LfaceError(
            f"Give `search` one template, with vectors of shape (1, {size}) and offsets of shape "
            f"(1,); got {vectors.shape} and {offsets.shape}. Of several, `take([i])` gives one."
        )
    length = np.linalg.norm(vectors)
    if not (length < 1.01 and np.isfinite(offsets[0])):
        raise LfaceError(
            f"A template has a unit vector and a finite offset; got a length of {length:.3g} and "
            f"an offset of {offsets[0]:.3g}. `model.templates` makes one of an embedding."
        )
    return Templates(vectors, offsets)


def _digest(calibration: Calibration | None) -> str:
    """It stands for how templates are made, whatever the threshold."""
    if calibration is None:
        return ""
    digest = hashlib.sha256(json.dumps(calibration.summary()["method"], sort_keys=True).encode())
    for _, values in sorted(calibration.cohort.arrays().items()):
        digest.update(np.ascontiguousarray(values).tobytes())
    return digest.hexdigest()[:16]
