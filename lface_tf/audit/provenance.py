"""What a result was made from, so that it can be checked and made again.

It is meant to be handed to others, so it holds no user name and no absolute path.
"""

from __future__ import annotations

import dataclasses
import datetime
import hashlib
import itertools
import json
import os
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from lface_tf import __version__
from lface_tf.audit.benchmarks import benchmark_paths
from lface_tf.calibration.calibration import Calibration
from lface_tf.formats.folders import last_name, loose_name, loose_tail
from lface_tf.options import Options, PathLike

Setting = str | int | float | bool | None


@dataclasses.dataclass(frozen=True)
class Provenance:
    """A fingerprint or a digest is None where there is no such thing, or it is unknown.

    Attributes:
        date: in UTC.
        model, calibration: their fingerprints.
        photos: a digest of what was scored.
        photos_from: what that was: "files", or "embeddings" or "scores" if no photo was seen.
        labels: a digest of who is who, of the pairs, and of the groups.
        settings: every one, with its default where it was not given.
        command: one that makes the result again.
        sources: for a result that was made from others, theirs by name.
    """

    version: str
    date: str
    model: str | None
    calibration: str | None
    photos: str | None
    photos_from: str | None
    labels: str | None
    settings: dict[str, Setting]
    command: str
    sources: dict[str, dict[str, object] | None] | None = None


def provenance_of(
    command: str,
    config: Options,
    *,
    model: str = "",
    calibration: Calibration | None = None,
    photos: str = "",
    photos_from: str = "",
    labels: str = "",
) -> Provenance:
    """`command` is from `shell_command` or `python_call`, and the digests from `content_digest`."""
    return Provenance(
        version=__version__,
        date=datetime.datetime.now(datetime.UTC).date().isoformat(),
        model=model or None,
        calibration=_fingerprint(calibration) if calibration else None,
        photos=photos or None,
        photos_from=photos_from or None,
        labels=labels or None,
        settings=_settings(config),
        command=command,
    )


def shell_command(
    name: str, config: Options | None, arguments: Sequence[str] = (), **changes: Setting
) -> str:
    """`lface <name>`, with each setting that is not at its default, and with any `changes`."""
    flags = []
    for setting, value in ((_changed(config) if config else {}) | changes).items():
        text = str(value).lower() if isinstance(value, bool) else str(value)
        flags.append(f"--{setting}={shlex.quote(text)}")
    return " ".join(["lface", name, *map(shlex.quote, arguments), *flags])


def python_call(
    name: str, config: Options, arguments: Sequence[str] = (), **changes: Setting
) -> str:
    """`lf.<name>(...)`, for a result that was made from objects in memory."""
    keywords = [f"{setting}={value!r}" for setting, value in (_changed(config) | changes).items()]
    return f"lf.{name}({', '.join([*arguments, *keywords])})"


def portable_path(path: PathLike) -> str:
    """A path that works from the working folder, and is not absolute and names no user."""
    whole, here = Path(os.path.abspath(path)), Path.cwd()  # noqa: PTH100
    home = Path(os.path.expanduser("~"))  # noqa: PTH111
    if whole.is_relative_to(home) and not here.is_relative_to(home):
        return ("~" / whole.relative_to(home)).as_posix()
    return Path(os.path.relpath(whole, here)).as_posix()


def content_digest(parts: Iterable[bytes | str | np.ndarray]) -> str:
    """The first 16 digits of a SHA-256. An array of numbers counts by its bytes."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, str):
            part = part.encode(errors="backslashreplace")
        elif isinstance(part, np.ndarray):
            part = part.tobytes()
        digest.update(len(part).to_bytes(8, "little"))
        digest.update(part)
    return digest.hexdigest()[:16]


def _fingerprint(calibration: Calibration) -> str:
    """It stands for how templates are made, and for the threshold."""
    method = json.dumps(calibration.summary()["method"], sort_keys=True)
    arrays = [values for _, values in sorted(calibration.cohort.arrays().items())]
    return content_digest([method, repr(calibration.threshold), *arrays])


def _settings(config: Options) -> dict[str, Setting]:
    settings = {}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        is_path = "role" in field.metadata and value not in field.metadata.get("names", ())
        settings[field.name] = portable_path(value) if value and is_path else value
        if field.name == "benchmarks":
            settings[field.name] = ",".join(map(portable_path, benchmark_paths(value)))
    return settings


def _changed(config: Options) -> dict[str, Setting]:
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    return {name: value for name, value in _settings(config).items() if value != defaults[name]}


# What an audit was asked to score, by which `compare` tells that two had the same pairs.


def digest_of(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(ascii(part).encode())
    return digest.hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class Roster:
    """What an audit was asked to score, by which `compare` tells that two had the same pairs.

    It includes the images in which no face was found. It holds only a digest of each group.

    Attributes:
        digest: the `pairs_digest` that the evaluation would have if no face had been missed.
        source: a digest of the embeddings or the scores, which tells one model from another.
        images: their paths, or none where they were given as bare arrays.
        people: each image's person.
        pairs: for a list, its `_pair_codes`, sorted; with no images, whether each pair is genuine.
        groups: rows of a name, a digest of its images or pairs, and one of their people.
    """

    digest: str
    source: str
    images: np.ndarray
    people: np.ndarray
    pairs: np.ndarray
    groups: np.ndarray

    def other_pairs(self, other: Roster) -> str:
        """The first difference in the images, the people or the pairs, or ""."""
        if bool(len(self.pairs)) != bool(len(other.pairs)):
            return "one is of all pairs, and the other of a list"
        if not (len(self.images) and len(other.images)):
            ours, theirs = (Counter(map(_name, side.people)) for side in (self, other))
            if person := min((ours - theirs) | (theirs - ours), default=""):
                return f"they have {ours[person]:,} and {theirs[person]:,} images of {person}"
            for row, (a, b) in enumerate(itertools.zip_longest(self.pairs, other.pairs), 1):
                if a != b:
                    return f"they part at pair {row:,}"
            return ""
        one, two = ([*map(loose_tail, side.images)] for side in (self, other))
        for side, tails, rest, word in ((self, one, two, "first"), (other, two, one, "second")):
            if extra := Counter(tails) - Counter(rest):
                return f"only the {word} has {side.images[tails.index(min(extra))]}"
        ids = [np.unique(side.people, return_inverse=True)[1] for side in (self, other)]
        for row in np.flatnonzero((ids[0] != ids[1]) | np.not_equal(one, two))[:1]:
            return (
                f"image {row + 1:,} is {self.images[row]} of {self.people[row]} in the first, and "
                f"{other.images[row]} of {other.people[row]} in the second"
            )
        for code in np.setxor1d(self.pairs, other.pairs)[:1]:
            a, b = self.images[list(divmod(code // 2, len(self.images)))]
            word, kind = ("second", "first")[code in self.pairs], ("impostor", "genuine")[code % 2]
            return f"only the {word} has the {kind} pair {a} and {b}"
        if len(self.pairs) != len(other.pairs):
            return f"they have {len(self.pairs):,} and {len(other.pairs):,} pairs, with repeats"
        return ""

    def other_groups(self, other: Roster) -> str:
        """The first difference in the groups, or ""."""
        column = 1 if len(self.pairs) or (len(self.images) and len(other.images)) else 2
        return first_other_group(
            *({str(row[0]): row[column] for row in side.groups} for side in (self, other))
        )


def first_other_group(ours: Mapping[str, object], theirs: Mapping[str, object]) -> str:
    """The first difference, or "". Each mapping has a digest or a count of each group's members."""
    for name in sorted(ours.keys() ^ theirs.keys()):
        return f"only the {'first' if name in ours else 'second'} has the group “{name}”"
    for name in sorted(name for name in ours if ours[name] != theirs[name]):
        return f"the group “{name}” has other members"
    return ""


def _name(person: str) -> str:
    return loose_name(last_name(person))
