"""Says whose each image is from the folders in its path, and refuses to guess."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Sequence

from lface_tf.errors import LfaceError, some_of
from lface_tf.formats.paths import is_image_name, person_of

NOBODY = "not in a person's folder"
# The folders above the people in BUPT, RFW and BFW.
_GROUP = re.compile(
    r"((african|asian|caucasian|indian|black|white|(fe)?males?|(wo)?men)[\W_]*)+", re.IGNORECASE
)
_SPLIT = re.compile(r"train(ing)?|val(id|idation)?|test(ing)?|dev", re.IGNORECASE)
_OCCASION = re.compile(
    r"(frontal|profile|video|vid|visit|session|clip|take|day|cam|camera|pose)([\W_\d].*)?"
    r"|(19|20)\d\d\W?[01]\d\W?[0-3]\d(\D.*)?",
    re.IGNORECASE,
)
_MAX_RECURRING = 0.25
_log = logging.getLogger(__name__)


class AmbiguousLayout(LfaceError):
    """Folders that can be read as people in two ways."""


def people_of(paths: Sequence[str], person_depth: int, origin: object) -> list[str]:
    """Each path's person: a folder's path, or "" for an image that is in no person's folder.

    `person_depth` N takes the Nth folder. 0 takes the one that holds the image, and refuses a
    layout that can also be read another way. `origin` is named in messages.
    """
    folders = [person_of(path) for path in paths]
    if person_depth:
        person = _at_depth(set(folders), person_depth)
        if paths and not any(person.values()):
            raise LfaceError(
                f"`person_depth={person_depth}`: no image in {origin} is that many folders down. "
                f"One is {paths[0]}."
            )
    else:
        with_images = {person_of(path) for path in paths if is_image_name(path)} or set(folders)
        person = _by_layout(with_images - {""}, origin)
    _warn_of_namesakes(person, origin)
    return [person.get(folder, folder) for folder in folders]


def _name(folder: str) -> str:
    return folder.rpartition("/")[2]


def _above(folder: str) -> list[str]:
    """Nearest first, without the root."""
    parts = folder.split("/")
    return ["/".join(parts[:depth]) for depth in range(len(parts) - 1, 0, -1)]


def _recur(folders: Collection[str]) -> bool:
    return len(folders) - len({*map(_name, folders)}) > _MAX_RECURRING * len(folders)


def _cut(folder: str, depth: int) -> str:
    parts = folder.split("/")
    return "/".join(parts[:depth]) if len(parts) >= depth else ""


def _at_depth(folders: Collection[str], depth: int) -> dict[str, str]:
    """In `<visit>/<person>`, where most names recur under a few folders, the name is the person."""
    person = {folder: _cut(folder, depth) for folder in folders}
    chosen = set(person.values()) - {""}
    parents = {*map(person_of, chosen)}
    by_name = _recur(chosen) and len(parents) < len({*map(_name, chosen)})
    if by_name and not all(_GROUP.fullmatch(_name(parent)) for parent in parents):
        _log.warning(
            "Folders of one name in %s are taken as one person. If they are not, rename them.",
            some_of(sorted(parents)),
        )
        return {folder: _name(own) for folder, own in person.items()}
    return person


def _by_layout(folders: set[str], origin: object) -> dict[str, str]:
    if nested := sorted((up, own) for own in folders for up in _above(own) if up in folders):
        outer, inner = nested[0]
        problem = f"{outer} holds images, and so does {inner}. Are they one person or two?"
        raise _two_readings(origin, problem, folders, outer, inner)
    below = Counter(up for folder in folders for up in _above(folder))
    # A folder with one way down adds nothing: `ann/photos` is `ann`, if others have `photos` too.
    tops = {own: [own, *(up for up in _above(own) if below[up] == 1)][-1] for own in folders}
    renamed = _recur(folders) and not _recur(tops.values())
    person = tops if renamed else {folder: folder for folder in folders}
    forks = {own: person_of(top) for own, top in tops.items()}
    shared = {fork for fork in forks.values() if fork and below[fork] < len(folders)}
    inner_ones = sorted(own for own, fork in forks.items() if fork in shared)
    occasions = [own for own, fork in forks.items() if fork and _is_occasion(tops[own])]
    if 2 * len(occasions) > len(inner_ones or folders):
        doubtful = min(occasions)
    elif not shared or all(_GROUP.fullmatch(_name(fork)) for fork in shared):
        return person
    elif _recur([tops[own] for own in inner_ones]):
        doubtful = inner_ones[0]
    elif all(_SPLIT.fullmatch(_name(fork)) for fork in shared):
        return person
    else:
        doubtful = inner_ones[0]
    problem = "it is unclear which folder is the person."
    raise _two_readings(origin, problem, folders, forks[doubtful], tops[doubtful])


def _is_occasion(folder: str) -> bool:
    """Whether it is named as a pose, a video or a date is, or after the folder that holds it."""
    name, parent = _name(folder), _name(person_of(folder))
    after_parent = name.startswith((f"{parent}_", f"{parent}-", f"{parent} "))
    return bool(_OCCASION.fullmatch(name)) or (after_parent and any(map(str.isdigit, parent)))


def _two_readings(
    origin: object, problem: str, folders: set[str], *examples: str
) -> AmbiguousLayout:
    readings = []
    for example in examples:
        depth = example.count("/") + 1
        found = {_cut(folder, depth) for folder in folders} - {""}
        names = len({*map(_name, found)})
        readings.append(
            f"`person_depth={depth}` reads {len(found):,} folder{'s' * (len(found) > 1)} as people"
            + (f", with {names:,} different names" if names < len(found) else "")
            + f", such as {example}"
        )
    return AmbiguousLayout(f"{origin}: {problem} Choose: {'; '.join(readings)}.")


def _warn_of_namesakes(person: dict[str, str], origin: object) -> None:
    counts = Counter(map(_name, set(person.values()) - {""}))
    if repeated := sorted(name for name, count in counts.items() if count > 1):
        _log.warning(
            "%s: folders of the same name in different places are taken as different people: %s.",
            origin,
            some_of(repeated),
        )
