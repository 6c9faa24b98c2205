"""Chooses a method and its strength from the cohort alone, and does nothing without evidence."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lface_tf.calibration.appearance import MAX_FEATURES, AppearanceMethod
from lface_tf.calibration.evidence import FEWEST_PEOPLE, RELIABLE_EMBEDDINGS, weigh
from lface_tf.calibration.formula import FOLDS, MOST_FACES, CohortSample, Formula
from lface_tf.calibration.methods import appearance, combined, isolation, none
from lface_tf.calibration.neighbours import Method
from lface_tf.calibration.ops import Ops, Tensor
from lface_tf.calibration.trial import refusals
from lface_tf.storage import Arrays

# The reliability that features need, and that gives them full strength.
_FEATURES, _FULL = 0.25, 0.6
_EXCESS = 0.2
# In a cohort of fewer people, a face's ten nearest reach past a small group.
_MANY_PEOPLE = 1000


@dataclasses.dataclass(frozen=True)
class Choice:
    chosen: str
    settings: Method | AppearanceMethod
    reason: str


@dataclasses.dataclass(frozen=True)
class Chosen(Formula):
    """Another method's formula, with the reason for it."""

    method: Choice
    embeddings: np.ndarray
    formula: Formula

    @classmethod
    def of(cls, chosen: str, formula: Formula, reason: str) -> "Chosen":
        return cls(Choice(chosen, formula.method, reason), formula.embeddings, formula)

    def arrays(self) -> dict[str, np.ndarray]:
        return self.formula.arrays()

    def apply(
        self, ops: Ops, arrays: Mapping[str, Tensor], embeddings: Tensor, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.formula.apply(ops, arrays, embeddings, features)

    def likenesses(
        self, embeddings: np.ndarray, features: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        return self.formula.likenesses(embeddings, features)

    def refit(self, faces: CohortSample) -> Formula:
        fewer = MOST_FACES - MOST_FACES // FOLDS
        return self.formula.refit(faces if self.feature_size else faces.sample(fewer))

    @property
    def feature_size(self) -> int:
        return self.formula.feature_size

    @property
    def reason(self) -> str:
        return self.method.reason


def fit(faces: CohortSample) -> Chosen:
    people = len(np.unique(faces.people))
    if people < FEWEST_PEOPLE:
        return _none(faces, f"{people} people are too few to show a gain ({FEWEST_PEOPLE} needed)")
    own = weigh(faces, by_features=False).reliability
    why = f"a face's isolation has a reliability of {own:.2f} in the embeddings"
    why += f" ({RELIABLE_EMBEDDINGS} needed)"
    trust, about_features = _trust_in_features(faces, people)
    if own < RELIABLE_EMBEDDINGS:
        why += about_features
        return _appearance(faces, trust, why) if trust else _none(faces, why)
    isolating, how = _isolation(people)
    tried = refusals([isolating.fit, combined.fit], faces) if trust else None
    if tried and tried[1] < tried[0]:
        outcome = f"It refuses {tried[1]:.1%} of the cohort's genuine pairs where look-alikes are "
        outcome += f"held, and isolation {tried[0]:.1%}."
        reason = f"Chose combined: {why}{about_features}. {outcome}"
        return Chosen.of("combined", combined.fit(faces), reason)
    formula = isolating.fit(faces.sample(MOST_FACES))
    return Chosen.of("isolation", formula, f"Chose isolation, {how}: {why}.")


def load(settings: Mapping[str, Any], arrays: Arrays) -> Chosen:
    module = {"appearance": appearance, "combined": combined}.get(settings["chosen"], none)
    formula = module.load(settings["settings"], arrays)
    return Chosen.of(settings["chosen"], formula, settings["reason"])


def _trust_in_features(faces: CohortSample, people: int) -> tuple[float, str]:
    """From 0 to 1, and the end of a sentence that says why."""
    if faces.features is None or faces.features.shape[1] > MAX_FEATURES:
        return 0, ", and there are no features to use"
    found = weigh(faces, by_features=True)
    # Three standard errors of a correlation that is really 0.
    needed = max(_FEATURES, 3 / math.sqrt(people))
    why = f" and of {found.reliability:.2f} in the features ({needed:.2g} needed)"
    if found.reliability < needed:
        return 0, why
    if found.excess < _EXCESS:
        return 0, f"{why}, but faces with like features hardly match more than others"
    return min(1, found.reliability / _FULL), why


def _appearance(faces: CohortSample, trust: float, why: str) -> Chosen:
    """Crowding on its own raises a small group's FMR, so it is the first to go."""
    full = appearance.METHOD
    method = AppearanceMethod(full.isolation * trust**0.5, full.crowding * trust**2)
    strength = f"{trust**0.5:.0%} of its strength" if trust < 0.99 else "full strength"
    return Chosen.of("appearance", method.fit(faces), f"Chose appearance, at {strength}: {why}.")


def _isolation(people: int) -> tuple[Method, str]:
    """In a small cohort, weight moves from the neighbours' mean cosine to the isolation."""
    full, share = isolation.METHOD, min(1, people / _MANY_PEOPLE)
    method = dataclasses.replace(
        full, offset=share * full.offset, isolation=full.isolation + 0.3 * (1 - share)
    )
    how = "at full strength" if share == 1 else f"weighted for a cohort of {people} people"
    return method, how


def _none(faces: CohortSample, why: str) -> Chosen:
    formula = none.fit(faces.sample(MOST_FACES))
    return Chosen.of("none", formula, f"Chose none, which only sets the threshold: {why}.")
