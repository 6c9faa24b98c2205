"""The quality gate: is this face where the model puts what it cannot recognise?

A model embeds whatever it cannot recognise in a few places, whoever it shows, so that two such
photos match. `survey` finds those places.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lface_tf.calibration.ops import NUMPY, Ops, Tensor, cosines, mean_of_largest
from lface_tf.storage import open_arrays, stamp, unstamp, write_arrays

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
