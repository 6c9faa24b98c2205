"""The quality gate: is this face where the model puts what it cannot recognise?

A model embeds whatever it cannot recognise in a few places, whoever it shows, so that two such
photos match. `survey` finds those places.
"""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from lface_tf.calibration.formulas import NUMPY, Ops, Tensor, cosines, mean_of_largest
from lface_tf.calibration.templates import unit
from lface_tf.faces import ruins
from lface_tf.faces.ruins import PEOPLE, Ruin, bundled_faces, resized
from lface_tf.storage import open_arrays, stamp, unstamp, write_arrays

# MERGED: The quality gate: is this face where the model puts what it cannot recognise?
#
# A model embeds whatever it cannot recognise in a few places, whoever it shows, so that two such
# photos match. `survey` finds those places.


GATE_FILE = "gate.npz"


class Place(NamedTuple):
    """An embedding's nearness is the mean of its highest products with `directions`.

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


@dataclasses.dataclass(frozen=True)
class Gate:
    """With no arguments, it judges a face by its pixels alone.

    Attributes:
        places: by the word for a face that is there.
        waived: the shortfalls in a face's pixels that this model was trained for.
    """

    places: dict[str, Place] = dataclasses.field(default_factory=dict)
    waived: tuple[str, ...] = ()

    def faults(
        self, embeddings: np.ndarray, shortfalls: Sequence[Iterable[str]]
    ) -> list[list[str]]:
        """Why each face is refused. It passes with none."""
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
    def load(cls, path: Path, fingerprint: str) -> "Gate | None":
        """None if it is another model's."""
        with open_arrays(path) as arrays:
            header = unstamp("gate", arrays["header"].tobytes(), path)
            places = {
                name: Place(arrays[f"{name}_directions"], arrays[f"{name}_centre"], *settings)
                for name, settings in header["places"].items()
            }
        return cls(places, tuple(header["waived"])) if header["model"] == fingerprint else None


# MERGED: Finds a model's gate, by showing it the bundled faces as they are and ruined in many ways.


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


class Ruined(NamedTuple):
    """Some ruined faces' embeddings, and each one's row among the clean faces."""

    embeddings: np.ndarray
    sources: np.ndarray


@dataclasses.dataclass(frozen=True)
class Survey:
    """A model's embeddings of the bundled faces.

    Attributes:
        clean: it goes through the people twice.
        ruined: empty for a model that does not tell the people apart.
    """

    clean: np.ndarray
    ruined: dict[Ruin, Ruined]

    @classmethod
    def of(cls, embed: Callable[[np.ndarray], np.ndarray], size: int) -> "Survey":
        clean = embed(resized(bundled_faces(), size))
        ruined: dict[Ruin, Ruined] = {}
        if _separation(clean) >= _LEAST_SEPARATION:
            for ruin in (*_RUINS, *_COVERS):
                crops, sources = _ruined_crops(ruin)
                ruined[ruin] = Ruined(embed(resized(crops, size)), sources)
        return cls(clean, ruined)

    def without(self, left_out: Collection[Ruin]) -> "Survey":
        return Survey(self.clean, {r: own for r, own in self.ruined.items() if r not in left_out})

    def of_people(self, chosen: np.ndarray) -> "Survey":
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
    if not survey.ruined or _share_caught(survey) < _LEAST_CAUGHT:
        return Gate()
    return Gate({
        "unrecognisable": _with_limit(_unrecognisable, survey, _UNRECOGNISABLE),
        "covered": _with_limit(_covered, survey, _COVERED),
    })  # fmt: skip


def admitting(gate: Gate, embeddings: np.ndarray) -> Gate:
    """With its limits raised, where need be, so that faces like these pass."""
    places = {}
    for name, place in gate.places.items():
        nearness = place.nearness(NUMPY, embeddings)
        median = np.median(nearness)  # Robust, since a training set holds some junk.
        deviation = _DEVIATION_OVER_MAD * np.median(np.abs(nearness - median))
        places[name] = place._replace(limit=max(place.limit, float(median + _OWN * deviation)))
    return dataclasses.replace(gate, places=places)


def find_lenient_gate(survey: Survey) -> Gate:
    """For a trained model whose photos are gone: it may be for any camera that it suits."""
    centre, suited = survey.clean.mean(axis=0), {}
    for ruin in set(_POOR_CAMERAS) & set(survey.ruined):
        embeddings, sources = survey.ruined[ruin]
        cosines = np.sum(unit(embeddings - centre) * unit(survey.clean[sources] - centre), axis=1)
        if cosines.mean() >= _RECOGNISED:
            suited[ruin] = embeddings
    gate = find_gate(survey.without(suited))
    return functools.reduce(admitting, suited.values(), gate)


def _unrecognisable(survey: Survey) -> Place:
    return Place(np.concatenate(survey.shifts(_RUINS)), survey.clean.mean(axis=0), _NEIGHBOURS)


def _covered(survey: Survey) -> Place:
    """Square to the clean faces' mean, which holds what the bundled people have in common."""
    centre = survey.clean.mean(axis=0)
    means = np.array([own.mean(axis=0) for own in survey.shifts(_COVERS)])
    means -= np.outer(means @ centre, centre) / (centre @ centre)
    return Place(unit(means).astype(np.float32), centre, 1)


def _folds() -> list[np.ndarray]:
    """The people in each. A face is judged by a place that was found from other people."""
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


def _separation(clean: np.ndarray) -> float:
    scores, same = clean[:PEOPLE] @ clean[PEOPLE:].T, np.eye(PEOPLE, dtype=bool)
    spread = np.sqrt((scores[same].var() + scores[~same].var()) / 2)
    return float((scores[same].mean() - scores[~same].mean()) / (spread + 1e-6))


@functools.cache
def _ruined_crops(ruin: Ruin) -> tuple[np.ndarray, np.ndarray]:
    """The same in every run. Each is of another person, and comes with its row."""
    random = np.random.default_rng(zlib.crc32(ruin.__name__.encode()))
    people = random.permutation(PEOPLE)[: PEOPLE if ruin in _COVERS else _FACES_A_RUIN]
    photos = random.integers(2, size=len(people))
    crops = [ruin(Image.fromarray(crop), random) for crop in bundled_faces()[photos, people]]
    return np.array(crops), photos * PEOPLE + people
