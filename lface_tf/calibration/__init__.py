"""Label-free score calibration: each face is judged against the cohort faces that it resembles.

A model packs some kinds of face closer together than others, and so falsely matches them more
often. A template removes some of what a face shares with its neighbours in a cohort, and carries
an offset for how crowded that neighbourhood still is and how far it lies from everyone else.
"""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lface_tf.errors import LfaceError
from lface_tf.formats.paths import loose_name
from lface_tf.metrics.curve import measure_curve, threshold_at
from lface_tf.metrics.templates import Templates, unit
from lface_tf.metrics.trials import AllPairs, Pooled, first_of_each
from lface_tf.storage import open_arrays, stamp, unstamp, write_arrays

MIN_PEOPLE, MAX_IMAGES = 10, 50_000
_FOLDS = 5
# A neighbourhood larger than a minority's share of the cohort would be mostly other people.
_NEIGHBOURHOOD_SHARE, _FEWEST_NEIGHBOURS = 0.05, 10
# And this one must be larger, so that it reaches past a minority.
_WIDE_SHARE = 0.3


@dataclasses.dataclass(frozen=True)
class Method:
    """How a template is made.

    Attributes:
        recentre: how much of the neighbours' weighted mean is taken off the embedding.
        neighbours: how many cohort faces make that mean, at most.
        offset: the offset, as a multiple of the mean cosine to the nearest recentred faces.
        nearest: how many of those there are.
        isolation: what the offset gains, as a multiple of how much closer the embedding is to
            its `nearest` cohort faces than to its `wide` nearest.
        wide: how many of those there are, at most.
        per_person: how many of each person's faces the cohort keeps, or 0 for all. With many, one
            person would pass for a small group, and be offset so far that they never matched.
    """

    recentre: float
    neighbours: int
    offset: float
    nearest: int
    isolation: float = 0.0
    wide: int = 0
    per_person: int = 0


METHODS = {
    "isolation": Method(0.3, 500, 1.0, 10, isolation=0.7, wide=15_000, per_person=2),
    "local": Method(recentre=0.8, neighbours=500, offset=0.5, nearest=10),
    "offset": Method(recentre=0.0, neighbours=0, offset=1.0, nearest=10),
    "none": Method(recentre=0.0, neighbours=0, offset=0.0, nearest=0),
}


@dataclasses.dataclass(frozen=True)
class Cohort:
    """Unit embeddings of the cohort, as they came and as recentred among themselves."""

    method: Method
    embeddings: np.ndarray
    recentred: np.ndarray

    @classmethod
    def build(cls, method: Method, embeddings: np.ndarray, people: np.ndarray) -> "Cohort":
        """No face is recentred on its own person, who would not be in the cohort in use."""
        if method.per_person:
            kept = np.sort(first_of_each(people, method.per_person))
            embeddings, people = embeddings[kept], people[kept]
        strangers = len(people) - int(np.bincount(people).max())
        local = max(_FEWEST_NEIGHBOURS, round(_NEIGHBOURHOOD_SHARE * len(people)))
        method = dataclasses.replace(
            method,
            neighbours=min(method.neighbours, local, strangers // 2),
            nearest=min(method.nearest, strangers),
            wide=min(method.wide, max(method.nearest, round(_WIDE_SHARE * len(people))), strangers),
        )
        embeddings = unit(embeddings)
        recentred = [
            _recentre(method, embeddings[rows], embeddings, people[rows, None] == people)
            for rows in _chunks(len(people))
        ]
        return cls(method, embeddings.astype("f4"), np.concatenate(recentred).astype("f4"))

    def templates(self, embeddings: np.ndarray) -> Templates:
        """Each row's template, which depends on that row alone."""
        method, vectors, offsets = self.method, unit(embeddings), np.zeros(len(embeddings))
        cohort, recentred = self.embeddings.astype("f8"), self.recentred.astype("f8")
        for rows in _chunks(len(vectors)):
            if method.isolation:
                wide = _largest(vectors[rows] @ cohort.T, method.wide)
                nearest = _largest(wide, method.nearest)
                offsets[rows] = method.isolation * (nearest.mean(axis=1) - wide.mean(axis=1))
            vectors[rows] = _recentre(method, vectors[rows], cohort)
            if method.offset:
                nearest = _largest(vectors[rows] @ recentred.T, method.nearest)
                offsets[rows] += method.offset * nearest.mean(axis=1)
        return Templates(vectors, offsets)


def _chunks(count: int) -> Iterator[slice]:
    return (slice(start, start + 256) for start in range(0, count, 256))


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """Each row's `count` largest values, with the least of them first."""
    return np.partition(values, -count, axis=1)[:, -count:]


def _recentre(
    method: Method, rows: np.ndarray, cohort: np.ndarray, excluded: np.ndarray | None = None
) -> np.ndarray:
    if not (method.recentre and method.neighbours):
        return rows
    cosines = rows @ cohort.T
    if excluded is not None:
        cosines[excluded] = -2
    # Weights fall to zero at the edge of the neighbourhood, so a template never jumps.
    weights = np.maximum(cosines - _largest(cosines, method.neighbours + 1)[:, :1], 0)
    weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1e-12)
    return unit(rows - method.recentre * (weights @ cohort))


def _name_digest(person: str) -> str:
    name = loose_name(person.rpartition("/")[2])
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class Calibration:
    """A cohort, and the threshold that gave `fmr` on faces that were not in it.

    Attributes:
        false_matches: how many impostor pairs were above the threshold when it was set.
        model: the fingerprint of the model that made the embeddings, if known.
        people: digests of the cohort's names, to notice them in a test set.
    """

    cohort: Cohort
    threshold: float
    fmr: float
    false_matches: int
    model: str
    people: list[str]

    @classmethod
    def fit(
        cls,
        embeddings: np.ndarray,
        people: Sequence[str],
        *,
        fmr: float = 1e-3,
        method: str = "isolation",
        model: str = "",
    ) -> "Calibration":
        names, ids = np.unique(people, return_inverse=True)
        if len(names) < MIN_PEOPLE or len(ids) > MAX_IMAGES:
            raise LfaceError(
                f"A cohort needs at least {MIN_PEOPLE} people and at most {MAX_IMAGES:,} images; "
                f"this has {len(names):,} people and {len(ids):,} images."
            )
        # The threshold comes from pairs within a fold, scored against the other folds, because
        # two cohort faces that resemble each other would lower each other's score.
        folds = np.random.default_rng(0).permutation(len(names))[ids] % _FOLDS
        # With a fold left out, the same share of the cohort is fewer faces.
        whole, parts = Cohort.build(METHODS[method], embeddings, ids), []
        counts = ("neighbours", "nearest", "wide")
        fewer = {name: round(getattr(whole.method, name) * (1 - 1 / _FOLDS)) for name in counts}
        reduced = dataclasses.replace(whole.method, **fewer)
        for held in (folds == fold for fold in range(_FOLDS)):
            rest = Cohort.build(reduced, embeddings[~held], ids[~held])
            parts.append(AllPairs(rest.templates(embeddings[held]), ids[held], len(names)))
        trials = Pooled(parts)
        curve = measure_curve(trials)
        if not curve.allowed(fmr):
            raise LfaceError(
                f"The cohort gives {curve.impostors:,.0f} impostor pairs to set the threshold on, "
                f"too few for an FMR of {fmr:g}. Add people, or raise --fmr."
            )
        return cls(
            whole,
            threshold_at(trials, curve, fmr),
            fmr,
            curve.allowed(fmr),
            model,
            sorted(map(_name_digest, names)),
        )

    def templates(self, embeddings: np.ndarray) -> Templates:
        return self.cohort.templates(embeddings)

    def check_model(self, fingerprint: str, size: int) -> None:
        """Refuses embeddings that are known to come from another model."""
        own = self.cohort.embeddings.shape[1]
        if size != own:
            raise LfaceError(
                f"The calibration was made for another model: its embeddings have {own} "
                f"dimensions, and these have {size}."
            )
        if fingerprint and self.model and fingerprint != self.model:
            raise LfaceError(
                f"The calibration was made for another model ({self.model}, not {fingerprint}). "
                "Run `lface calibrate` with this one."
            )

    def looks_foreign(self, embeddings: np.ndarray) -> bool:
        """Whether the faces avoid the directions that the cohort fills, as another model's do.

        The measure is the mean squared cosine to one half of the cohort. The other half shows
        what to expect, and unrelated directions give 1 over the dimension.
        """
        fitted, held = self.cohort.embeddings[::2], self.cohort.embeddings[1::2]
        moments = fitted.T @ fitted / len(fitted)
        expected, found = (
            np.mean(np.sum((rows @ moments) * rows, axis=1)) for rows in (held, unit(embeddings))
        )
        chance = 1 / len(moments)
        return bool(expected > 1.5 * chance and found < (expected + 2 * chance) / 3)

    def overlap(self, people: Iterable[str]) -> list[str]:
        """Those of `people` whose name is in the cohort."""
        known = set(self.people)
        return [person for person in sorted(set(people)) if _name_digest(person) in known]

    def summary(self) -> dict[str, Any]:
        return {
            "method": dataclasses.asdict(self.cohort.method),
            "threshold": self.threshold,
            "fmr": self.fmr,
            "false_matches": self.false_matches,
            "model": self.model,
        }

    def save(self, path: Path) -> None:
        header = stamp("calibration", {**self.summary(), "people": self.people})
        arrays = {"embeddings": self.cohort.embeddings, "recentred": self.cohort.recentred}
        write_arrays(path, {"header": np.frombuffer(header.encode(), np.uint8), **arrays})

    @classmethod
    def load(cls, path: Path) -> "Calibration":
        with open_arrays(path) as arrays:
            if "header" not in arrays.names:
                raise LfaceError(f"{path} is not a calibration. Make one with `lface calibrate`.")
            header = unstamp("calibration", arrays["header"].tobytes(), path)
            method = Method(**header.pop("method"))
            return cls(Cohort(method, arrays["embeddings"], arrays["recentred"]), **header)
