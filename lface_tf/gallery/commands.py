"""`lface enroll`, `identify` and `unenroll`: their flags, and what they print of a `Gallery`."""

import dataclasses
import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lface_tf.errors import LfaceError, some_of
from lface_tf.formats.folders import list_folder, list_people
from lface_tf.formats.image_lists import select_subset
from lface_tf.formats.images import NO_FACE
from lface_tf.gallery.enrolling import Enrolment
from lface_tf.gallery.gallery import Gallery, Identification
from lface_tf.gallery.store import check_exists
from lface_tf.models.model import load_model
from lface_tf.models.settings import ALIGN, ALIGNS, FACES, MODEL, PERSON_DEPTH, SUBSET, ModelOptions
from lface_tf.options import Options, PathLike, check_inputs, option, reads, running, writes
from lface_tf.text import counted, printable

_log = logging.getLogger(__name__)
_GALLERY = "The gallery's file."
_RISKS = "Overriding a refusal"
_JSON = "Print one JSON object a line."


@dataclasses.dataclass(frozen=True, kw_only=True)
class GalleryOptions(ModelOptions):
    """A model, and how it searches a gallery."""

    align: str = option("auto", ALIGN, choices=ALIGNS, group=FACES)
    fpir: float | None = option(
        None,
        "The share of strangers that may be taken for someone enrolled. Enrolling stores it. "
        "Default: 0.01, or the stored one if that is stricter.",
        above=0,
        below=1,
    )
    uncalibrated: bool = option(
        False,
        "Do without a calibration for look-alikes: use none at all, or one for everyone as it is. "
        "Strangers whom the model crowds together, such as small children, are then often taken "
        "for members.",
        group=_RISKS,
    )
    json: bool = option(False, _JSON)


# lface enroll


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnrollConfig(GalleryOptions):
    """Add people who have agreed to it to a gallery."""

    gallery: PathLike = writes(f"{_GALLERY} It is made if it is not there.", required=True)
    images: PathLike = reads("A folder of <person>/<photo>.")
    subset: PathLike = reads(SUBSET)
    person_depth: int = option(0, PERSON_DEPTH, at_least=0)
    name: str = option("", "Enrol one person, from the photos that are given as arguments.")
    from_gallery: PathLike = reads(
        "Copy everyone from this uncalibrated gallery to a new, calibrated one, without photos."
    )
    force: bool = option(
        False,
        "Add photos even if they are unlike the others of that name, or show someone who is "
        "there under another name.",
        group=_RISKS,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._exactly_one("images", "name", "from_gallery")
        self._only_with("images", "subset", "person_depth")


def enroll_command(config: EnrollConfig, *photos: str) -> None:
    with running(EnrollConfig, **vars(config)):
        enrolments = _enroll(config, photos)
    if config.json:
        print(*(json.dumps(dataclasses.asdict(one)) for one in enrolments), sep="\n")
        return
    added = [one.added for one in enrolments if one.added]
    print(
        f"Enrolled {counted(sum(added), 'new photo')} of {counted(len(added), 'person', 'people')} "
        f"in {Path(config.gallery)}. It holds names and templates: treat it as biometric data."
    )
    if refused := [repr(one.name) for one in enrolments if one.left_out and not one.added]:
        print(printable(f"No photo was added for {some_of(refused)}."))
    if config.from_gallery:
        print(f"{Path(config.from_gallery)} still holds them all. Delete it once you have moved.")


def _enroll(config: EnrollConfig, photos: Sequence[str]) -> list[Enrolment]:
    check_inputs(config, photos, "a photo")
    if bool(photos) != bool(config.name):
        raise LfaceError("Give `images`, or else `name` with that person's photos.")
    if config.from_gallery:
        return _open(config.gallery, config).enroll_from(config.from_gallery)
    people: Any = {config.name: photos} if photos else _people(config)
    return _open(config.gallery, config).enroll_all(people, force=config.force)


def _people(config: EnrollConfig) -> dict[str, list[Path]]:
    folder, people = Path(config.images), defaultdict(list)
    paths, names, left_out = list_people(folder, config.person_depth)
    for row in select_subset(Path(config.subset), paths) if config.subset else range(len(paths)):
        people[names[row]].append(folder / paths[row])
    if left_out:
        _log.warning("Left out: %s.", some_of([f"{p!r} ({why})" for p, why in left_out.items()]))
    return people


def _open(path: PathLike, config: GalleryOptions) -> Gallery:
    model = load_model(config.model).with_settings(**config.decisions())
    return Gallery(
        path, model, config.fpir, align=config.align, create=False, uncalibrated=config.uncalibrated
    )


# lface identify


@dataclasses.dataclass(frozen=True, kw_only=True)
class IdentifyConfig(GalleryOptions):
    """Say which enrolled person each photo shows, or that it is a stranger."""

    model: PathLike = reads(MODEL)
    gallery: PathLike = reads(_GALLERY, required=True)
    images: PathLike = reads("Identify every photo under this folder too.")
    all: bool = option(False, "Identify every face in each photo, and give its box.")
    list: bool = option(False, "List the people who are enrolled. It needs no model.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.model or self.list):
            raise LfaceError(f"`model` is required. {MODEL}")
        if self.list and (self.images or self.all):
            raise LfaceError("`list` identifies nothing, so it takes neither `images` nor `all`.")


def identify_command(config: IdentifyConfig, *photos: str) -> None:
    if config.list:
        if photos:
            raise LfaceError("`list` identifies nothing, so it takes no photos.")
        for name in Gallery(config.gallery).names:
            print(json.dumps({"name": name}) if config.json else printable(name))
        return
    with running(IdentifyConfig, **vars(config)):
        for photo, found in _identify(config, photos):
            if config.json:
                print(json.dumps({"photo": photo, **dataclasses.asdict(found)}))
            else:
                where = _place(found.box) if config.all and found.box else ""
                print(printable(f"{photo}{where}: {_answer(found)}"))


def _identify(
    config: IdentifyConfig, photos: Sequence[str]
) -> Iterator[tuple[str, Identification]]:
    """With `all`, it gives one answer for each face. A photo that has no face still gets one."""
    if folder := config.images:
        photos = [*photos, *(str(Path(folder, path)) for path in list_folder(Path(folder)).paths)]
    if not photos:
        raise LfaceError("Give the photos to identify.")
    check_exists(Path(config.gallery))
    gallery = _open(config.gallery, config)
    for photo in photos:
        answers = gallery.identify_all(photo) if config.all else [gallery.identify(photo)]
        for answer in answers or [Identification(None, NO_FACE, gallery.threshold)]:
            yield photo, answer


def _place(box: tuple[float, ...]) -> str:
    x, y, width, height = map(round, box)
    return f" at {x},{y} ({width}x{height})"


def _answer(found: Identification) -> str:
    if found.score is None:
        return "stranger (nobody is enrolled)" if found.status == "ok" else found.status
    details = f"score {found.score:.3f}, threshold {found.threshold:.3f}"
    if found.runner_up is not None:
        details += f'; runner-up "{found.runner_up}", {found.runner_up_score:.3f}'
    return f"stranger ({details})" if found.name is None else f'"{found.name}" ({details})'


# lface unenroll


@dataclasses.dataclass(frozen=True, kw_only=True)
class UnenrollConfig(Options):
    """Erase people from a gallery."""

    gallery: PathLike = writes(_GALLERY, required=True)
    model: PathLike = reads(
        "Ignored. It is accepted so that one flagfile serves all three commands."
    )
    json: bool = option(False, _JSON)


def unenroll_command(config: UnenrollConfig, *names: str) -> None:
    if not names:
        raise LfaceError("Give the names of the people to erase.")
    with Gallery(config.gallery) as gallery:
        gallery.unenroll(*names)
        left = len(gallery)
    if config.json:
        print(json.dumps({"erased": names, "left": left}))
    else:
        people = counted(left, "person", "people")
        print(f"Erased {len(set(names)):,} from {config.gallery}, which has {people} left.")
