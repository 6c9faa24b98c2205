"""The table of calibration methods, and how `auto` chooses among them from the cohort alone."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lface_tf.calibration.formulas import (
    FOLDS,
    MAX_FEATURES,
    MOST_FACES,
    NUMPY,
    AppearanceFormula,
    AppearanceSettings,
    CohortSample,
    CombinedFormula,
    CombinedSettings,
    Formula,
    NeighbourFormula,
    NeighbourSettings,
    Ops,
    Tensor,
    discriminants,
    isolation,
    looks_of,
    neighbourhood_sizes,
)
from lface_tf.metrics.pairs import AllPairs
from lface_tf.storage import Arrays

Fit = Callable[[CohortSample], Formula]


class CalibrationMethod(NamedTuple):
    """How a method's formula is fitted and read from a file, and what `--help` says of it."""

    fit: Fit
    load: Callable[[Mapping[str, Any], Arrays], Formula]
    does: str


_APPEARANCE = AppearanceSettings(isolation=0.25, crowding=0.2)
_ISOLATION = NeighbourSettings(
    recentre=0.3, neighbours=500, offset=1.0, nearest=10, isolation=0.7, wide=15_000, per_person=2
)
METHODS = {
    "auto": CalibrationMethod(
        lambda faces: _choose(faces),
        lambda settings, arrays: ChosenFormula.load(settings, arrays),
        "chooses from the cohort alone, and says what it chose",
    ),
    "appearance": CalibrationMethod(
        _APPEARANCE.fit,
        AppearanceFormula.load,
        "finds small groups in the network's last feature map",
    ),
    "combined": CalibrationMethod(
        CombinedSettings(_APPEARANCE.isolation, _APPEARANCE.crowding).fit,
        CombinedFormula.load,
        "adds an offset for one kind of face that a good model crowds, such as infants",
    ),
    "isolation": CalibrationMethod(
        _ISOLATION.fit,
        NeighbourFormula.load,
        "suits models whose embeddings still show broad appearance, such as dlib's",
    ),
    "local": CalibrationMethod(
        NeighbourSettings(recentre=0.8, neighbours=500, offset=0.5, nearest=10).fit,
        NeighbourFormula.load,
        "recentres each embedding on its neighbours",
    ),
    "offset": CalibrationMethod(
        NeighbourSettings(recentre=0.0, neighbours=0, offset=1.0, nearest=10).fit,
        NeighbourFormula.load,
        "evens out how often each face matches",
    ),
    "none": CalibrationMethod(
        NeighbourSettings(recentre=0.0, neighbours=0, offset=0.0, nearest=0).fit,
        NeighbourFormula.load,
        "only sets a threshold",
    ),
}
# The methods that cannot be fitted without features.
WITH_FEATURES = ("appearance", "combined")


# How `auto` chooses
#
# An offset helps only if it measures something real about a face. So `auto` measures each face's
# isolation against two separate sets of people, and corrects nothing unless the two agree.

# Fewer people than this cannot show whether an offset would help.
FEWEST_PEOPLE = 60
# From this reliability on, the embeddings show broad appearance without any features.
RELIABLE_EMBEDDINGS = 0.4
# The features need the first reliability to be used at all, and the second for their full strength.
_RELIABLE_FEATURES, _FULLY_RELIABLE = 0.25, 0.6
_LEAST_EXCESS = 0.2
# In a cohort of fewer people, a face's ten nearest neighbours reach past a small group.
_MANY_PEOPLE = 1000


def _choose(faces: CohortSample) -> ChosenFormula:
    people = faces.num_people
    if people < FEWEST_PEOPLE:
        why = f"{people} people are too few to show a gain ({FEWEST_PEOPLE} needed)"
        return _choose_none(faces, why)
    reliability = measure_stability(faces, by_features=False).reliability
    trust, about_features = _trust_in_features(faces)
    why = (
        f"a face's isolation has a reliability of {reliability:.2f} in the embeddings "
        f"({RELIABLE_EMBEDDINGS} needed)"
    )
    if reliability < RELIABLE_EMBEDDINGS:
        why += about_features
        return _choose_appearance(faces, trust, why) if trust else _choose_none(faces, why)

    isolating, how = _isolation_for(people)
    fit_combined = METHODS["combined"].fit
    refused = refusals([isolating.fit, fit_combined], faces) if trust else None
    if refused and refused[1] < refused[0]:
        reason = (
            f"Chose combined: {why}{about_features}. It refuses {refused[1]:.1%} of the cohort's "
            f"genuine pairs where look-alikes are held, and isolation {refused[0]:.1%}."
        )
        return ChosenFormula.of("combined", fit_combined(faces), reason)
    formula = isolating.fit(faces.sample(MOST_FACES))
    return ChosenFormula.of("isolation", formula, f"Chose isolation, {how}: {why}.")


def _trust_in_features(faces: CohortSample) -> tuple[float, str]:
    """Returns a trust from 0 to 1, and the end of a sentence that gives the reason for it."""
    if faces.features is None or faces.features.shape[1] > MAX_FEATURES:
        return 0, ", and there are no features to use"
    found = measure_stability(faces, by_features=True)
    # The second is three standard errors of a correlation that is really 0.
    needed = max(_RELIABLE_FEATURES, 3 / math.sqrt(faces.num_people))
    why = f" and of {found.reliability:.2f} in the features ({needed:.2g} needed)"
    if found.reliability < needed:
        return 0, why
    if found.excess < _LEAST_EXCESS:
        return 0, f"{why}, but faces with like features hardly match more than others"
    return min(1, found.reliability / _FULLY_RELIABLE), why


def _choose_appearance(faces: CohortSample, trust: float, why: str) -> ChosenFormula:
    """The crowding term fades faster than the other, since alone it raises a small group's FMR."""
    full = _APPEARANCE
    formula = AppearanceSettings(full.isolation * trust**0.5, full.crowding * trust**2).fit(faces)
    strength = f"{trust**0.5:.0%} of its strength" if trust < 0.99 else "full strength"
    return ChosenFormula.of("appearance", formula, f"Chose appearance, at {strength}: {why}.")


def _choose_none(faces: CohortSample, why: str) -> ChosenFormula:
    formula = METHODS["none"].fit(faces.sample(MOST_FACES))
    return ChosenFormula.of("none", formula, f"Chose none, which only sets the threshold: {why}.")


def _isolation_for(people: int) -> tuple[NeighbourSettings, str]:
    """In a small cohort, weight moves from the neighbours' mean cosine to the isolation."""
    full, share = _ISOLATION, min(1, people / _MANY_PEOPLE)
    settings = dataclasses.replace(
        full, offset=share * full.offset, isolation=full.isolation + 0.3 * (1 - share)
    )
    how = "at full strength" if share == 1 else f"weighted for a cohort of {people} people"
    return settings, how


@dataclasses.dataclass(frozen=True)
class ChosenSettings:
    """The name of the method that `auto` chose, that method's settings, and the reason."""

    chosen: str
    settings: NeighbourSettings | AppearanceSettings
    reason: str


@dataclasses.dataclass(frozen=True)
class ChosenFormula(Formula):
    """The formula that `auto` chose, with a record of why."""

    settings: ChosenSettings
    embeddings: np.ndarray
    formula: Formula

    @classmethod
    def of(cls, chosen: str, formula: Formula, reason: str) -> ChosenFormula:
        return cls(ChosenSettings(chosen, formula.settings, reason), formula.embeddings, formula)

    @classmethod
    def load(cls, settings: Mapping[str, Any], arrays: Arrays) -> ChosenFormula:
        formula = METHODS[settings["chosen"]].load(settings["settings"], arrays)
        return cls.of(settings["chosen"], formula, settings["reason"])

    def arrays(self) -> dict[str, np.ndarray]:
        return self.formula.arrays()

    def apply(
        self, ops: Ops, arrays: Mapping[str, Tensor], embeddings: Tensor, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.formula.apply(ops, arrays, embeddings, features)

    def refit(self, faces: CohortSample) -> Formula:
        fewer = MOST_FACES - MOST_FACES // FOLDS
        return self.formula.refit(faces if self.feature_size else faces.sample(fewer))

    @property
    def feature_size(self) -> int:
        return self.formula.feature_size

    @property
    def reason(self) -> str:
        return self.settings.reason

    def likenesses(
        self, embeddings: np.ndarray, features: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        return self.formula.likenesses(embeddings, features)


# Whether an offset measures something real

# Reliability grows with the cohort, so the bars above are for a sample of at most this many faces.
_STABILITY_FACES = 3000
_LOOKALIKE_PAIRS = 0.05


class Stability(NamedTuple):
    """What a cohort shows, with no attributes, about whether an offset would help.

    Attributes:
        reliability: the correlation between a face's isolation against one set of people and its
            isolation against another. Near 0, an offset that is made from it is noise.
        excess: how many standard deviations the 5% of impostor pairs that look most alike score
            above the mean. Near 0, looking alike has no bearing on false matches.
    """

    reliability: float
    excess: float


def measure_stability(faces: CohortSample, by_features: bool) -> Stability:
    """Splits the people in three, and measures each part's faces against both of the others.

    It compares faces by their embeddings, or else by looks that are fitted to each part anew.
    """
    faces = faces.sample(_STABILITY_FACES)
    thirds = faces.folds(3)
    parts = [faces.take(thirds == third) for third in range(3)]
    isolated, excesses = {}, []
    for cohort, part in enumerate(parts):
        vectors = [other.embeddings for other in parts]
        if by_features:
            fitted = discriminants(part)
            vectors = [looks_of(NUMPY, other.features, *fitted) for other in parts]
        for probes in {0, 1, 2} - {cohort}:
            alike = vectors[probes] @ vectors[cohort].T
            found = isolation(NUMPY, alike, *neighbourhood_sizes(len(part)))
            # A good model gives its few unusable photos nearly the same embedding. Ranks keep
            # them from passing for the broad structure that a weak model's embeddings have.
            isolated[probes, cohort] = found if by_features else _ranks(found)
        probes = (cohort + 1) % 3
        excesses.append(_excess(parts[probes], vectors[probes]))
    correlations = [
        _z_scores(isolated[probes, a]) @ _z_scores(isolated[probes, b]) / len(parts[probes])
        for probes, a, b in itertools.permutations(range(3))
    ]
    return Stability(float(np.mean(correlations)), float(np.mean(excesses)))


def _excess(faces: CohortSample, looks: np.ndarray) -> float:
    impostors = faces.people[:, None] < faces.people
    scores, alike = ((rows @ rows.T)[impostors] for rows in (faces.embeddings, looks))
    count = math.ceil(_LOOKALIKE_PAIRS * len(alike))
    return float(_z_scores(scores)[np.argpartition(alike, -count)[-count:]].mean())


def _ranks(values: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.sort(values), values)


def _z_scores(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / max(values.std(), 1e-9)


# Trying methods against each other

_TRIAL_FACES, _FEWEST_GENUINE = 4000, 200
# Half a cohort needs wide neighbourhoods and a lenient target to give enough false matches.
_TRIAL_SHARE, _TRIAL_FMR = 0.1, 3e-3


def refusals(methods: Sequence[Fit], faces: CohortSample) -> list[float] | None:
    """Each method's FNMR at a threshold that holds the look-alikes. `faces` must have features.

    Each half of the people is scored by the method as it was fitted to the other half. The result
    is None if there are too few genuine pairs to compare the methods on.
    """
    # This module imports SciPy, which loading a calibration does not need.
    from lface_tf.metrics.lookalikes import Population, draw, high_percentile

    faces = faces.sample(_TRIAL_FACES)
    genuine = len(faces) - faces.num_people
    if genuine < _FEWEST_GENUINE:
        return None
    refused, halves = np.zeros(len(methods)), faces.folds(2)
    for half in (0, 1):
        cohort, test = faces.take(halves != half), faces.take(halves == half)
        looks = looks_of(NUMPY, test.features, *discriminants(cohort))
        neighbourhoods = draw(looks, np.random.default_rng(0), _TRIAL_SHARE)
        for place, fit in enumerate(methods):
            templates = fit(cohort).templates(test.embeddings, test.features)
            population = Population(templates, test.people)
            tails = (population.tail(members, np.inf, _TRIAL_FMR) for members in neighbourhoods)
            threshold = high_percentile(np.array([tail.threshold(_TRIAL_FMR) for tail in tails]))
            scores = AllPairs(templates, test.people, population.num_people).genuine.scores
            refused[place] += np.count_nonzero(scores <= threshold)
    return list(map(float, refused / genuine))
