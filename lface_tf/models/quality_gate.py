"""The quality gate, which refuses faces whose embeddings resemble those of badly degraded images.

A model gives similar embeddings to all that it cannot recognise, so two such photos match whoever
they show. To find the regions where those embeddings lie, we probe the model with the bundled
faces, both as they are and degraded in many ways.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import os
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from lface_tf.calibration.formulas import (
    NUMPY,
    Ops,
    Tensor,
    cosines,
    mean_of_largest,
    median_and_mad,
)
from lface_tf.errors import LfaceError
from lface_tf.faces import degradations, numpy_backend, pixel_checks
from lface_tf.faces.degradations import Degradation
from lface_tf.faces.orl import PEOPLE, bundled_faces, resized
from lface_tf.metrics.templates import unit
from lface_tf.models.record import ModelInfo
from lface_tf.storage import open_arrays, stamp, unstamp, write_arrays

_log = logging.getLogger(__name__)
# A change to the probes takes a new number, so that no cached gate is stale.
_CACHE_FOLDER = "gates-1"
# A defect in the pixels is waived if this share of a model's training photos have it.
_USUAL_SHARE = 0.1

_POOR_CAMERAS = (degradations.from_a_poor_camera, degradations.in_poor_light)
_DEGRADATIONS = (
    degradations.blurred, degradations.shaken, degradations.shrunk, degradations.blocky,
    degradations.compressed, degradations.dark, degradations.noisy, degradations.washed_out,
    degradations.inverted, degradations.drawing, degradations.clutter, *_POOR_CAMERAS,
)  # fmt: skip
# These move an embedding too little for one face to show which way, so each has one mean direction.
_COVERS = (degradations.masked, degradations.in_sunglasses)
_FACES_EACH, _NEIGHBOURS, _FOLDS = 24, 5, 5
# Each region's limit is this many standard deviations above the clean bundled faces' nearness to
# it. We chose these numbers, and the next, on the people of LFW's cohort.
_UNRECOGNISABLE_SIGMAS, _COVERED_SIGMAS = 2.7, 3.4
# A limit is also at least this many above the median of the faces that the model was trained on.
_TRAINING_SIGMAS = 3.5
# A model gets no regions if the bundled faces say nothing of it. That is so if its genuine and
# impostor scores are under this many deviations apart, or if the regions catch under this share.
_LEAST_SEPARATION, _LEAST_CAUGHT = 2.0, 0.5
# A poor camera's faces are still recognised if their mean cosine to the clean ones is this high.
_RECOGNISED = 0.3


Embed = Callable[[np.ndarray], np.ndarray]
# It gives some of the faces that a model was trained on, or None if they cannot be found.
TrainingCrops = Callable[[], np.ndarray | None]


@dataclasses.dataclass(frozen=True)
class Gate:
    """Decides which faces are too poor for a model. With no regions, it judges pixels alone.

    Attributes:
        regions: where poor faces are embedded, by the word that a refusal gives as its reason.
        waived: the defects in a face's pixels that this model was trained for.
    """

    regions: dict[str, Region] = dataclasses.field(default_factory=dict)
    waived: tuple[str, ...] = ()

    def faults(self, embeddings: np.ndarray, defects: Sequence[Iterable[str]]) -> list[list[str]]:
        """The reasons to refuse each face. A face with no reason passes."""
        found = [[fault for fault in of_face if fault not in self.waived] for of_face in defects]
        for name, region in self.regions.items():
            for row in np.flatnonzero(region.contains(NUMPY, embeddings)):
                found[row].append(name)
        return found

    def save(self, path: Path, fingerprint: str) -> None:
        arrays: dict[str, np.ndarray] = {}
        regions = {}
        for name, region in self.regions.items():
            arrays |= {f"{name}_directions": region.directions, f"{name}_centre": region.centre}
            regions[name] = region.neighbours, region.limit
        header = stamp("gate", {"model": fingerprint, "places": regions, "waived": self.waived})
        write_arrays(path, {"header": np.frombuffer(header.encode(), np.uint8), **arrays})

    @classmethod
    def load(cls, path: Path, fingerprint: str) -> Gate | None:
        """The gate in the file, or None if it belongs to another model."""
        with open_arrays(path) as arrays:
            header = unstamp("gate", arrays["header"].tobytes(), path)
            regions = {
                name: Region(arrays[f"{name}_directions"], arrays[f"{name}_centre"], *settings)
                for name, settings in header["places"].items()
            }
        return cls(regions, tuple(header["waived"])) if header["model"] == fingerprint else None


class Region(NamedTuple):
    """A region of the embeddings' space that holds poor faces.

    An embedding's nearness to it is the mean of its highest products with `directions`.

    Attributes:
        centre: the clean faces' mean embedding, which is taken off first.
        neighbours: how many products make the mean.
        limit: a face is refused above this nearness.
    """

    directions: np.ndarray
    centre: np.ndarray
    neighbours: int
    limit: float = np.inf

    def nearness(self, ops: Ops, embeddings: Tensor) -> Tensor:
        products = cosines(ops, embeddings - self.centre, self.directions)
        return mean_of_largest(ops, products, self.neighbours)

    def contains(self, ops: Ops, embeddings: Tensor) -> Tensor:
        return self.nearness(ops, embeddings) > self.limit


def load_or_make_gate(
    embed: Embed,
    info: ModelInfo,
    stored: Sequence[Path],
    training_crops: TrainingCrops | None = None,
) -> Gate:
    """A model's gate from one of the `stored` files, from the user's cache, or made anew."""
    cached = _cache() / _CACHE_FOLDER / f"{info.fingerprint.encode().hex()}.npz"
    for file in (*stored, cached):
        # A gate that is missing or damaged can be made again.
        with contextlib.suppress(OSError, LfaceError, LookupError, TypeError):
            if gate := Gate.load(file, info.fingerprint):
                return gate
    gate = make_gate(embed, info.image_size, training_crops)
    try:
        gate.save(cached, info.fingerprint)
    except OSError as error:
        _log.info("The quality gate cannot be cached (%s). Set LFACE_CACHE to a folder.", error)
    return gate


def make_gate(embed: Embed, size: int, training_crops: TrainingCrops | None = None) -> Gate:
    """Probes a model, which takes seconds. Faces like those that it was trained on will pass."""
    probes = ProbeEmbeddings.of(embed, size)
    gate = fit_gate(probes)
    if not (gate.regions and training_crops):
        return gate
    crops = training_crops()
    if crops is None:
        return fit_lenient_gate(probes)
    return Gate(widened_to_pass(gate, embed(crops)).regions, _usual_defects(crops))


def _cache() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("LFACE_CACHE") or Path(caches, "lface"))


class DegradedFaces(NamedTuple):
    """Some degraded faces' embeddings, and each one's row among the clean faces."""

    embeddings: np.ndarray
    sources: np.ndarray


@dataclasses.dataclass(frozen=True)
class ProbeEmbeddings:
    """A model's embeddings of the bundled faces.

    Attributes:
        clean: the first photo of each person, and then the second of each.
        degraded: by the kind of degradation. It is empty if the model cannot tell the people apart.
    """

    clean: np.ndarray
    degraded: dict[Degradation, DegradedFaces]

    @classmethod
    def of(cls, embed: Embed, size: int) -> ProbeEmbeddings:
        clean = embed(resized(bundled_faces(), size))
        degraded: dict[Degradation, DegradedFaces] = {}
        if (
            separation(clean[:PEOPLE] @ clean[PEOPLE:].T, np.eye(PEOPLE, dtype=bool))
            >= _LEAST_SEPARATION
        ):
            for degradation in (*_DEGRADATIONS, *_COVERS):
                crops, sources = _degraded_crops(degradation)
                degraded[degradation] = DegradedFaces(embed(resized(crops, size)), sources)
        return cls(clean, degraded)

    def without(self, left_out: Collection[Degradation]) -> ProbeEmbeddings:
        return ProbeEmbeddings(
            self.clean, {r: faces for r, faces in self.degraded.items() if r not in left_out}
        )

    def of_people(self, chosen: np.ndarray) -> ProbeEmbeddings:
        """With the degraded faces of only those people for whom `chosen` is true."""
        kept = {}
        for degradation, (embeddings, sources) in self.degraded.items():
            rows = chosen[sources % PEOPLE]
            kept[degradation] = DegradedFaces(embeddings[rows], sources[rows])
        return ProbeEmbeddings(self.clean, kept)

    def residuals(self, kinds: Collection[Degradation]) -> list[np.ndarray]:
        """For each kind, its faces' embeddings, with each one's clean embedding projected out."""
        found = []
        for embeddings, sources in (
            self.degraded[degradation] for degradation in kinds if degradation in self.degraded
        ):
            clean = self.clean[sources]
            found.append(embeddings - np.sum(embeddings * clean, axis=1, keepdims=True) * clean)
        return found


def fit_gate(probes: ProbeEmbeddings) -> Gate:
    """The gate has no regions if the model cannot tell degraded faces from clean ones."""
    if not probes.degraded or _share_caught(probes) < _LEAST_CAUGHT:
        return Gate()
    return Gate({
        "unrecognisable": _with_limit(_unrecognisable, probes, _UNRECOGNISABLE_SIGMAS),
        "covered": _with_limit(_covered, probes, _COVERED_SIGMAS),
    })  # fmt: skip


def widened_to_pass(gate: Gate, embeddings: np.ndarray) -> Gate:
    """The gate with its limits raised, where need be, so that faces like these pass."""
    regions = {}
    for name, region in gate.regions.items():
        # A training set holds some junk, which would move a mean.
        median, deviation = median_and_mad(region.nearness(NUMPY, embeddings))
        regions[name] = region._replace(
            limit=max(region.limit, median + _TRAINING_SIGMAS * deviation)
        )
    return dataclasses.replace(gate, regions=regions)


def fit_lenient_gate(probes: ProbeEmbeddings) -> Gate:
    """The gate of a trained model whose training photos are gone.

    The model may have been trained for a poor camera, so each kind that it recognises is let in.
    """
    centre, suited = probes.clean.mean(axis=0), {}
    for degradation in set(_POOR_CAMERAS) & set(probes.degraded):
        embeddings, sources = probes.degraded[degradation]
        cosines = np.sum(unit(embeddings - centre) * unit(probes.clean[sources] - centre), axis=1)
        if cosines.mean() >= _RECOGNISED:
            suited[degradation] = embeddings
    gate = fit_gate(probes.without(suited))
    return functools.reduce(widened_to_pass, suited.values(), gate)


def _usual_defects(crops: np.ndarray) -> tuple[str, ...]:
    """The faults in the pixels that are common among these training faces."""
    measures = [
        pixel_checks.measure(numpy_backend.IMAGE_OPS, crop, np.float32(1))
        for crop in resized(crops, 112)
    ]
    shares = dict(
        zip(
            pixel_checks.LEAST,
            pixel_checks.defects(np.array(measures)).mean(axis=0),
            strict=True,
        )
    )
    shares["too small"] = shares["blurred"]  # A crop does not say how small its face was.
    return tuple(fault for fault, share in shares.items() if share >= _USUAL_SHARE)


def _unrecognisable(probes: ProbeEmbeddings) -> Region:
    return Region(
        np.concatenate(probes.residuals(_DEGRADATIONS)), probes.clean.mean(axis=0), _NEIGHBOURS
    )


def _covered(probes: ProbeEmbeddings) -> Region:
    """Its directions are orthogonal to the clean faces' mean, which all bundled people share."""
    centre = probes.clean.mean(axis=0)
    means = np.array([residuals.mean(axis=0) for residuals in probes.residuals(_COVERS)])
    means -= np.outer(means @ centre, centre) / (centre @ centre)
    return Region(unit(means).astype(np.float32), centre, 1)


def _folds() -> list[np.ndarray]:
    """The people in each fold. A face is judged by a region that was found from other people."""
    return [np.arange(PEOPLE) % _FOLDS == fold for fold in range(_FOLDS)]


def _with_limit(
    find: Callable[[ProbeEmbeddings], Region], probes: ProbeEmbeddings, deviations: float
) -> Region:
    nearness = [
        find(probes.of_people(~fold)).nearness(NUMPY, probes.clean[np.tile(fold, 2)])
        for fold in _folds()
    ]
    return find(probes)._replace(limit=float(np.mean(nearness) + deviations * np.std(nearness)))


def _share_caught(probes: ProbeEmbeddings) -> float:
    limit, caught = _with_limit(_unrecognisable, probes, _UNRECOGNISABLE_SIGMAS).limit, []
    for fold in _folds():
        region = _unrecognisable(probes.of_people(~fold))
        for embeddings, _ in probes.without(_COVERS).of_people(fold).degraded.values():
            caught.append(region.nearness(NUMPY, embeddings) > limit)
    return float(np.concatenate(caught).mean())


def separation(scores: np.ndarray, same: np.ndarray) -> float:
    """How many standard deviations the pairs of the `same` person score above the others."""
    spread = np.sqrt((scores[same].var() + scores[~same].var()) / 2)
    return float(np.nan_to_num((scores[same].mean() - scores[~same].mean()) / (spread + 1e-6)))


@functools.cache
def _degraded_crops(degradation: Degradation) -> tuple[np.ndarray, np.ndarray]:
    """Degraded crops of different people, the same in every run, and their clean rows."""
    random = np.random.default_rng(zlib.crc32(degradation.__name__.encode()))
    people = random.permutation(PEOPLE)[: PEOPLE if degradation in _COVERS else _FACES_EACH]
    photos = random.integers(2, size=len(people))
    crops = [degradation(Image.fromarray(crop), random) for crop in bundled_faces()[photos, people]]
    return np.array(crops), photos * PEOPLE + people
