"""The enrolled templates in memory, and the exact search among them."""

import copy
from collections.abc import Sequence

import numpy as np

from lface_tf.metrics.templates import Templates


class Index:
    """A person's score is that of their best template.

    Attributes:
        names: the people, in the order in which they came.
        owners: each template's place in `names`.
    """

    def __init__(self) -> None:
        self.names: list[str] = []
        self.owners = np.zeros(0, np.int32)
        self.templates = Templates(np.zeros((0, 0), np.float32), np.zeros(0, np.float32))
        self._places: dict[str, int] = {}
        self._halves = self.templates.offsets

    def extend(self, names: Sequence[str], templates: Templates) -> None:
        if not names:
            return
        owners = [self._places.setdefault(name, len(self._places)) for name in names]
        self.names, self.owners = list(self._places), np.append(self.owners, np.array(owners, "i4"))
        held = self.templates.vectors.reshape(-1, templates.vectors.shape[1])
        self.templates = Templates(
            np.concatenate([held, templates.vectors], dtype=np.float32),
            np.concatenate([self.templates.offsets, templates.offsets], dtype=np.float32),
        )
        self._halves = self.templates.offsets / 2

    def copy(self) -> "Index":
        twin = copy.copy(self)
        twin._places = dict(self._places)
        return twin

    def rows_of(self, name: str) -> np.ndarray:
        return np.flatnonzero(self.owners == self._places.get(name, -1))

    def scores(self, probes: Templates) -> np.ndarray:
        """(probes, templates)."""
        scores = probes.vectors.astype(np.float32) @ self.templates.vectors.T
        scores -= self._halves
        scores -= probes.offsets.astype(np.float32)[:, None] / 2
        return scores

    def nearest(self, probe: Templates, count: int = 2) -> list[tuple[str, float]]:
        """The people who score highest against one probe, highest first."""
        if not self.names:
            return []
        scores, found = self.scores(probe)[0], []
        while True:
            row = scores.argmax()
            found.append((self.names[self.owners[row]], float(scores[row])))
            if len(found) == min(count, len(self.names)):
                return found
            scores[self.owners == self.owners[row]] = -np.inf
