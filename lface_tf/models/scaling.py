"""How a network wants its pixels scaled: as the user says, or as a trial on faces shows.

A wrong scaling ruins a model silently. The trial embeds the bundled faces under each usual scaling,
and takes the one that best separates pairs of one person from pairs of two.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lface_tf.errors import LfaceError, some_of
from lface_tf.faces.align import align
from lface_tf.faces.orl import LANDMARKS, photos_by_person
from lface_tf.formats import images
from lface_tf.models import quality_gate

_log = logging.getLogger(__name__)
DEFAULT_SIDE, SIDES = 112, range(16, 513)


class Scaling(NamedTuple):
    """The network takes RGB pixels from 0 to 255, times `factor`, plus `shift`."""

    name: str
    factor: Any
    shift: Any

    @classmethod
    def of(cls, mean: Sequence[float], std: Sequence[float]) -> Scaling:
        """The scaling (pixels − mean) / std, each as one grey level or three in RGB order."""
        means, deviations = (",".join(f"{value:g}" for value in row) for row in (mean, std))
        factor = 1 / np.array(std, float)
        return cls(f"mean={means} std={deviations}", factor, -np.array(mean) * factor)


_IMAGENET_MEAN, _IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
RAW = Scaling("raw", 1, 0)
SCALINGS = {
    "raw": RAW,
    "unit": Scaling("unit", 1 / 255, 0),
    "centered": Scaling("centered", 1 / 127.5, -1),
    "imagenet": Scaling("imagenet", 1 / 255 / _IMAGENET_STD, -_IMAGENET_MEAN / _IMAGENET_STD),
}
# Gains and lifts: plain, dark, bright and washed out. A wrong scaling looks like a change of
# lighting, which a good model shrugs off until it comes on top of a real one.
_LIGHTINGS = ((1, 0), (0.25, 0), (1.5, 0), (0.25, 150))
_PEOPLE = 24
# The best separation must reach `GOOD`, and be `_CLEAR` times the next.
GOOD, _CLEAR = 2.0, 1.2
# These rarer scalings lie too near the usual ones to be told from them, so they only warn.
_NEAR = {
    "`mean=127.5` and `std=1`": Scaling.of([127.5], [1]),
    "`mean=127.5` and `std=255`": Scaling.of([127.5], [255]),
}
_CURE = "See how the model's makers prepare its input, and give `scaling`, or `mean` and `std`."
# How well a network tells the trial faces apart, when they are scaled in some way.
Trial = Callable[[Scaling], float]


@dataclasses.dataclass(frozen=True)
class Convention:
    """What the user says of a network. What is left out is found out, or assumed."""

    scaling: Scaling | None = None
    channels: str | None = None
    image_size: int | None = None
    output_name: str = ""

    def side(self, declared: int | None) -> int:
        """The height of the input. `declared` is the network's own, or None if it takes any."""
        if declared and self.image_size not in (None, declared):
            raise LfaceError(f"`image_size={self.image_size}`, but the model takes {declared} px.")
        return declared or self.image_size or DEFAULT_SIDE

    def output(self, vectors: Sequence[str]) -> str:
        """The name of the embedding, given the names of the outputs that are vectors."""
        if self.output_name and self.output_name not in vectors:
            raise LfaceError(
                f"`output_name` must be one of {some_of(vectors, 12)}; got {self.output_name!r}."
            )
        if self.output_name:
            return self.output_name
        likely = [name for name in vectors if "embed" in name.lower()] or vectors
        if len(likely) > 1:
            raise LfaceError(
                f"The model gives several vectors: {some_of(vectors, 12)}. Say which is the "
                "embedding, with `output_name` of `lface import`."
            )
        return likely[0]


def choose(trial: Trial) -> Scaling:
    """The best of the usual scalings, if it is good and clearly the best."""
    separations = {name: trial(scaling) for name, scaling in SCALINGS.items()}
    best, second, *_ = sorted(separations, key=separations.__getitem__, reverse=True)
    listed = ", ".join(f"{name} {value:.2f}" for name, value in separations.items())
    if separations[best] < GOOD:
        problem = f"No scaling tells the test faces apart well ({GOOD:g} or more)"
        raise UnclearScaling(f"{problem}. Their separations are: {listed}.")
    if separations[best] < _CLEAR * separations[second]:
        problem = f"The scaling is unclear, as {best} and {second} do about as well"
        raise UnclearScaling(f"{problem}. Their separations are: {listed}.")
    _log.info("Separation of the test faces by scaling: %s. Chose %s.", listed, best)
    for settings, scaling in _NEAR.items():
        if separations[best] < _CLEAR * (found := trial(scaling)):
            _log.warning(
                "With %s the separation is %.2f, against %.2f with %s, so the model may want "
                "those. %s",
                *(settings, found, separations[best], best, _CURE),
            )
    return SCALINGS[best]


def warn_if_poor(trial: Trial, given: Scaling) -> None:
    if (found := trial(given)) < GOOD:
        _log.warning(
            "With the scaling %s the separation of the test faces is %.2f, where a good model has "
            "%g or more. The scaling may be wrong.",
            *(given.name, found, GOOD),
        )


class UnclearScaling(LfaceError):
    """No scaling is good and clearly the best. `finding` says so, without the cure."""

    def __init__(self, finding: str) -> None:
        super().__init__(f"{finding} {_CURE}")
        self.finding = finding


def separation(embeddings: np.ndarray) -> float:
    """On `trial_faces`, how many standard deviations genuine pairs score above impostors."""
    first, second = np.triu_indices(len(embeddings), 1)
    scores = (embeddings @ embeddings.T)[first, second]
    same = first // len(_LIGHTINGS) == second // len(_LIGHTINGS)
    return quality_gate.separation(scores, same)


@functools.lru_cache(maxsize=2)
def trial_faces(size: int) -> np.ndarray:
    """Aligned grey faces, one under each lighting for each person in turn."""
    crops = [
        gain * np.asarray(align(images.decode(file).image, LANDMARKS, size), "f4") + lift
        for files in photos_by_person()[:_PEOPLE]
        for file, (gain, lift) in zip(files, _LIGHTINGS, strict=False)
    ]
    return np.clip(crops, 0, 255).astype(np.uint8)


def probes(faces: np.ndarray) -> np.ndarray:
    """A few of the trial faces, tinted, so that a mistake in the order of the colours shows."""
    return (faces[::17] * np.array([1.0, 0.8, 0.6])).astype(np.uint8)
