"""The quality gate, which refuses faces whose embeddings resemble those of ruined images.

A model embeds whatever it cannot recognise in a few places, whoever the photo shows, so that two
such photos match. A survey finds those places: it shows the model the bundled faces, both as they
are and ruined in many ways.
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

from lface_tf.calibration.formulas import NUMPY, Ops, Tensor, cosines, mean_of_largest
from lface_tf.errors import LfaceError
from lface_tf.faces import offline, quality, ruins
from lface_tf.faces.ruins import PEOPLE, Ruin, bundled_faces, resized
from lface_tf.metrics.templates import unit
from lface_tf.models.record import ModelInfo
from lface_tf.storage import open_arrays, stamp, unstamp, write_arrays

_log = logging.getLogger(__name__)
# A change to the survey takes a new number, so that no cached gate is stale.
_CACHE_FOLDER = "gates-1"
# A shortfall is waived if this share of a model's training photos have it.
_USUAL = 0.1

_POOR_CAMERAS = (ruins.from_a_poor_camera, ruins.in_poor_light)
_RUINS = (
    ruins.blurred, ruins.shaken, ruins.shrunk, ruins.blocky, ruins.compressed, ruins.dark,
    ruins.noisy, ruins.washed_out, ruins.inverted, ruins.drawing, ruins.clutter, *_POOR_CAMERAS,
)  # fmt: skip
# These move an embedding too little for one face to show which way, so each has one mean direction.
_COVERS = (ruins.masked, ruins.in_sunglasses)
_FACES_A_RUIN, _NEIGHBOURS, _FOLDS = 24, 5, 5
# A face is refused this many deviations above the nearness of the clean bundled faces, and of the
# faces that the model was trained on. They were chosen on the people of LFW's cohort.
_UNRECOGNISABLE, _COVERED, _OWN = 2.7, 3.4, 3.5
_DEVIATION_OVER_MAD = 1.4826
# Below either of these, the bundled faces say nothing of the model, which then has no places: the
# deviations between its genuine and impostor scores, and the share of ruined faces that are caught.
_LEAST_SEPARATION, _LEAST_CAUGHT = 2.0, 0.5
# A poor camera's faces are still recognised if their mean cosine to the clean ones is this high.
_RECOGNISED = 0.3


Embed = Callable[[np.ndarray], np.ndarray]
# It gives some of the faces that a model was trained on, or None if they cannot be found.
TrainingCrops = Callable[[], np.ndarray | None]


@dataclasses.dataclass(frozen=True)
class Gate:
    """Decides which faces are too poor for a model. With no places, it judges pixels alone.

    Attributes:
        places: where poor faces are embedded, by the word that a refusal gives as its reason.
        waived: the shortfalls in a face's pixels that this model was trained for.
    """

    places: dict[str, Place] = dataclasses.field(default_factory=dict)
    waived: tuple[str, ...] = ()

    def faults(
        self, embeddings: np.ndarray, shortfalls: Sequence[Iterable[str]]
    ) -> list[list[str]]:
        """The reasons to refuse each face. A face with no reason passes."""
        found = [[fault for fault in own if fault not in self.waived] for own in shortfalls]
        for name, place in self.places.items():
            for row in np.flatnonzero(place.holds(NUMPY, embeddings)):
                found[row].append(name)
        return found

    def save(self, path: Path, fingerprint: str) -> None:
        arrays: dict[str, np.ndarray] = {}
        places = {}
        for name, place in self.places.items():
            arrays |= {f"{name}_directions": place.directions, f"{name}_centre": place.centre}
            places[name] = place.neighbours, place.limit
        header = stamp("gate", {"model": fingerprint, "places": places, "waived": self.waived})
        write_arrays(path, {"header": np.frombuffer(header.encode(), np.uint8), **arrays})

    @classmethod
    def load(cls, path: Path, fingerprint: str) -> Gate | None:
        """The gate in the file, or None if it belongs to another model."""
        with open_arrays(path) as arrays:
            header = unstamp("gate", arrays["header"].tobytes(), path)
            places = {
                name: Place(arrays[f"{name}_directions"], arrays[f"{name}_centre"], *settings)
                for name, settings in header["places"].items()
            }
        return cls(places, tuple(header["waived"])) if header["model"] == fingerprint else None


class Place(NamedTuple):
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

    def holds(self, ops: Ops, embeddings: Tensor) -> Tensor:
        return self.nearness(ops, embeddings) > self.limit


def open_gate(
    embed: Embed,
    info: ModelInfo,
    stored: Sequence[Path],
    training_crops: TrainingCrops | None = None,
) -> Gate:
    """A model's gate from one of the `stored` files, from the user's cache, or from a survey."""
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
    """Surveys a model, which takes seconds. Faces like those that it was trained on will pass."""
    survey = Survey.of(embed, size)
    gate = find_gate(survey)
    if not (gate.places and training_crops):
        return gate
    crops = training_crops()
    if crops is None:
        return find_lenient_gate(survey)
    return Gate(admitting(gate, embed(crops)).places, _usual_shortfalls(crops))


def _cache() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("LFACE_CACHE") or Path(caches, "lface"))


class Ruined(NamedTuple):
    """Some ruined faces' embeddings, and each one's row among the clean faces."""

    embeddings: np.ndarray
    sources: np.ndarray


@dataclasses.dataclass(frozen=True)
class Survey:
    """A model's embeddings of the bundled faces.

    Attributes:
        clean: the first photo of each person, and then the second of each.
        ruined: by the kind of ruin. It is empty for a model that does not tell the people apart.
    """

    clean: np.ndarray
    ruined: dict[Ruin, Ruined]

    @classmethod
    def of(cls, embed: Embed, size: int) -> Survey:
        clean = embed(resized(bundled_faces(), size))
        ruined: dict[Ruin, Ruined] = {}
        if (
            separation(clean[:PEOPLE] @ clean[PEOPLE:].T, np.eye(PEOPLE, dtype=bool))
            >= _LEAST_SEPARATION
        ):
            for ruin in (*_RUINS, *_COVERS):
                crops, sources = _ruined_crops(ruin)
                ruined[ruin] = Ruined(embed(resized(crops, size)), sources)
        return cls(clean, ruined)

    def without(self, left_out: Collection[Ruin]) -> Survey:
        return Survey(self.clean, {r: own for r, own in self.ruined.items() if r not in left_out})

    def of_people(self, chosen: np.ndarray) -> Survey:
        """With the ruined faces of only those people for whom `chosen` is true."""
        kept = {}
        for ruin, (embeddings, sources) in self.ruined.items():
            rows = chosen[sources % PEOPLE]
            kept[ruin] = Ruined(embeddings[rows], sources[rows])
        return Survey(self.clean, kept)

    def shifts(self, kinds: Collection[Ruin]) -> list[np.ndarray]:
        """For each kind, its faces' embeddings less what is left in them of the person."""
        found = []
        for embeddings, sources in (self.ruined[ruin] for ruin in kinds if ruin in self.ruined):
            clean = self.clean[sources]
            found.append(embeddings - np.sum(embeddings * clean, axis=1, keepdims=True) * clean)
        return found


def find_gate(survey: Survey) -> Gate:
    """The gate has no places if the survey cannot tell ruined faces from clean ones."""
    if not survey.ruined or _share_caught(survey) < _LEAST_CAUGHT:
        return Gate()
    return Gate({
        "unrecognisable": _with_limit(_unrecognisable, survey, _UNRECOGNISABLE),
        "covered": _with_limit(_covered, survey, _COVERED),
    })  # fmt: skip


def admitting(gate: Gate, embeddings: np.ndarray) -> Gate:
    """The gate with its limits raised, where need be, so that faces like these pass."""
    places = {}
    for name, place in gate.places.items():
        nearness = place.nearness(NUMPY, embeddings)
        median = np.median(nearness)  # Robust, since a training set holds some junk.
        deviation = _DEVIATION_OVER_MAD * np.median(np.abs(nearness - median))
        places[name] = place._replace(limit=max(place.limit, float(median + _OWN * deviation)))
    return dataclasses.replace(gate, places=places)


def find_lenient_gate(survey: Survey) -> Gate:
    """The gate of a trained model whose training photos are gone.

    The model may have been trained for a poor camera, so each kind that it recognises is let in.
    """
    centre, suited = survey.clean.mean(axis=0), {}
    for ruin in set(_POOR_CAMERAS) & set(survey.ruined):
        embeddings, sources = survey.ruined[ruin]
        cosines = np.sum(unit(embeddings - centre) * unit(survey.clean[sources] - centre), axis=1)
        if cosines.mean() >= _RECOGNISED:
            suited[ruin] = embeddings
    gate = find_gate(survey.without(suited))
    return functools.reduce(admitting, suited.values(), gate)


def _usual_shortfalls(crops: np.ndarray) -> tuple[str, ...]:
    """The faults in the pixels that are common among these training faces."""
    measures = [quality.measure(offline.NUMPY, crop, np.float32(1)) for crop in resized(crops, 112)]
    shares = dict(
        zip(quality.LEAST, quality.shortfalls(np.array(measures)).mean(axis=0), strict=True)
    )
    shares["too small"] = shares["blurred"]  # A crop does not say how small its face was.
    return tuple(fault for fault, share in shares.items() if share >= _USUAL)


def _unrecognisable(survey: Survey) -> Place:
    return Place(np.concatenate(survey.shifts(_RUINS)), survey.clean.mean(axis=0), _NEIGHBOURS)


def _covered(survey: Survey) -> Place:
    """Its directions are orthogonal to the clean faces' mean, which all bundled people share."""
    centre = survey.clean.mean(axis=0)
    means = np.array([own.mean(axis=0) for own in survey.shifts(_COVERS)])
    means -= np.outer(means @ centre, centre) / (centre @ centre)
    return Place(unit(means).astype(np.float32), centre, 1)


def _folds() -> list[np.ndarray]:
    """The people in each fold. A face is judged by a place that was found from other people."""
    return [np.arange(PEOPLE) % _FOLDS == fold for fold in range(_FOLDS)]


def _with_limit(find: Callable[[Survey], Place], survey: Survey, deviations: float) -> Place:
    nearness = [
        find(survey.of_people(~fold)).nearness(NUMPY, survey.clean[np.tile(fold, 2)])
        for fold in _folds()
    ]
    return find(survey)._replace(limit=float(np.mean(nearness) + deviations * np.std(nearness)))


def _share_caught(survey: Survey) -> float:
    limit, caught = _with_limit(_unrecognisable, survey, _UNRECOGNISABLE).limit, []
    for fold in _folds():
        place = _unrecognisable(survey.of_people(~fold))
        for embeddings, _ in survey.without(_COVERS).of_people(fold).ruined.values():
            caught.append(place.nearness(NUMPY, embeddings) > limit)
    return float(np.concatenate(caught).mean())


def separation(scores: np.ndarray, same: np.ndarray) -> float:
    """How many standard deviations the pairs of the `same` person score above the others."""
    spread = np.sqrt((scores[same].var() + scores[~same].var()) / 2)
    return float(np.nan_to_num((scores[same].mean() - scores[~same].mean()) / (spread + 1e-6)))


@functools.cache
def _ruined_crops(ruin: Ruin) -> tuple[np.ndarray, np.ndarray]:
    """Ruined crops of different people, the same in every run, and their rows among the clean."""
    random = np.random.default_rng(zlib.crc32(ruin.__name__.encode()))
    people = random.permutation(PEOPLE)[: PEOPLE if ruin in _COVERS else _FACES_A_RUIN]
    photos = random.integers(2, size=len(people))
    crops = [ruin(Image.fromarray(crop), random) for crop in bundled_faces()[photos, people]]
    return np.array(crops), photos * PEOPLE + people
