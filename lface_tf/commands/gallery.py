"""What `enroll` and `identify` do around `lf.Gallery`."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lface_tf.commands.running import check_inputs, running
from lface_tf.config.gallery import EnrollConfig, GalleryOptions, IdentifyConfig
from lface_tf.config.options import PathLike
from lface_tf.errors import LfaceError, some_of
from lface_tf.formats.folder import list_folder, list_people
from lface_tf.formats.status import NO_FACE
from lface_tf.formats.subset import select_subset
from lface_tf.gallery.gallery import Gallery
from lface_tf.gallery.results import Enrolment, Identification
from lface_tf.gallery.store import check_exists
from lface_tf.recognition.loading import load_model

_log = logging.getLogger(__name__)


def enroll(*photos: str, **flags: Any) -> list[Enrolment]:
    with running(EnrollConfig, **flags) as config:
        check_inputs(config, photos, "a photo")
        if bool(photos) != bool(config.name):
            raise LfaceError("Give `images`, or else `name` with that person's photos.")
        if config.from_gallery:
            return _opened(config.gallery, config).enroll_from(config.from_gallery)
        people: Any = {config.name: photos} if photos else _people(config)
        return _opened(config.gallery, config).enroll_all(people, force=config.force)


def identify(*photos: str, **flags: Any) -> Iterator[tuple[str, Identification]]:
    """With `all`, one answer for each face. A photo with none still gets one."""
    with running(IdentifyConfig, **flags) as config:
        if folder := config.images:
            photos += tuple(str(Path(folder, path)) for path in list_folder(Path(folder)).paths)
        if not photos:
            raise LfaceError("Give the photos to identify.")
        check_exists(Path(config.gallery))
        gallery = _opened(config.gallery, config)
        for photo in photos:
            answers = gallery.identify_all(photo) if config.all else [gallery.identify(photo)]
            for answer in answers or [Identification(None, NO_FACE, gallery.threshold)]:
                yield photo, answer


def _opened(path: PathLike, config: GalleryOptions) -> Gallery:
    model = load_model(config.model).with_settings(**config.decisions())
    return Gallery(
        path, model, config.fpir, align=config.align, create=False, uncalibrated=config.uncalibrated
    )


def _people(config: EnrollConfig) -> dict[str, list[Path]]:
    folder, people = Path(config.images), defaultdict(list)
    paths, names, left_out = list_people(folder, config.person_depth)
    for row in select_subset(Path(config.subset), paths) if config.subset else range(len(paths)):
        people[names[row]].append(folder / paths[row])
    if left_out:
        _log.warning("Left out: %s.", some_of([f"{p!r} ({why})" for p, why in left_out.items()]))
    return people
