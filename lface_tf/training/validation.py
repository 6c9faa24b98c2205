"""Holds people and photos out of training, and verifies the model on them."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import logging
import math
import shlex
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lface_tf.audit.dataset import AuditSet
from lface_tf.audit.provenance import portable_path
from lface_tf.audit.result import AuditedModel, Evaluation, audit_provenance, run_audit
from lface_tf.audit.settings import Criteria
from lface_tf.data.pipeline import parse, read_pixels
from lface_tf.data.prepared import PreparedData, is_prepared, own_name, shuffled
from lface_tf.errors import LfaceError, some_of
from lface_tf.formats.embeddings import Embeddings
from lface_tf.formats.folders import person_of
from lface_tf.metrics.pairs import AllPairs, first_of_each
from lface_tf.metrics.rates import CHANCE_EER, measure_curve, threshold_at
from lface_tf.metrics.templates import Templates
from lface_tf.models.record import RUN_FMR, ModelInfo, supports_threshold
from lface_tf.training.run import RunFolder
from lface_tf.training.settings import TrainConfig

_log = logging.getLogger(__name__)
_MAX_DEFAULT_HELD_OUT = 200
_MAX_VALIDATION_IMAGES, _MAX_IMAGES_OF_A_PERSON = 10_000, 20
_READ_AT_ONCE = 512

Describe = Callable[[np.ndarray], tuple[np.ndarray, Any]]


@dataclasses.dataclass(frozen=True)
class Subset:
    """Some of the records of a prepared folder."""

    data: PreparedData
    rows: np.ndarray

    @classmethod
    def whole(cls, data: PreparedData) -> Subset:
        return cls(data, np.arange(len(data.index)))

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

    def take(self, places: np.ndarray | slice) -> Subset:
        return Subset(self.data, self.rows[places])

    def classes_of(self, other: Subset) -> np.ndarray:
        """Each image's place among `names`. `other` must have only people of this subset."""
        return np.searchsorted(np.unique(self.labels), other.labels)

    def pieces(self) -> Iterator[Subset]:
        for start in range(0, len(self.rows), _READ_AT_ONCE):
            yield self.take(slice(start, start + _READ_AT_ONCE))

    def described(self, describe: Describe, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the embeddings and the features, with only a few images in memory at a time."""
        pieces = [describe(read_pixels(self.data, piece.rows, size)) for piece in self.pieces()]
        embeddings, features = map(np.concatenate, zip(*pieces, strict=True))
        return embeddings, features

    def capped(self) -> Subset:
        """Keeps so few images that all their pairs can be verified every epoch."""
        kept = first_of_each(self.labels, _MAX_IMAGES_OF_A_PERSON)
        return self.take(kept[:_MAX_VALIDATION_IMAGES])


def hold_out_people(
    data: PreparedData,
    count: int | None,
    trained_on: Collection[str] = (),
    *,
    resuming: bool = False,
) -> tuple[Subset, Subset | None]:
    """Returns the training images and the held-out ones. Every seed holds out the same people.

    People who would flatter the figures are taken last: those whom the network was `trained_on`,
    and namesakes, who may be one person. For a run that is `resuming`, `trained_on` alone gives
    back the choice that it made before.
    """
    classes, images = data.manifest.classes, np.bincount(data.index["label"])
    eligible = {name: label for label, name in enumerate(classes) if images[label] > 1}
    if count is None:
        count = max(min(len(eligible) // 10, _MAX_DEFAULT_HELD_OUT), 2) if len(eligible) >= 8 else 0
    if count > min(len(eligible), len(classes) - 2):
        raise LfaceError(
            f"`validation_people={count}` is too many: the data has {len(classes):,} people, "
            f"{len(eligible):,} of them with two or more images, and training needs two."
        )
    namesakes = Counter(() if resuming else map(own_name, classes))
    order = shuffled(eligible, "validation")
    order.sort(key=lambda name: name in trained_on or namesakes[own_name(name)] > 1)
    held = [eligible[name] for name in order[:count]]
    return _split(Subset.whole(data), np.isin(data.index["label"], held))


def hold_out_photos(subset: Subset, count: int) -> tuple[Subset, Subset | None]:
    """Holds out `count` photos of each person, but never over half. Every seed takes the same."""
    if not count:
        return subset, None
    labels = subset.labels
    order = np.lexsort((np.random.default_rng(0).random(len(labels)), labels))
    rank = np.empty(len(labels), int)
    rank[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    held = rank < np.minimum(count, np.bincount(labels) // 2)[labels]
    if not held.any():
        raise LfaceError("`validation_photos` needs people with two or more photos.")
    return _split(subset, held)


def other_people(folder: Path, training: PreparedData) -> Subset:
    """Opens `validation_data`, and refuses it if it shares people with the training data.

    Record files number their people from 0, so equal numbers count only if a photo is shared too.
    """
    if folder.is_dir() and not is_prepared(folder):
        raise LfaceError(
            f"`validation_data`: {folder} is not prepared data. Run `lface prepare` on a folder of "
            "people. RFW's and IJB's folders go in `benchmarks`."
        )
    data = PreparedData(folder)
    subset = Subset.whole(data).capped()
    ours, theirs = training.manifest.classes, data.manifest.classes
    if shared := set(ours) & set(theirs):
        numbered = all(name.isdecimal() for name in (*ours, *theirs))
        alike = Subset.whole(training).take(np.isin(ours, list(shared))[training.index["label"]])
        if not numbered or not set(_digests(subset)).isdisjoint(_digests(alike)):
            raise LfaceError(
                f"`validation_data` has people who are in `data`: {some_of(sorted(shared))}."
            )
        _log.warning(
            "Both sets number their people, and %s numbers are in both. They share no photo, so "
            "they are taken to be other people. If they are not, the held-out figures flatter.",
            f"{len(shared):,}",
        )
    if not 2 <= len(subset.names) < len(subset.rows):
        raise LfaceError("`validation_data` needs two people, and two images of one of them.")
    return subset


def held_out_figures(held_out: Subset, embeddings: np.ndarray) -> dict[str, float]:
    """An epoch's figures on all pairs. With enough people, they include the model's threshold."""
    pairs, images = all_pairs(held_out, embeddings), np.bincount(held_out.labels)
    curve = measure_curve(pairs)
    figures = {
        "val_eer": curve.eer,
        "val_auc": curve.auc,
        "val_fmr": RUN_FMR,
        "val_tar": curve.tar_at(RUN_FMR),
        "val_people": len(held_out.names),
        "val_impostors": (len(held_out.rows) ** 2 - int(images @ images)) // 2,
    }
    if supports_threshold(len(held_out.names)):
        figures["val_threshold"] = threshold_at(pairs, curve, RUN_FMR)
    return figures


def all_pairs(held_out: Subset, embeddings: np.ndarray) -> AllPairs:
    return AllPairs(Templates.of(embeddings), held_out.classes_of(held_out), len(held_out.names))


def audit_held_out(
    run: RunFolder, info: ModelInfo, held_out: Subset, embeddings: np.ndarray, features: np.ndarray
) -> Evaluation:
    """The audit that `lface evaluate` would make of these images.

    It needs the features to find look-alikes. The threshold is the model's own, if it has one.
    """
    people = [held_out.names[place] for place in held_out.classes_of(held_out)]
    paths = [f"{person}/{row}" for person, row in zip(people, held_out.rows, strict=True)]
    ordered = sorted(paths)
    embedded = Embeddings(paths, embeddings, model=info.fingerprint, features=features)
    dataset = AuditSet(ordered, [*map(person_of, ordered)]).with_embeddings(embedded.only(ordered))
    criteria = Criteria(fmr=RUN_FMR if info.threshold is None else None)
    again = f"lface train --flagfile={shlex.quote(portable_path(run.path))}/{run.flags.name}"
    provenance = audit_provenance(again, criteria, dataset)
    return run_audit(dataset, AuditedModel.of_model(run.path, info), criteria, provenance)


def is_at_chance(
    evaluation: Evaluation | None, accuracy: float, people: int, config: TrainConfig
) -> bool:
    """With nobody held out, it goes by the last epoch's `accuracy` on the training images."""
    if not evaluation:
        # A step chooses only among the classes that it has sampled, which makes guessing easier.
        choices = min(people, max(math.ceil(config.sample_rate * people), config.batch_size))
        return accuracy < min(3 / choices, 1 / choices + 0.1)
    _, highest = evaluation.eer.interval or (0, 0)
    return evaluation.eer > CHANCE_EER or highest >= 0.5


def _split(subset: Subset, held: np.ndarray) -> tuple[Subset, Subset | None]:
    return subset.take(~held), subset.take(held) if held.any() else None


def _digests(subset: Subset) -> Iterator[bytes]:
    for piece in subset.pieces():
        for image in parse(subset.data.read(piece.rows))[0].numpy():
            yield hashlib.sha256(image).digest()
