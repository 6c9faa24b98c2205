"""`lf.Gallery`: enrols people, and says which of them a photo shows."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Self

import numpy as np

from lface_tf.errors import LfaceError, some_of
from lface_tf.formats.images import NO_FACE, OK, BadImage, Photo
from lface_tf.gallery import store
from lface_tf.gallery.enrolling import (
    Enrolment,
    as_enrolled,
    checked_name,
    embed_applicants,
    judge,
    rows_of,
)
from lface_tf.gallery.index import Index, composed
from lface_tf.gallery.store import Contents, Header
from lface_tf.gallery.threshold import GalleryThresholds, ImpostorScores, find_thresholds
from lface_tf.metrics.templates import Templates
from lface_tf.models.model import LoadedModel, load_model

_log = logging.getLogger(__name__)
# An enrolment reuses the thresholds of an earlier one until the gallery has grown by this factor.
_GROWTH = 1.1
_DEFAULT_FPIR = 0.01
_TEMPLATE_CALL = "lf.Templates(vectors, offsets, fingerprint)"
_HOW_TO_COPY = (
    "To keep everyone without their photos, enrol into a new gallery with the calibration and "
    "`from_gallery`."
)


class Gallery:
    """Enrolled people's templates, in one SQLite file that holds no photos.

    The file is bound to the model, its calibration and the alignment. Several programs and threads
    may use it at once, and each call sees what the file holds then.

    >>> with lf.Gallery("desk.db", lf.load_model("run"), uncalibrated=True) as gallery:
    ...     gallery.enroll("p000", "photos/p000/p000_0001.jpg").added
    ...     gallery.identify("photos/p000/p000_0001.jpg").name
    ...     gallery.unenroll("p000")
    ...     gallery.names
    1
    'p000'
    []

    Args:
        model: a loaded model or its folder. Without one, it can `search`, list and remove people.
        fpir: the share of strangers that may be taken for someone enrolled. An enrolment stores
            it. The default is 1%, or the stored one if that is stricter.
        align: as in `embed_photos`.
        create: whether a missing file is made at once, and not by the first enrolment.
        uncalibrated: whether to do without a calibration for look-alikes: with none at all, or
            with one for everyone as it is. Strangers whom the model crowds together, such as small
            children, are then often taken for members.
    """

    def __init__(
        self,
        path: str | Path,
        model: LoadedModel | str | Path | None = None,
        fpir: float | None = None,
        *,
        align: str = "auto",
        create: bool = True,
        uncalibrated: bool = False,
    ) -> None:
        if fpir is not None and not 0 < fpir < 1:
            raise LfaceError(f"`fpir` must be above 0 and below 1; got {fpir}.")
        self._model = load_model(model) if isinstance(model, str | os.PathLike) else model
        self._path, self._fpir, self._align = Path(path).absolute(), fpir and float(fpir), align
        self._uncalibrated, self._warned = uncalibrated, False
        # Each is a cache: for the contents that it holds, and for that number of templates.
        self._search_thresholds: tuple[Contents, GalleryThresholds] | None = None
        self._enrol_thresholds: tuple[int, GalleryThresholds] | None = None
        if self._model is None:
            store.check_exists(Path(path))
        self._contents = contents = store.read(self._path, Contents())
        self._header = self._header_of(self._model, contents) if self._model else None
        if contents.header:
            self._bring_up_to_date(contents.header)
        elif create:
            self._check_calibrated(contents)
            with self._changing() as draft:
                draft.header = draft.header or self._header
        _warn_of_spellings(contents.index)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Drops the templates from memory. The file is never held open."""
        self._contents, self._search_thresholds = Contents(), None

    def __len__(self) -> int:
        return len(self._current().index.places)

    @property
    def names(self) -> list[str]:
        return sorted(self._current().index.places)

    @property
    def threshold(self) -> float:
        """The score above which someone is named. It rises as the gallery grows."""
        return self._thresholds_of(self._current()).threshold

    def templates(self) -> tuple[list[str], Templates]:
        """Returns a name for each template, and the templates, to load into another database."""
        contents = self._current()
        index, header = contents.index, contents.header
        stamped = dataclasses.replace(
            index.templates, fingerprint=header.fingerprint if header else ""
        )
        return [index.names[owner] for owner in index.owners], stamped

    def enroll(
        self, name: str, photos: Iterable[Photo] | Photo, *, force: bool = False
    ) -> Enrolment:
        """Adds a person, or more photos of one. It is an error if no photo can be used.

        A name is one person. Unless `force` is set, it refuses photos that are unlike those under
        the name, a new name's photos if no one person is in most of them, and a new name for
        someone who is clearly enrolled already.
        """
        return self.enroll_all({name: photos}, force=force)[0]

    def enroll_all(
        self, people: Mapping[str, Iterable[Photo] | Photo], *, force: bool = False
    ) -> list[Enrolment]:
        """Adds everyone who has a usable photo, in one write, and logs each warning."""
        self._check_calibrated(self._current())
        applicants = embed_applicants(self._require_model(), people, self._align)
        with self._changing() as draft:
            enrolled = draft.before.index
            applicants = as_enrolled(applicants, enrolled)
            everyone = enrolled.extended(*rows_of({a.name: a.templates for a in applicants}))
            thresholds = self._thresholds_to_enrol(everyone, draft.before)
            detects = self._require_model().alignment_for(self._align) == "detect"
            older_crops = detects and draft.before.first_version == 1
            reports, added = judge(applicants, enrolled, thresholds, force, older_crops)
            draft.add(*rows_of(added))
            header = self._header_to_store(draft.header)
            draft.header = dataclasses.replace(header, fpir=self._fpir or header.fpir)
        for report in reports:
            for warning in report.warnings:
                _log.warning(warning)
        return reports

    def enroll_from(self, path: str | Path) -> list[Enrolment]:
        """Fills this empty gallery with everyone in an uncalibrated one, which stays as it is.

        It needs no photos, since an uncalibrated template is the embedding. Those hold no
        features, so the calibration must be one that needs none.
        """
        model = self._require_model()
        store.check_exists(Path(path))
        source = store.read(Path(path).absolute(), Contents())
        if not (model.calibration and source.header and not source.header.calibration):
            raise LfaceError(
                "People are copied from a gallery that has no calibration, to one that has a "
                f"`calibration`. Otherwise copy the file {path}, or enrol the photos again."
            )
        if model.calibration.needs_features:
            raise LfaceError(
                f"This calibration needs each photo's features, which {path} does not hold. Enrol "
                "the photos again, or make a calibration with `lface calibrate --method=isolation`."
            )
        header = self._header_to_store(None)
        self._check_compatible(dataclasses.replace(header, calibration=""), source, Path(path))
        index = source.index
        if not index.places:
            raise LfaceError(f"Nobody is enrolled in {path}.")
        with self._changing() as draft:
            if draft.before.index.places:
                raise LfaceError(f"{self._path} has people already. Copy to a new `gallery`.")
            names = [index.names[owner] for owner in index.owners]
            draft.add(names, model.templates(index.templates.vectors))
            draft.header = dataclasses.replace(header, fpir=self._fpir or source.header.fpir)
            draft.first_version = source.first_version
        counts = np.bincount(index.owners).tolist()
        return [Enrolment(name, counts[place], {}, []) for name, place in index.places.items()]

    def identify(self, photo: Photo) -> Identification:
        """Says who a photo shows. The answer has no name for a stranger or an unusable photo.

        Where the largest face is not the one in the middle, the status is "several_faces".
        """
        faces = self._require_model().embed_photos([photo], self._align)
        if faces.status[0] != OK:
            return Identification(None, faces.status[0], self.threshold)
        return dataclasses.replace(self.search(faces.templates), box=tuple(faces.boxes[0].tolist()))

    def identify_all(self, photo: Photo) -> list[Identification]:
        """Says who each face in a photo is, with its box. The largest face comes first.

        A photo with no face gives no answer. An unreadable one gives one answer, with its status.
        """
        model = self._require_model()
        self._check_calibrated(self._current())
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
        """Identifies one template, such as a served `embed_photos` gives. It needs no model.

        It refuses a template whose fingerprint is not that of the gallery's model and calibration.
        The template of a refused photo does not say what was wrong, and gets the status "no_face".
        """
        contents = self._current()
        probe, thresholds = _checked_probe(template, contents.index), self._thresholds_of(contents)
        if contents.header and probe.fingerprint != contents.header.fingerprint:
            raise LfaceError(
                f"The template was made by another model or calibration ({probe.fingerprint}) than "
                f"those in {self._path} ({contents.header.fingerprint}), so their scores would "
                "mean nothing. Serve the model and the calibration that it was enrolled with."
            )
        if not probe.vectors.any():
            return Identification(None, NO_FACE, thresholds.threshold)
        nearest = contents.index.nearest(probe)
        if thresholds.warning and not self._warned:
            self._warned = True
            _log.warning(thresholds.warning)
        if not nearest:
            return Identification(None, OK, thresholds.threshold)
        name, score = nearest[0]
        runner_up = nearest[1] if nearest[1:] else (None, None)
        matched = name if score > thresholds.threshold else None
        return Identification(matched, OK, thresholds.threshold, score, *runner_up)

    def unenroll(self, *names: str) -> None:
        """Erases these people's names and templates. If one is unknown, it erases nobody."""
        wanted = {composed(checked_name(name)): name for name in names}
        with self._changing() as draft:
            spellings = draft.before.index.spellings
            if unknown := [repr(name) for key, name in wanted.items() if key not in spellings]:
                raise LfaceError(
                    f"{self._path} has nobody named {some_of(unknown)}. Nobody was removed."
                )
            draft.remove([stored for key in wanted for stored in spellings[key]])
        self.close()
        self._enrol_thresholds = None

    # Whether the model suits the file

    def _require_model(self) -> LoadedModel:
        if self._model is None:
            raise LfaceError("Open the gallery with its model to enrol or to identify photos.")
        return self._model

    def _header_of(self, model: LoadedModel, contents: Contents) -> Header:
        calibration = model.calibration.fingerprint if model.calibration else ""
        header = Header(model.info.fingerprint, calibration, model.alignment_for(self._align))
        self._check_compatible(header, contents, self._path)
        stored = contents.header.impostors if contents.header else None
        impostors = ImpostorScores.of(model, stored.bundled if stored else None)
        return dataclasses.replace(header, impostors=impostors)

    def _check_calibrated(self, contents: Contents) -> None:
        header = self._header or contents.header
        if header is None or header.calibration or self._uncalibrated:
            return
        remedy = "Make one with `lface calibrate`, and give it as `calibration`."
        if contents.index.places:
            remedy = f"Make one with `lface calibrate --method=isolation`. {_HOW_TO_COPY}"
        raise LfaceError(
            f"{self._path} has no calibration, so it names and enrols nobody: it could take one "
            f"stranger in three for a member, among faces such as small children's. {remedy} "
            "To accept the risk instead, say `uncalibrated`."
        )

    @staticmethod
    def _check_compatible(header: Header | None, contents: Contents, path: Path) -> None:
        stored = contents.header
        if header is None or stored is None:
            return
        if stored.model != header.model:
            other = "another model"
        elif stored.calibration != header.calibration:
            other = "another calibration" if stored.calibration else "no calibration"
        elif stored.alignment not in (None, header.alignment) and contents.index.places:
            other = f"`align={stored.alignment}`"
        else:
            return
        remedy = "Use what it was enrolled with, or enrol the photos again in a new gallery."
        raise LfaceError(
            f"{path} was enrolled with {other}, so its templates cannot be compared with these. "
            + (f"{remedy} {_HOW_TO_COPY}" if other == "no calibration" else remedy)
        )

    # The file

    def _header_to_store(self, stored: Header | None) -> Header:
        """This model's header, except that it never loosens the threshold that is stored."""
        assert self._header is not None
        header = dataclasses.replace(self._header, fpir=stored.fpir if stored else None)
        was, now = stored and stored.impostors, header.impostors
        if was and now and was.headroom > now.headroom:
            return dataclasses.replace(header, impostors=was)
        return header

    def _bring_up_to_date(self, stored: Header) -> None:
        """Stores what a program with no model needs. A read-only file can still be searched."""
        was, now = stored.impostors, self._header and self._header.impostors
        is_stricter = now and (not was or now.headroom > was.headroom)
        if not (is_stricter or self._contents.version == 1):
            return
        try:
            with self._changing() as draft:
                if draft.header and self._header:
                    draft.header = self._header_to_store(draft.header)
        except LfaceError as error:
            _log.warning("%s It is searched as it is, and was not brought up to date.", error)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[store.Draft]:
        with store.changing(self._path) as draft:
            self._check_compatible(self._header, draft.before, self._path)
            self._contents = draft.before
            yield draft

    def _current(self) -> Contents:
        contents = store.read(self._path, self._contents)
        self._check_compatible(self._header, contents, self._path)
        self._contents = contents
        return contents

    # The thresholds

    def _find_thresholds(self, index: Index, contents: Contents) -> GalleryThresholds:
        self._check_calibrated(contents)
        header = self._header or contents.header
        if header is None:
            return GalleryThresholds(
                math.inf, math.inf, warning=f"The gallery {self._path} has been deleted."
            )
        if header.impostors is None:
            raise LfaceError(
                f"{self._path} does not yet hold what its threshold needs. Open it once with its "
                "model and any calibration, as `lface identify` does."
            )
        impostors = header.impostors
        if self._uncalibrated and impostors.threshold_for == "everyone":
            impostors = dataclasses.replace(impostors, headroom=0.0)
        stored = contents.header.fpir if contents.header else None
        return find_thresholds(
            index, self._fpir or min(stored or _DEFAULT_FPIR, _DEFAULT_FPIR), impostors
        )

    def _thresholds_of(self, contents: Contents) -> GalleryThresholds:
        known = self._search_thresholds
        if known is None or known[0] is not contents:
            self._search_thresholds = known = (
                contents,
                self._find_thresholds(contents.index, contents),
            )
        return known[1]

    def _thresholds_to_enrol(self, everyone: Index, contents: Contents) -> GalleryThresholds:
        known, count = self._enrol_thresholds, len(everyone.owners)
        if known is None or not known[0] <= count <= known[0] * _GROWTH:
            self._enrol_thresholds = known = count, self._find_thresholds(everyone, contents)
        return known[1]


@dataclasses.dataclass(frozen=True)
class Identification:
    """Who a face is. It is true only when it names someone.

    Attributes:
        name: the nearest person if they score above the threshold. None for a stranger, and for a
            photo whose `status` is not ok.
        status: as `embed_photos` gives it.
        score: the nearest person's score, whether or not it is enough.
        runner_up: the second nearest person.
        box: the face's x, y, width and height in the upright photo.
    """

    name: str | None
    status: str
    threshold: float
    score: float | None = None
    runner_up: str | None = None
    runner_up_score: float | None = None
    box: tuple[float, ...] | None = None

    def __bool__(self) -> bool:
        return self.name is not None


def _warn_of_spellings(index: Index) -> None:
    for forms in index.spellings.values():
        if len(forms) > 1:
            _log.warning(
                "%s are one name in different Unicode forms. Each is kept as a person, and "
                "erasing that name erases them all.",
                " and ".join(map(ascii, forms)),
            )


def _checked_probe(template: Templates, index: Index) -> Templates:
    try:
        vectors, offsets = (np.asarray(part, np.float32) for part in template)
        fingerprint = template.fingerprint
    except (TypeError, ValueError, AttributeError):
        raise LfaceError(f"Give `search` one template, as {_TEMPLATE_CALL}.") from None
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
    if isinstance(fingerprint, bytes):  # TensorFlow and gRPC give strings as bytes.
        fingerprint = fingerprint.decode(errors="replace")
    if not (isinstance(fingerprint, str) and fingerprint):
        raise LfaceError(
            f"Give `search` the template's fingerprint too, as one string: {_TEMPLATE_CALL}. "
            "The server gives it beside the vectors, and `model.templates` sets it. If an export "
            "gives none, export it again."
        )
    return Templates(vectors, offsets, fingerprint)
