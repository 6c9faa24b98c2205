"""Divides prepared data into what a run trains on, and what it holds out."""

import dataclasses
import functools
import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import numpy as np

from lface_tf.data.pipeline import read_pixels
from lface_tf.data.prepared import PreparedData
from lface_tf.data.records import parse
from lface_tf.data.split import own_name, shuffled
from lface_tf.errors import LfaceError, some_of
from lface_tf.metrics.pairs import first_of_each

_log = logging.getLogger(__name__)
_MAX_DEFAULT_HELD_OUT = 200
_MAX_VALIDATION_IMAGES, _MAX_IMAGES_OF_A_PERSON = 10_000, 20
_READ_AT_ONCE = 512


@dataclasses.dataclass(frozen=True)
class Part:
    """Some of the records of a prepared folder."""

    data: PreparedData
    rows: np.ndarray

    @property
    def labels(self) -> np.ndarray:
        return self.data.index["label"][self.rows]

    @functools.cached_property
    def names(self) -> list[str]:
        """The people, in the order of their labels."""
        return [self.data.manifest.classes[label] for label in np.unique(self.labels)]

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.data.manifest.digest.encode() + self.rows.tobytes()).hexdigest()

    def take(self, places: np.ndarray | slice) -> "Part":
        return Part(self.data, self.rows[places])

    def classes_of(self, other: "Part") -> np.ndarray:
        """The place among `names` of each image of `other`, a part with no other people."""
        return np.searchsorted(np.unique(self.labels), other.labels)

    def pieces(self) -> Iterator["Part"]:
        for start in range(0, len(self.rows), _READ_AT_ONCE):
            yield self.take(slice(start, start + _READ_AT_ONCE))

    def embedded(self, embed: Callable[[np.ndarray], np.ndarray], size: int) -> np.ndarray:
        """Only a few of the images are in memory at a time."""
        return np.concatenate([embed(read_pixels(self.data, p.rows, size)) for p in self.pieces()])

    def capped(self) -> "Part":
        """Few enough images to verify on all their pairs every epoch."""
        kept = first_of_each(self.labels, _MAX_IMAGES_OF_A_PERSON)
        return self.take(kept[:_MAX_VALIDATION_IMAGES])


def whole(data: PreparedData) -> Part:
    return Part(data, np.arange(len(data.index)))


def hold_out_people(
    data: PreparedData,
    count: int | None,
    trained_on: Collection[str] = (),
    *,
    resuming: bool = False,
) -> tuple[Part, Part | None]:
    """The rest, and the held-out people: the same for every seed, so that runs can be compared.

    People who would flatter the figures are taken last: those whom the network was `trained_on`,
    and namesakes, who may be one person. A run that is `resuming` has made that choice already.
    """
    classes, images = data.manifest.classes, np.bincount(data.index["label"])
    able = {name: label for label, name in enumerate(classes) if images[label] > 1}
    if count is None:
        count = max(min(len(able) // 10, _MAX_DEFAULT_HELD_OUT), 2) if len(able) >= 8 else 0
    if count > min(len(able), len(classes) - 2):
        raise LfaceError(
            f"`validation_people={count}` is too many: the data has {len(classes):,} people, "
            f"{len(able):,} of them with two or more images, and training needs two."
        )
    namesakes = Counter(() if resuming else map(own_name, classes))
    order = shuffled(able, "validation")
    order.sort(key=lambda name: name in trained_on or namesakes[own_name(name)] > 1)
    held = [able[name] for name in order[:count]]
    return _split(whole(data), np.isin(data.index["label"], held))


def hold_out_photos(part: Part, count: int) -> tuple[Part, Part | None]:
    """The rest, and `count` photos of each person but never over half. The same for every seed."""
    if not count:
        return part, None
    labels = part.labels
    order = np.lexsort((np.random.default_rng(0).random(len(labels)), labels))
    rank = np.empty(len(labels), int)
    rank[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    held = rank < np.minimum(count, np.bincount(labels) // 2)[labels]
    if not held.any():
        raise LfaceError("`validation_photos` needs people with two or more photos.")
    return _split(part, held)


def _split(part: Part, held: np.ndarray) -> tuple[Part, Part | None]:
    return part.take(~held), part.take(held) if held.any() else None


def other_people(folder: Path, training: PreparedData) -> Part:
    """`validation_data`. Record files number their people, so equal numbers prove nothing."""
    data = PreparedData(folder)
    part, (ours, theirs) = whole(data).capped(), (d.manifest.classes for d in (training, data))
    if shared := set(ours) & set(theirs):
        numbered = all(name.isdecimal() for name in (*ours, *theirs))
        alike = whole(training).take(np.isin(ours, list(shared))[training.index["label"]])
        if not numbered or not set(_digests(part)).isdisjoint(_digests(alike)):
            raise LfaceError(
                f"`validation_data` has people who are in `data`: {some_of(sorted(shared))}."
            )
        _log.warning(
            "Both sets number their people, and %s numbers are in both. They share no photo, so "
            "they are taken to be other people. If they are not, the held-out figures flatter.",
            f"{len(shared):,}",
        )
    if not 2 <= len(part.names) < len(part.rows):
        raise LfaceError("`validation_data` needs two people, and two images of one of them.")
    return part


def _digests(part: Part) -> Iterator[bytes]:
    for piece in part.pieces():
        for image in parse(part.data.read(piece.rows))[0].numpy():
            yield hashlib.sha256(image).digest()
