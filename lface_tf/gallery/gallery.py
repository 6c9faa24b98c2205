"""`lf.Gallery`."""

import hashlib
import json
import logging
import os
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

import numpy as np

from lface_tf.calibration import Calibration
from lface_tf.errors import LfaceError
from lface_tf.faces.photo import Photo
from lface_tf.formats.status import OK
from lface_tf.gallery.enrolling import (
    checked_name,
    embed_applicants,
    judge,
    with_applicants,
)
from lface_tf.gallery.index import Index
from lface_tf.gallery.results import Enrolment, Identification
from lface_tf.gallery.store import Store
from lface_tf.gallery.threshold import Limits, find_limits
from lface_tf.metrics.templates import Templates
from lface_tf.recognition.loading import load_model
from lface_tf.recognition.model import LoadedModel

_log = logging.getLogger(__name__)


class Gallery:
    """Enrolled people's templates, in one SQLite file that holds no photos.

    The file is bound to the model and its calibration. Several programs may have it open.

    >>> with lf.Gallery("desk.db", lf.load_model("run")) as gallery:
    ...     gallery.enroll("p000", ["photos/p000/p000_0001.jpg", "photos/p000/p000_0002.jpg"]).added
    ...     gallery.identify("photos/p000/p000_0003.jpg").name
    ...     gallery.unenroll("p000")
    ...     gallery.names
    2
    'p000'
    []

    Args:
        model: a loaded model or its folder. Without one, people can only be listed and removed.
        fpir: the share of strangers that may be taken for someone enrolled.
        align: as in `embed_photos`.
    """

    def __init__(
        self,
        path: str | Path,
        model: LoadedModel | str | Path | None = None,
        fpir: float = 0.01,
        *,
        align: str = "auto",
    ) -> None:
        if not 0 < fpir < 1:
            raise LfaceError(f"fpir must be above 0 and below 1; got {fpir}.")
        self._model = load_model(model) if isinstance(model, str | os.PathLike) else model
        self._fpir, self._align, self._lock = fpir, align, threading.RLock()
        self._index, self._read = Index(), (0, 0)
        self._limits: dict[float, tuple[int, Limits]] = {}
        self._warned, binding = False, None
        if self._model:
            binding = self._model.info.fingerprint, _digest(self._model.calibration)
        self._store = Store(Path(path), binding)
        if binding and binding != (stored := self._store.binding):
            self.close()
            other = "another calibration" if stored[1] else "no calibration"
            other = "another model" if stored[0] != binding[0] else other
            raise LfaceError(
                f"{path} was enrolled with {other}, so its templates cannot be compared with "
                "these. Use what it was enrolled with, or enrol the photos again in a new gallery."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._store.close()

    def __len__(self) -> int:
        return len(self._current().names)

    @property
    def names(self) -> list[str]:
        return self._store.names()

    @property
    def threshold(self) -> float:
        """For the gallery as it is now."""
        return self._find_limits(self._current()).threshold

    def templates(self) -> tuple[list[str], Templates]:
        """Every template and whose it is, to load into another database."""
        index = self._current()
        return [index.names[owner] for owner in index.owners], index.templates

    def enroll(self, name: str, photos: Iterable[Photo] | Photo) -> Enrolment:
        """Adds a person, or more photos of one. It is an error if no photo can be used."""
        return self.enroll_all({name: photos})[0]

    def enroll_all(self, people: Mapping[str, Iterable[Photo] | Photo]) -> list[Enrolment]:
        """Adds all who have a usable photo, in one transaction, and logs each warning."""
        applicants = embed_applicants(self._loaded(), people, self._align)
        with self._lock, self._store.transaction():
            index = self._current()
            everyone = with_applicants(index, applicants)
            limits = self._find_limits(everyone, slack=0.1)
            judged = [judge(applicant, index, everyone, limits) for applicant in applicants]
            for enrolment, templates in judged:
                self._store.add(enrolment.name, templates)
        for warning in (warning for enrolment, _ in judged for warning in enrolment.warnings):
            _log.warning(warning)
        return [enrolment for enrolment, _ in judged]

    def identify(self, photo: Photo) -> Identification:
        """Who a photo shows. The name is None for a stranger, and for a photo that is not ok."""
        faces = self._loaded().embed_photos([photo], self._align)
        if faces.status != [OK]:
            return Identification(None, faces.status[0], self.threshold)
        return self.search(faces.templates)

    def search(self, template: Templates) -> Identification:
        """`identify` for one template, such as a served `embed_photos` gives."""
        with self._lock:
            index = self._current()
            limits, nearest = self._find_limits(index), index.nearest(template)
        if limits.warning and not self._warned:
            self._warned = True
            _log.warning(limits.warning)
        if not nearest:
            return Identification(None, OK, limits.threshold)
        (name, score), second = nearest[0], nearest[1] if nearest[1:] else (None, None)
        matched = name if score > limits.threshold else None
        return Identification(matched, OK, limits.threshold, score, *second)

    def unenroll(self, *names: str) -> None:
        """Erases these people's names and templates from the file and its journal, or nobody's."""
        self._store.remove(list(dict.fromkeys(map(checked_name, names))))
        self._current()

    def _loaded(self) -> LoadedModel:
        if self._model is None:
            raise LfaceError("Open the gallery with its model to enrol or to identify.")
        return self._model

    def _current(self) -> Index:
        """The index, with whatever any program has written since it was last read."""
        with self._lock:
            removals, last, names, templates = self._store.read(*self._read)
            if removals != self._read[0]:
                self._index, self._limits = Index(), {}
            self._index.extend(names, templates)
            self._read = removals, last
            return self._index

    def _find_limits(self, index: Index, slack: float = 0) -> Limits:
        """With `slack`, earlier limits will do until the index has grown by that share."""
        count = len(index.owners)
        known, limits = self._limits.get(slack, (0, None))
        if limits is None or not known <= count <= known * (1 + slack):
            model = self._loaded()
            limits = find_limits(index, self._fpir, model.calibration, model.info.threshold)
            self._limits[slack] = count, limits
        return limits


def _digest(calibration: Calibration | None) -> str:
    """It stands for how templates are made, whatever the threshold."""
    if calibration is None:
        return ""
    digest = hashlib.sha256(json.dumps(calibration.summary()["method"], sort_keys=True).encode())
    for _, values in sorted(calibration.cohort.arrays().items()):
        digest.update(np.ascontiguousarray(values).tobytes())
    return digest.hexdigest()[:16]
