"""One method a module, each with `fit(faces)` and `load(settings, arrays)`. Both give a formula."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lface_tf.calibration.formulas import (
    FOLDS,
    MAX_FEATURES,
    MOST_FACES,
    NUMPY,
    Appearance,
    AppearanceMethod,
    Cohort,
    CohortSample,
    Formula,
    Method,
    Ops,
    Tensor,
    chunks,
    cosines,
    discriminants,
    isolation,
    looks_of,
    mean_of_largest,
    reaches,
)
from lface_tf.metrics.lookalikes import Population, draw, high_percentile
from lface_tf.metrics.pairs import AllPairs
from lface_tf.storage import Arrays

# MERGED: An offset for faces whose features are close to a few of the cohort and far from the rest.


APPEARANCE = AppearanceMethod(isolation=0.25, crowding=0.2)
fit_appearance = APPEARANCE.fit
load_appearance = Appearance.load


# MERGED: What a cohort shows, with no attributes, about whether an offset would help.
#
# The people are split in three. Each part's faces are judged against each of the other two, which
# share no person with it or with each other.


# Reliability grows with the cohort, so its bars hold for a sample of at most this many faces.
_SAMPLE = 3000
_LOOKALIKES = 0.05
FEWEST_PEOPLE = 60
# The reliability at which embeddings alone show broad appearance.
RELIABLE_EMBEDDINGS = 0.4


@dataclasses.dataclass(frozen=True)
class Evidence:
    """
    Attributes:
        reliability: the correlation of a face's isolation against one part with that against
            the other. Near 0, an offset made from it is noise.
        excess: how far the mean cosine of the 5% of impostor pairs that look most alike is above
            that of all, in deviations. Near 0, the looks have no bearing on false matches.
    """

    reliability: float
    excess: float


def weigh(faces: CohortSample, by_features: bool) -> Evidence:
    """The evidence in the embeddings, or in the looks, whose discriminants each part fits anew."""
    faces = faces.sample(_SAMPLE)
    thirds = faces.folds(3)
    parts = [faces.take(thirds == third) for third in range(3)]
    apart, excesses = {}, []
    for cohort, part in enumerate(parts):
        rows = [other.embeddings for other in parts]
        if by_features:
            fitted = discriminants(part)
            rows = [looks_of(NUMPY, other.features, *fitted) for other in parts]
        for probes in {0, 1, 2} - {cohort}:
            alike = rows[probes] @ rows[cohort].T
            found = isolation(NUMPY, alike, *reaches(len(part)))
            # A good model embeds its few unusable photos alike. Ranks keep them from passing
            # for the broad structure that a weak model's embeddings have.
            apart[probes, cohort] = found if by_features else _ranks(found)
        probes = (cohort + 1) % 3
        excesses.append(_excess(parts[probes], rows[probes]))
    correlations = [
        _standard(apart[probes, a]) @ _standard(apart[probes, b]) / len(parts[probes])
        for probes, a, b in itertools.permutations(range(3))
    ]
    return Evidence(float(np.mean(correlations)), float(np.mean(excesses)))


def _excess(faces: CohortSample, looks: np.ndarray) -> float:
    impostors = faces.people[:, None] < faces.people
    scores, alike = ((rows @ rows.T)[impostors] for rows in (faces.embeddings, looks))
    count = math.ceil(_LOOKALIKES * len(alike))
    return float(_standard(scores)[np.argpartition(alike, -count)[-count:]].mean())


def _ranks(values: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.sort(values), values)


def _standard(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / max(values.std(), 1e-9)


# MERGED: `appearance`, and a further offset for faces that the embeddings crowd far more than most.
#
# It suits a good model that fails on one kind of face, such as small children. `isolation` would
# offset every face by its neighbours, which for the others is noise.


@dataclasses.dataclass(frozen=True)
class CombinedMethod(AppearanceMethod):
    """
    Attributes:
        knee: a face's offset gains whatever its mean cosine to its nearest few is above this.
    """

    knee: float = 0.0

    def fit(self, faces: CohortSample) -> "Combined":
        fitted, kept = super().fit(faces), faces.sample(MOST_FACES)
        near = np.empty(len(kept))
        for rows in chunks(len(kept)):
            alike = fitted.embeddings[rows] @ fitted.embeddings.T
            alike[kept.people[rows, None] == kept.people] = -2
            near[rows] = _nearness(NUMPY, alike)
        # One deviation above the median, by the lower half, which the crowded faces do not reach.
        low, median = np.quantile(near, [0.1587, 0.5])
        method = CombinedMethod(**dataclasses.asdict(fitted.method), knee=float(2 * median - low))
        return Combined(method, **fitted.arrays())


@dataclasses.dataclass(frozen=True)
class Combined(Appearance):
    method: CombinedMethod

    def apply(
        self, ops: Ops, arrays: Mapping[str, Tensor], embeddings: Tensor, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        vectors, offsets = super().apply(ops, arrays, embeddings, features)
        near = _nearness(ops, cosines(ops, embeddings, arrays["embeddings"]))
        return vectors, offsets + ops.maximum(near - self.method.knee, 0.0)


def _nearness(ops: Ops, alike: Tensor) -> Tensor:
    return mean_of_largest(ops, alike, reaches(alike.shape[1])[0])


def load_combined(settings: Mapping[str, Any], arrays: Arrays) -> Combined:
    return Combined(CombinedMethod(**settings), *(arrays[name] for name in Combined.ARRAYS))


fit_combined = CombinedMethod(APPEARANCE.isolation, APPEARANCE.crowding).fit


# MERGED: An offset for faces that are close to a few of the cohort and far from the rest.


ISOLATION = Method(0.3, 500, 1.0, 10, isolation=0.7, wide=15_000, per_person=2)
fit_isolation = ISOLATION.fit
load_isolation = Cohort.load


# MERGED: Plain cosines, with a threshold.


fit_none = Method(recentre=0.0, neighbours=0, offset=0.0, nearest=0).fit
load_none = Cohort.load


# MERGED: Tries methods against each other on a cohort, with no attributes.


_SAMPLE_TRIAL, _FEWEST_GENUINE = 4000, 200
# Half a cohort needs wide neighbourhoods and a lenient target to give enough false matches.
_SHARE, _FMR = 0.1, 3e-3


def refusals(
    methods: Sequence[Callable[[CohortSample], Formula]], faces: CohortSample
) -> list[float] | None:
    """Each method's FNMR at a threshold that holds look-alikes; None with too few genuine pairs.

    Each half of the people is scored by the method fitted to the other. `faces` have features.
    """
    faces = faces.sample(_SAMPLE_TRIAL)
    genuine = len(faces) - len(np.unique(faces.people))
    if genuine < _FEWEST_GENUINE:
        return None
    refused, halves = np.zeros(len(methods)), faces.folds(2)
    for half in (0, 1):
        cohort, test = faces.take(halves != half), faces.take(halves == half)
        looks = looks_of(NUMPY, test.features, *discriminants(cohort))
        neighbourhoods = draw(looks, np.random.default_rng(0), _SHARE)
        for place, method in enumerate(methods):
            templates = method(cohort).templates(test.embeddings, test.features)
            population = Population(templates, test.people)
            needed = [population.tail(own, np.inf, _FMR).threshold(_FMR) for own in neighbourhoods]
            scores = AllPairs(templates, test.people, population.num_people).genuine.scores
            refused[place] += np.count_nonzero(scores <= high_percentile(np.array(needed)))
    return list(map(float, refused / genuine))


# MERGED: Chooses a method and its strength from the cohort alone, and does nothing without evidence.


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


def fit_auto(faces: CohortSample) -> Chosen:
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
    tried = refusals([isolating.fit, fit_combined], faces) if trust else None
    if tried and tried[1] < tried[0]:
        outcome = f"It refuses {tried[1]:.1%} of the cohort's genuine pairs where look-alikes are "
        outcome += f"held, and isolation {tried[0]:.1%}."
        reason = f"Chose combined: {why}{about_features}. {outcome}"
        return Chosen.of("combined", fit_combined(faces), reason)
    formula = isolating.fit(faces.sample(MOST_FACES))
    return Chosen.of("isolation", formula, f"Chose isolation, {how}: {why}.")


def load_auto(settings: Mapping[str, Any], arrays: Arrays) -> Chosen:
    load = {"appearance": load_appearance, "combined": load_combined}
    formula = load.get(settings["chosen"], load_none)(settings["settings"], arrays)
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
    full = APPEARANCE
    method = AppearanceMethod(full.isolation * trust**0.5, full.crowding * trust**2)
    strength = f"{trust**0.5:.0%} of its strength" if trust < 0.99 else "full strength"
    return Chosen.of("appearance", method.fit(faces), f"Chose appearance, at {strength}: {why}.")


def _isolation(people: int) -> tuple[Method, str]:
    """In a small cohort, weight moves from the neighbours' mean cosine to the isolation."""
    full, share = ISOLATION, min(1, people / _MANY_PEOPLE)
    method = dataclasses.replace(
        full, offset=share * full.offset, isolation=full.isolation + 0.3 * (1 - share)
    )
    how = "at full strength" if share == 1 else f"weighted for a cohort of {people} people"
    return method, how


def _none(faces: CohortSample, why: str) -> Chosen:
    formula = fit_none(faces.sample(MOST_FACES))
    return Chosen.of("none", formula, f"Chose none, which only sets the threshold: {why}.")


# MERGED: Takes most of what a face shares with its neighbours off its embedding.


fit_local = Method(recentre=0.8, neighbours=500, offset=0.5, nearest=10).fit
load_local = Cohort.load


# MERGED: Evens out how often each face matches the population as a whole.


fit_offset = Method(recentre=0.0, neighbours=0, offset=1.0, nearest=10).fit
load_offset = Cohort.load


FIT = {
    "auto": fit_auto,
    "appearance": fit_appearance,
    "combined": fit_combined,
    "isolation": fit_isolation,
    "local": fit_local,
    "offset": fit_offset,
    "none": fit_none,
}
LOAD = {
    "auto": load_auto,
    "appearance": load_appearance,
    "combined": load_combined,
    "isolation": load_isolation,
    "local": load_local,
    "offset": load_offset,
    "none": load_none,
}
